//! Follows one load balancer, for the streams and for every `wait`.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::{
    inspect,
    subscriptions::{subscribe, subscribe_to_backends},
    upkeep,
};
use crate::{
    infra::{
        Session,
        access::{cluster::Read, contest},
        diagnosis::describe,
        objects::observed::cluster_key,
    },
    k8s::Subscription,
    model::{FindingReason, LoadBalancer, Place, Reason, Result, Target, Version, Watch},
};

/// The poll interval for state that no watch covers.
const POLL: Duration = Duration::from_secs(5);

pub struct Watcher {
    session: Session,
    target: Target,
    place: Place,
    wakeup: Arc<Notify>,
    _subscriptions: Box<[Subscription]>,
    backends: bool,
    /// Held while the Service has no backend, whose VMs may turn up in another namespace.
    pod_changes: Option<Subscription>,
    /// Whether the last read depended on state that no watch covers.
    polls: bool,
}

impl Watcher {
    pub fn new(session: &Session, Watch { target, backends }: Watch) -> Result<Self> {
        let place = session.place(&target)?;
        let wakeup = Arc::new(Notify::new());
        let mut subscriptions = subscribe(session, &target, &place, &wakeup);
        if backends {
            subscriptions.extend(subscribe_to_backends(session, &target, &place, &wakeup));
        }
        Ok(Self {
            session: session.clone(),
            target,
            place,
            wakeup,
            _subscriptions: subscriptions.into(),
            backends,
            pod_changes: None,
            polls: false,
        })
    }

    pub fn session(&self) -> &Session {
        &self.session
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The present state.
    pub async fn look(&mut self) -> Result<LoadBalancer> {
        self.check_credentials().await?;
        let cluster = &self.session.cluster;
        // Without a watch, nothing would announce a change.
        if let Err(failure) = cluster.services.cache(&self.place.namespace).await {
            return Err(cluster
                .attempt("`list` and `watch`", "services", &self.place)
                .failed(&failure));
        }
        let found =
            self.session.find_service(&self.target, Read::NotOlderThan(0), |_| true).await?;
        let Some(service) = found.service else {
            return Ok(describe::absent(&self.target, &self.place, found.as_of));
        };
        let service = upkeep::on_read(&self.session, &self.target, service).await;
        let mut balancer = self.session.describe(&service, None, Version::default()).await;
        if self.backends {
            let pods = cluster_key(&service.spec.selector);
            self.pod_changes = pods.map(|key| cluster.pod_signals.subscribe(key, &self.wakeup));
            inspect::from_caches(&self.session, &service, 0, &mut balancer).await;
            self.pod_changes.take_if(|_| balancer.backends.is_none_or(|count| count.total > 0));
            let contested =
                contest::slices_finding(&cluster.contests.lock(), &service, Instant::now());
            if let Some((finding, _)) = contested {
                balancer.findings.push(finding);
                // No watch event marks the end of a conflict.
                self.polls = true;
            }
        }
        self.polls |= balancer.findings.iter().any(|finding| {
            matches!(
                finding.reason,
                FindingReason::CannotInspect
                    | FindingReason::AddressUnavailable
                    | FindingReason::OverQuota
                    | FindingReason::SharingConflict
            )
        });
        Ok(LoadBalancer { secret: self.target.secret.clone(), ..balancer })
    }

    /// Returns when the state may have changed.
    pub async fn changed(&self) {
        if self.polls {
            timeout(POLL, self.wakeup.notified()).await.ok();
        } else {
            self.wakeup.notified().await;
        }
    }

    async fn check_credentials(&mut self) -> Result<()> {
        self.polls = false;
        let Some(secret) = &self.target.secret else { return Ok(()) };
        let registry = &self.session.registry;
        self.polls = registry.secrets.watch(secret).await.is_err();
        let why =
            match Session::open(registry, Some(&self.target.owner.namespace), Some(secret)).await {
                Ok(now)
                    if Arc::ptr_eq(&now.cluster, &self.session.cluster)
                        && now.place(&self.target).is_ok_and(|place| place == self.place) =>
                {
                    return Ok(());
                }
                Ok(_) => format!("{secret} has changed. Call again."),
                Err(error) => error.message,
            };
        Err(Reason::WatchEnded.error(format!("{} can no longer be followed: {why}", self.place)))
    }
}
