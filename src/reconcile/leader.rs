//! Leader election.

use std::time::Duration;

use anyhow::{Context, bail};
use kube_lease_manager::LeaseManagerBuilder;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

const LEASE_SECONDS: u64 = 15;
const RENEW_BEFORE_SECONDS: u64 = 8;
const REQUEST: Duration = Duration::from_secs(5);

/// Runs `work` once this process leads. Losing the lease is an error, so that the process restarts.
pub async fn hold(
    mut config: kube::Config,
    lease: &str,
    stop: &CancellationToken,
    work: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    // A renewal must fail before the lease runs out.
    (config.connect_timeout, config.read_timeout, config.default_retry) =
        (Some(REQUEST), Some(REQUEST), false);
    let namespace = config.default_namespace.clone();
    let failed = || format!("cannot hold the Lease {namespace}/{lease}");
    let manager = LeaseManagerBuilder::new(config.try_into()?, lease)
        .with_namespace(&namespace)
        .with_duration(LEASE_SECONDS)
        .with_grace(RENEW_BEFORE_SECONDS);
    let (mut leading, task) = manager.build().await.with_context(failed)?.watch().await;
    tracing::info!(lease, namespace, "waiting for the lease");
    let stopped = match stop
        .run_until_cancelled(leading.wait_for(|leading| *leading))
        .await
        .map(|result| result.is_ok())
    {
        None => true,
        Some(false) => false,
        Some(true) => tokio::select! {
            () = work => true,
            _ = leading.wait_for(|leading| !leading) => false,
        },
    };
    // Dropping the receiver releases the lease, so that the next leader need not wait it out.
    drop(leading);
    timeout(REQUEST, task).await.with_context(failed)??.with_context(failed)?;
    if !stopped {
        bail!("another process took the Lease {namespace}/{lease}");
    }
    Ok(())
}
