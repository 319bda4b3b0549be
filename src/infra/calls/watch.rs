//! Follows one load balancer, for `WatchEndpoint` and for every `wait`.

use std::{sync::Arc, time::Duration};

use tokio::{sync::Notify, time::timeout};

use crate::{
    infra::{Session, cluster, describe},
    k8s::{ResourceVersion, Subscription},
    model::{FindingReason, LoadBalancer, Place, Reason, Result, Target},
};

/// How soon to look again at something that could not be watched.
const BLIND: Duration = Duration::from_secs(5);

pub struct Watcher {
    pub(super) session: Session,
    pub(super) target: Target,
    pub(super) place: Place,
    pub(super) wakeup: Arc<Notify>,
    _subscriptions: (Subscription, Option<Subscription>),
    /// Whether something that the last look needed had no watch.
    blind: bool,
}

impl Session {
    pub fn watch(&self, target: Target) -> Result<Watcher> {
        let (place, wakeup) = (self.place(&target)?, Arc::new(Notify::new()));
        let service = self.cluster.signals.subscribe(cluster::key(&place), &wakeup);
        let secret =
            target.secret.as_ref().map(|secret| self.registry.secrets.subscribe(secret, &wakeup));
        Ok(Watcher {
            session: self.clone(),
            target,
            place,
            wakeup,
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
    pub async fn look(&mut self) -> Result<(LoadBalancer, Option<ResourceVersion>)> {
        self.check_credentials().await?;
        let cluster = &self.session.cluster;
        let cache = cluster.services.cache(&self.place.namespace).await;
        let cache = cache.map_err(|failure| {
            cluster.attempt("`list` and `watch`", "services", &self.place).failed(&failure)
        })?;
        let Some(service) = cache.get(&cluster::key(&self.place)) else {
            return Ok((describe::absent(&self.target, &self.place), None));
        };
        let balancer = self.session.present(&self.target, &service, None).await;
        self.blind |=
            balancer.findings.iter().any(|finding| finding.reason == FindingReason::CannotInspect);
        Ok((balancer, Some(service.meta.resource_version)))
    }

    /// Returns when the state may have changed.
    pub async fn changed(&self) {
        if self.blind {
            timeout(BLIND, self.wakeup.notified()).await.ok();
        } else {
            self.wakeup.notified().await;
        }
    }

    pub(super) async fn check_credentials(&mut self) -> Result<()> {
        self.blind = false;
        let Some(secret) = &self.target.secret else { return Ok(()) };
        let registry = &self.session.registry;
        self.blind = registry.secrets.watch(secret).await.is_err();
        let why = match registry.open(Some(&self.target.owner.namespace), Some(secret)).await {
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
