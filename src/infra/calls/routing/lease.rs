//! Claims a hostname on a Gateway with a Lease named after it, so that only one concurrent create succeeds.
//! The Lease outlives the routes and the Service, and a Delete removes it.
//!
//! It is in the Gateway's namespace, which all claimants have in common, or in the Service's if the
//! credentials may not write there. Its name, label and annotations are a stored format.

use serde::Deserialize;
use serde_json::json;

use crate::{
    infra::{
        access::cluster::Cluster,
        objects::service::{MANAGED_BY, MANAGER, OWNER},
    },
    k8s::{Failure, Kind, Meta, Mode},
    model::{
        Binding, Error, Owner, Place, Reason, Result,
        name::{DNS_LABEL, concrete, short_hash},
    },
};

/// `NAMESPACE/NAME`.
const SERVICE: &str = "infralb.io/service";
/// Set if the caller stores a placement, and so will recreate a deleted Service.
const OUTLIVES: &str = "infralb.io/outlives-service";

#[derive(Deserialize)]
struct Lease {
    metadata: Meta,
}

pub enum Held {
    No,
    ByUs,
    /// With the Lease's metadata.
    ByAnother(Box<Meta>),
}

/// One load balancer's claim to `host`, which is one of the names of `binding`.
#[derive(Clone, Copy)]
pub struct Name<'a> {
    pub cluster: &'a Cluster,
    pub place: &'a Place,
    pub owner: &'a Owner,
    pub binding: &'a Binding,
    pub host: &'a str,
}

impl<'a> Name<'a> {
    fn lease_name(self) -> String {
        let host = self.host;
        format!(
            "infralb-{}-{}",
            concrete(host.split('.').next().unwrap_or_default()),
            short_hash(format!("{}/{host}", self.binding.gateway))
        )
    }

