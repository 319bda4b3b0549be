//! The record of where a cluster's tenant load balancers are.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{FINALIZER, Result, TenantWorker};
use crate::{
    api::v1,
    controller::{BACKEND_INTERFACE, InfraCluster, TENANT_PLACEMENT},
    k8s::Key,
    tenant::mapping::Tenant,
};

/// Its JSON is a stored format.
#[derive(Serialize, Deserialize)]
struct Placement {
    namespace: String,
}

impl TenantWorker {
    /// Puts the finalizer and the infra namespace on record before any load balancer is made.
    pub(super) async fn place(&self, object: &InfraCluster, cluster: &str) -> Result<Tenant> {
        let mut tenant = tenant(object, cluster);
        if !tenant.namespace.is_empty() && object.meta.has_finalizer(FINALIZER) {
            return Ok(tenant);
        }
        if tenant.namespace.is_empty() {
            // A Service reaches only the VMs of its own namespace.
            self.shared
                .kubevirt_machines
                .started()
                .await
                .or_else(|failure| if failure.is_unserved() { Ok(()) } else { Err(failure) })?;
            let machines =
                self.shared.kubevirt_machines.under(&Key::new(&object.meta.namespace, cluster));
            tenant.namespace = machines.first().map_or_else(
                || object.template_namespace(),
                |machine| machine.vm_namespace.clone(),
            );
            let request = v1::GetEndpointRequest {
                r#ref: Some(tenant.target(cluster.to_owned())),
                ..Default::default()
            };
            tenant.namespace = self.shared.context.client.find(request).await?.0;
        }
        let placement = json!(Placement { namespace: tenant.namespace.clone() }).to_string();
        let finalizers = object.meta.finalizers_with(Some(FINALIZER), &[]);
        self.write(object, json!({"metadata": {"finalizers": finalizers, "annotations": {TENANT_PLACEMENT: placement}}})).await?;
        Ok(tenant)
    }
}

/// Its namespace is empty until one is on record.
pub(super) fn tenant(object: &InfraCluster, cluster: &str) -> Tenant {
    let meta = &object.meta;
    let placement = meta
        .annotation(TENANT_PLACEMENT)
        .and_then(|stored| serde_json::from_str::<Placement>(stored).ok());
    Tenant {
        owner: v1::Owner {
            kind: "TenantServices".into(),
            namespace: meta.namespace.clone(),
            name: meta.name.clone(),
        },
        cluster: cluster.to_owned(),
        namespace: placement.map(|placement| placement.namespace).unwrap_or_default(),
        secret: object.secret(),
        only_retires: false,
        interface: meta
            .annotation(BACKEND_INTERFACE)
            .map(str::trim)
            .filter(|name| !name.is_empty())
            .map(Into::into),
    }
}
