//! Starts and stops the serving of a tenant's Services, and records where their load balancers are.

use std::{sync::Arc, time::Duration};

use serde_json::json;
use tokio::time::Instant;

use super::{
    FINALIZER, TenantWorker,
    place::{self, Located},
};
use crate::{
    api::v1,
    capi::{
        InfraCluster, TENANT_PLACEMENT, TenantPlacement,
        options::{TENANT_SERVICES, is_on},
    },
    k8s::{Kind, Source},
    reconcile::Error,
    report::{Event, ReportReason},
    tenant::{
        budget::MAX_BYTES,
        mapping::{Tenant, infra_name},
        objects::Service,
        session::{Serving, Start, TenantSession},
    },
};

const PLACE_RETRY: Duration = Duration::from_secs(15);

/// Returns the delay after which to requeue, if any.
pub async fn keep_serving(
    worker: &mut TenantWorker,
    session: &mut TenantSession,
    object: &Arc<InfraCluster>,
    cluster: &str,
) -> Result<Option<Duration>, Error> {
    let management = worker.management.clone();
    let is_closed = !is_on(&object.meta, TENANT_SERVICES);
    if worker.is_handing_back || (is_closed && !object.meta.has_finalizer(FINALIZER)) {
        session.stop_serving().await;
        return Ok(None);
    }
    if let Some(left) = pause_if_too_large(worker, session, object).await {
        return Ok(Some(left));
    }
    let recorded = TenantPlacement::of(&object.meta);
    let mut due = None;
    let mut placement = match place::reconcile_placement(worker, session, object, cluster).await {
        Ok(Located::At(placement)) => placement,
        Ok(Located::Moving(delay)) => return Ok(Some(delay)),
        // A machine's broken Secret must not stop the load balancers that work.
        Err(Error::Call(error)) if !recorded.namespace.is_empty() => {
            let message =
                format!("Tenant Services: cannot tell whether they are beside the VMs: {error}");
            worker.warn(object, Event::of_error(&error).with_message(&message)).await;
            due = Some(PLACE_RETRY);
            recorded.clone()
        }
        Err(error) => return Err(error),
    };
    placement.tenant = session.api.endpoint_hash().into();
    let has_namesake = management.clusters.has_namesake(&object.meta.namespace, cluster);
    let tenant = Tenant { is_closed, has_namesake, ..Tenant::new(object, cluster, &placement) };
    let mut existing = None;
    if session.serving().is_none_or(|serving| serving.tenant != tenant) {
        session.stop_serving().await;
        let mut balancers = management.context.client.list(tenant.list()).await?;
        balancers.retain(|balancer| !balancer.managed_elsewhere);
        let has_moved = !recorded.tenant.is_empty() && recorded.tenant != placement.tenant;
        if has_moved && !is_same_tenant(session, &balancers).await? {
            let message = format!(
                "The kubeconfig Secret now names a cluster, at {}, that has none of the Services of this tenant's load balancers, so nothing is made or deleted. Put the earlier kubeconfig back, or remove `tenant` from the annotation {TENANT_PLACEMENT} to have them deleted.",
                session.api.server()
            );
            worker.warn(object, Event::warning(ReportReason::TenantChanged, &message)).await;
            return Ok(None);
        }
        existing = Some(balancers);
    }
    // Stores the finalizer and the placement before any load balancer is created.
    if placement != recorded || !object.meta.has_finalizer(FINALIZER) {
        let mut patch = placement.patch();
        patch["metadata"]["finalizers"] = json!(object.meta.finalizers_with(Some(FINALIZER), &[]));
        worker.patch(object.clone(), patch).await?;
    }
    if let Some(existing) = existing {
        session.serve(Start {
            context: management.context.clone(),
            rules: management.rules.clone(),
            tenant,
            cluster: object.meta.clone(),
            existing,
            placement: worker.placement.clone(),
            machines: management.kubevirt_machines.clone(),
            machine_changes: management.machine_changes.clone(),
            events: worker.events.clone(),
            queues: management.service_queues.clone(),
        });
    }
    let Some(serving) = session.serving() else { return Ok(due) };
    serving.services.store.started().await.map_err(Error::Tenant)?;
    Ok(due)
}

/// Stops serving a tenant that has gone over its budget. Returns for how much longer.
async fn pause_if_too_large(
    worker: &mut TenantWorker,
    session: &mut TenantSession,
    object: &InfraCluster,
) -> Option<Duration> {
    let now = Instant::now();
    if session.serving().is_some_and(Serving::is_too_large) {
        session.stop_serving().await;
        worker.paused_until = Some(now + worker.management.context.resync);
    }
    let left = worker.paused_until?.checked_duration_since(now)?;
    let message = format!(
        "The tenant's LoadBalancer Services take over {} MiB, so its load balancers stay as they are. Have it delete some, or shorten their annotations.",
        MAX_BYTES >> 20
    );
    worker.warn(object, Event::warning(ReportReason::TenantTooLarge, &message)).await;
    Some(left)
}

/// Whether `balancers` are those of the cluster that the session talks to, or there are none to lose.
async fn is_same_tenant(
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
