//! The task of one KubevirtCluster: it keeps the session with the tenant, and cleans up after it.

mod connection;
mod finalize;
mod hand_back;
mod nodes;
mod place;
mod serve;

use std::{collections::HashSet, sync::Arc, time::Duration};

use tokio::{sync::Notify, time::Instant};

use self::connection::TenantConnection;
use super::{
    Rules, budget::EventBudget, mapping::Tenant, objects::Machine, owner_placement::OwnerPlacement,
};
use crate::{
    capi::{
        InfraCluster, KUBEVIRT, TenantPlacement, cluster_name, is_paused,
        options::{TENANT_SWITCHES, invalid_tenant_options, switch},
        tenants::FINALIZER,
    },
    k8s::{Failure, Key, Secrets, Signals, Subscription},
    model::hash,
    reconcile::{
        Clusters, Context, Error, Handle, Next, Objects, Queues, Store, Worker, Writer,
        record_event,
    },
    report::{Event, ReportReason},
};

/// What all tenants' workers know of the management cluster.
pub struct Management {
    pub context: Context,
    pub rules: Arc<Rules>,
    pub objects: Arc<Objects<InfraCluster>>,
    pub clusters: Clusters,
    pub secrets: Secrets,
    pub machines: Store<Machine>,
    pub kubevirt_machines: Arc<Store<Machine>>,
    /// Keyed by the namespace and the Cluster's name.
    pub machine_changes: Signals,
    /// For the Services of all tenants.
    pub service_queues: Arc<Queues>,
}

pub struct TenantWorker {
    management: Arc<Management>,
    key: Key,
    wakeup: Arc<Notify>,
    subscriptions: Vec<Subscription>,
    connection: Option<TenantConnection>,
    placement: Arc<OwnerPlacement>,
    /// Whether the load balancers have been claimed since the start, or since a pause.
    has_claimed: bool,
    writer: Writer,
    warnings: Warnings,
    /// For the Events about the tenant's Services and Nodes.
    events: Arc<EventBudget>,
    /// A hash of the placement and the machines' locations when the two were last compared.
    placed: Option<u64>,
    /// Until when the tenant is not served, after it has gone over its budget.
    paused_until: Option<Instant>,
    /// Set while load balancers are being released, so that nothing takes them back.
    is_handing_back: bool,
    /// Whether the last pass ended with the tenant's API in working order.
    healthy: bool,
}

/// Deduplicates warning Events: a problem is reported once, and again only if it clears and recurs.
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
            Some(connection) if self.healthy => drop(connection.session.nodes.store.broken().await),
            _ => std::future::pending().await,
        }
    }

    async fn reconcile(&mut self) -> Result<Next, Error> {
        let Management { objects, clusters, .. } = &*self.management.clone();
        let Some(object) = objects.get(&self.key).await? else { return Ok(Next::Forget) };
        let meta = &object.meta;
        let is_annotated = TENANT_SWITCHES.iter().any(|key| switch(meta, key) != Ok(false));
        if !meta.has_finalizer(FINALIZER) && (!is_annotated || meta.is_deleting()) {
            return Ok(Next::Forget);
        }
        // Keeps the old subscriptions until the new ones exist, so that no change is missed.
        let _earlier = std::mem::take(&mut self.subscriptions);
        self.subscriptions.extend(clusters.subscribe(meta, &self.wakeup));
        self.healthy = false;
        let cluster = clusters.owner_of(meta).await?;
        let is_active = !is_paused(meta, cluster.as_deref());
        let mut result = match cluster_name(meta) {
            _ if is_active && meta.is_deleting() => finalize::finalize(self, &object).await,
            Some(name) if is_active && cluster.is_some() => {
                self.is_handing_back &= hand_back::is_due(meta);
                let result = self.reconcile_tenant(&object, name).await;
                if hand_back::is_due(meta) {
                    Box::pin(hand_back::hand_back(self, &object, name, result)).await
                } else {
                    result
                }
            }
            _ => {
                self.connection = None;
                self.has_claimed = false;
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
            self.writer = Writer::default();
        }
        result
    }
}

