//! The task of a tenant's Nodes: it follows the VMs through the server, and patches.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{
    FutureExt, StreamExt,
    stream::{BoxStream, SelectAll},
};
use serde_json::json;
use tokio::{sync::Notify, time::Instant};

use super::TenantSession;
use crate::{
    api::{status::CallError, v1},
    capi::KUBEVIRT,
    k8s::{Key, Meta, Signals, Subscription},
    model::hash,
    reconcile::{Context, Error, Handle, Next, Objects, Store, Worker, Writer, record_event},
    report::{Event, ReportReason},
    streak::Streak,
    tenant::{
        initialize::{Fleet, Plan},
        objects::{CAUSE, Machine, Node, NodeAddress},
        vms::Vms,
    },
};

/// A VM's address can come a moment after its Node, which is not worth a warning.
const CAUSE_GRACE: Duration = Duration::from_secs(2);
const PARALLEL_NODES: usize = 4;

type Reading = Result<v1::WatchInstancesResponse, CallError>;

/// What the task starts from.
pub struct NodeSetup {
    pub context: Context,
    /// The KubevirtCluster, for Events.
    pub cluster: Meta,
    /// One for each namespace that can have a VM.
    pub requests: Vec<v1::WatchInstancesRequest>,
    /// The KubevirtMachines of all clusters, and the key of this one's.
    pub machines: Arc<Store<Machine>>,
    pub machines_key: Key,
    pub machine_changes: Signals,
}

pub struct NodeWorker {
    setup: NodeSetup,
    nodes: Arc<Objects<Node>>,
    /// The store tells nobody of this task's own writes, and Services' backends depend on them.
    node_changes: Signals,
    _changes: [Subscription; 2],
    updates: SelectAll<BoxStream<'static, (usize, Reading)>>,
    /// The latest for each request.
    readings: Vec<Option<Reading>>,
    /// By the Node's UID.
    memories: HashMap<String, Memory>,
    /// A hash of the reason that the operator was last told.
    reported: Option<u64>,
}

#[derive(Clone, Copy, Default)]
struct Memory {
    waiting_since: Option<Instant>,
    /// A hash of the last addresses. A kubelet without `cloud-provider=external` puts its own back.
    written: Option<(u64, Streak)>,
}

impl NodeWorker {
    pub fn new(session: &TenantSession, setup: NodeSetup, wakeup: &Arc<Notify>) -> Self {
        let updates = setup.requests.iter().enumerate().map(|(index, request)| {
            let readings = setup.context.client.follow_instances(request.clone());
            readings.map(move |reading| (index, reading)).boxed()
        });
        Self {
            nodes: session.nodes.clone(),
            node_changes: session.node_changes.clone(),
            _changes: [
                session.cloud_changes.subscribe(Key::default(), wakeup),
                setup.machine_changes.subscribe(setup.machines_key.clone(), wakeup),
            ],
            updates: updates.collect(),
            readings: vec![None; setup.requests.len()],
            memories: HashMap::new(),
            reported: None,
            setup,
        }
    }

    /// What the operator is to know of the VMs. An outage counts only while it holds a Node up.
    fn problem(&self, is_waiting: bool) -> Option<Event> {
        self.readings.iter().flatten().find_map(|reading| match reading {
            Err(error) if is_waiting || !error.is_outage() => {
                Some(Event::of_error(error).with_message(&format!("Tenant Nodes: {error}")))
            }
            Err(_) => None,
            Ok(reply) => Event::of_findings(&reply.findings),
        })
    }
}

