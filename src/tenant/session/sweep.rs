//! Deletes the infra Services that no Service of the tenant accounts for.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::{sleep, timeout};

use super::Serving;
use crate::{
    api::v1, backoff::Backoff, capi::FINALIZER, k8s::Key, reconcile::Error,
    tenant::mapping::infra_name,
};

/// Runs at startup, at each resync, when a Service is deleted without its finalizer, and once no
/// late create can arrive.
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
    let Serving { tenant, context, placement, .. } = serving;
    let client = &context.client;
    let delay = placement.claim(client, tenant).await?;
    // Lists the load balancers before reading the store, so that a new Service's is not taken for a leftover.
    let mut leftovers: BTreeSet<_> = serving.admitted.lock().clone();
    leftovers.extend(
        client
            .list(v1::ListLoadBalancersRequest { backends: false, ..tenant.list() })
            .await?
            .into_iter()
            .filter(|balancer| !balancer.managed_elsewhere)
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
    for name in leftovers {
        client.delete(tenant.delete(name.clone(), placement.get())).await?;
        serving.release(&name);
    }
    Ok(delay)
}
