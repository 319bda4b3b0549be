//! `infralb tenant-controller`: LoadBalancer Services inside tenant clusters, and node identity.
//!
//! `mapping`, `privacy` and `identity` decide. `worker` runs a KubevirtCluster's `session`,
//! which runs one `balancer` for each of the tenant's Services.

mod balancer;
mod identity;
mod mapping;
mod objects;
mod privacy;
mod session;
mod sweep;
mod worker;

use std::sync::Arc;

use self::{
    objects::{KUBEVIRT_MACHINE, MACHINES, Machine},
    worker::TenantWorker,
};
use crate::{
    controller::{InfraCluster, KUBEVIRT},
    k8s::{Secrets, Signals},
    reconcile::{Catalog, Context, Store, Tasks, Turns, changes, clusters::Clusters},
};

/// What a tenant may ask for.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Tenants")]
pub struct Rules {
    /// Also serve the Services of this loadBalancerClass
    #[arg(long, env = "INFRALB_CLASS")]
    class: Option<String>,
    /// An annotation that crosses to the infra Service; `*` is a wildcard; may be repeated
    #[arg(long, env = "INFRALB_PASS_ANNOTATION", value_name = "KEY", value_delimiter = ',')]
    pass_annotation: Vec<String>,
    /// Let tenants ask for an address with loadBalancerIP
    #[arg(long, env = "INFRALB_PASS_LOAD_BALANCER_IP", value_parser = clap::builder::BoolishValueParser::new())]
    pass_load_balancer_ip: bool,
    /// Load balancers for each tenant cluster
    #[arg(long, env = "INFRALB_MAX_SERVICES", value_name = "COUNT", default_value_t = 100)]
    max_services: usize,
    /// How long a new Node may keep the `uninitialized` taint before it is reported
    #[arg(long, env = "INFRALB_NODE_GRACE", value_name = "DURATION", default_value = "2m", value_parser = crate::model::flag::period)]
    node_grace: std::time::Duration,
}

/// What all tenants' workers share.
struct Shared {
    context: Context,
    rules: Rules,
    objects: Store<InfraCluster>,
    clusters: Clusters,
    secrets: Secrets,
    machines: Store<Machine>,
    kubevirt_machines: Store<Machine>,
    /// Keyed by the namespace and the Cluster's name.
    machine_changes: Signals,
    turns: Arc<Turns>,
}

pub async fn run(context: Context, rules: Rules) {
    let (catalog, machine_changes) = (Catalog::new(&context.api), Signals::default());
    let machines = |versions: &[_]| {
        let signals = machine_changes.clone();
        catalog.store(versions, &context.namespace, move |old: Option<&Machine>, new| {
            new.or(old).inspect(|machine| signals.wake(&machine.cluster()));
        })
    };
    let (observer, mut changed) = changes();
    let shared = Arc::new(Shared {
        objects: catalog.store(&[KUBEVIRT.kind], &context.namespace, observer),
        clusters: Clusters::start(&catalog, &context.namespace),
        secrets: Secrets::new(&context.api),
        machines: machines(&MACHINES),
        kubevirt_machines: machines(&[KUBEVIRT_MACHINE]),
        machine_changes: machine_changes.clone(),
        turns: Turns::new(16),
        context: context.clone(),
        rules,
    });
    let tasks = Arc::new(Tasks::default());
    while let Some(key) = changed.recv().await {
        tasks.wake(key, |key, wakeup| {
            TenantWorker::new(shared.clone(), key.clone(), wakeup.clone())
        });
    }
}
