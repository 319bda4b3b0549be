//! Reports and repairs what `identity` finds.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::{Management, TenantWorker};
use crate::{
    capi::{
        InfraCluster,
        options::{REPAIR_PROVIDER_ID, TENANT_SERVICES, is_on},
    },
    k8s::{Key, Mode},
    reconcile::{Error, record_event},
    report::{Event, ReportReason},
    tenant::{identity, objects::KUBEVIRT_MACHINE, session::TenantSession},
};

/// Returns when to look again.
pub async fn check(
    worker: &mut TenantWorker,
    session: &TenantSession,
    object: &InfraCluster,
    cluster: &str,
) -> Result<Option<Duration>, Error> {
    let repairs = is_on(&object.meta, REPAIR_PROVIDER_ID);
    if !repairs && !is_on(&object.meta, TENANT_SERVICES) {
        return Ok(None);
    }
    let Management { context, rules, machines, kubevirt_machines: store, .. } =
        &*worker.management.clone();
    let key = Key::new(&object.meta.namespace, cluster);
    let is_current = machines.started().await.is_ok() && store.is_live();
    let machines = if is_current { machines.under(&key) } else { Vec::new() };
    let kubevirt_machines = store.under(&key);
    let nodes = session.nodes.under(&Key::default());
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
    let (stuck, next) = identity::uninitialized(&nodes, rules.node_grace, Timestamp::now());
    if let Some(message) = stuck {
        worker.warn(object, Event::warning(ReportReason::NodeUninitialized, &message)).await;
    }
    Ok(next)
}
