//! Starts and stops the serving of a tenant's Services, and records where their load balancers are.

use std::sync::Arc;

use serde_json::json;

use super::{FINALIZER, TenantWorker};
use crate::{
    api::v1,
    capi::{
        InfraCluster, TENANT_PLACEMENT, TenantPlacement,
        options::{TENANT_SERVICES, is_on},
    },
    k8s::{Key, Kind, Source},
    reconcile::{Error, Event, Reason},
    tenant::{
        mapping::{Tenant, infra_name},
        objects::Service,
        session::{Start, TenantSession},
        unsettled::Unsettled,
    },
};

pub async fn keep_serving(
    worker: &mut TenantWorker,
    session: &mut TenantSession,
    object: Arc<InfraCluster>,
    cluster: &str,
    unsettled: &Arc<Unsettled>,
) -> Result<(), Error> {
    let management = worker.management.clone();
    // Without the annotation the tenant's Services still have the finalizer, and their deletion must not hang.
    let only_retires = !is_on(&object.meta, TENANT_SERVICES);
    if only_retires && !object.meta.has_finalizer(FINALIZER) {
        session.stop_serving().await;
        return Ok(());
    }
    let mut tenant = Tenant { only_retires, ..Tenant::of(&object, cluster) };
    if tenant.namespace.is_empty() {
        tenant.namespace = vm_namespace(worker, &object, &tenant).await?;
    }
    let recorded = TenantPlacement::of(&object.meta);
    let mut placement = TenantPlacement {
        namespace: tenant.namespace.clone(),
        tenant: session.api.endpoint_hash().into(),
        ..recorded.clone()
    };
    let mut existing = None;
    match session.serving() {
        Some(serving) if serving.tenant == tenant => {
            if let Some(seen) = &serving.infra.lock().seen {
                placement.infra.clone_from(seen);
            }
        }
        _ => {
            session.stop_serving().await;
            let balancers = management.context.client.list(tenant.list()).await?;
            let has_moved = !recorded.tenant.is_empty() && recorded.tenant != placement.tenant;
            if has_moved && !is_their_tenant(session, &balancers).await? {
                let message = format!(
                    "The kubeconfig Secret now names a cluster, at {}, that has none of the Services of this tenant's load balancers, so nothing is made or deleted. Put the earlier kubeconfig back, or remove `tenant` from the annotation {TENANT_PLACEMENT} to have them deleted.",
                    session.api.server()
                );
                worker.warn(&object, Event::warning(Reason::TenantChanged, &message)).await;
                return Ok(());
            }
            existing = Some(balancers);
        }
    }
    // The finalizer and the place are on record before any load balancer is made.
    if placement != recorded || !object.meta.has_finalizer(FINALIZER) {
        let finalizers = object.meta.finalizers_with(Some(FINALIZER), &[]);
        let patch = json!({"metadata": {"finalizers": finalizers, "annotations": {TENANT_PLACEMENT: json!(placement).to_string()}}});
        worker.shell.patch(&management.objects, &object, "", patch).await?;
    }
    if let Some(existing) = existing {
        session.serve(Start {
            context: management.context.clone(),
            rules: management.rules.clone(),
            tenant,
            cluster: object.meta.clone(),
            infra_id: placement.infra.clone(),
            existing,
            unsettled: unsettled.clone(),
        });
    }
    let Some(serving) = session.serving() else { return Ok(()) };
    {
        let mut infra = serving.infra.lock();
        infra.seen.take_if(|seen| *seen == placement.infra);
        infra.recorded = placement.infra;
    }
    serving.services.store.started().await.map_err(Error::Tenant)
}

/// A Service reaches only the VMs of its own namespace.
async fn vm_namespace(
    worker: &TenantWorker,
    object: &InfraCluster,
    tenant: &Tenant,
) -> Result<String, Error> {
    let machines = &worker.management.kubevirt_machines;
    if let Err(failure) = machines.started().await
        && !failure.is_unserved()
    {
        return Err(Error::Read("the KubevirtMachines", failure));
    }
    let namespace = match machines.under(&Key::new(&object.meta.namespace, &tenant.cluster)).first()
    {
        Some(machine) => machine.vm_namespace.clone(),
        None => object.template_namespace(),
    };
    let reply = worker
        .management
        .context
        .client
        .get(Tenant { namespace, ..tenant.clone() }.probe())
        .await?;
    Ok(reply.load_balancer.unwrap_or_default().namespace().into())
}

/// Whether `balancers` are those of the cluster that the session talks to, or there are none to lose.
async fn is_their_tenant(
    session: &TenantSession,
    balancers: &[v1::LoadBalancer],
) -> Result<bool, Error> {
    if balancers.is_empty() {
        return Ok(true);
    }
    let services: Vec<Service> =
        session.api.list(&Source::new(Kind::SERVICE, "")).await.map_err(Error::Tenant)?;
    Ok(services
        .iter()
        .map(infra_name)
        .any(|name| balancers.iter().any(|balancer| balancer.service_name == name)))
}
