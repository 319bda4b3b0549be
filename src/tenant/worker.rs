//! The task of one KubevirtCluster: it keeps the session with the tenant, and cleans up after it.

mod connection;
mod leave;
mod nodes;
mod placement;

use std::{collections::HashSet, sync::Arc};

use serde_json::Value;
use tokio::sync::Notify;

use self::placement::tenant;
use super::{Shared, mapping::Tenant, session::Session};
use crate::{
    controller::{InfraCluster, KUBEVIRT, REPAIR_PROVIDER_ID, TENANT_SERVICES, switch},
    k8s::{Key, Mode, ResourceVersion, Subscription, kubeconfig::Fingerprint},
    reconcile::{
        Cause, Follow, Interruption, Next, Subject, Turns, Worker,
        clusters::{Standing, cluster_name},
        emit,
    },
};

type Result<T> = std::result::Result<T, Interruption>;

const FINALIZER: &str = "infralb.io/tenant-services";

pub struct TenantWorker {
    shared: Arc<Shared>,
    key: Key,
    wakeup: Arc<Notify>,
    changes: Vec<Subscription>,
    /// With the version of the Secret, and the credentials, that it runs on.
    session: Option<(ResourceVersion, Fingerprint, Session)>,
    /// During deletion, an infra Service that finalizers still hold.
    follow: Follow,
    /// The Events of the last pass and of this one, so that a problem that stands is told once.
    told: (HashSet<String>, HashSet<String>),
    /// Whether the last pass ended with the tenant's API in working order.
    healthy: bool,
    first_pass: bool,
}

impl Worker for TenantWorker {
    fn kind(&self) -> &'static str {
        "TenantCluster"
    }

    fn turns(&self) -> &Arc<Turns> {
        &self.shared.turns
    }

    async fn news(&mut self) {
        match self.session.as_ref().filter(|_| self.healthy) {
            Some((.., session)) => drop(session.nodes.broken().await),
            None => self.follow.news().await,
        }
    }

    async fn pass(&mut self) -> Result<Next> {
        let shared = self.shared.clone();
        shared.objects.started().await?;
        let object = shared.objects.get(&self.key);
        let annotated = |object: &InfraCluster| {
            [TENANT_SERVICES, REPAIR_PROVIDER_ID]
                .iter()
                .any(|key| switch(&object.meta, key) != Ok(false))
        };
        let Some(object) = object.filter(|object| {
            object.meta.has_finalizer(FINALIZER)
                || (annotated(object) && !object.meta.is_deleting())
        }) else {
            return Ok(Next::Forget);
        };
        if std::mem::take(&mut self.first_pass) && object.meta.has_finalizer(FINALIZER) {
            shared.context.client.doubt(&tenant(&object, "").owner);
        }
        let earlier = std::mem::replace(
            &mut self.changes,
            shared.clusters.subscribe(&object.meta, &self.wakeup).into_iter().collect(),
        );
        self.healthy = false;
        let result =
            match (shared.clusters.standing(&object.meta).await?, cluster_name(&object.meta)) {
                (Standing::Active(_), _) if object.meta.is_deleting() => {
                    self.finalize(&object).await
                }
                (Standing::Active(Some(_)), Some(cluster)) => self.attend(&object, cluster).await,
                _ => {
                    self.session = None;
                    Ok(Next::OnChange)
                }
            };
        drop(earlier);
        let result = match result {
            Err(Interruption::Call(error)) => {
                let cause = Cause::of_error(&error);
                self.tell(&object, &cause.reason, &format!("Tenant Services: {}", cause.message))
                    .await;
                Ok(Next::Retry)
            }
            other => other,
        };
        self.told.0 = std::mem::take(&mut self.told.1);
        result
    }
}

impl TenantWorker {
    pub fn new(shared: Arc<Shared>, key: Key, wakeup: Arc<Notify>) -> Self {
        Self {
            shared,
            key,
            wakeup,
            changes: Vec::new(),
            session: None,
            follow: Follow::default(),
            told: Default::default(),
            healthy: false,
            first_pass: true,
        }
    }

    async fn attend(&mut self, object: &InfraCluster, cluster: &str) -> Result<Next> {
        let switches = [TENANT_SERVICES, REPAIR_PROVIDER_ID]
            .map(|key| switch(&object.meta, key).map_err(|problem| format!("{key}: {problem}")));
        let (serve, repair) = match switches {
            [Ok(serve), Ok(repair)] => (serve, repair),
            [Err(problem), _] | [_, Err(problem)] => {
                self.tell(
                    object,
                    "InvalidOption",
                    &format!("Nothing was changed, because of {problem}. Correct that."),
                )
                .await;
                return Ok(Next::OnChange);
            }
        };
        let machines = Key::new(&object.meta.namespace, cluster);
        self.changes.push(self.shared.machine_changes.subscribe(machines.clone(), &self.wakeup));
        let Some(mut session) = self.connect(object, cluster).await? else {
            return Ok(Next::OnChange);
        };
        let result = self.attend_with(&mut session.2, object, cluster, serve, repair).await;
        self.session = Some(session);
        result
    }

    async fn attend_with(
        &mut self,
        session: &mut Session,
        object: &InfraCluster,
        cluster: &str,
        serve: bool,
        repair: bool,
    ) -> Result<Next> {
        if let Err(failure) = session.nodes.started().await {
            return Ok(self.unreachable(object, session, &failure).await);
        }
        let next = if serve || repair {
            self.check_nodes(session, object, cluster, repair).await?
        } else {
            Next::OnChange
        };
        let tenant = if serve {
            Some(self.place(object, cluster).await?)
        } else {
            // The tenant's Services still have the finalizer, and their deletion must not hang.
            object
                .meta
                .has_finalizer(FINALIZER)
                .then(|| Tenant { only_retires: true, ..tenant(object, cluster) })
        };
        if session.tenant() != tenant.as_ref() {
            session.stop_serving().await;
            if let Some(tenant) = tenant {
                let existing = self
                    .shared
                    .context
                    .client
                    .list(tenant.list())
                    .await?
                    .into_iter()
                    .map(|balancer| balancer.service_name)
                    .collect();
                session.serve(&self.shared, tenant, object.meta.clone(), existing);
            }
        }
        if let Some(services) = session.services()
            && let Err(failure) = services.started().await
        {
            return Ok(self.unreachable(object, session, &failure).await);
        }
        self.healthy = true;
        Ok(next)
    }

    fn is_news(&mut self, message: &str) -> bool {
        self.told.1.insert(message.to_owned()) && !self.told.0.contains(message)
    }

    /// Puts a warning on the KubevirtCluster unless the last pass did, and says whether it did.
    async fn tell(&mut self, object: &InfraCluster, reason: &str, message: &str) -> bool {
        let news = self.is_news(message);
        if news {
            emit(
                &self.shared.context.api,
                Subject(KUBEVIRT.kind, &object.meta),
                true,
                reason,
                message,
            )
            .await;
        }
        news
    }

    async fn write(&self, object: &InfraCluster, patch: Value) -> Result<()> {
        let path = KUBEVIRT.kind.one(&object.meta.namespace, &object.meta.name);
        self.shared.objects.wrote(
            &self.shared.context.api.patch(&path, &object.meta, patch, Mode::Store).await?.object,
        );
        Ok(())
    }
}
