//! The connection to one tenant cluster, and the tasks of its Services and its Nodes.

mod admission;
mod nodes;
mod service;
mod sweep;

use std::{
    collections::BTreeSet,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock, mpsc::UnboundedReceiver};
use tokio_util::task::AbortOnDropHandle;

pub use self::nodes::NodeSetup;
use self::{nodes::NodeWorker, service::ServiceWorker};
use super::{
    Rules,
    budget::{EventBudget, MAX_BYTES},
    mapping::Tenant,
    objects::{Machine, Node, Service, Slice},
    owner_placement::OwnerPlacement,
    remade::Predecessors,
};
use crate::{
    api::v1,
    k8s::{Api, Key, Kind, Meta, Signals, Source},
    reconcile::{Context, Objects, Queues, Store, Tasks, changes, while_leading},
};

/// The limit on concurrent passes for one tenant, however many Services it has.
const PARALLEL_PASSES: usize = 4;

/// Runs until it is dropped or stopped.
pub struct TenantSession {
    pub api: Api,
    pub nodes: Arc<Objects<Node>>,
    /// Wakes every Service, since any Node can be its backend.
    node_changes: Signals,
    /// Wakes the task of the Nodes.
    cloud_changes: Signals,
    /// Wakes the KubevirtCluster's task.
    wakeup: Arc<Notify>,
    /// The task of the Nodes, with the requests that it was started for.
    initializing: Option<(Vec<v1::WatchInstancesRequest>, Arc<Tasks>)>,
    serving: Option<(Arc<Serving>, AbortOnDropHandle<()>)>,
}

/// What the tasks of one tenant's Services share.
pub struct Serving {
    context: Context,
    rules: Arc<Rules>,
    pub tenant: Tenant,
    /// The KubevirtCluster, for Events.
    cluster: Meta,
    pub services: Objects<Service>,
    nodes: Arc<Objects<Node>>,
    node_changes: Signals,
    machines: Arc<Store<Machine>>,
    machine_changes: Signals,
    slices: OnceLock<Store<Slice>>,
    slice_changes: Signals,
    /// The infra Services that count against `--max-services`.
    admitted: Mutex<BTreeSet<String>>,
    has_admitted: AtomicBool,
    /// Set while a load balancer that was missing at startup may not have been recreated yet.
    is_restoring: AtomicBool,
    /// Serializes the Ensures of Services that may share an address, so that the server checks each
    /// against the ones before it.
    sharing: tokio::sync::Mutex<()>,
    predecessors: Mutex<Predecessors>,
    events: Arc<EventBudget>,
    /// Set once the tenant's Services take more than [`MAX_BYTES`]. No task is woken after that.
    is_too_large: AtomicBool,
    /// Wakes the KubevirtCluster's task.
    cluster_wakeup: Arc<Notify>,
    /// Notified when an infra Service may no longer have a matching tenant Service.
    sweep_wakeup: Notify,
    placement: Arc<OwnerPlacement>,
    /// Held for reading during each pass. It is true once no pass may start.
    stopped: RwLock<bool>,
    tasks: Arc<Tasks>,
}

impl TenantSession {
    /// `wakeup` is notified when something about a Node changes.
    pub fn new(api: Api, wakeup: Arc<Notify>) -> Self {
        let node_changes = Signals::default();
        let signals = node_changes.clone();
        let cloud_changes = Signals::default();
        let cloud_signals = cloud_changes.clone();
        let woken = wakeup.clone();
        let store = Store::start(
            &api,
            Source::new(Kind::NODE, ""),
            move |old: Option<&Node>, new: Option<&Node>| {
                let is_new = old.map(|node| &node.facts) != new.map(|node| &node.facts);
                if is_new {
                    woken.notify_one();
                    signals.wake(&Key::default());
                }
                if is_new || old.map(|node| &node.cloud) != new.map(|node| &node.cloud) {
                    cloud_signals.wake(&Key::default());
                }
            },
        );
        let nodes =
            Arc::new(Objects { api: api.clone(), kind: Kind::NODE, store, is_tenants: true });
        Self { api, nodes, node_changes, cloud_changes, wakeup, initializing: None, serving: None }
    }

    /// Keeps the task of the Nodes running for `setup`, or stops it.
    pub fn initialize_nodes(&mut self, setup: Option<NodeSetup>) {
        let requests = setup.as_ref().map(|setup| &setup.requests);
        if self.initializing.as_ref().map(|(running, _)| running) == requests {
            return;
        }
        self.initializing = setup.map(|setup| {
            let tasks = Tasks::new(Queues::new(1), setup.context.resync);
            let requests = setup.requests.clone();
            tasks.wake(setup.cluster.key(), |_, wakeup| NodeWorker::new(self, setup, wakeup));
            (requests, tasks)
        });
    }

