//! Holds an owner to the policy's `maxLoadBalancers`.
//!
//! One replica makes an owner's Services one at a time. Replicas share no lock, so each also counts
//! after its create, and takes that back if it was one too many.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, OwnedMutexGuard},
    time::{sleep, timeout},
};

use super::{ATTEMPTS, ensure::EnsureCall};
use crate::{
    infra::service::{MANAGED_BY, MANAGER, OWNER, Service},
    k8s::{Failure, Key, Kind, Mode, Record, Source},
    model::{Place, Reason, Result},
};

/// How long the watch gets to show a create before the Services are listed instead.
const WATCH_PATIENCE: Duration = Duration::from_millis(500);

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
    /// Fails with a conflict if another replica took the room, and `made` has been deleted again.
    pub async fn confirm(self, call: &EnsureCall, made: &Arc<Service>) -> Result<()> {
        let place = made.place();
        timeout(WATCH_PATIENCE, watched(call, made)).await.ok();
        if count_others(call, &place, made.version().0).await? < self.max {
            return Ok(());
        }
        take_back(call, made.clone()).await?;
        // The other replica may be taking its own back too, and one of the two has to go first.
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

/// The owner's Services beside the one at `place`, as of the `resourceVersion` `oldest` or later.
async fn count_others(call: &EnsureCall, place: &Place, oldest: u64) -> Result<usize> {
    let cluster = &call.session.cluster;
    let owner = call.request.target.owner.to_string();
    let counts = |service: &Service| {
        service.meta.annotation(OWNER) == Some(&owner)
            && !service.meta.is_deleting()
            && service.place() != *place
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
    let mut count = count_in("").await;
    if count.as_ref().is_err_and(Failure::is_forbidden) {
        count = count_in(&place.namespace).await;
    }
    count.map_err(|failure| {
        let what = format!("Counting the load balancers of {owner} for maxLoadBalancers");
        cluster.attempt("`list` and `watch`", "services", &what).failed(&failure)
    })
}

async fn take_back(call: &EnsureCall, mut made: Arc<Service>) -> Result<()> {
    let cluster = &call.session.cluster;
    let place = made.place();
    let path = Kind::SERVICE.one(&place.namespace, &place.service);
    let mut attempt = 1;
    while let Err(failure) = cluster.api.delete(&path, &made.meta, Mode::Store).await {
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
    Ok(())
}
