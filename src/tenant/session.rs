//! The connection to one tenant cluster, and the tasks of its Services.

mod service;
mod sweep;

use std::{
    collections::HashMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock, mpsc::UnboundedReceiver};
use tokio_util::task::AbortOnDropHandle;

use self::service::ServiceWorker;
use super::{
    Rules,
    balancer::State,
    budget::{EventBudget, MAX_BYTES},
    mapping::Tenant,
    objects::{Machine, Node, Service, Slice},
    unsettled::Unsettled,
};
use crate::{
    api::v1,
    k8s::{Api, Key, Kind, Meta, Signals, Source},
    reconcile::{Context, Limiter, Objects, Progress, Store, Tasks, changes, while_leading},
};

/// A tenant's share of the work, whatever it asks for.
const PARALLEL_PASSES: usize = 4;

/// Runs until it is dropped or stopped.
pub struct TenantSession {
    pub api: Api,
    pub nodes: Arc<Store<Node>>,
    /// Wakes every Service, since any Node can be its backend.
    node_changes: Signals,
    /// Wakes the KubevirtCluster's task.
    wakeup: Arc<Notify>,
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
    nodes: Arc<Store<Node>>,
    node_changes: Signals,
    machines: Arc<Store<Machine>>,
    machine_changes: Signals,
    slices: OnceLock<Store<Slice>>,
    slice_changes: Signals,
    /// The infra Services that count against `--max-services`, each with its state at the start.
    admitted: Mutex<HashMap<String, State>>,
    events: Arc<EventBudget>,
    /// Set once the tenant's Services take more than [`MAX_BYTES`]. No task is woken after that.
    is_too_large: AtomicBool,
    pub infra: Mutex<InfraIds>,
    /// Wakes the KubevirtCluster's task, which records a new infra ID.
    cluster_wakeup: Arc<Notify>,
    /// Notified when an infra Service may have lost its tenant's Service.
    sweep_wakeup: Notify,
    unsettled: Arc<Unsettled>,
    /// Held for reading during each pass. It is true once no pass may start.
    stopped: RwLock<bool>,
    tasks: Arc<Tasks>,
}

#[derive(Default)]
pub struct InfraIds {
    /// From the KubevirtCluster. Requests carry it.
    pub recorded: String,
    /// From a reply, where it differs.
    pub seen: Option<String>,
}

impl TenantSession {
    /// `wakeup` is notified when something about a Node changes.
    pub fn new(api: Api, wakeup: Arc<Notify>) -> Self {
        let node_changes = Signals::default();
        let signals = node_changes.clone();
        let woken = wakeup.clone();
        let nodes = Store::start(
            &api,
            Source::new(Kind::NODE, ""),
            move |old: Option<&Node>, new: Option<&Node>| {
                if old.map(|node| &node.facts) != new.map(|node| &node.facts) {
                    woken.notify_one();
                    signals.wake(&Key::default());
                }
            },
        );
        Self { api, nodes: Arc::new(nodes), node_changes, wakeup, serving: None }
    }

    pub fn serving(&self) -> Option<&Serving> {
        self.serving.as_ref().map(|(serving, _)| &**serving)
    }

    /// Starts the tasks of the tenant's Services.
    pub fn serve(&mut self, start: Start) {
        let (observer, changed) = changes();
        let store = Store::start(&self.api, Source::new(Kind::SERVICE, ""), observer);
        let admitted = start
            .existing
            .iter()
            .map(|balancer| (balancer.service_name.clone(), State::of(balancer)));
        let serving = Arc::new(Serving {
            tasks: Tasks::new(Limiter::new(PARALLEL_PASSES, start.progress), start.context.resync),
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
            slices: OnceLock::new(),
            slice_changes: Signals::default(),
            infra: Mutex::new(InfraIds { recorded: start.infra_id, seen: None }),
            cluster_wakeup: self.wakeup.clone(),
            sweep_wakeup: Notify::new(),
            unsettled: start.unsettled,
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
    pub infra_id: String,
    /// The tenant's load balancers.
    pub existing: Vec<v1::LoadBalancer>,
    pub unsettled: Arc<Unsettled>,
    /// The KubevirtMachines of all clusters.
    pub machines: Arc<Store<Machine>>,
    pub machine_changes: Signals,
    pub events: Arc<EventBudget>,
    pub progress: Progress,
}

impl Drop for TenantSession {
    fn drop(&mut self) {
        if let Some(serving) = self.serving() {
            // Breaks the Arc cycle from `Serving` to its tasks. They are cut off in mid-call.
            serving.tasks.clear();
            serving.unsettled.raise();
        }
    }
}

impl Serving {
    /// Gives each Service that changes a pass, for as long as they fit the tenant's budget.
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

    /// Started for the first Service with Local policy: other tenants never pay for it.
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

    /// Whether the infra Service `name` is within the tenant's cap.
    fn admit(&self, name: &str) -> bool {
        let mut admitted = self.admitted.lock();
        if admitted.len() < self.rules.max_services {
            admitted.entry(name.to_owned()).or_default();
        }
        admitted.contains_key(name)
    }

    /// Frees the place of a deleted infra Service for one that was refused.
    fn release(&self, name: &str) {
        let mut admitted = self.admitted.lock();
        let was_full = admitted.len() >= self.rules.max_services;
        if admitted.remove(name).is_some() && was_full {
            self.tasks.wake_all();
        }
    }
}
