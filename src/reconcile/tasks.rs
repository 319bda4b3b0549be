//! One task for each object, so that no object waits for another's trouble.

use std::{
    collections::{HashMap, hash_map::Entry},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::future::OptionFuture;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, Semaphore},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::Interruption;
use crate::{k8s::Key, telemetry::metrics::METRICS};

/// When an object's next pass is due.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// When something changes.
    OnChange,
    /// After this long, or when something changes.
    After(Duration),
    /// After a growing delay, or when something changes.
    Retry,
    /// Never, unless the object comes back: its task ends.
    Forget,
}

/// Reconciles one object.
pub trait Worker: Send + 'static {
    /// For metrics and spans.
    fn kind(&self) -> &'static str;

    fn turns(&self) -> &Arc<Turns>;

    fn pass(&mut self) -> impl Future<Output = Result<Next, Interruption>> + Send;

    /// Returns when there is news other than a change of the object itself.
    fn news(&mut self) -> impl Future<Output = ()> + Send;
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

/// Limits the passes that run at once. Retries queue apart, and a stuck pass gives up its turn,
/// so objects of a dead cluster cannot crowd out the others.
pub struct Turns {
    fresh: Semaphore,
    retries: Semaphore,
    /// How many passes have ended within their turn.
    ended: AtomicUsize,
}

impl Turns {
    const TICK: Duration = Duration::from_millis(500);
    const MAX_TICKS: u8 = 8;

    pub fn new(at_once: usize) -> Arc<Self> {
        Arc::new(Self {
            fresh: Semaphore::new(at_once),
            retries: Semaphore::new(at_once),
            ended: AtomicUsize::new(0),
        })
    }

    /// While other passes end, a slow one means a busy API server, and more would swamp it.
    async fn hold<T>(&self, turn: impl Sized, pass: impl Future<Output = T>) -> T {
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
        drop(turn);
        pass.await
    }
}

/// The running tasks. Dropping the last handle stops them.
#[derive(Default)]
pub struct Tasks(Mutex<HashMap<Key, Task>>);

struct Task {
    wakeup: Arc<Notify>,
    _handle: AbortOnDropHandle<()>,
}

impl Tasks {
    /// Gives `key` a pass soon. `make` gets the wakeup that wakes the new task.
    pub fn wake<W: Worker>(self: &Arc<Self>, key: Key, make: impl FnOnce(&Key, &Arc<Notify>) -> W) {
        match self.0.lock().entry(key) {
            Entry::Occupied(task) => task.get().wakeup.notify_one(),
            Entry::Vacant(slot) => {
                let wakeup = Arc::new(Notify::new());
                let task = tokio::spawn(work(
                    Arc::downgrade(self),
                    slot.key().clone(),
                    Box::new(make(slot.key(), &wakeup)),
                    wakeup.clone(),
                ));
                slot.insert(Task { wakeup, _handle: AbortOnDropHandle::new(task) });
            }
        }
    }

    pub fn nudge_all(&self) {
        self.0.lock().values().for_each(|task| task.wakeup.notify_one());
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }

    /// Ends the task of `key`, unless it was woken in the meantime.
    fn retire(&self, key: &Key, wakeup: &Notify) -> bool {
        let mut tasks = self.0.lock();
        let idle = futures::FutureExt::now_or_never(wakeup.notified()).is_none();
        idle && tasks.remove(key).is_some()
    }
}

async fn work<W: Worker>(
    tasks: std::sync::Weak<Tasks>,
    key: Key,
    mut worker: Box<W>,
    wakeup: Arc<Notify>,
) {
    let (mut backoff, mut failing) = (Backoff::default(), false);
    loop {
        let turns = worker.turns().clone();
        let turn = if failing { &turns.retries } else { &turns.fresh }.acquire().await;
        // This pass sees whatever rang while it waited for its turn.
        futures::FutureExt::now_or_never(wakeup.notified());
        let next = Box::pin(turns.hold(turn, Box::pin(pass(&mut *worker, &key)))).await;
        failing = next == Next::Retry;
        let delay = match next {
            Next::Forget if tasks.upgrade().is_none_or(|tasks| tasks.retire(&key, &wakeup)) => {
                return;
            }
            Next::Forget => continue,
            Next::Retry => Some(backoff.next()),
            Next::After(delay) => Some(delay),
            Next::OnChange => None,
        };
        if !failing {
            backoff = Backoff::default();
        }
        tokio::select! {
            () = wakeup.notified() => {}
            () = worker.news() => {}
            Some(()) = OptionFuture::from(delay.map(|delay| Box::pin(sleep(delay)))) => {}
        }
    }
}

async fn pass(worker: &mut impl Worker, key: &Key) -> Next {
    let kind = worker.kind();
    let span = tracing::debug_span!(parent: None, "reconcile", kind, object = %key);
    let next = match worker.pass().instrument(span).await {
        Ok(next) => next,
        // The watch brings the newer object, or the news that it is gone.
        Err(Interruption::Kubernetes(failure))
            if failure.is_conflict() || failure.is_not_found() =>
        {
            Next::After(Duration::from_secs(1))
        }
        Err(error) => {
            tracing::warn!(kind, object = %key, %error, "cannot reconcile; trying again");
            Next::Retry
        }
    };
    METRICS
        .reconciles
        .get_or_create(&[
            ("kind", kind),
            ("result", if next == Next::Retry { "retry" } else { "ok" }),
        ])
        .inc();
    next
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    /// For how many ticks a pass that never ends keeps its turn.
    async fn kept(others_end: bool) -> u8 {
        let (turns, mut ticks) = (Turns::new(1), 0);
        let mut stuck = pin!(turns.hold(turns.fresh.acquire().await, std::future::pending::<()>()));
        stuck.as_mut().now_or_never();
        while turns.fresh.available_permits() == 0 {
            if others_end {
                turns.hold((), async {}).await;
            }
            sleep(Turns::TICK + Duration::from_millis(2)).await;
            stuck.as_mut().now_or_never();
            ticks += 1;
        }
        ticks
    }

    #[tokio::test]
    async fn a_slow_pass_keeps_its_turn_only_while_others_end_and_never_for_long() {
        assert_eq!((kept(false).await, kept(true).await), (1, Turns::MAX_TICKS));
    }
}
