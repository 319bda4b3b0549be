//! The connection to one tenant cluster, and the tasks of its Services.

use std::{
    collections::HashSet,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Shared,
    balancer::BalancerWorker,
    mapping::{Tenant, infra_name},
    objects::{Node, Service, Slice},
    sweep::sweep,
};
use crate::{
    k8s::{Api, Key, Kind, Meta, Signals, Source},
    reconcile::{Store, Tasks, Turns, changes},
};

/// A tenant's share of the work, whatever it asks for.
const PARALLEL_PASSES: usize = 4;

/// Runs until it is dropped or stopped.
pub struct Session {
    pub api: Api,
    pub nodes: Arc<Store<Node>>,
    /// Wakes the Services that have or lose a worker.
    node_changes: Signals,
    serving: Option<(Arc<Serving>, AbortOnDropHandle<()>)>,
}

/// What the tasks of one tenant's Services share.
pub struct Serving {
    pub shared: Arc<Shared>,
    pub tenant: Tenant,
    /// The KubevirtCluster, for Events.
    pub cluster: Meta,
    pub api: Api,
    pub services: Store<Service>,
    pub nodes: Arc<Store<Node>>,
    pub node_changes: Signals,
    pub slice_changes: Signals,
    pub turns: Arc<Turns>,
    /// The names of the infra Services that count against `--max-services`.
    pub admitted: Mutex<HashSet<String>>,
    /// Rung when an infra Service may have lost its tenant's Service.
    pub orphaned: Notify,
    /// Held for reading during each pass. It is true once no pass may start.
    pub stopped: RwLock<bool>,
    pub tasks: Arc<Tasks>,
    slices: OnceLock<Store<Slice>>,
}

impl Session {
    /// `wakeup` rings when something about a Node changes.
    pub fn new(api: Api, wakeup: Arc<Notify>) -> Self {
        let node_changes = Signals::default();
        let signals = node_changes.clone();
        let nodes =
            Store::start(&api, Source::new(Kind::NODE, ""), move |old: Option<&Node>, new| {
                if old.map(|node| &node.facts) != new.map(|node| &node.facts) {
                    wakeup.notify_one();
                    signals.wake(&Key::default());
                }
            });
        Self { api, nodes: Arc::new(nodes), node_changes, serving: None }
    }

    pub fn tenant(&self) -> Option<&Tenant> {
        self.serving.as_ref().map(|(serving, _)| &serving.tenant)
    }

    pub fn services(&self) -> Option<&Store<Service>> {
        self.serving.as_ref().map(|(serving, _)| &serving.services)
    }

    /// `existing` are the names of the tenant's infra Services.
    pub fn serve(
        &mut self,
        shared: &Arc<Shared>,
        tenant: Tenant,
        cluster: Meta,
        existing: HashSet<String>,
    ) {
        let (observer, mut changed) = changes();
        let serving = Arc::new(Serving {
            shared: shared.clone(),
            tenant,
            cluster,
            api: self.api.clone(),
            services: Store::start(&self.api, Source::new(Kind::SERVICE, ""), observer),
            nodes: self.nodes.clone(),
            node_changes: self.node_changes.clone(),
            slice_changes: Signals::default(),
            turns: Turns::new(PARALLEL_PASSES),
            admitted: Mutex::new(existing),
            orphaned: Notify::new(),
            stopped: RwLock::default(),
            tasks: Arc::default(),
            slices: OnceLock::new(),
        });
        let running = serving.clone();
        let task = tokio::spawn(async move {
            let dispatch = async {
                while let Some(key) = changed.recv().await {
                    running.tasks.wake(key, |key, wakeup| {
                        BalancerWorker::new(running.clone(), key.clone(), wakeup)
                    });
                }
            };
            tokio::join!(dispatch, sweep(&running));
        });
        self.serving = Some((serving, AbortOnDropHandle::new(task)));
    }

    /// Waits for the passes under way, so that no Ensure follows the caller's next step.
    pub async fn stop_serving(&mut self) {
        if let Some((serving, _)) = &self.serving {
            *serving.stopped.write().await = true;
            serving.tasks.clear();
        }
        self.serving = None;
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // The tasks hold what holds them.
        self.serving.as_ref().inspect(|(serving, _)| serving.tasks.clear());
    }
}

impl Serving {
    /// Started for the first Service with Local policy: other tenants never pay for it.
    pub fn slices(&self) -> &Store<Slice> {
        self.slices.get_or_init(|| {
            let signals = self.slice_changes.clone();
            Store::start(
                &self.api,
                Source::new(Kind::SLICE, ""),
                move |old: Option<&Slice>, new| {
                    if old.map(|slice| &slice.ready_nodes) != new.map(|slice| &slice.ready_nodes) {
                        new.or(old).inspect(|slice| signals.wake(&slice.service));
                    }
                },
            )
        })
    }

    /// Whether the infra Service `name` is within the tenant's cap.
    pub fn admit(&self, name: &str) -> bool {
        let mut admitted = self.admitted.lock();
        admitted.contains(name)
            || (admitted.len() < self.shared.rules.max_services && admitted.insert(name.to_owned()))
    }

    /// Frees the place of a deleted infra Service for one that was refused.
    pub fn release(&self, name: &str) {
        let mut admitted = self.admitted.lock();
        if admitted.len() >= self.shared.rules.max_services && admitted.contains(name) {
            self.tasks.nudge_all();
        }
        admitted.remove(name);
    }

    /// The infra Services that a Service of the tenant still accounts for.
    pub fn accounted_for(&self) -> HashSet<String> {
        let services = self.services.under(&Key::default());
        let cared_for = services.iter().filter(|service| {
            self.shared.rules.serves(service)
                || service.meta.has_finalizer(super::objects::FINALIZER)
        });
        cared_for.map(|service| infra_name(service)).collect()
    }
}
