//! Limits how many passes run at once, and lets those that can wait go last.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::limiter::{Limiter, Permit, Progress};

/// A burst is over once no other pass has started or ended for this long.
const LULL: Duration = Duration::from_millis(200);
/// One busy tenant can keep a lull from coming, but cannot fill the queue.
const MAX_WAIT_FOR_LULL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Queue {
    Fresh,
    /// Apart from the others, so that failing objects cannot starve them.
    Retries,
    /// Runs only between bursts.
    Deferred,
}

pub struct Queues {
    limiters: [Limiter; 3],
    /// The queues that these are a share of.
    parent: Option<Arc<Queues>>,
    ended: Progress,
    busy_at: Arc<Mutex<Instant>>,
}

/// The right to run one pass.
pub struct Turn<'a> {
    own: Permit<'a>,
    parents: Option<Permit<'a>>,
    /// `None` for a pass that does not count as part of a burst.
    busy_at: Option<&'a Mutex<Instant>>,
}

fn limiters(at_once: usize, ended: &Progress) -> [Limiter; 3] {
    [(); 3].map(|()| Limiter::for_tasks(at_once, ended.clone()))
}

impl Queues {
    pub fn new(at_once: usize) -> Arc<Self> {
        let ended = Progress::default();
        let busy_at = Arc::new(Mutex::new(Instant::now()));
        Arc::new(Self { limiters: limiters(at_once, &ended), parent: None, ended, busy_at })
    }

    /// Queues that take at most `at_once` of these ones' turns.
    pub fn share(self: &Arc<Self>, at_once: usize) -> Arc<Self> {
        Arc::new(Self {
            limiters: limiters(at_once, &self.ended),
            parent: Some(self.clone()),
            ended: self.ended.clone(),
            busy_at: self.busy_at.clone(),
        })
    }

    pub async fn turn(&self, queue: Queue) -> Turn<'_> {
        let queued_at = Instant::now();
        let own = self.limiters[queue as usize].acquire().await;
        let parents = match &self.parent {
            Some(parent) => Some(parent.limiters[queue as usize].acquire().await),
            None => None,
        };
        while queue == Queue::Deferred && self.is_busy(queued_at.elapsed()) {
            sleep(LULL).await;
        }
        Turn { own, parents, busy_at: (queue == Queue::Fresh).then_some(&self.busy_at) }
    }

    /// Whether a deferred pass that has `waited` so long has to wait on.
    fn is_busy(&self, waited: Duration) -> bool {
        let all = self.parent.as_deref().unwrap_or(self);
        all.limiters[Queue::Fresh as usize].is_full()
            || (waited < MAX_WAIT_FOR_LULL && self.busy_at.lock().elapsed() < LULL)
    }
}

impl Turn<'_> {
    /// See [`Permit::run`].
    pub async fn run<T>(self, pass: impl Future<Output = T>, is_answer: fn(&T) -> bool) -> T {
        let Self { own, parents, busy_at } = self;
        let mark = || busy_at.map(|busy_at| *busy_at.lock() = Instant::now());
        mark();
        let result = match parents {
            Some(parents) => own.run(parents.run(pass, is_answer), is_answer).await,
            None => own.run(pass, is_answer).await,
        };
        mark();
        result
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_share_leaves_turns_to_others_and_all_shares_have_one_limit() {
        let all = Queues::new(3);
        let [flooder, other] = [(); 2].map(|()| all.share(2));
        let turns = [&flooder, &flooder, &flooder, &other, &other]
            .map(|share| share.turn(Queue::Fresh).now_or_never());
        assert_eq!(turns.each_ref().map(Option::is_some), [true, true, false, true, false]);
        assert!(other.turn(Queue::Retries).now_or_never().is_some());
    }

    #[tokio::test]
    async fn a_deferred_pass_waits_for_the_passes_of_every_share() {
        let all = Queues::new(4);
        let [busy, other] = [(); 2].map(|()| all.share(2));
        let mut deferred = pin!(other.turn(Queue::Deferred));
        deferred.as_mut().now_or_never();
        let last_pass = busy.turn(Queue::Fresh).await.run(async { Instant::now() }, |_| true).await;
        deferred.await;
        assert!(last_pass.elapsed() >= LULL);
    }

    #[tokio::test]
    async fn only_a_full_queue_defers_a_pass_for_long() {
        let all = Queues::new(2);
        let [one, other] = [(); 2].map(|()| all.share(1));
        let _first = one.turn(Queue::Fresh).await;
        assert!(!one.is_busy(MAX_WAIT_FOR_LULL));
        let _second = other.turn(Queue::Fresh).await;
        assert!(one.is_busy(MAX_WAIT_FOR_LULL));
    }
}
