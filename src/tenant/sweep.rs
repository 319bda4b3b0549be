//! Deletes the infra Services that no Service of the tenant accounts for.

use std::collections::BTreeSet;

use tokio::time::{sleep, timeout};

use super::session::Serving;
use crate::{
    api::v1,
    reconcile::{Backoff, Interruption},
};

/// Looks at the start, when a Service goes without its finalizer, and when a doubt has ended.
pub async fn sweep(serving: &Serving) {
    loop {
        let doubt = serving.shared.context.client.in_doubt(&serving.tenant.owner);
        let mut backoff = Backoff::default();
        while let Err(error) = sweep_once(serving).await {
            tracing::debug!(%error, "cannot look for load balancers that are left over");
            sleep(backoff.next()).await;
        }
        match doubt {
            Some(left) => drop(timeout(left, serving.orphaned.notified()).await),
            None => serving.orphaned.notified().await,
        }
    }
}

async fn sweep_once(serving: &Serving) -> Result<(), Interruption> {
    let client = &serving.shared.context.client;
    // In this order: whatever is listed was made for a Service that the store has seen since.
    let mut existing: Vec<_> = serving.admitted.lock().iter().cloned().collect();
    existing.extend(
        client.list(serving.tenant.list()).await?.into_iter().map(|balancer| balancer.service_name),
    );
    // The store is live only after a whole list.
    serving.services.started().await?;
    let accounted_for = serving.accounted_for();
    for name in
        existing.into_iter().filter(|name| !accounted_for.contains(name)).collect::<BTreeSet<_>>()
    {
        client
            .delete(v1::DeleteLoadBalancerRequest {
                r#ref: Some(serving.tenant.target(name.clone())),
                ..Default::default()
            })
            .await?;
        serving.release(&name);
    }
    Ok(())
}
