//! The deletion of a cluster.

use std::{sync::Arc, time::Duration};

use serde_json::json;

use super::{FINALIZER, TenantWorker};
use crate::{
    api::{retry_after, v1},
    capi::{
        InfraCluster, TenantPlacement,
        options::{ABANDON, is_on},
        tenants,
    },
    reconcile::{Error, Next},
    report::Event,
    tenant::mapping::Tenant,
};

/// Deletes the cluster's load balancers without asking the tenant, whose API may be gone.
pub async fn finalize(
    worker: &mut TenantWorker,
    object: &Arc<InfraCluster>,
) -> Result<Next, Error> {
    if let Some(mut connection) = worker.connection.take() {
        connection.session.stop_serving().await;
    }
    let management = worker.management.clone();
    let client = &management.context.client;
    // Never reclaims: load balancers that another management cluster has claimed must not be deleted.
    let tenant =
        Tenant { reclaim: false, ..Tenant::new(object, "", &TenantPlacement::of(&object.meta)) };
    let pruned = async {
        if !tenant.namespace.is_empty() {
            worker.placement.claim(client, &tenant).await?;
        }
        match tenants::prune(&worker.latest(object)) {
            Some(request) => Ok(client.prune(request).await?),
            None => Ok(v1::PruneLoadBalancersResponse::default()),
        }
    };
    let pruned = match pruned.await {
        Err(Error::Call(error)) => Err(error),
        pruned => Ok(pruned?),
    };
    if is_on(&object.meta, ABANDON) {
        match tenants::abandon(&pruned) {
            Ok(Some(left_behind)) => drop(worker.warn(object, left_behind).await),
            Ok(None) => {}
            Err(delay) => return Ok(Next::After(delay)),
        }
    } else if let reply = pruned?
        && reply.outcome() == v1::DeleteOutcome::Deleting
    {
        if let Some(held) = Event::of_findings(&reply.findings).filter(|held| held.is_warning) {
            let message = format!("Deletion waits: {}", held.message);
            worker.warn(object, held.with_message(&message)).await;
        }
        return Ok(retry_after(reply.retry_after).map_or(Next::Retry(Duration::ZERO), Next::After));
    }
    let object = worker.latest(object);
    let finalizers = object.meta.finalizers_with(None, &[FINALIZER]);
    worker.patch(object.clone(), json!({"metadata": {"finalizers": finalizers}})).await?;
    Ok(Next::Forget)
}
