//! Follows one load balancer, for `WatchEndpoint` and for every `wait`.

use std::{sync::Arc, time::Duration};

use tokio::{sync::Notify, time::timeout};

use crate::{
    infra::{Session, cluster, describe},
    k8s::{Subscription, Version},
    model::{Cause, LoadBalancer, Place, Reason, Result, Target},
};

/// How soon to look again at something that could not be watched.
const BLIND: Duration = Duration::from_secs(5);

pub struct Watcher {
    pub(super) session: Session,
    pub(super) target: Target,
    pub(super) place: Place,
    pub(super) bell: Arc<Notify>,
    _subscriptions: (Subscription, Option<Subscription>),
    /// Whether something that the last look needed had no watch.
    blind: bool,
}

impl Session {
    pub fn watch(&self, target: Target) -> Result<Watcher> {
        let (place, bell) = (self.place(&target)?, Arc::new(Notify::new()));
        let service = self.cluster.signals.subscribe(cluster::key(&place), &bell);
        let secret =
            target.secret.as_ref().map(|secret| self.fleet.secrets.subscribe(secret, &bell));
        Ok(Watcher {
            session: self.clone(),
            target,
            place,
            bell,
            _subscriptions: (service, secret),
            blind: false,
        })
    }
}

impl Watcher {
    pub fn session(&self) -> &Session {
        &self.session
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The present state, with the version of its Service.
    pub async fn look(&mut self) -> Result<(LoadBalancer, Option<Version>)> {
        self.check_credentials().await?;
        let cluster = &self.session.cluster;
        let mirror = cluster.services.mirror(&self.place.namespace).await;
        let mirror = mirror.map_err(|failure| {
            cluster.attempt("`list` and `watch`", "services", &self.place).failed(&failure)
        })?;
        let Some(service) = mirror.get(&cluster::key(&self.place)) else {
            return Ok((describe::absent(&self.target, &self.place), None));
        };
        let balancer = self.session.present(&self.target, &service, None).await;
        self.blind |= balancer.findings.iter().any(|finding| finding.cause == Cause::CannotInspect);
        Ok((balancer, Some(service.meta.resource_version)))
    }

    /// Returns when the state may have changed.
    pub async fn changed(&self) {
        if self.blind {
            timeout(BLIND, self.bell.notified()).await.ok();
        } else {
            self.bell.notified().await;
        }
    }

    pub(super) async fn check_credentials(&mut self) -> Result<()> {
        self.blind = false;
        let Some(secret) = &self.target.secret else { return Ok(()) };
        let fleet = &self.session.fleet;
        self.blind = fleet.secrets.watch(secret).await.is_err();
        let why = match fleet.open(Some(&self.target.owner.namespace), Some(secret)).await {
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