impl TenantWorker {
    pub fn new(management: Arc<Management>, key: Key, wakeup: Arc<Notify>) -> Self {
        Self {
            placement: Arc::new(OwnerPlacement::new(management.objects.clone(), key.clone())),
            has_claimed: false,
            writer: Writer::default(),
            management,
            key,
            wakeup,
            subscriptions: Vec::new(),
            connection: None,
            warnings: Warnings::default(),
            events: Arc::default(),
            placed: None,
            paused_until: None,
            is_handing_back: false,
            healthy: false,
        }
    }

    async fn reconcile_tenant(
        &mut self,
        object: &Arc<InfraCluster>,
        cluster: &str,
    ) -> Result<Next, Error> {
        for message in invalid_tenant_options(&object.meta).collect::<Vec<_>>() {
            self.warn(object, Event::warning(ReportReason::InvalidOption, &message)).await;
        }
        let machines = Key::new(&object.meta.namespace, cluster);
        self.subscriptions.push(self.management.machine_changes.subscribe(machines, &self.wakeup));
        self.subscriptions
            .push(self.management.clusters.subscribe_to_namesakes(cluster, &self.wakeup));
        // Claims first, since after `clusterctl move` the tenant's API server may take a while to answer.
        let claimed = self.claim(object, cluster).await;
        let object = &self.latest(object);
        let Some(mut connection) = connection::take(self, object, cluster).await? else {
            return claimed.map(|()| Next::OnChange);
        };
        let session = &mut connection.session;
        let result = async {
            session.nodes.store.started().await.map_err(Error::Tenant)?;
            let start_due = nodes::keep_initializing(self, session, object, cluster).await;
            let nodes_due = nodes::check(self, session, object, cluster).await?;
            let serving_due = serve::keep_serving(self, session, object, cluster).await?;
            claimed?;
            self.healthy = true;
            Ok(Next::OnChange.within(start_due).within(nodes_due).within(serving_due))
        };
        let mut result = result.await;
        if let Err(Error::Tenant(failure)) = &result {
            self.warn(object, unreachable(connection.session.api.server(), failure)).await;
            result = Ok(Next::Retry(Duration::ZERO));
        }
        self.connection = Some(connection);
        result
    }

    async fn claim(&mut self, object: &InfraCluster, cluster: &str) -> Result<(), Error> {
        let recorded = TenantPlacement::of(&object.meta);
        if !self.has_claimed
            && object.meta.has_finalizer(FINALIZER)
            && !recorded.namespace.is_empty()
        {
            let tenant = Tenant::new(object, cluster, &recorded);
            self.placement.claim(&self.management.context.client, &tenant).await?;
        }
        self.has_claimed = true;
        Ok(())
    }

    /// `object` with the placement that has been stored since it was read.
    fn latest(&self, object: &Arc<InfraCluster>) -> Arc<InfraCluster> {
        let latest = self.management.objects.store.get(&self.key);
        latest.filter(|latest| latest.meta.uid == object.meta.uid).unwrap_or_else(|| object.clone())
    }

    async fn patch(
        &mut self,
        object: Arc<InfraCluster>,
        patch: serde_json::Value,
    ) -> Result<(), Error> {
        Handle { objects: &self.management.objects, object, writer: &mut self.writer }
            .patch(patch)
            .await
    }

    /// Records an Event on the KubevirtCluster unless the last pass had it too. Returns whether it did.
    async fn warn(&mut self, object: &InfraCluster, event: Event) -> bool {
        // Connection errors vary in their text, so they are deduplicated by reason alone.
        let id = if event.reason == <&str>::from(ReportReason::TenantUnreachable) {
            hash(&event.reason)
        } else {
            hash(&event)
        };
        let is_about_nodes = [ReportReason::NodeUninitialized, ReportReason::ProviderIDMismatch]
            .into_iter()
            .any(|reason| event.reason == <&str>::from(reason));
        let is_new = self.warnings.this_pass.insert(id) && !self.warnings.last_pass.contains(&id);
        let is_reported = is_new && (!is_about_nodes || self.events.take(Instant::now()));
        if is_reported {
            record_event(&self.management.context.api, KUBEVIRT.kind, &object.meta, &event).await;
        }
        is_reported
    }
}

fn unreachable(server: &str, failure: &Failure) -> Event {
    let message = format!(
        "The tenant cluster at {server} cannot be read ({failure}). Its load balancers stay as they are. This passes once its API server is up and accepts its kubeconfig Secret."
    );
    Event::warning(ReportReason::TenantUnreachable, &message)
}
