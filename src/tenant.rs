//! `infralb tenant-controller`: LoadBalancer Services inside tenant clusters, and node identity.
//!
//! `worker` has one task for each KubevirtCluster. That keeps a `session` with the tenant, which
//! has one task for each of its Services. The other modules decide, and do no I/O.

mod backends;
mod balancer;
mod budget;
mod contest;
mod held_back;
mod identity;
mod mapping;
mod objects;
mod placement;
mod privacy;
mod rules;
mod session;
mod unsettled;
mod vms;
mod worker;

use std::sync::Arc;

pub use self::rules::Rules;
use self::{
    objects::{KUBEVIRT_MACHINE, MACHINES, Machine},
    worker::{Management, TenantWorker},
};
use crate::{
    capi::KUBEVIRT,
    k8s::{Secrets, Signals},
    reconcile::{Catalog, Clusters, Context, Limiter, Objects, Progress, Tasks, changes},
};

const PARALLEL_PASSES: usize = 16;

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
        objects: Objects {
            api: context.api.clone(),
            kind: KUBEVIRT.kind,
            store,
            is_tenants: false,
        },
        clusters: Clusters::start(&catalog),
        secrets: Secrets::new(&context.api),
        machines: machines(&MACHINES),
        kubevirt_machines: Arc::new(machines(&[KUBEVIRT_MACHINE])),
        machine_changes: machine_changes.clone(),
        context: context.clone(),
        rules: Arc::new(rules),
        service_progress: Progress::default(),
    });
    let tasks = Tasks::new(Limiter::new(PARALLEL_PASSES, Progress::default()), context.resync);
    while let Some(key) = changed.recv().await {
        tasks.wake(key, |key, wakeup| {
            TenantWorker::new(management.clone(), key.clone(), wakeup.clone())
        });
    }
}
