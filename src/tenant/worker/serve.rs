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
        unsettled::Unsettled,
    },
};

const PLACE_RETRY: Duration = Duration::from_secs(15);

/// Returns when to look again.
pub async fn keep_serving(
    worker: &mut TenantWorker,
    session: &mut TenantSession,
    object: &InfraCluster,
    cluster: &str,
    unsettled: &Arc<Unsettled>,
) -> Result<Option<Duration>, Error> {
    let management = worker.management.clone();
    // Without the annotation the tenant's Services still have the finalizer, and their deletion must not hang.
    let only_retires = !is_on(&object.meta, TENANT_SERVICES);
    if only_retires && !object.meta.has_finalizer(FINALIZER) {
        session.stop_serving().await;
        return Ok(None);
    }
    if let Some(left) = rest(worker, session, object).await {
        return Ok(Some(left));
    }
    let recorded = TenantPlacement::of(&object.meta);
    let mut due = None;
    let mut placement = match place::locate(worker, session, object, cluster, unsettled).await {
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
    let tenant = Tenant { only_retires, has_namesake, ..Tenant::new(object, cluster, &placement) };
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
                worker.warn(object, Event::warning(ReportReason::TenantChanged, &message)).await;
                return Ok(None);
            }
            existing = Some(balancers);
        }
    }
    // The finalizer and the place are on record before any load balancer is made.
    if placement != recorded || !object.meta.has_finalizer(FINALIZER) {
        let finalizers = object.meta.finalizers_with(Some(FINALIZER), &[]);
        let patch = json!({"metadata": {"finalizers": finalizers, "annotations": {TENANT_PLACEMENT: json!(placement).to_string()}}});
        worker.shell.patch(&management.objects, object, "", patch).await?;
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
            machines: management.kubevirt_machines.clone(),
            machine_changes: management.machine_changes.clone(),
            events: worker.events.clone(),
            progress: management.service_progress.clone(),
        });
    }
    let Some(serving) = session.serving() else { return Ok(due) };
    {
        let mut infra = serving.infra.lock();
        infra.seen.take_if(|seen| *seen == placement.infra);
        infra.recorded = placement.infra;
    }
    serving.services.store.started().await.map_err(Error::Tenant)?;
    Ok(due)
}

/// Stops serving a tenant that has gone over its budget. Returns for how much longer.
async fn rest(
    worker: &mut TenantWorker,
    session: &mut TenantSession,
    object: &InfraCluster,
) -> Option<Duration> {
    let now = Instant::now();
    if session.serving().is_some_and(Serving::is_too_large) {
        session.stop_serving().await;
        worker.resting_until = Some(now + worker.management.context.resync);
    }
    let left = worker.resting_until?.checked_duration_since(now)?;
    let message = format!(
        "The tenant's LoadBalancer Services take over {} MiB, so its load balancers stay as they are. Have it delete some, or shorten their annotations.",
        MAX_BYTES >> 20
    );
    worker.warn(object, Event::warning(ReportReason::TenantTooLarge, &message)).await;
    Some(left)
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
