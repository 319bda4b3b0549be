//! The task of one KubevirtCluster: it keeps the session with the tenant, and cleans up after it.

mod connection;
mod finalize;
mod nodes;
mod place;
mod serve;

use std::{collections::HashSet, sync::Arc, time::Duration};

use tokio::{sync::Notify, time::Instant};

use self::connection::TenantConnection;
use super::{Rules, budget::EventBudget, objects::Machine, unsettled::Unsettled};
use crate::{
    capi::{
        InfraCluster, KUBEVIRT, cluster_name, is_paused,
        options::{REPAIR_PROVIDER_ID, TENANT_SERVICES, switch},
    },
    k8s::{Failure, Key, Secrets, Signals, Subscription},
    reconcile::{
        Clusters, Context, Error, Next, Objects, Progress, Shell, Store, Worker, hash, record_event,
    },
    report::{Event, ReportReason},
};

const FINALIZER: &str = "infralb.io/tenant-services";

/// What all tenants' workers know of the management cluster.
pub struct Management {
    pub context: Context,
    pub rules: Arc<Rules>,
    pub objects: Objects<InfraCluster>,
    pub clusters: Clusters,
    pub secrets: Secrets,
    pub machines: Store<Machine>,
    pub kubevirt_machines: Arc<Store<Machine>>,
    /// Keyed by the namespace and the Cluster's name.
    pub machine_changes: Signals,
    /// For the limiters of all tenants' Services.
    pub service_progress: Progress,
}

pub struct TenantWorker {
    management: Arc<Management>,
    key: Key,
    wakeup: Arc<Notify>,
    subscriptions: Vec<Subscription>,
    connection: Option<TenantConnection>,
    shell: Shell,
    /// `None` before the first pass.
    unsettled: Option<Arc<Unsettled>>,
    warnings: Warnings,
    /// For the Events about the tenant's Services and Nodes.
    events: Arc<EventBudget>,
    /// A hash of the placement and the machines' places when the two were last compared.
    placed: Option<u64>,
    /// Until when the tenant is not served, after it has gone over its budget.
    resting_until: Option<Instant>,
    /// Whether the last pass ended with the tenant's API in working order.
    healthy: bool,
}

/// Has a problem that stands told once, and again if it goes and comes back.
#[derive(Default)]
struct Warnings {
    last_pass: HashSet<u64>,
    this_pass: HashSet<u64>,
}

impl Worker for TenantWorker {
    fn kind(&self) -> &'static str {
        "TenantCluster"
    }

    async fn changed(&mut self) {
        match &self.connection {
            Some(connection) if self.healthy => drop(connection.session.nodes.broken().await),
            _ => std::future::pending().await,
        }
    }

    async fn reconcile(&mut self) -> Result<Next, Error> {
        let Management { objects, clusters, .. } = &*self.management.clone();
        let Some(object) = objects.get(&self.key).await? else { return Ok(Next::Forget) };
        let meta = &object.meta;
        let is_annotated =
            [TENANT_SERVICES, REPAIR_PROVIDER_ID].iter().any(|key| switch(meta, key) != Ok(false));
        if !meta.has_finalizer(FINALIZER) && (!is_annotated || meta.is_deleting()) {
            return Ok(Next::Forget);
        }
        let unsettled = self.unsettled.get_or_insert_with(|| {
            let unsettled = Arc::<Unsettled>::default();
            // An earlier process may have left a create under way.
            if meta.has_finalizer(FINALIZER) {
                unsettled.raise();
            }
            unsettled
        });
        let unsettled = unsettled.clone();
        // The earlier ones stay until the new ones are made, so that no change falls in between.
        let _earlier = std::mem::take(&mut self.subscriptions);
        self.subscriptions.extend(clusters.subscribe(meta, &self.wakeup));
        self.healthy = false;
        let cluster = clusters.owner_of(meta).await?;
        let is_active = !is_paused(meta, cluster.as_deref());
        let mut result = match cluster_name(meta) {
            _ if is_active && meta.is_deleting() => {
                finalize::finalize(self, &object, &unsettled).await
            }
            Some(name) if is_active && cluster.is_some() => {
                self.attend(&object, name, &unsettled).await
            }
            _ => {
                self.connection = None;
                Ok(Next::OnChange)
            }
        };
        if let Err(Error::Call(error)) = &result {
            self.warn(
                &object,
                Event::of_error(error).with_message(&format!("Tenant Services: {error}")),
            )
            .await;
            result = Ok(Next::Retry(Duration::ZERO));
        }
        self.warnings.last_pass = std::mem::take(&mut self.warnings.this_pass);
        if result.is_ok() {
            self.shell.rest();
        }
        result
    }
}

