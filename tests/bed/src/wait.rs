//! Waiting on conditions.

use std::time::{Duration, Instant};

/// Long enough for a loaded machine; a test that passes never waits it out.
const PATIENCE: Duration = Duration::from_secs(90);

/// Tries `attempt` until it succeeds. At the end of its patience it panics with the last failure.
pub async fn eventually<T>(mut attempt: impl AsyncFnMut() -> Result<T, String>) -> T {
    let started = Instant::now();
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(last) => {
                assert!(started.elapsed() < PATIENCE, "still not so after {PATIENCE:?}: {last}");
            }
        }
        tokio::time::sleep(
            (started.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(200)),
        )
        .await;
    }
}

/// Waits until `holds`, which `what` describes.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(async || holds().await.then_some(()).ok_or_else(|| what.to_owned())).await;
}
