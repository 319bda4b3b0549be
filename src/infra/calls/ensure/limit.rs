//! Enforces the policy's `maxLoadBalancers`.
//!
//! A replica creates an owner's Services one at a time. Replicas share no lock, so each counts again after
//! its create, and deletes the new Service if it exceeds the limit and has no address yet: no reply can
//! have reported it ready. Any remaining excess is reported as `OVER_QUOTA`.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, OwnedMutexGuard},
    time::{sleep, timeout},
};

use super::call::EnsureCall;
use crate::{
    infra::{
        calls::ATTEMPTS,
        objects::service::{MANAGED_BY, MANAGER, OWNER, Service},
    },
    k8s::{Failure, Key, Kind, Mode, Record, Source, cluster_wide_or},
    model::{Place, Reason, Result, ServiceType},
};

/// How long the watch gets to show a create before the Services are listed instead.
const WATCH_TIMEOUT: Duration = Duration::from_millis(500);

/// Room for one more Service.
pub struct Reservation {
    max: usize,
    _lock: OwnedMutexGuard<()>,
}

/// `None` where the owner has no limit.
pub async fn reserve(call: &EnsureCall, place: &Place) -> Result<Option<Reservation>> {
    let owner = &call.request.target.owner;
    let Some(max) = call.session.registry.policy().of(owner).max_load_balancers() else {
        return Ok(None);
    };
    // No Service has an empty namespace, so this lock is the owner's alone.
    let owners_place = Place { namespace: String::new(), service: owner.to_string() };
    let lock = call.session.cluster.lock(&owners_place).await;
    let count = count_others(call, place, call.request.view.not_older_than.service).await?;
    if count >= max {
        return Err(Reason::QuotaExceeded.error(format!(
            "{place} was not made: the server's policy allows {owner} {max} load balancers, and it has {count}. Delete one, or ask the operator to raise maxLoadBalancers."
        )));
    }
    Ok(Some(Reservation { max, _lock: lock }))
}

impl Reservation {
    /// Counts again. If another replica used up the quota, deletes `made` and fails with a conflict.
    pub async fn confirm(self, call: &EnsureCall, made: &Arc<Service>) -> Result<()> {
        let place = made.place();
        timeout(WATCH_TIMEOUT, watched(call, made)).await.ok();
        if count_others(call, &place, made.version().0).await? < self.max {
            return Ok(());
        }
        if !roll_back(call, made.clone()).await? {
            return Ok(());
        }
        // Jitter: the other replica may be rolling back too, and the retries must not collide again.
        sleep(Duration::from_millis(fastrand::u64(..200))).await;
        Err(Reason::Conflict.error(format!(
            "{place} and others of its owner were made at once, which passed maxLoadBalancers. Try again."
        )))
    }
}

/// Returns once the watch has shown `made`, and so every Service that was made before it.
async fn watched(call: &EnsureCall, made: &Service) {
    let cluster = &call.session.cluster;
    let wakeup = Arc::new(Notify::new());
    let _subscription = cluster.signals.subscribe(made.key(), &wakeup);
    while let Some(cache) = cluster.services.live(&made.meta.namespace)
        && cache.version() < made.version()
    {
        wakeup.notified().await;
    }
}

/// Counts the owner's Services other than the one at `place`, at `resourceVersion` `oldest` or later.
async fn count_others(call: &EnsureCall, place: &Place, oldest: u64) -> Result<usize> {
    let cluster = &call.session.cluster;
    let owner = call.request.target.owner.to_string();
    let counts = |service: &Service| {
        service.meta.annotation(OWNER) == Some(&owner)
            && !service.meta.is_deleting()
            && service.place() != *place
            && !call.session.is_elsewhere(service)
    };
    let count_in = async |namespace: &str| -> Result<usize, Failure> {
        let cache = cluster.services.cache(namespace).await?;
        if cache.version().0 >= oldest {
            return Ok(cache.select(&Key::scope(namespace), None, usize::MAX, counts).len());
        }
        let source =
            Source::new(Kind::SERVICE, namespace).labels(format!("{MANAGED_BY}={MANAGER}"));
        let services = cluster.api.list::<Service>(&source).await?;
        Ok(services.iter().filter(|service| counts(service)).count())
    };
    cluster_wide_or(&place.namespace, count_in).await.map_err(|failure| {
        let what = format!("Counting the load balancers of {owner} for maxLoadBalancers");
        cluster.attempt("`list` and `watch`", "services", &what).failed(&failure)
    })
}

/// Deletes `made` if it is unused, and returns whether it is gone. The `resourceVersion` precondition keeps
/// the deletion from racing with an address assignment.
async fn roll_back(call: &EnsureCall, mut made: Arc<Service>) -> Result<bool> {
    let cluster = &call.session.cluster;
    let place = made.place();
    let path = Kind::SERVICE.one(&place.namespace, &place.service);
    let mut attempt = 1;
    loop {
        // A recreated Service, which has a published address, already counted towards the quota.
        let is_unused = made.spec.service_type == ServiceType::LoadBalancer
            && made.ingress.is_empty()
            && call.request.published.is_none();
        if !is_unused {
            return Ok(false);
        }
        let Err(failure) = cluster.api.delete(&path, &made.meta, Mode::Store).await else { break };
        if attempt == ATTEMPTS || !(failure.is_conflict() || failure.is_not_found()) {
            return Err(cluster.attempt("`delete`", "services", &place).failed(&failure));
        }
        attempt += 1;
        match cluster.read_service(&place).await? {
            Some(now) if now.meta.uid == made.meta.uid => made = now,
            _ => break,
        }
    }
    let Place { namespace, service } = &place;
    tracing::info!(namespace, service, "deleted a new Service that passed maxLoadBalancers");
    cluster.services.each(namespace, |cache| cache.deleted(&made));
    Ok(true)
}