impl TenantWorker {
    pub fn new(management: Arc<Management>, key: Key, wakeup: Arc<Notify>) -> Self {
        Self {
            shell: Shell::new(&management.context.client),
            management,
            key,
            wakeup,
            subscriptions: Vec::new(),
            connection: None,
            unsettled: None,
            warnings: Warnings::default(),
            events: Arc::default(),
            placed: None,
            resting_until: None,
            healthy: false,
        }
    }

    async fn attend(
        &mut self,
        object: &Arc<InfraCluster>,
        cluster: &str,
        unsettled: &Arc<Unsettled>,
    ) -> Result<Next, Error> {
        for key in [TENANT_SERVICES, REPAIR_PROVIDER_ID] {
            if let Err(problem) = switch(&object.meta, key) {
                let message =
                    format!("Nothing was changed, because of {key}: {problem}. Correct that.");
                self.warn(object, Event::warning(ReportReason::InvalidOption, &message)).await;
                return Ok(Next::OnChange);
            }
        }
        let machines = Key::new(&object.meta.namespace, cluster);
        self.subscriptions.push(self.management.machine_changes.subscribe(machines, &self.wakeup));
        self.subscriptions
            .push(self.management.clusters.subscribe_to_namesakes(cluster, &self.wakeup));
        let Some(mut connection) = connection::take(self, object, cluster).await? else {
            return Ok(Next::OnChange);
        };
        let session = &mut connection.session;
        let result = async {
            session.nodes.started().await.map_err(Error::Tenant)?;
            let nodes_due = nodes::check(self, session, object, cluster).await?;
            let serving_due =
                serve::keep_serving(self, session, object, cluster, unsettled).await?;
            self.healthy = true;
            Ok(nodes_due.into_iter().chain(serving_due).min().map_or(Next::OnChange, Next::After))
        };
        let mut result = result.await;
        if let Err(Error::Tenant(failure)) = &result {
            self.warn(object, unreachable(connection.session.api.server(), failure)).await;
            result = Ok(Next::Retry(Duration::ZERO));
        }
        self.connection = Some(connection);
        result
    }

    /// Puts a warning on the KubevirtCluster unless the last pass did, and says whether it did.
    async fn warn(&mut self, object: &InfraCluster, event: Event) -> bool {
        // The words of a dead connection vary.
        let id = if event.reason == <&str>::from(ReportReason::TenantUnreachable) {
            hash(&event.reason)
        } else {
            hash(&event)
        };
        let is_about_nodes = [ReportReason::NodeUninitialized, ReportReason::ProviderIDMismatch]
            .into_iter()
            .any(|reason| event.reason == <&str>::from(reason));
        let is_new = self.warnings.this_pass.insert(id) && !self.warnings.last_pass.contains(&id);
        let is_told = is_new && (!is_about_nodes || self.events.take(Instant::now()));
        if is_told {
            record_event(&self.management.context.api, KUBEVIRT.kind, &object.meta, &event).await;
        }
        is_told
    }
}

fn unreachable(server: &str, failure: &Failure) -> Event {
    let message = format!(
        "The tenant cluster at {server} cannot be read ({failure}). Its load balancers stay as they are. This passes once its API server is up and accepts its kubeconfig Secret."
    );
    Event::warning(ReportReason::TenantUnreachable, &message)
}
