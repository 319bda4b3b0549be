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

/// Counts the work that finished while holding its permit, or got its answer later. Limiters for the
/// same servers share one counter, so that each can tell a busy server from stuck work.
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

    /// For work that makes several requests, such as a reconcile.
    pub fn for_tasks(at_once: usize, ended: Progress) -> Self {
        Self::new(at_once, Duration::from_millis(500), 8, ended)
    }

    pub fn is_full(&self) -> bool {
        self.permits.available_permits() == 0
    }

    pub async fn acquire(&self) -> Permit<'_> {
        Permit { limiter: self, _held: self.permits.acquire().await.ok() }
    }
}

impl Permit<'_> {
    /// `is_answer` tells a result that a busy server gave late from one that a timeout gave. Without
    /// it, all work on a busy server would come to look stuck, and ever more would be let in.
    pub async fn run<T>(self, work: impl Future<Output = T>, is_answer: fn(&T) -> bool) -> T {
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
        let result = work.await;
        ended.fetch_add(is_answer(&result).into(), Relaxed);
        result
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    const TICK: Duration = Duration::from_millis(20);

    #[derive(Clone, Copy, PartialEq)]
    enum Others {
        Idle,
        EndInTime,
        AnswerLate,
        TimeOut,
    }

    /// For how many ticks work that never ends keeps its permit.
    async fn kept(others: Others) -> u8 {
        let progress = Progress::default();
        let limiter = Limiter::new(1, TICK, 8, progress.clone());
        // With no tick, all its work ends late.
        let neighbour = Limiter::new(1, TICK, (others == Others::EndInTime).into(), progress);
        let mut ticks = 0;
        let mut stuck = pin!(limiter.acquire().await.run(std::future::pending(), |()| true));
        stuck.as_mut().now_or_never();
        while limiter.is_full() {
            if others != Others::Idle {
                let is_answer = |others: &Others| *others == Others::AnswerLate;
                neighbour.acquire().await.run(async { others }, is_answer).await;
            }
            tokio::time::sleep(TICK + Duration::from_millis(2)).await;
            stuck.as_mut().now_or_never();
            ticks += 1;
        }
        ticks
    }

    #[tokio::test]
    async fn slow_work_keeps_its_permit_only_while_other_work_is_answered() {
        use Others::*;
        let kept = futures::future::join_all([Idle, EndInTime, AnswerLate, TimeOut].map(kept));
        assert_eq!(kept.await, [1, 8, 8, 1]);
    }
}
