//! Reports and repairs what `identity` finds.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::{Result, TenantWorker};
use crate::{
    controller::InfraCluster,
    k8s::{Key, Mode},
    reconcile::{Next, Subject, emit},
    tenant::{
        identity,
        objects::{KUBEVIRT_MACHINE, Machine},
        session::Session,
    },
};

impl TenantWorker {
    pub(super) async fn check_nodes(
        &mut self,
        session: &Session,
        object: &InfraCluster,
        cluster: &str,
        repair: bool,
    ) -> Result<Next> {
        let shared = self.shared.clone();
        let (api, key) = (&shared.context.api, Key::new(&object.meta.namespace, cluster));
        let (nodes, kubevirt_machines) =
            (session.nodes.under(&Key::default()), shared.kubevirt_machines.under(&key));
        let current = shared.machines.started().await.is_ok() && shared.kubevirt_machines.is_live();
        let machines = if current { shared.machines.under(&key) } else { Vec::new() };
        for mismatch in identity::mismatches(&machines, &kubevirt_machines, &nodes) {
            let repaired = repair && mismatch.is_repairable(&kubevirt_machines);
            if repaired {
                let meta = &mismatch.kubevirt_machine.meta;
                let patch = json!({"spec": {"providerID": mismatch.node_id}});
                let written = api
                    .patch::<Arc<Machine>>(
                        &KUBEVIRT_MACHINE.one(&meta.namespace, &meta.name),
                        meta,
                        patch,
                        Mode::Store,
                    )
                    .await?;
                shared.kubevirt_machines.wrote(&written.object);
            }
            let (reason, message) = (
                if repaired { "ProviderIDRepaired" } else { "ProviderIDMismatch" },
                mismatch.message(repaired),
            );
            if self.tell(object, reason, &message).await {
                emit(
                    api,
                    Subject(mismatch.machine.kind, &mismatch.machine.meta),
                    true,
                    reason,
                    &message,
                )
                .await;
            }
        }
        let (stuck, next) =
            identity::uninitialized(&nodes, shared.rules.node_grace, Timestamp::now());
        if let Some(message) = stuck {
            self.tell(object, "NodeUninitialized", &message).await;
        }
        Ok(next.map_or(Next::OnChange, Next::After))
    }
}
