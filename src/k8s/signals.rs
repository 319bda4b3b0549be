//! Wakes an object's subscribers when it changes.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Key;

#[derive(Clone, Default)]
pub struct Signals(Arc<Mutex<Waiters>>);

#[derive(Default)]
struct Waiters {
    by_key: BTreeMap<(Key, u64), Arc<Notify>>,
    last_id: u64,
}

/// Unsubscribes when dropped.
pub struct Subscription {
    signals: Signals,
    slot: (Key, u64),
}

impl Signals {
    /// `wakeup` keeps one wake-up, so a change between two waits is not lost.
    pub fn subscribe(&self, key: Key, wakeup: &Arc<Notify>) -> Subscription {
        let mut waiters = self.0.lock();
        waiters.last_id += 1;
        let slot = (key, waiters.last_id);
        waiters.by_key.insert(slot.clone(), wakeup.clone());
        Subscription { signals: self.clone(), slot }
    }

    /// Whether anyone waits on a key that `prefix` covers.
    pub fn any_under(&self, prefix: &Key) -> bool {
        self.0
            .lock()
            .by_key
            .range((prefix.clone(), 0)..)
            .next()
            .is_some_and(|((key, _), _)| prefix.covers(key))
    }

    /// Wakes everyone who waits on a key that `prefix` covers.
    pub fn wake(&self, prefix: &Key) {
        let waiters = self.0.lock();
        let covered = waiters
            .by_key
            .range((prefix.clone(), 0)..)
            .take_while(|((key, _), _)| prefix.covers(key));
        for (_, wakeup) in covered {
            wakeup.notify_one();
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.signals.0.lock().by_key.remove(&self.slot);
    }
}
