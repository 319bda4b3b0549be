//! What a command that takes a while shows on standard error meanwhile.

use std::{collections::BTreeMap, time::Duration};

use futures::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::time::{Instant, interval_at, sleep, timeout};

use crate::{
    api::{client::Client, status::CallError, v1},
    model::{Reason, text::plain},
};

/// How often a line tells of progress where there is no terminal.
const REMINDER: Duration = Duration::from_secs(3);

/// A spinner, which is cleared when it is dropped.
pub struct Spinner(ProgressBar);

impl Spinner {
    pub fn start(message: &'static str) -> anyhow::Result<Self> {
        let style = ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}")?;
        let line = ProgressBar::new_spinner().with_style(style).with_message(message);
        line.enable_steady_tick(Duration::from_millis(120));
        Ok(Self(line))
    }

    /// Runs `parallel` of the named `jobs` at a time, and returns their results in order.
    pub async fn gather<T>(
        &self,
        doing: &str,
        jobs: impl Iterator<Item = (String, impl Future<Output = T>)>,
        parallel: usize,
    ) -> Vec<T> {
        let (names, jobs): (Vec<_>, Vec<_>) = jobs.unzip();
        let mut left: BTreeMap<_, _> = names.iter().enumerate().collect();
        let mut results = BTreeMap::new();
        let jobs = jobs.into_iter().enumerate().map(async |(index, job)| (index, job.await));
        let mut running = stream::iter(jobs).buffer_unordered(parallel);
        let mut reminders = interval_at(Instant::now() + REMINDER, REMINDER);
        while let Some(oldest) = left.values().next() {
            let message =
                format!("{doing}: {} of {} done, not yet {oldest}", results.len(), names.len());
            self.0.set_message(message);
            tokio::select! {
                Some((index, result)) = running.next() => {
                    left.remove(&index);
                    results.insert(index, result);
                }
                _ = reminders.tick(), if self.0.is_hidden() => anstream::eprintln!("waiting: {}", self.0.message()),
            }
        }
        results.into_values().collect()
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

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
