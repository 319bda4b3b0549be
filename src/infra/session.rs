//! One caller's access to one infra cluster: what it may reach, and what it is shown.

use std::sync::{Arc, LazyLock};

use regex_lite::Regex;
use tokio::sync::OwnedSemaphorePermit;

use super::{
    ClusterRegistry,
    cluster::{Cluster, Found, Read},
    describe, gateway,
    recovery::{self, Holder},
    service::{OWNER, Service},
};
use crate::{
    k8s::Key,
    model::{
        Address, Endpoint, Ensure, InfraId, LoadBalancer, Place, Reason, Result, Target, Version,
        match_endpoint, name, text,
    },
};

/// Where MetalLB names the Services that have an address. They may be a borrower's neighbours'.
static HOLDERS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"in use by [a-z0-9,/-]+").expect("it is valid"));

#[derive(Clone)]
pub struct Session {
    pub(super) registry: Arc<ClusterRegistry>,
    pub(super) cluster: Arc<Cluster>,
    pub(super) default_namespace: Arc<str>,
    /// The owner's namespace, if the credentials are not that namespace's own.
    pub(super) borrower: Option<Arc<str>>,
}

impl Session {
    /// Whether others' load balancers may be within reach of these credentials.
    pub fn is_borrowed(&self) -> bool {
        self.borrower.is_some()
    }

    /// Takes one of the cluster's places for calls in flight, so that a slow one cannot fill the server.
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
    pub(super) fn place(&self, target: &Target) -> Result<Place> {
        let namespace = target.namespace.as_deref().unwrap_or(&self.default_namespace);
        self.may_reach(namespace)?;
        Ok(Place { namespace: namespace.to_owned(), service: name::service_name(&target.name) })
    }

    /// From Kubernetes 1.36 a Service's name may start with a digit, so an earlier manager can have
    /// used as it is a name that infralb derives another from.
    pub(super) fn underived_place(target: &Target, place: &Place) -> Option<Place> {
        let differs = place.service != target.name && (name::DNS_LABEL.holds)(&target.name);
        differs.then(|| Place { namespace: place.namespace.clone(), service: target.name.clone() })
    }

    /// Finds the Service of `target`. One without an owner counts at its underived place only if `fits`.
    pub(super) async fn locate(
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

    pub(super) fn reaches(&self, namespace: &str) -> bool {
        self.borrower.as_ref().is_none_or(|borrower| {
            namespace == &*self.default_namespace
                || self.registry.policy().lends(namespace, borrower)
        })
    }

    pub(super) fn may_reach(&self, namespace: &str) -> Result<()> {
        if self.reaches(namespace) {
            return Ok(());
        }
        Err(Reason::PolicyDenied.error(format!(
            "the infra namespace {} is out of reach: borrowed credentials reach only {}. Use that one, use a Secret in the owner's namespace, or add it to borrowedNamespaces in the server's policy.",
            text::quote(namespace),
            text::quote(&self.default_namespace)
        )))
    }

    /// `published` is checked in place of the address that is stored on the Service.
    pub(super) async fn describe(
        &self,
        service: &Service,
        published: Option<&Address>,
        oldest: Version,
    ) -> LoadBalancer {
        let stored = if published.is_none() { service.published() } else { None };
        let published = published.or(stored.as_ref());
        let mut seen = self.cluster.surroundings(service, published, oldest).await;
        if let Some(address) = recovery::lost(service, published) {
            seen.holder = Box::pin(self.holder(service, address)).await;
        }
        let mut balancer = describe::describe(service, &seen, published);
        if self.is_borrowed() {
            for finding in &mut balancer.findings {
                finding.message =
                    HOLDERS.replace_all(&finding.message, "in use by another Service").into();
            }
        }
        if let Some(binding) = service.binding() {
            Box::pin(gateway::describe(self, service, binding, oldest, &mut balancer)).await;
        }
        if let Some(owner) = &balancer.owner {
            balancer.findings.extend(self.registry.policy().of(owner).findings(service));
        }
        balancer
    }

    /// The ID for a reply. A failure to find it out must not hide what the call has done.
    pub(super) async fn infra_id(&self, known: Option<&InfraId>) -> InfraId {
        let id = self.cluster.id(known).await;
        id.unwrap_or_else(|_| InfraId(self.cluster.api.endpoint_hash().into()))
    }

    /// The address of `service` that `endpoint` names, or named when it was published.
    pub(super) async fn match_endpoint(
        &self,
        service: &Service,
        endpoint: &Endpoint,
    ) -> Option<Address> {
        if let Some(stored) = service.published().filter(|stored| stored.endpoint.is(endpoint)) {
            return Some(stored);
        }
        let seen = self.cluster.surroundings(service, None, Version::default()).await;
        let ports: Vec<_> = service.spec.ports.iter().map(|port| port.port).collect();
        match_endpoint(endpoint, &describe::describe(service, &seen, None).addresses, &ports)
    }

    /// Who has `address`, among all the Services that the credentials may list.
    pub(super) async fn holder(&self, service: &Service, address: &Endpoint) -> Option<Holder> {
        let services = &self.cluster.services;
        let cache = match services.cache("").await {
            Ok(cache) => cache,
            Err(_) => services.cache(&service.meta.namespace).await.ok()?,
        };
        let has_address =
            |other: &Service| !other.ingress.is_empty() && other.meta.uid != service.meta.uid;
        let others = cache.select(&Key::default(), None, usize::MAX, has_address);
        let holder_of = |address: &Endpoint| {
            others.iter().map(|other| &**other).find(|other| other.has_ingress(address))
        };
        let (holder, swapped) = recovery::find_holder(service, address, holder_of)?;
        let is_neighbours = |borrower: &Arc<str>| {
            holder.owner().is_some_and(|owner| *owner.namespace != **borrower)
        };
        let is_visible = self.reaches(&holder.meta.namespace)
            && !self.borrower.as_ref().is_some_and(is_neighbours);
        Some(Holder { place: is_visible.then(|| holder.place()), swapped })
    }
}