    fn namespaces(self) -> Vec<&'a str> {
        let mut namespaces = vec![self.binding.gateway.namespace.as_str(), &self.place.namespace];
        namespaces.dedup();
        namespaces
    }

    fn holder(self) -> String {
        format!("{}/{}", self.place.namespace, self.place.service)
    }

    fn is_ours(self, lease: &Meta) -> bool {
        lease.annotation(SERVICE) == Some(&self.holder()) && self.is_owners(lease)
    }

    fn is_owners(self, lease: &Meta) -> bool {
        lease.annotation(OWNER).is_some_and(|owner| self.owner.is(owner))
    }

    fn failed(self, verb: &'static str, failure: &Failure) -> Error {
        self.cluster.attempt(verb, Kind::LEASE.plural, self.place).failed(failure)
    }

    async fn leases(self) -> Result<Vec<Meta>> {
        let mut leases = Vec::new();
        for namespace in self.namespaces() {
            match self
                .cluster
                .api
                .get::<Lease>(&Kind::LEASE.one(namespace, &self.lease_name()))
                .await
            {
                Ok(lease) => leases.extend(lease.map(|lease| lease.metadata)),
                Err(failure) if failure.is_forbidden() => {}
                Err(failure) => return Err(self.failed("`get`", &failure)),
            }
        }
        Ok(leases)
    }

    /// Who holds the hostname. Writes nothing.
    pub async fn lookup(self) -> Result<Held> {
        let mut held = Held::No;
        for lease in self.leases().await? {
            if self.is_ours(&lease) {
                held = Held::ByUs;
            } else if self.is_in_force(&lease).await? {
                return Ok(Held::ByAnother(Box::new(lease)));
            }
        }
        Ok(held)
    }

    /// Whether another load balancer's Lease is still in use. True if that cannot be determined.
    async fn is_in_force(self, lease: &Meta) -> Result<bool> {
        let named = lease.annotation(SERVICE).and_then(|text| text.split_once('/'));
        let Some((namespace, service)) = named.filter(|(namespace, service)| {
            (DNS_LABEL.holds)(namespace) && (DNS_LABEL.holds)(service)
        }) else {
            return Ok(true);
        };
        match self
            .cluster
            .read_service(&Place { namespace: namespace.into(), service: service.into() })
            .await
        {
            Ok(Some(service)) if service.meta.annotation(OWNER) == lease.annotation(OWNER) => {
                Ok(service
                    .binding()
                    .is_some_and(|theirs| theirs.has_name(&self.binding.gateway, self.host)))
            }
            // An owner may move a web name from its missing Service to another.
            Ok(_) if self.binding.web.is_some() && self.is_owners(lease) => Ok(false),
            Ok(_) => Ok(lease.annotation(OUTLIVES).is_some()),
            Err(error) if error.reason == Reason::InfraForbidden => Ok(true),
            Err(error) => Err(error),
        }
    }

    /// Acquires the Lease, or returns the one that holds the hostname. Call it once the Service has the
    /// binding. `is_likely_free` saves the reads before the create.
    pub async fn acquire(
        self,
        uid: &str,
        outlives_service: bool,
        is_likely_free: bool,
    ) -> Result<Option<Box<Meta>>> {
        let taken = &self.cluster.gateways().leases;
        let name = self.lease_name();
        if taken.lock().get(self.place).and_then(|held| held.get(&name)).is_some_and(|by| by == uid)
        {
            return Ok(None);
        }
        let is_created = is_likely_free
            && match self.create(outlives_service).await {
                Err(error) if error.reason == Reason::Conflict => false,
                created => created.map(|()| true)?,
            };
        if !is_created && let Some(lease) = self.take_over(outlives_service).await? {
            return Ok(Some(lease));
        }
        taken.lock().entry(self.place.clone()).or_default().insert(name, uid.into());
        Ok(None)
    }

    /// Replaces the Leases that are no longer in force, or returns one that is.
    async fn take_over(self, outlives_service: bool) -> Result<Option<Box<Meta>>> {
        let mut is_held = false;
        for lease in self.leases().await? {
            if self.is_ours(&lease) {
                is_held = true;
            } else if self.is_in_force(&lease).await? {
                return Ok(Some(Box::new(lease)));
            } else {
                self.delete(&lease).await?;
            }
        }
        if !is_held {
            self.create(outlives_service).await?;
        }
        Ok(None)
    }

    /// Fails with a conflict if the Lease exists. If RBAC forbids it, only routes and Services claim the
    /// hostname.
    async fn create(self, outlives_service: bool) -> Result<()> {
        let mut annotations = json!({OWNER: self.owner.to_string(), SERVICE: self.holder()});
        if outlives_service {
            annotations[OUTLIVES] = "true".into();
        }
        let metadata = json!({"name": self.lease_name(), "labels": {MANAGED_BY: MANAGER}, "annotations": annotations});
        let manifest = json!({"metadata": metadata, "spec": {"holderIdentity": self.host}});
        for namespace in self.namespaces() {
            match self
                .cluster
                .api
                .create::<Lease>(&Kind::LEASE.all(namespace), &manifest, Mode::Store)
                .await
            {
                Ok(_) => break,
                Err(failure) if failure.is_forbidden() || failure.is_namespace_missing() => {}
                Err(failure) => return Err(self.failed("`create`", &failure)),
            }
        }
        Ok(())
    }

    async fn delete(self, lease: &Meta) -> Result<()> {
        match self
            .cluster
            .api
            .delete(&Kind::LEASE.one(&lease.namespace, &lease.name), lease, Mode::Store)
            .await
        {
            Err(failure) if !failure.is_not_found() => Err(self.failed("`delete`", &failure)),
            _ => Ok(()),
        }
    }
}

/// Gives up the names of `binding` that the load balancer at `place` holds, except those of `kept`.
pub async fn release(
    cluster: &Cluster,
    place: &Place,
    owner: &Owner,
    binding: &Binding,
    kept: Option<&Binding>,
) -> Result<()> {
    let is_kept = |host: &str| kept.is_some_and(|kept| kept.has_name(&binding.gateway, host));
    for host in binding.names().iter().filter(|host| !is_kept(host)) {
        let name = Name { cluster, place, owner, binding, host };
        cluster.gateways().leases.lock().remove(place);
        for lease in name.leases().await?.iter().filter(|lease| name.is_ours(lease)) {
            name.delete(lease).await?;
        }
    }
    Ok(())
}
