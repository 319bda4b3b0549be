//! What a command that takes a while shows on standard error meanwhile.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::{
    api::{client::Client, status::CallError, v1},
    model::{Reason, text::plain},
    survey::spinner::Spinner,
};

/// Calls `each` with every state until it returns false, and carries on when a stream is ended.
pub async fn follow(
    client: &Client,
    target: &v1::LoadBalancerRef,
    mut each: impl FnMut(v1::LoadBalancer) -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    loop {
        let mut stream = client.watch(target.clone()).await?;
        loop {
            match stream.message().await.map_err(CallError::from) {
                Ok(Some(message)) => {
                    if !each(message.load_balancer.unwrap_or_default())? {
                        return Ok(());
                    }
                }
                // An expired token ends a stream too, and the file may hold a new one.
                Err(error) if !error.is_outage() && !error.is(Reason::CallerUnknown) => {
                    return Err(error.into());
                }
                _ => break,
            }
        }
        sleep(Duration::from_millis(500)).await;
    }
}

/// The first state that is not `state`, or the last one seen when `limit` runs out.
pub async fn wait_while(
    client: &Client,
    target: &v1::LoadBalancerRef,
    state: v1::State,
    limit: Duration,
) -> anyhow::Result<Option<v1::LoadBalancer>> {
    let progress = Spinner::start("")?;
    let line = &progress.0;
    let mut last = None;
    let mut shown = String::new();
    let following = follow(client, target, |balancer| {
        let waiting = balancer.state() == state;
        let cause = balancer
            .findings
            .first()
            .map(|finding| plain(&format!("{}: {}", finding.reason, finding.message)));
        if waiting
            && let Some(cause) = cause
            && cause != shown
        {
            // Without a terminal, each new cause gets a line of its own.
            if line.is_hidden() {
                anstream::eprintln!("waiting: {cause}");
            }
            line.set_message(cause.clone());
            shown = cause;
        }
        last = Some(balancer);
        Ok(waiting)
    });
    timeout(limit, following).await.unwrap_or(Ok(()))?;
    Ok(last)
}
