//! The deletion of a cluster.

use std::time::Duration;

use serde_json::json;

use super::{FINALIZER, TenantWorker};
use crate::{
    api::v1,
    capi::{
        InfraCluster, TenantPlacement,
        options::{ABANDON, is_on},
    },
    reconcile::{Error, Next, retry_after},
    report::{Event, ReportReason},
    tenant::{mapping::Tenant, unsettled::Unsettled},
};

/// Deletes the cluster's load balancers without asking the tenant, whose API may be gone.
pub async fn finalize(
    worker: &mut TenantWorker,
    object: &InfraCluster,
    unsettled: &Unsettled,
) -> Result<Next, Error> {
    if let Some(mut connection) = worker.connection.take() {
        connection.session.stop_serving().await;
    }
    let management = worker.management.clone();
    let client = &management.context.client;
    let abandon = is_on(&object.meta, ABANDON);
    let placement = TenantPlacement::of(&object.meta);
    let tenant = Tenant::new(object, "", &placement);
    let pruned = async {
        let settle_token = if abandon { None } else { unsettled.token(client, &tenant).await? };
        client.prune(tenant.prune(&placement.infra, settle_token)).await
    };
    let left_behind = match pruned.await {
        Ok(reply) if reply.outcome() != v1::DeleteOutcome::Deleting => None,
        Ok(reply) if abandon => Event::of_findings(&reply.findings),
        Ok(reply) => {
            if let Some(held) = Event::of_findings(&reply.findings).filter(|held| held.is_warning) {
                let message = format!("Deletion waits: {}", held.message);
                worker.warn(object, held.with_message(&message)).await;
            }
            return Ok(
                retry_after(reply.retry_after).map_or(Next::Retry(Duration::ZERO), Next::After)
            );
        }
        Err(error) if abandon => Some(Event::of_error(&error)),
        Err(error) => return Err(error.into()),
    };
    if let Some(cause) = left_behind {
        let message = format!(
            "The load balancers of tenant Services may be left behind on the infra cluster: {}",
            cause.message
        );
        worker.warn(object, Event::warning(ReportReason::Abandoned, &message)).await;
    }
    let patch =
        json!({"metadata": {"finalizers": object.meta.finalizers_with(None, &[FINALIZER])}});
    worker.shell.patch(&management.objects, object, "", patch).await?;
    Ok(Next::Forget)
}
