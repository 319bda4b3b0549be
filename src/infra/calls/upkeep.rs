//! Reconciles a Service between calls: syncs the EndpointSlices of VM backends, and records the first
//! address for a caller without a placement.
//!
//! Any replica that gets a call about such a Service starts a task for it, so the work follows the caller's
//! stream. The task resolves its credentials on each reconcile, so it survives outages and token rotation.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::{
    ATTEMPTS, slice_sync,
    subscriptions::{subscribe, subscribe_to_backends},
};
use crate::{
    infra::{
        Session,
        access::{cluster::Read, registry::Following},
        address::address_policy,
        objects::service::{AWAITS_ADDRESS, PUBLISHED, RELEASED, Service},
    },
    k8s::{Record, Subscription},
    model::{Reason, Result, Target, Version},
};

const RETRY: Duration = Duration::from_secs(2);
/// How long a task waits for a Secret that was deleted to come back.
const SECRET_GRACE_PERIOD: Duration = Duration::from_hours(1);

fn awaits_address(service: &Service) -> bool {
    service.meta.annotation(AWAITS_ADDRESS).is_some() && !service.meta.is_deleting()
}

/// Starts the task of `service`, if it needs one.
pub fn follow(session: &Session, target: &Target, service: &Service) {
    let needs_task = service.has_own_slices() || awaits_address(service);
    if !needs_task || !service.is_owned_by(&target.owner) || session.is_elsewhere(service) {
        return;
    }
    let target = Target {
        name: service.request_name().into(),
        namespace: Some(service.meta.namespace.clone()),
        ..target.clone()
    };
    if session.registry.followed.lock().insert(target.clone(), Following::Requested).is_none() {
        tokio::spawn(run(session.clone(), target, service.has_own_slices()));
    }
}

/// For a call that only reads. Returns the Service as it is afterwards.
pub async fn on_read(session: &Session, target: &Target, service: Arc<Service>) -> Arc<Service> {
    if session.registry.settings.follows_reads && service.has_own_slices() {
        follow(session, target, &service);
    }
    record_address(session, service).await
}

/// Records a newly assigned address for a caller without a placement, before any reply reports it. A
/// failure is only logged, since the next call tries again.
pub async fn record_address(session: &Session, service: Arc<Service>) -> Arc<Service> {
    if !awaits_address(&service) || session.is_elsewhere(&service) {
        return service;
    }
    Box::pin(write_address(session, service.clone())).await.unwrap_or_else(|error| {
        tracing::debug!(%error, "cannot record the address");
        service
    })
}

async fn write_address(session: &Session, mut service: Arc<Service>) -> Result<Arc<Service>> {
    let cluster = &session.cluster;
    for _ in 0..ATTEMPTS {
        let balancer = session.describe(&service, None, Version::default()).await;
        let present = address_policy::present(&service, &balancer, Timestamp::now());
        let Some(address) = present.filter(|_| awaits_address(&service)) else { break };
        let _lock = cluster.lock(&service.place()).await;
        // Another call may have recorded it while this one waited for the lock.
        let mut found =
            cluster.find(service.place(), Read::NotOlderThan(service.version().0)).await?;
        if found.service.as_ref().is_some_and(|now| now.version() == service.version()) {
            // Serialize the struct directly, so that the key order matches what an Ensure writes.
            let address = serde_json::to_string(&address).ok();
            let record = json!({PUBLISHED: address, AWAITS_ADDRESS: null, RELEASED: null});
            match cluster.annotate(&service, record).await {
                Err(error) if error.reason == Reason::Conflict => {}
                written => return written,
            }
            found = cluster.find(service.place(), Read::Fresh).await?;
        }
        match found.service {
            Some(now) if now.meta.uid == service.meta.uid => service = now,
            _ => break,
        }
    }
    Ok(service)
}

/// The result of one reconcile.
enum Reconciled {
    /// Reconcile again on a change, or after this long.
    Again(Option<Duration>),
    Done,
}

async fn run(mut session: Session, target: Target, mut has_slices: bool) {
    let registry = session.registry.clone();
    let wakeup = Arc::new(Notify::new());
    let mut asked = Instant::now();
    let mut last_success = Instant::now();
    let mut failing = false;
    loop {
        if registry.followed.lock().insert(target.clone(), Following::Seen)
            == Some(Following::Requested)
        {
            asked = Instant::now();
        }
        // Stop waiting for an address after the idle timeout, so that the watches can close.
        let left = registry.settings.idle_timeout.checked_sub(asked.elapsed());
        let mut subscriptions = Vec::new();
        let result =
            reconcile(&mut session, &target, &wakeup, &mut subscriptions, &mut has_slices).await;
        let pause = match result {
            _ if !has_slices && left.is_none() => None,
            Ok(Reconciled::Again(pause)) => {
                last_success = Instant::now();
                failing = false;
                Some(if has_slices { pause } else { pause.or(left) })
            }
            Err(error)
                if error.reason != Reason::SecretNotFound
                    || last_success.elapsed() < SECRET_GRACE_PERIOD =>
            {
                if !std::mem::replace(&mut failing, true) && has_slices {
                    tracing::warn!(%error, "cannot keep the EndpointSlices; trying again");
                }
                // Retry only for EndpointSlices: the next call records the address anyway.
                has_slices.then_some(Some(RETRY))
            }
            Ok(Reconciled::Done) | Err(_) => None,
        };
        match pause {
            Some(Some(pause)) => drop(timeout(pause, wakeup.notified()).await),
            Some(None) => wakeup.notified().await,
            None => {
                let mut followed = registry.followed.lock();
                if followed.get(&target) != Some(&Following::Requested) {
                    followed.remove(&target);
                    return;
                }
            }
        }
    }
}

async fn reconcile(
    session: &mut Session,
    target: &Target,
    wakeup: &Arc<Notify>,
    subscriptions: &mut Vec<Subscription>,
    has_slices: &mut bool,
) -> Result<Reconciled> {
    match Session::open(&session.registry, Some(&target.owner.namespace), target.secret.as_ref())
        .await
    {
        Ok(opened) => *session = opened,
        // While the management cluster is unavailable, keep using the last credentials.
        Err(error) if matches!(error.reason, Reason::InfraUnreachable | Reason::Overloaded) => {}
        Err(error) => return Err(error),
    }
    let place = session.place(target)?;
    subscriptions.extend(subscribe(session, target, &place, wakeup));
    subscriptions.extend(subscribe_to_backends(session, target, &place, wakeup));
    let found = session.find_service(target, Read::NotOlderThan(0), |_| false).await?;
    let Some(service) = found
        .service
        .filter(|service| service.is_owned_by(&target.owner) && !session.is_elsewhere(service))
    else {
        return Ok(Reconciled::Done);
    };
    let service = record_address(session, service).await;
    *has_slices = service.has_own_slices();
    let backoff =
        if *has_slices { slice_sync::sync(&session.cluster, &service).await? } else { None };
    if !*has_slices && !awaits_address(&service) {
        return Ok(Reconciled::Done);
    }
    Ok(Reconciled::Again(backoff.or(address_policy::moving_for(&service, Timestamp::now()))))
}
