//! `infralb tenant-controller`: the LoadBalancer Services and the Nodes of tenant clusters.
//!
//! `worker` has one task for each KubevirtCluster. Each keeps a `session` with the tenant, which
//! has one task for each of its Services and one for its Nodes. Both update the `owner_placement`. The other modules
//! decide, and do no I/O.

mod backends;
mod balancer;
mod budget;
mod contest;
mod held_back;
mod identity;
mod initialize;
mod mapping;
mod objects;
mod owner_placement;
mod placement;
pub mod preview;
mod privacy;
mod remade;
mod rules;
mod session;
mod vms;
mod web;
mod worker;

use std::sync::Arc;

pub use self::{
    balancer::CONDITION,
    mapping::{infra_name, shows_address_of},
    objects::{KUBEVIRT_MACHINE, Machine, Node, Service, UPSTREAM_FINALIZER},
    rules::Rules,
};
use self::{
    objects::MACHINES,
    worker::{Management, TenantWorker},
};
use crate::{
    capi::KUBEVIRT,
    k8s::{Secrets, Signals},
    reconcile::{Catalog, Clusters, Context, Objects, Queues, Tasks, changes},
};

/// The name of the Lease.
pub const NAME: &str = "infralb-tenant-controller";

const PARALLEL_PASSES: usize = 16;
/// For the Services of all tenants together. More would only overload the infra cluster.
const PARALLEL_SERVICES: usize = 32;

pub async fn run(context: Context, rules: Rules) {
    let catalog = Catalog::new(&context);
    let machine_changes = Signals::default();
    let machines = |versions: &[_]| {
        let signals = machine_changes.clone();
        catalog.store(versions, move |old: Option<&Machine>, new: Option<&Machine>| {
            if old.map(|old| &old.facts) != new.map(|new| &new.facts)
                && let Some(machine) = new.or(old)
            {
                signals.wake(&machine.cluster());
            }
        })
    };
    let (observer, mut changed) = changes();
    let store = catalog.store(&[KUBEVIRT.kind], observer);
    let management = Arc::new(Management {
        objects: Arc::new(Objects {
            api: context.api.clone(),
            kind: KUBEVIRT.kind,
            store,
            is_tenants: false,
        }),
        clusters: Clusters::start(&catalog),
        secrets: Secrets::new(&context.api),
        machines: machines(&MACHINES),
        kubevirt_machines: Arc::new(machines(&[KUBEVIRT_MACHINE])),
        machine_changes: machine_changes.clone(),
        context: context.clone(),
        rules: Arc::new(rules),
        service_queues: Queues::new(PARALLEL_SERVICES),
    });
    let tasks = Tasks::new(Queues::new(PARALLEL_PASSES), context.resync);
    let dispatch = async {
        while let Some(key) = changed.recv().await {
            tasks.wake(key, |key, wakeup| {
                TenantWorker::new(management.clone(), key.clone(), wakeup.clone())
            });
        }
    };
    let stop_unused_watches = async {
        loop {
            tokio::time::sleep(context.resync).await;
            management.secrets.sweep();
        }
    };
    tokio::select! {
        () = dispatch => {}
        () = stop_unused_watches => {}
    }
}
