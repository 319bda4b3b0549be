//! Deletes the infra Services that no Service of the tenant accounts for.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::{sleep, timeout};

use super::Serving;
use crate::{
    api::v1,
    capi::FINALIZER,
    k8s::Key,
    reconcile::{Backoff, Error, retry_after},
    tenant::mapping::infra_name,
};

/// Looks at the start, when a Service goes without its finalizer, and when a create that went
/// unanswered can no longer arrive.
pub async fn sweep(serving: &Serving) {
    let mut backoff = Backoff::default();
    loop {
        match Box::pin(sweep_once(serving)).await {
            Ok(delay) => {
                backoff = Backoff::default();
                timeout(delay.unwrap_or(serving.context.resync), serving.sweep_wakeup.notified())
                    .await
                    .ok();
            }
            Err(error) => {
                tracing::debug!(%error, "cannot look for load balancers that are left over");
                sleep(backoff.next()).await;
            }
        }
    }
}

/// Returns how much longer a late create can arrive.
async fn sweep_once(serving: &Serving) -> Result<Option<Duration>, Error> {
    let Serving { tenant, context, .. } = serving;
    let client = &context.client;
    let delay = settle(serving).await?;
    // In this order: whatever is listed was made for a Service that the store has seen since.
    let mut leftovers: BTreeSet<_> = serving.admitted.lock().keys().cloned().collect();
    leftovers.extend(
        client
            .list(v1::ListLoadBalancersRequest { backends: false, ..tenant.list() })
            .await?
            .into_iter()
            .map(|balancer| balancer.service_name),
    );
    // The store is live only after a whole list.
    let services = &serving.services.store;
    services.started().await.map_err(|failure| Error::Read("the tenant's Services", failure))?;
    for service in services.under(&Key::default()) {
        if service.wants_load_balancer() || service.meta.has_finalizer(FINALIZER) {
            leftovers.remove(&infra_name(&service));
        }
    }
    if !leftovers.is_empty() {
        // On another infra cluster, Services of this owner's name are another management cluster's.
        let infra_id = serving.infra.lock().recorded.clone();
        client.get(v1::GetEndpointRequest { infra_id, ..tenant.probe() }).await?;
    }
    for name in leftovers {
        let request = v1::DeleteLoadBalancerRequest {
            r#ref: Some(tenant.target(name.clone())),
            ..Default::default()
        };
        client.delete(request).await?;
        serving.release(&name);
    }
    Ok(delay)
}

/// Asks the server, by a dry run, when the creates that went unanswered have settled.
async fn settle(serving: &Serving) -> Result<Option<Duration>, Error> {
    let Serving { tenant, context, unsettled, .. } = serving;
    let Some(token) = unsettled.token(&context.client, tenant).await? else { return Ok(None) };
    let request = v1::DeleteLoadBalancerRequest {
        r#ref: tenant.probe().r#ref,
        dry_run: true,
        settle_token: token.clone(),
        ..Default::default()
    };
    let delay = retry_after(context.client.delete(request).await?.retry_after);
    if delay.is_none() {
        unsettled.settled(&token);
    }
    Ok(delay)
}
