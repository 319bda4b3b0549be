//! Limits concurrency. Work that is stuck gives up its permit, so that a dead cluster or a slow
//! webhook cannot starve the rest.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

/// Counts the work that finished while holding its permit. Limiters for the same servers share one
/// counter, so that each can tell a busy server from stuck work.
pub type Progress = Arc<AtomicUsize>;

pub struct Limiter {
    permits: Semaphore,
    tick: Duration,
    max_ticks: u8,
    ended: Progress,
}

pub struct Permit<'a> {
    limiter: &'a Limiter,
    _held: Option<SemaphorePermit<'a>>,
}

impl Limiter {
    /// Work keeps its permit for one `tick`, or for up to `max_ticks` while other work keeps
    /// finishing: the server is then only busy, and more concurrency would overload it.
    pub fn new(at_once: usize, tick: Duration, max_ticks: u8, ended: Progress) -> Self {
        Self { permits: Semaphore::new(at_once), tick, max_ticks, ended }
    }

    pub async fn acquire(&self) -> Permit<'_> {
        Permit { limiter: self, _held: self.permits.acquire().await.ok() }
    }
}

impl Permit<'_> {
    pub async fn run<T>(self, work: impl Future<Output = T>) -> T {
        let Limiter { tick, max_ticks, ended, .. } = self.limiter;
        let mut work = pin!(work);
        for _ in 0..*max_ticks {
            let before = ended.load(Relaxed);
            if let Ok(result) = timeout(*tick, &mut work).await {
                ended.fetch_add(1, Relaxed);
                return result;
            }
            if ended.load(Relaxed) == before {
                break;
            }
        }
        drop(self);
        work.await
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    const TICK: Duration = Duration::from_millis(20);

    /// For how many ticks work that never ends keeps its permit.
    async fn kept(others_end: bool) -> u8 {
        let progress = Progress::default();
        let [limiter, neighbour] = [(); 2].map(|()| Limiter::new(1, TICK, 8, progress.clone()));
        let mut ticks = 0;
        let mut stuck = pin!(limiter.acquire().await.run(std::future::pending::<()>()));
        stuck.as_mut().now_or_never();
        while limiter.permits.available_permits() == 0 {
            if others_end {
                neighbour.acquire().await.run(async {}).await;
            }
            tokio::time::sleep(TICK + Duration::from_millis(2)).await;
            stuck.as_mut().now_or_never();
            ticks += 1;
        }
        ticks
    }

    #[tokio::test]
    async fn slow_work_keeps_its_permit_only_while_other_work_ends() {
        assert_eq!((kept(false).await, kept(true).await), (1, 8));
    }
}
