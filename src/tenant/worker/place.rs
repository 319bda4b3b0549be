//! Finds the VMs' namespace, and moves the load balancers out of a guessed namespace that has no VMs.

use std::time::Duration;

use super::TenantWorker;
use crate::{
    api::{retry_after, v1},
    capi::{
        InfraCluster, TENANT_PLACEMENT, TenantPlacement,
        options::{TENANT_SERVICES, is_on},
    },
    k8s::Key,
    model::hash,
    reconcile::Error,
    report::{Event, ReportReason},
    tenant::{mapping::Tenant, placement, session::TenantSession},
};

pub enum Located {
    At(TenantPlacement),
    /// The load balancers at the old location are still being deleted. Requeue after this long.
    Moving(Duration),
}

pub async fn reconcile_placement(
    worker: &mut TenantWorker,
    session: &mut TenantSession,
    object: &InfraCluster,
    cluster: &str,
) -> Result<Located, Error> {
    let management = worker.management.clone();
    let client = &management.context.client;
    let recorded = TenantPlacement::of(&object.meta);
    let is_new = recorded.namespace.is_empty();
    let machines = &management.kubevirt_machines;
    if let Err(failure) = machines.started().await
        && !failure.is_unserved()
        && is_new
    {
        return Err(Error::Read("the KubevirtMachines", failure));
    }
    let machines = machines.under(&Key::new(&object.meta.namespace, cluster));
    let mut places = placement::of_machines(object, &machines);
    let compared =
        Some(hash(&(&places, &recorded.namespace, &recorded.secret, recorded.provisional)));
    let is_settled =
        places.is_empty() || worker.placed == compared || !is_on(&object.meta, TENANT_SERVICES);
    if is_settled && !is_new {
        return Ok(Located::At(recorded));
    }
    if places.is_empty() {
        places.push(placement::guess(object));
    }
    for place in places.iter_mut().filter(|place| place.namespace.is_empty()) {
        let reply = client.get(Tenant::new(object, cluster, place).probe()).await?;
        place.namespace = reply.namespace().into();
    }
    if let Some(same) = places.iter().find(|place| place.is_at(&recorded)) {
        // Caches the comparison only if the annotation needs no update, since that write can fail.
        if same.provisional || !recorded.provisional {
            worker.placed = compared;
        }
        let provisional = recorded.provisional && same.provisional;
        return Ok(Located::At(TenantPlacement { provisional, ..recorded }));
    }
    let wanted = places.swap_remove(0);
    if is_new {
        return Ok(Located::At(wanted));
    }

    let tenant = Tenant::new(object, cluster, &recorded);
    let balancers = client.list(tenant.list()).await?;
    if !placement::may_move(&recorded, &balancers) {
        if !balancers.iter().any(|balancer| balancer.backends.is_some_and(|count| count.ready > 0))
        {
            worker.warn(object, misplaced(&recorded, &wanted)).await;
        }
        worker.placed = compared;
        return Ok(Located::At(recorded));
    }
    session.stop_serving().await;
    let reply = client.prune(tenant.prune(worker.placement.get())).await?;
    if reply.outcome() == v1::DeleteOutcome::Deleting {
        return Ok(Located::Moving(
            retry_after(reply.retry_after).unwrap_or(Duration::from_secs(1)),
        ));
    }
    let message =
        format!("Tenant Services are now served beside the VMs, in {}.", described(&wanted));
    worker.warn(object, Event::normal(ReportReason::Moved, &message)).await;
    Ok(Located::At(wanted))
}

fn described(place: &TenantPlacement) -> String {
    match &place.secret {
        Some(secret) => format!("the infra namespace {} of {secret}", place.namespace),
        None => format!("the infra namespace {}", place.namespace),
    }
}

fn misplaced(recorded: &TenantPlacement, wanted: &TenantPlacement) -> Event {
    let message = format!(
        "The load balancers of tenant Services are in {}, but the VMs are in {}. To have them made again there, with new addresses, add \"provisional\": true to the annotation {TENANT_PLACEMENT}.",
        described(recorded),
        described(wanted)
    );
    Event::warning(ReportReason::BackendsInOtherNamespace, &message)
}
