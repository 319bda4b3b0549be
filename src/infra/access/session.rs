//! One caller's access to one infra cluster: what it may reach, and what it is shown.

use std::sync::Arc;

use tokio::sync::OwnedSemaphorePermit;

use super::{
    cluster::{Cluster, Found, Read},
    registry::{ClusterRegistry, Destination},
};
use crate::{
    infra::{
        objects::service::{OWNER, Service},
        ownership::management::{Claim, ClusterId},
    },
    k8s::{Kind, Source, cluster_wide_or},
    model::{
        Ensure, Finding, FindingReason, InfraId, Place, Reason, Result, SecretRef, Target, name,
        text,
    },
};

#[derive(Clone)]
pub struct Session {
    pub registry: Arc<ClusterRegistry>,
    pub management: Arc<ClusterId>,
    pub cluster: Arc<Cluster>,
    pub default_namespace: Arc<str>,
    /// The owner's namespace, if the credentials are not that namespace's own.
    pub borrower: Option<Arc<str>>,
}

impl Session {
    /// Without `owner_namespace`, it is for a caller that may list in all namespaces.
    pub async fn open(
        registry: &Arc<ClusterRegistry>,
        owner_namespace: Option<&str>,
        secret: Option<&SecretRef>,
    ) -> Result<Self> {
        let is_own = secret.is_some_and(|secret| Some(&*secret.namespace) == owner_namespace);
        let borrower = owner_namespace.filter(|_| !is_own);
        let Destination { cluster, default_namespace } =
            registry.destination(borrower, secret).await?;
        Ok(Self {
            registry: registry.clone(),
            management: registry.identity().await?,
            cluster,
            default_namespace,
            borrower: borrower.map(Into::into),
        })
    }

    /// Whether the credentials are shared, and so may reach other owners' load balancers.
    pub fn is_borrowed(&self) -> bool {
        self.borrower.is_some()
    }

    /// Takes one of the cluster's in-flight permits, so that a slow cluster cannot use up the server's.
    pub fn admit(&self) -> Result<OwnedSemaphorePermit> {
        self.cluster.calls.clone().try_acquire_owned().map_err(|_| {
            Reason::Overloaded.error(format!(
                "{} calls are already waiting on the infra cluster at {}, which is its share of --max-calls. Try again shortly.",
                self.registry.settings.max_calls_per_cluster,
                self.cluster.api.server()
            ))
        })
    }

    /// The request with what the operator's policy adds to it.
    pub fn apply_policy(&self, mut request: Ensure) -> Result<Arc<Ensure>> {
        let policy = self.registry.policy();
        let owners = policy.of(&request.target.owner);
        owners.admit_spec(&request.spec)?;
        request.imposed = owners.imposed();
        Ok(Arc::new(request))
    }

    /// Where a new Service for `target` would go.
    pub fn place(&self, target: &Target) -> Result<Place> {
        let namespace = target.namespace.as_deref().unwrap_or(&self.default_namespace);
        self.may_reach(namespace)?;
        Ok(Place { namespace: namespace.to_owned(), service: name::service_name(&target.name) })
    }

    /// The request's name used verbatim, if infralb derives a different Service name from it. From
    /// Kubernetes 1.36 a Service name may start with a digit, so a previous controller may have used it.
    pub fn underived_place(target: &Target, place: &Place) -> Option<Place> {
        let differs = place.service != target.name && (name::DNS_LABEL.holds)(&target.name);
        differs.then(|| Place { namespace: place.namespace.clone(), service: target.name.clone() })
    }

    /// Finds the Service of `target`. An unowned Service under the verbatim name counts only if `fits`
    /// accepts it.
    pub async fn find_service(
        &self,
        target: &Target,
        read: Read,
        fits: impl Fn(&Service) -> bool,
    ) -> Result<Found> {
        let found = self.cluster.find(self.place(target)?, read).await?;
        if found.service.is_none()
            && let Some(place) = Self::underived_place(target, &found.place)
        {
            let other = Box::pin(self.cluster.find(place, read)).await?;
            if other.service.as_deref().is_some_and(|service| {
                service.is_owned_by(&target.owner)
                    || (service.meta.annotation(OWNER).is_none() && fits(service))
            }) {
                return Ok(other);
            }
        }
        Ok(found)
    }

    /// The owner's Service of this name in another namespace than `place`'s, if the credentials see one.
    pub async fn find_elsewhere(&self, target: &Target, place: &Place) -> Option<Place> {
        let list = async |namespace: &str| {
            let source = Source::new(Kind::SERVICE, namespace)
                .fields(format!("metadata.name={}", place.service));
            self.cluster.api.list_decodable::<Service>(&source, |_| false).await
        };
        let services = cluster_wide_or(&self.default_namespace, list).await;
        let mut others = services.ok()?.into_iter().filter(|service| {
            service.is_owned_by(&target.owner)
                && !service.meta.is_deleting()
                && !self.is_elsewhere(service)
                && self.reaches(&service.meta.namespace)
        });
        others.find(|service| service.place() != *place).map(|service| service.place())
    }

    /// Reports the owner's Service in another namespace, in case the Secret's default namespace has
    /// changed.
    pub async fn in_other_namespace(&self, target: &Target, place: &Place) -> Option<Finding> {
        if target.namespace.is_some() || target.secret.is_none() {
            return None;
        }
        let other = Box::pin(self.find_elsewhere(target, place)).await?;
        Some(FindingReason::InOtherNamespace.finding(
            format!("The default namespace is {}, but this owner has the {other}, which was left alone.", place.namespace),
            format!("If that is the one that you mean, name the infra namespace {}.", other.namespace),
        ))
    }

    /// Whether `service` records another management cluster.
    pub fn is_elsewhere(&self, service: &Service) -> bool {
        Claim::of(&service.meta).is_some_and(|claim| !claim.is_at(&self.management))
    }

    pub fn reaches(&self, namespace: &str) -> bool {
        self.borrower.as_ref().is_none_or(|borrower| {
            namespace == &*self.default_namespace
                || self.registry.policy().lends(namespace, borrower)
        })
    }

    pub fn may_reach(&self, namespace: &str) -> Result<()> {
        if self.reaches(namespace) {
            return Ok(());
        }
        Err(Reason::PolicyDenied.error(format!(
            "the infra namespace {} is out of reach: borrowed credentials reach only {}. Use that one, use a Secret in the owner's namespace, or add it to borrowedNamespaces in the server's policy.",
            text::quote(namespace),
            text::quote(&self.default_namespace)
        )))
    }

    /// The infra cluster's ID for a reply. A failed lookup falls back to the endpoint hash, so that it does
    /// not fail a call that has already written.
    pub async fn infra_id(&self, known: Option<&InfraId>) -> InfraId {
        let id = self.cluster.id(known).await;
        id.unwrap_or_else(|_| InfraId(self.cluster.api.endpoint_hash().into()))
    }
}
