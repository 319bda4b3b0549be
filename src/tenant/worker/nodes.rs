//! Keeps the task of the Nodes, and reports and repairs what `identity` finds.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::{Management, TenantWorker};
use crate::{
    capi::{
        InfraCluster,
        options::{REPAIR_PROVIDER_ID, TENANT_NODES, TENANT_SWITCHES, is_on},
    },
    k8s::{Key, Mode},
    reconcile::{Error, record_event},
    report::{Event, ReportReason},
    tenant::{
        identity,
        mapping::Tenant,
        objects::KUBEVIRT_MACHINE,
        placement,
        session::{NodeSetup, TenantSession},
    },
};

const MACHINES_RETRY: Duration = Duration::from_secs(2);

/// Returns the delay after which to requeue, if any.
pub async fn keep_initializing(
    worker: &TenantWorker,
    session: &mut TenantSession,
    object: &InfraCluster,
    cluster: &str,
) -> Option<Duration> {
    if !is_on(&object.meta, TENANT_NODES) {
        session.initialize_nodes(None);
        return None;
    }
    let Management { context, clusters, kubevirt_machines: machines, machine_changes, .. } =
        &*worker.management;
    // Without the machines, the VMs of another namespace would seem to be switched off. Their next
    // list wakes this task only if one of them has changed.
    if machines.started().await.is_err_and(|failure| !failure.is_unserved()) {
        return Some(MACHINES_RETRY);
    }
    let machines_key = Key::new(&object.meta.namespace, cluster);
    let has_namesake = clusters.has_namesake(&object.meta.namespace, cluster);
    let places = placement::of_vms(object, &machines.under(&machines_key));
    let tenants =
        places.iter().map(|place| Tenant { has_namesake, ..Tenant::new(object, cluster, place) });
    session.initialize_nodes(Some(NodeSetup {
        context: context.clone(),
        cluster: object.meta.clone(),
        requests: tenants.map(|tenant| tenant.instances()).collect(),
        machines: machines.clone(),
        machines_key,
        machine_changes: machine_changes.clone(),
    }));
    None
}

/// Returns the delay after which to requeue, if any.
pub async fn check(
    worker: &mut TenantWorker,
    session: &TenantSession,
    object: &InfraCluster,
    cluster: &str,
) -> Result<Option<Duration>, Error> {
    let repairs = is_on(&object.meta, REPAIR_PROVIDER_ID);
    if !TENANT_SWITCHES.iter().any(|key| is_on(&object.meta, key)) {
        return Ok(None);
    }
    let Management { context, rules, machines, kubevirt_machines: store, .. } =
        &*worker.management.clone();
    let key = Key::new(&object.meta.namespace, cluster);
    let is_current = machines.started().await.is_ok() && store.is_live();
    let machines = if is_current { machines.under(&key) } else { Vec::new() };
    let kubevirt_machines = store.under(&key);
    let nodes = session.nodes.store.under(&Key::default());
    for mismatch in identity::mismatches(&machines, &kubevirt_machines, &nodes) {
        let repaired = repairs && mismatch.is_repairable(&kubevirt_machines);
        if repaired {
            let meta = &mismatch.kubevirt_machine.meta;
            let path = KUBEVIRT_MACHINE.one(&meta.namespace, &meta.name);
            let patch = json!({"spec": {"providerID": mismatch.node_id}});
            let written = context.api.patch(&path, meta, patch, Mode::Store).await;
            store.wrote(
                &written.map_err(|failure| Error::Write(KUBEVIRT_MACHINE.name, failure))?.object,
            );
        }
        let reason = if repaired {
            ReportReason::ProviderIDRepaired
        } else {
            ReportReason::ProviderIDMismatch
        };
        let event = Event::warning(reason, &mismatch.message(repaired));
        if worker.warn(object, event.clone()).await {
            record_event(&context.api, mismatch.machine.kind, &mismatch.machine.meta, &event).await;
        }
    }
    let (stuck, next) = identity::uninitialized(
        &nodes,
        is_on(&object.meta, TENANT_NODES),
        rules.node_grace,
        Timestamp::now(),
    );
    if let Some(message) = stuck {
        worker.warn(object, Event::warning(ReportReason::NodeUninitialized, &message)).await;
    }
    Ok(next)
}