impl Worker for NodeWorker {
    fn kind(&self) -> &'static str {
        "Node"
    }

    async fn changed(&mut self) {
        if let Some((index, reading)) = self.updates.next().await {
            self.readings[index] = Some(reading);
        }
    }

    async fn reconcile(&mut self) -> Result<Next, Error> {
        while let Some((index, reading)) = self.updates.next().now_or_never().flatten() {
            self.readings[index] = Some(reading);
        }
        if self.readings.iter().all(Option::is_none) {
            return Ok(Next::OnChange);
        }
        self.nodes.store.started().await.map_err(Error::Tenant)?;
        let machines = self.setup.machines.under(&self.setup.machines_key);
        let replies: Vec<_> = self.readings.iter().flatten().flatten().collect();
        let fleet = Fleet {
            instances: replies.iter().flat_map(|reply| &reply.instances).collect(),
            is_complete: replies.len() == self.readings.len(),
            machines: &machines,
            vms: Vms::new(&machines),
        };
        let mut passes = Vec::new();
        for node in self.nodes.store.under(&Key::default()) {
            let memory = self.memories.get(&node.meta.uid).copied().unwrap_or_default();
            let plan = fleet.plan(&node);
            if plan != Plan::default() || memory.written.is_some() {
                passes.push(Box::pin(pass(&self.nodes, &self.node_changes, node, plan, memory)));
            }
        }
        let passes: Vec<_> =
            futures::stream::iter(passes).buffer_unordered(PARALLEL_NODES).collect().await;

        self.memories.clear();
        let mut next = Ok(Next::OnChange);
        for (uid, memory, result) in passes {
            self.memories.insert(uid, memory);
            next = next.and_then(|next| result.map(|delay| next.within(delay)));
        }
        let is_overdue = |since: Instant| since.elapsed() >= CAUSE_GRACE;
        let is_waiting =
            self.memories.values().any(|memory| memory.waiting_since.is_some_and(is_overdue));
        let problem = self.problem(is_waiting);
        let reason = problem.as_ref().map(|event| hash(&event.reason));
        if std::mem::replace(&mut self.reported, reason) != reason
            && let Some(event) = problem
        {
            record_event(&self.setup.context.api, KUBEVIRT.kind, &self.setup.cluster, &event).await;
        }
        next
    }
}

/// Returns the Node's UID and memory, and the delay after which to look again.
async fn pass(
    objects: &Objects<Node>,
    node_changes: &Signals,
    node: Arc<Node>,
    plan: Plan,
    mut memory: Memory,
) -> (String, Memory, Result<Option<Duration>, Error>) {
    let handle = &mut Handle { objects, object: node.clone(), writer: &mut Writer::default() };
    let result = write(handle, plan, &mut memory).await;
    if node.facts.provider_id != handle.object.facts.provider_id {
        node_changes.wake(&Key::default());
    }
    (node.meta.uid.clone(), memory, result)
}

async fn write(
    handle: &mut Handle<'_, Node>,
    plan: Plan,
    memory: &mut Memory,
) -> Result<Option<Duration>, Error> {
    let now = Instant::now();
    memory.written.take_if(|(_, streak)| streak.left(now).is_none());
    memory.waiting_since = plan.cause.as_ref().map(|_| memory.waiting_since.unwrap_or(now));
    if let Some((cause, since)) = plan.cause.zip(memory.waiting_since) {
        let left = (since + CAUSE_GRACE).checked_duration_since(now);
        if left.is_none() && handle.object.cloud.cause.as_deref() != Some(&cause) {
            handle.patch(json!({"metadata": {"annotations": {CAUSE: cause}}})).await?;
            handle.record([Event::warning(ReportReason::NodeUninitialized, &cause)]).await;
        }
        return Ok(left);
    }
    if let Some(addresses) = plan.addresses {
        if let Some(left) = memory.backoff(&addresses, now) {
            return Ok(Some(left));
        }
        handle.patch_status(Some(json!({"status": {"addresses": addresses}}))).await?;
        memory.written.iter_mut().for_each(|(_, streak)| streak.wrote(now));
    }
    let had_cause = handle.object.cloud.cause.is_some();
    handle.patch(plan.patch).await?;
    if had_cause && handle.object.cloud.cause.is_none() {
        let message = "The Node no longer waits for its cloud provider.";
        handle.record([Event::normal(ReportReason::NodeInitialized, message)]).await;
    }
    Ok(None)
}

impl Memory {
    /// How long a write of `addresses` has to wait because another writer keeps undoing it.
    fn backoff(&mut self, addresses: &[NodeAddress], now: Instant) -> Option<Duration> {
        let wanted = hash(&addresses);
        self.written.take_if(|(written, _)| *written != wanted);
        let (_, streak) = self.written.get_or_insert((wanted, Streak::new(now)));
        streak.due().checked_duration_since(now).filter(|left| !left.is_zero())
    }
}
