//! Looks up the other Services that hold a Service's address, share it, or have its gateway hostname.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use crate::{
    infra::{
        Session,
        address::{
            recovery::{self, Holder},
            selection::Allocator,
            sharing::{self, Partners},
        },
        objects::service::{GATEWAY, Service},
    },
    k8s::{Cache, Failure, Key, Kind, Source, cluster_wide_or},
    model::{Binding, Endpoint, Finding, FindingReason, Owner, Place, Result, ServiceType},
};

/// How long a watch gets to deliver a write before the API server is asked instead.
const WATCH_LAG: Duration = Duration::from_secs(2);

impl Session {
    /// The cache of all Services that the credentials may list, and whether that is the whole cluster's.
    async fn widest(&self, namespace: &str) -> Result<(Arc<Cache<Service>>, bool), Failure> {
        let cache =
            async |scope: &str| Ok((self.cluster.services.cache(scope).await?, scope.is_empty()));
        cluster_wide_or(namespace, cache).await
    }

    /// The Service that holds `address` and cannot share it with `service`.
    pub async fn holder(&self, service: &Service, address: &Endpoint) -> Option<Holder> {
        let (cache, _) = self.widest(&service.meta.namespace).await.ok()?;
        let is_rival = |other: &Service| {
            !other.ingress.is_empty()
                && other.place() != service.place()
                && sharing::conflict(service, other).is_some()
        };
        let others = cache.select(&Key::default(), None, usize::MAX, is_rival);
        let holder_of = |address: &Endpoint| {
            others.iter().map(|other| &**other).find(|other| other.has_ingress(address))
        };
        let (holder, swapped) = recovery::find_holder(service, address, holder_of)?;
        let is_neighbours = |borrower: &Arc<str>| {
            holder.owner().is_some_and(|owner| *owner.namespace != **borrower)
        };
        let is_visible = self.reaches(&holder.meta.namespace)
            && !self.borrower.as_ref().is_some_and(is_neighbours);
        let has_key = sharing::key(service).is_some_and(|key| Some(key) == sharing::key(holder));
        let conflict = sharing::conflict(service, holder).filter(|_| has_key);
        Some(Holder { place: is_visible.then(|| holder.place()), swapped, conflict })
    }

    /// As [`Self::widest`], from the API server. Empty where the credentials may list none.
    async fn list_services(&self, place: &Place) -> Result<(Vec<Arc<Service>>, bool)> {
        let list = async |namespace: &str| {
            let source = Source::new(Kind::SERVICE, namespace);
            Ok((
                self.cluster.api.list_decodable::<Arc<Service>>(&source, |_| false).await?,
                namespace.is_empty(),
            ))
        };
        match cluster_wide_or(&place.namespace, list).await {
            Err(failure) if failure.is_forbidden() => Ok((Vec::new(), false)),
            listed => listed.map_err(|failure| {
                self.cluster.attempt("`list`", "services", place).failed(&failure)
            }),
        }
    }

    /// The Services other than the one at `place` that have one of `keys`. This bypasses the cache, since
    /// another replica may just have created one.
    pub async fn partners(&self, place: &Place, keys: &[(Allocator, &str)]) -> Result<Partners> {
        let (mut seen, are_all) = self.list_services(place).await?;
        seen.retain(|other| {
            other.spec.service_type == ServiceType::LoadBalancer
                && other.place() != *place
                && sharing::key(other).is_some_and(|key| keys.contains(&key))
        });
        Ok(Partners { seen, are_all })
    }

    /// Reports an unsafe shared address that validation missed: it is older than the check, or the two
    /// Services were created concurrently.
    pub async fn sharing_conflict(&self, service: &Service) -> Option<Finding> {
        let (cache, _) = self.widest(&service.meta.namespace).await.ok()?;
        let splits = |other: &Service| {
            other.ingress_hosts().any(|theirs| service.ingress_hosts().any(|own| own == theirs))
                && sharing::splits_traffic(service, other)
        };
        cache.select(&Key::default(), None, 1, splits).first()?;
        Some(FindingReason::SharingConflict.finding(
            format!("{} has the policy Local, and shares its address with a Service that has other backends. One of the two may get no traffic.", service.place()),
            "Give both the policy Cluster, or delete one and make it with another sharing key.",
        ))
    }

    /// The other Services on the Gateway of `binding` whose names could clash with its own, whether or not
    /// their routes exist. It includes every write up to the `resourceVersion` `oldest`.
    pub async fn name_rivals(
        &self,
        place: &Place,
        binding: &Binding,
        oldest: u64,
    ) -> Result<Vec<(Arc<Service>, Binding)>> {
        // Searching the annotation's text saves decoding it for nearly every Service.
        let may_clash = |other: &Service| {
            other.meta.annotation(GATEWAY).is_some_and(|text| {
                let mut names = binding.names().iter();
                text.contains('*') || names.any(|name| text.contains(name.trim_start_matches('*')))
            })
        };
        let cached = async {
            let (cache, _) = self.widest(&place.namespace).await.ok()?;
            let caught_up = async {
                while cache.version().0 < oldest {
                    sleep(Duration::from_millis(5)).await;
                }
            };
            timeout(WATCH_LAG, caught_up).await.ok()?;
            Some(cache.select(&Key::default(), None, usize::MAX, may_clash))
        };
        let others = match cached.await {
            Some(others) => others,
            None => self.list_services(place).await?.0,
        };
        let others = others.into_iter().filter(|other| other.place() != *place);
        let bound = others.filter_map(|other| other.binding().map(|theirs| (other, theirs)));
        Ok(bound.filter(|(_, theirs)| theirs.gateway == binding.gateway).collect())
    }

    /// Starts no watch and makes no request.
    pub fn over_quota(&self, owner: &Owner, service: &Service) -> Option<Finding> {
        let max = self.registry.policy().of(owner).max_load_balancers()?;
        let cache = self.cluster.services.live(&service.meta.namespace)?;
        let count = self.cluster.counts.lock().of(&cache, owner, |other| !self.is_elsewhere(other));
        (count > max).then(|| {
            FindingReason::OverQuota.finding(
                format!(
                    "{owner} has {count} load balancers, and the server's policy allows it {max}."
                ),
                "Delete some, or raise maxLoadBalancers. Those that run keep running.",
            )
        })
    }
}
