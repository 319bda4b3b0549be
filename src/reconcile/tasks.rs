//! One task for each object, so that no object waits for another's trouble.

use std::{
    collections::{HashMap, hash_map::Entry},
    pin::pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, Semaphore},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{Error, while_leading};
use crate::{k8s::Key, telemetry::metrics::METRICS};

/// When an object's next pass is due. A change always brings it forward.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Next {
    /// At the resync.
    #[default]
    OnChange,
    After(Duration),
    /// After a growing delay, and no sooner than this.
    Retry(Duration),
    /// Never, unless the object comes back: its task ends.
    Forget,
}

/// Reconciles one object.
pub trait Worker: Send + 'static {
    /// For metrics and spans.
    fn kind(&self) -> &'static str;

    fn reconcile(&mut self) -> impl Future<Output = Result<Next, Error>> + Send;

    /// Returns when something other than the object has changed.
    fn changed(&mut self) -> impl Future<Output = ()> + Send;
}

/// Doubles from 100 ms to 15 s, with jitter so that a fleet does not retry in step.
#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    pub fn next(&mut self) -> Duration {
        self.0 = (self.0 + 1).min(16);
        (Duration::from_millis(50) * (1 << self.0))
            .min(Duration::from_secs(15))
            .mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}

/// Limits the passes that run at once. Retries queue apart, and a stuck pass gives up its permit,
/// so objects of a dead cluster cannot crowd out the others.
pub struct Limiter {
    fresh: Semaphore,
    retries: Semaphore,
    ended: Progress,
}

/// How many passes have ended within their permit. Limiters whose passes wait on the same servers
/// share one, since a busy server leaves each of them with only slow passes.
pub type Progress = Arc<AtomicUsize>;

impl Limiter {
    const TICK: Duration = Duration::from_millis(500);
    const MAX_TICKS: u8 = 8;

    pub fn new(at_once: usize, ended: Progress) -> Arc<Self> {
        Arc::new(Self { fresh: Semaphore::new(at_once), retries: Semaphore::new(at_once), ended })
    }

    /// While other passes end, a slow one means a busy API server, and more would swamp it.
    async fn hold<T>(&self, permit: impl Sized, pass: impl Future<Output = T>) -> T {
        let mut pass = pin!(pass);
        for _ in 0..Self::MAX_TICKS {
            let ended = self.ended.load(Relaxed);
            if let Ok(result) = timeout(Self::TICK, &mut pass).await {
                self.ended.fetch_add(1, Relaxed);
                return result;
            }
            if self.ended.load(Relaxed) == ended {
                break;
            }
        }
        drop(permit);
        pass.await
    }
}

/// The running tasks. Dropping the last handle stops them.
pub struct Tasks {
    running: Mutex<HashMap<Key, Task>>,
    limiter: Arc<Limiter>,
    resync: Duration,
}

struct Task {
    wakeup: Arc<Notify>,
    _handle: AbortOnDropHandle<()>,
}

impl Tasks {
    pub fn new(limiter: Arc<Limiter>, resync: Duration) -> Arc<Self> {
        Arc::new(Self { running: Mutex::default(), limiter, resync })
    }

    /// Gives `key` a pass soon. `make` gets what wakes the new task.
    pub fn wake<W: Worker>(self: &Arc<Self>, key: Key, make: impl FnOnce(&Key, &Arc<Notify>) -> W) {
        match self.running.lock().entry(key) {
            Entry::Occupied(task) => task.get().wakeup.notify_one(),
            Entry::Vacant(slot) => {
                let wakeup = Arc::new(Notify::new());
                let worker = Box::new(make(slot.key(), &wakeup));
                let work = work(Arc::downgrade(self), slot.key().clone(), worker, wakeup.clone());
                let task = tokio::spawn(while_leading(Box::pin(work)));
                slot.insert(Task { wakeup, _handle: AbortOnDropHandle::new(task) });
            }
        }
    }

    pub fn wake_all(&self) {
        self.running.lock().values().for_each(|task| task.wakeup.notify_one());
    }

    pub fn clear(&self) {
        self.running.lock().clear();
    }

    /// Ends the task of `key`, unless it was woken in the meantime.
    fn retire(&self, key: &Key, wakeup: &Notify) -> bool {
        let mut running = self.running.lock();
        wakeup.notified().now_or_never().is_none() && running.remove(key).is_some()
    }
}

async fn work<W: Worker>(tasks: Weak<Tasks>, key: Key, mut worker: Box<W>, wakeup: Arc<Notify>) {
    let Some((limiter, resync)) =
        tasks.upgrade().map(|tasks| (tasks.limiter.clone(), tasks.resync))
    else {
        return;
    };
    let mut backoff: Option<Backoff> = None;
    loop {
        let permit =
            if backoff.is_some() { &limiter.retries } else { &limiter.fresh }.acquire().await;
        // This pass sees whatever changed while it waited for its permit.
        wakeup.notified().now_or_never();
        let next = Box::pin(limiter.hold(permit, Box::pin(pass(&mut *worker, &key)))).await;
        let failures = backoff.take();
        let delay = match next {
            Next::Forget if tasks.upgrade().is_none_or(|tasks| tasks.retire(&key, &wakeup)) => {
                return;
            }
            Next::Forget => continue,
            Next::Retry(least) => backoff.insert(failures.unwrap_or_default()).next().max(least),
            Next::After(delay) => delay,
            Next::OnChange => resync.mul_f64(0.75 + fastrand::f64() / 2.0),
        };
        tokio::select! {
            () = wakeup.notified() => {}
            () = worker.changed() => {}
            () = sleep(delay) => {}
        }
    }
}

async fn pass(worker: &mut impl Worker, key: &Key) -> Next {
    let kind = worker.kind();
    let span = tracing::debug_span!(parent: None, "reconcile", kind, object = %key);
    let (next, result) = match worker.reconcile().instrument(span).await {
        Ok(next @ Next::Retry(_)) => (next, "retry"),
        Ok(next) => (next, "ok"),
        // The watch brings the newer object.
        Err(Error::Write(_, failure)) if failure.is_conflict() => {
            (Next::After(Duration::from_secs(1)), "retry")
        }
        Err(error) => {
            tracing::warn!(kind, object = %key, %error, "cannot reconcile; trying again");
            (Next::Retry(Duration::ZERO), "error")
        }
    };
    METRICS.reconciles.get_or_create(&[("kind", kind), ("result", result)]).inc();
    next
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For how many ticks a pass that never ends keeps its permit.
    async fn kept(others_end: bool) -> u8 {
        let progress = Progress::default();
        let [limiter, neighbour] = [(); 2].map(|()| Limiter::new(1, progress.clone()));
        let mut ticks = 0;
        let mut stuck =
            pin!(limiter.hold(limiter.fresh.acquire().await, std::future::pending::<()>()));
        stuck.as_mut().now_or_never();
        while limiter.fresh.available_permits() == 0 {
            if others_end {
                neighbour.hold((), async {}).await;
            }
            sleep(Limiter::TICK + Duration::from_millis(2)).await;
            stuck.as_mut().now_or_never();
            ticks += 1;
        }
        ticks
    }

    #[tokio::test]
    async fn a_slow_pass_keeps_its_permit_only_while_others_end_and_never_for_long() {
        assert_eq!((kept(false).await, kept(true).await), (1, Limiter::MAX_TICKS));
    }
}
