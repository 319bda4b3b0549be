//! Caches of one kind, started on demand and no wider than they need to be.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::RwLock;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::{Api, Cache, Failure, Key, Record, Signals, Source};

/// The least time between two starts, however often a watch breaks.
const MIN_RESTART_INTERVAL: Duration = Duration::from_millis(200);
/// How long a Forbidden error is cached before the list is tried again.
const FORBIDDEN_TTL: Duration = Duration::from_secs(2);

/// Up to this many namespaces get a watch each, so that narrowly used credentials do not cache the
/// whole cluster.
const MAX_NAMESPACE_WATCHES: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// One watch for each namespace while they are few, then one on the cluster if that is allowed.
    Widest,
    Namespace,
}

/// The key to wake for an object, given its earlier state.
type Wakes<T> = fn(Option<&T>, &T) -> Option<Key>;

pub struct Scoped<T> {
    api: Api,
    reach: Reach,
    source: fn(&str) -> Source,
    signals: Signals,
    wakes: Wakes<T>,
    /// By namespace; the empty one is the cluster.
    slots: RwLock<HashMap<String, Slot<T>>>,
}

struct Slot<T> {
    cache: Arc<Cache<T>>,
    started: Instant,
    used: AtomicBool,
    _task: AbortOnDropHandle<()>,
}

/// Reads in the whole cluster, or in `namespace` where the credentials allow no more.
pub async fn cluster_wide_or<'a, T, F: Future<Output = Result<T, Failure>>>(
    namespace: &'a str,
    read: impl Fn(&'a str) -> F,
) -> Result<T, Failure> {
    match read("").await {
        Err(failure) if failure.is_forbidden() => read(namespace).await,
        result => result,
    }
}

impl<T: Record> Scoped<T> {
    /// A change to an object wakes the key that `wakes` gives for it; a break wakes its scope.
    pub fn new(
        api: &Api,
        reach: Reach,
        source: fn(&str) -> Source,
        signals: &Signals,
        wakes: Wakes<T>,
    ) -> Self {
        Self {
            api: api.clone(),
            reach,
            source,
            signals: signals.clone(),
            wakes,
            slots: RwLock::default(),
        }
    }

    /// A live cache that covers `namespace`, or the whole cluster when that is empty.
    pub async fn cache(&self, namespace: &str) -> Result<Arc<Cache<T>>, Failure> {
        match self.live(namespace) {
            Some(cache) => Ok(cache),
            None => Box::pin(self.start(namespace)).await,
        }
    }

    /// A live cache of the whole cluster, or of `namespace` where the credentials allow no more.
    pub async fn widest(&self, namespace: &str) -> Result<Arc<Cache<T>>, Failure> {
        match self.live(namespace).filter(|_| self.slots.read().contains_key("")) {
            Some(cache) => Ok(cache),
            None => cluster_wide_or(namespace, |scope| self.cache(scope)).await,
        }
    }

    /// As [`Self::cache`], but starts nothing.
    pub fn live(&self, namespace: &str) -> Option<Arc<Cache<T>>> {
        let slots = self.slots.read();
        let slot = ["", namespace]
            .iter()
            .filter_map(|scope| slots.get(*scope))
            .find(|slot| slot.cache.is_live())?;
        slot.used.store(true, Relaxed);
        Some(slot.cache.clone())
    }

    pub fn all_live(&self) -> Vec<Arc<Cache<T>>> {
        self.slots
            .read()
            .values()
            .map(|slot| slot.cache.clone())
            .filter(|cache| cache.is_live())
            .collect()
    }

    /// Visits the caches that cover `namespace`, including one that is still starting.
    pub fn each(&self, namespace: &str, visit: impl Fn(&Cache<T>)) {
        let slots = self.slots.read();
        for scope in ["", namespace] {
            if let Some(slot) = slots.get(scope)
                && slot.cache.failure().is_none()
            {
                visit(&slot.cache);
            }
        }
    }

    /// Stops the caches that nobody has used since the last sweep and nobody waits on.
    pub fn sweep(&self) {
        self.drop_narrow();
        self.slots.write().retain(|namespace, slot| {
            slot.used.swap(false, Relaxed) || self.signals.any_under(&Key::scope(namespace))
        });
    }

    async fn start(&self, namespace: &str) -> Result<Arc<Cache<T>>, Failure> {
        let many = || {
            let slots = self.slots.read();
            slots.contains_key("")
                || (slots.len() >= MAX_NAMESPACE_WATCHES && !slots.contains_key(namespace))
        };
        let cache = if !namespace.is_empty() && self.reach == Reach::Widest && many() {
            cluster_wide_or(namespace, |scope| self.start_in(scope)).await?
        } else {
            self.start_in(namespace).await?
        };
        self.drop_narrow();
        Ok(self.live(namespace).unwrap_or(cache))
    }

    /// Stops the namespaced caches that a cluster-wide one has replaced. Those that are still
    /// starting stay, since a caller waits for them.
    fn drop_narrow(&self) {
        let mut slots = self.slots.write();
        if !slots.get("").is_some_and(|wide| wide.cache.is_live()) {
            return;
        }
        slots.retain(|namespace, slot| {
            let replaced = !namespace.is_empty() && slot.cache.is_live();
            if replaced {
                self.signals.wake(&Key::scope(namespace));
            }
            !replaced
        });
    }

    async fn start_in(&self, namespace: &str) -> Result<Arc<Cache<T>>, Failure> {
        let cache = {
            let mut slots = self.slots.write();
            let slot = slots.get(namespace);
            let usable = |slot: &&Slot<T>| {
                slot.cache.failure().is_none_or(|failure| {
                    failure.is_forbidden() && slot.started.elapsed() < FORBIDDEN_TTL
                })
            };
            if let Some(slot) = slot.filter(usable) {
                slot.used.store(true, Relaxed);
                slot.cache.clone()
            } else {
                let now = Instant::now();
                let slot = self.spawn(
                    namespace,
                    slot.map_or(now, |slot| now.max(slot.started + MIN_RESTART_INTERVAL)),
                );
                let cache = slot.cache.clone();
                slots.insert(namespace.to_owned(), slot);
                cache
            }
        };
        cache.started().await.map(|()| cache)
    }

    fn spawn(&self, namespace: &str, started: Instant) -> Slot<T> {
        let cache = Arc::new(Cache::new());
        let api = self.api.clone();
        let source = (self.source)(namespace);
        let scope = Key::scope(namespace);
        let followed = cache.clone();
        let signals = self.signals.clone();
        let wakes = self.wakes;
        let task = tokio::spawn(async move {
            sleep_until(started).await;
            let observe = |old: Option<&T>, new: Option<&T>| {
                let key = match new {
                    Some(new) => wakes(old, new),
                    None => old.and_then(|deleted| wakes(None, deleted)),
                };
                if let Some(key) = key {
                    signals.wake(&key);
                }
            };
            let failure = followed.follow(&api, &source, &observe).await;
            // If it never came up, its callers get the failure from `started`.
            if followed.was_live() {
                tracing::info!(server = api.server(), ?source, %failure, "a watch broke");
                signals.wake(&scope);
            }
        });
        Slot { cache, started, used: AtomicBool::new(true), _task: AbortOnDropHandle::new(task) }
    }
}
