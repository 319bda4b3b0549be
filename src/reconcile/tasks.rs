//! One task for each object, so that a slow or failing object blocks no other.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{Arc, Weak},
    time::Duration,
};

use futures::{FutureExt, future::OptionFuture};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{
    Error,
    queues::{Queue, Queues},
    while_leading,
};
use crate::{
    api::status::CallError, backoff::Backoff, k8s::Key, model::Reason, telemetry::metrics::METRICS,
};

/// When to requeue an object. A change always triggers a pass sooner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Next {
    /// At the resync.
    #[default]
    OnChange,
    After(Duration),
    /// Once the other objects have had their passes. At the latest after this long, or at the resync.
    Deferred(Option<Duration>),
    /// After a growing delay, and no sooner than this.
    Retry(Duration),
    /// Never, unless the object comes back: its task ends.
    Forget,
}

impl Next {
    /// Requeues after `delay` at the latest.
    pub fn within(self, delay: Option<Duration>) -> Self {
        match (self, delay) {
            (Self::OnChange, Some(delay)) => Self::After(delay),
            (Self::After(due), Some(delay)) => Self::After(due.min(delay)),
            (Self::Deferred(due), Some(delay)) => {
                Self::Deferred(Some(due.map_or(delay, |due| due.min(delay))))
            }
            _ => self,
        }
    }

    /// For a pass that has left writes to the next one, so that they delay no other object.
    pub fn with_deferred_writes(self) -> Self {
        match self {
            Self::OnChange => Self::Deferred(None),
            Self::After(delay) => Self::Deferred(Some(delay)),
            _ => self,
        }
    }

    /// For a pass that has reported `error`.
    pub fn after_error(self, error: &CallError) -> Self {
        if error.needs_an_edit() {
            return self.within(error.retry_after);
        }
        Self::Retry(error.retry_after.filter(|_| error.is(Reason::Overloaded)).unwrap_or_default())
    }

    /// Whether the servers answered the pass, if only to ask for a pause.
    fn was_answered(&self) -> bool {
        *self != Self::Retry(Duration::ZERO)
    }
}

/// Reconciles one object.
pub trait Worker: Send + 'static {
    /// For metrics and spans.
    fn kind(&self) -> &'static str;

    fn reconcile(&mut self) -> impl Future<Output = Result<Next, Error>> + Send;

    /// Returns when something other than the object has changed.
    fn changed(&mut self) -> impl Future<Output = ()> + Send;
}

/// The running tasks. Dropping the last handle stops them.
pub struct Tasks {
    running: Mutex<HashMap<Key, Task>>,
    queues: Arc<Queues>,
    resync: Duration,
}

struct Task {
    wakeup: Arc<Notify>,
    _handle: AbortOnDropHandle<()>,
}

impl Tasks {
    pub fn new(queues: Arc<Queues>, resync: Duration) -> Arc<Self> {
        Arc::new(Self { running: Mutex::default(), queues, resync })
    }

    /// Enqueues `key`. If it has no task yet, `make` builds the worker from the key and the task's `Notify`.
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
    let Some((queues, resync)) = tasks.upgrade().map(|tasks| (tasks.queues.clone(), tasks.resync))
    else {
        return;
    };
    let mut backoff: Option<Backoff> = None;
    let mut granted = None;
    loop {
        let turn = match granted.take() {
            Some(turn) => turn,
            None if backoff.is_some() => Box::pin(queues.turn(Queue::Retries)).await,
            None => Box::pin(queues.turn(Queue::Fresh)).await,
        };
        // This pass sees whatever changed while it waited for its turn.
        wakeup.notified().now_or_never();
        let next = Box::pin(turn.run(Box::pin(pass(&mut *worker, &key)), Next::was_answered)).await;
        let failures = backoff.take();
        let delay = match next {
            Next::Forget if tasks.upgrade().is_none_or(|tasks| tasks.retire(&key, &wakeup)) => {
                return;
            }
            Next::Forget => continue,
            Next::Retry(least) => backoff.insert(failures.unwrap_or_default()).next().max(least),
            Next::After(delay) | Next::Deferred(Some(delay)) => delay,
            Next::OnChange | Next::Deferred(None) => resync.mul_f64(0.75 + fastrand::f64() / 2.0),
        };
        let deferred =
            matches!(next, Next::Deferred(_)).then(|| Box::pin(queues.turn(Queue::Deferred)));
        tokio::select! {
            Some(turn) = OptionFuture::from(deferred) => granted = Some(turn),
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
