//! What a survey shows on standard error while it runs.

use std::{collections::BTreeMap, time::Duration};

use futures::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::time::{Instant, interval_at};

/// How often progress is printed when standard error is not a terminal.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(3);

/// A spinner, which is cleared when it is dropped.
pub struct Spinner(pub ProgressBar);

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
        let mut reminders = interval_at(Instant::now() + PROGRESS_INTERVAL, PROGRESS_INTERVAL);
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