    pub fn serving(&self) -> Option<&Serving> {
        self.serving.as_ref().map(|(serving, _)| &**serving)
    }

    /// Starts the tasks of the tenant's Services.
    pub fn serve(&mut self, start: Start) {
        let (observer, changed) = changes();
        let store = Store::start(&self.api, Source::new(Kind::SERVICE, ""), observer);
        let admitted = start.existing.into_iter().map(|balancer| balancer.service_name);
        let serving = Arc::new(Serving {
            tasks: Tasks::new(start.queues.share(PARALLEL_PASSES), start.context.resync),
            admitted: Mutex::new(admitted.collect()),
            context: start.context,
            rules: start.rules,
            tenant: start.tenant,
            cluster: start.cluster,
            services: Objects {
                api: self.api.clone(),
                kind: Kind::SERVICE,
                store,
                is_tenants: true,
            },
            nodes: self.nodes.clone(),
            node_changes: self.node_changes.clone(),
            machines: start.machines,
            machine_changes: start.machine_changes,
            events: start.events,
            is_too_large: AtomicBool::new(false),
            has_admitted: AtomicBool::new(false),
            is_restoring: AtomicBool::new(false),
            sharing: tokio::sync::Mutex::default(),
            predecessors: Mutex::default(),
            slices: OnceLock::new(),
            slice_changes: Signals::default(),
            cluster_wakeup: self.wakeup.clone(),
            sweep_wakeup: Notify::new(),
            placement: start.placement,
            stopped: RwLock::default(),
        });
        let running = serving.clone();
        let task = tokio::spawn(while_leading(async move {
            tokio::join!(running.dispatch(changed), sweep::sweep(&running));
        }));
        self.serving = Some((serving, AbortOnDropHandle::new(task)));
    }

    /// Waits for the passes under way, so that no Ensure follows the caller's next step.
    pub async fn stop_serving(&mut self) {
        if let Some(serving) = self.serving() {
            *serving.stopped.write().await = true;
            serving.tasks.clear();
        }
        self.serving = None;
    }
}

/// What serving a tenant starts from.
pub struct Start {
    pub context: Context,
    pub rules: Arc<Rules>,
    pub tenant: Tenant,
    pub cluster: Meta,
    /// The tenant's load balancers.
    pub existing: Vec<v1::LoadBalancer>,
    pub placement: Arc<OwnerPlacement>,
    /// The KubevirtMachines of all clusters.
    pub machines: Arc<Store<Machine>>,
    pub machine_changes: Signals,
    pub events: Arc<EventBudget>,
    /// Those of all tenants' Services.
    pub queues: Arc<Queues>,
}

impl Drop for TenantSession {
    fn drop(&mut self) {
        if let Some(serving) = self.serving() {
            // Breaks the `Arc` cycle between `Serving` and its tasks, and aborts their calls in flight.
            serving.tasks.clear();
        }
    }
}

impl Serving {
    /// Enqueues each Service that changes, until the Services exceed the tenant's memory budget.
    async fn dispatch(self: &Arc<Self>, mut changed: UnboundedReceiver<Key>) {
        let mut keys = Vec::new();
        while changed.recv_many(&mut keys, usize::MAX).await > 0 {
            let services = self.services.store.under(&Key::default());
            if services.iter().map(|service| service.bytes).sum::<usize>() > MAX_BYTES {
                self.is_too_large.store(true, Relaxed);
                return self.cluster_wakeup.notify_one();
            }
            for key in keys.drain(..) {
                self.tasks
                    .wake(key, |key, wakeup| ServiceWorker::new(self.clone(), key.clone(), wakeup));
            }
        }
    }

    pub fn is_too_large(&self) -> bool {
        self.is_too_large.load(Relaxed)
    }

    /// The key of the cluster's machines.
    fn cluster_key(&self) -> Key {
        Key::new(&self.cluster.namespace, &self.tenant.cluster)
    }

    /// Started lazily, so that only tenants with a Local policy Service have an EndpointSlice watch.
    fn slices(&self) -> &Store<Slice> {
        self.slices.get_or_init(|| {
            let signals = self.slice_changes.clone();
            Store::start(
                &self.services.api,
                Source::new(Kind::SLICE, ""),
                move |old: Option<&Slice>, new: Option<&Slice>| {
                    if old.map(|slice| &slice.hosts) != new.map(|slice| &slice.hosts)
                        && let Some(slice) = new.or(old)
                    {
                        signals.wake(&slice.service);
                    }
                },
            )
        })
    }
}
