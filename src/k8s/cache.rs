//! An informer cache, which also reports whether its watch is live.

mod items;

use std::{convert::Infallible, sync::Arc, time::Duration};

use parking_lot::RwLock;
use tokio::{sync::watch, time::Instant};

use self::items::Items;
use super::{
    Api, Failure, Key, Record, Refresh, ResourceVersion, Source,
    feed::{Change, Decoded},
};

#[derive(Clone)]
enum Health {
    Starting,
    Live,
    Broken(Failure),
}

pub struct Cache<T> {
    items: RwLock<Items<T>>,
    health: watch::Sender<Health>,
}

/// The event handler of a [`Cache`].
pub trait Observer<T> {
    /// Called with the old and the new state. `new` is also `None` if the object is no longer
    /// [`Record::wanted`], or is missing from a relist.
    fn changed(&self, old: Option<&T>, new: Option<&T>);

    /// Called with the object's final state on a `DELETED` event. [`Self::changed`] follows.
    fn deleted(&self, _last: &Arc<T>) {}
}

impl<T, F: Fn(Option<&T>, Option<&T>)> Observer<T> for F {
    fn changed(&self, old: Option<&T>, new: Option<&T>) {
        self(old, new);
    }
}

impl<T: Record> Cache<T> {
    pub fn new() -> Self {
        Self { items: RwLock::new(Items::default()), health: watch::Sender::new(Health::Starting) }
    }

    pub fn is_live(&self) -> bool {
        matches!(*self.health.borrow(), Health::Live)
    }

    /// Whether the latest [`Self::follow`] got as far as being live.
    pub fn was_live(&self) -> bool {
        self.items.read().is_listed()
    }

    pub fn failure(&self) -> Option<Failure> {
        match &*self.health.borrow() {
            Health::Broken(failure) => Some(failure.clone()),
            _ => None,
        }
    }

    /// Waits until it has either come up or failed.
    pub async fn started(&self) -> Result<(), Failure> {
        match self.reaches(|health| !matches!(health, Health::Starting)).await {
            Health::Broken(failure) => Err(failure),
            _ => Ok(()),
        }
    }

    /// Waits until it is live.
    pub async fn live(&self) {
        self.reaches(|health| matches!(health, Health::Live)).await;
    }

    /// Waits until it fails.
    pub async fn broken(&self) -> Failure {
        loop {
            if let Health::Broken(failure) =
                self.reaches(|health| matches!(health, Health::Broken(_))).await
            {
                return failure;
            }
        }
    }

    async fn reaches(&self, state: fn(&Health) -> bool) -> Health {
        self.health.subscribe().wait_for(state).await.expect("`self` holds the sender").clone()
    }

    /// The last `resourceVersion` that the watch delivered. Later reads are at least that new.
    pub fn version(&self) -> ResourceVersion {
        self.items.read().version()
    }

    pub fn get(&self, key: &Key) -> Option<Arc<T>> {
        self.items.read().get(key).cloned()
    }

    /// Whether the object exists, but its latest state could not be decoded.
    pub fn is_undecodable(&self, key: &Key) -> bool {
        self.items.read().undecodable.contains(key)
    }

    /// The objects under `prefix`, in order.
    pub fn under(&self, prefix: &Key) -> Vec<Arc<T>> {
        self.select(prefix, None, usize::MAX, |_| true)
    }

    /// The first `limit` objects under `prefix` that come after `after` and pass `keep`.
    pub fn select(
        &self,
        prefix: &Key,
        after: Option<&Key>,
        limit: usize,
        keep: impl Fn(&T) -> bool,
    ) -> Vec<Arc<T>> {
        self.items
            .read()
            .under(prefix, after)
            .filter(|item| keep(item))
            .take(limit)
            .cloned()
            .collect()
    }

    /// Records what a request just returned, so that the next read sees it without the watch.
    pub fn wrote(&self, item: &Arc<T>) {
        self.items.write().wrote(item.key(), item.version(), item.wanted().then(|| item.clone()));
    }

    /// Records that `item`, as it was last seen, has been deleted.
    pub fn deleted(&self, item: &T) {
        self.items.write().deleted(item.key(), item.version());
    }

    /// Lists, then watches until something fails. The cache is live only in between.
    pub async fn follow(&self, api: &Api, source: &Source, observer: &impl Observer<T>) -> Failure {
        let Err(failure) = self.run(api, source, observer).await;
        self.health.send_replace(Health::Broken(failure.clone()));
        failure
    }

    async fn run(
        &self,
        api: &Api,
        source: &Source,
        observer: &impl Observer<T>,
    ) -> Result<Infallible, Failure> {
        self.health.send_replace(Health::Starting);
        self.items.write().restart();
        // Requests are boxed, so that a task does not keep room for them while it only watches.
        let listed = Box::pin(api.list_records::<T>(source)).await?;
        let mut version = listed.version;
        let watch = match api.refresh() {
            Refresh::ByWatch => Some(Box::pin(api.watch(source, version)).await?),
            Refresh::Never => None,
        };
        let changes = {
            let mut items = self.items.write();
            items.undecodable = listed.undecodable;
            items.replace(listed.records, version)
        };
        self.health.send_replace(Health::Live);
        for (old, new) in changes {
            observer.changed(old.as_deref(), new.as_deref());
        }
        let Some(mut watch) = watch else { return std::future::pending().await };
        loop {
            let opened = Instant::now();
            while let Some(change) = watch.next::<T>().await? {
                version = self.apply(change, observer);
            }
            if opened.elapsed() < Duration::from_secs(1) {
                return Err(Failure::Unreachable("the watch was closed at once".into()));
            }
            // Until the watch is open again, changes go unseen.
            self.health.send_replace(Health::Starting);
            watch = Box::pin(api.watch(source, version)).await?;
            self.health.send_replace(Health::Live);
        }
    }

    /// Returns the `resourceVersion` to resume the watch from.
    fn apply(&self, change: Change<T>, observer: &impl Observer<T>) -> ResourceVersion {
        let (key, version, new, last) = match change {
            Change::Bookmark(version) => return version,
            Change::Put(Decoded::Skipped(stamp)) => {
                self.items.write().undecodable.insert(stamp.key());
                // Wakes the object's subscribers, so that they find out that it is undecodable.
                if let Some(old) = self.get(&stamp.key()) {
                    observer.changed(Some(&old), Some(&old));
                }
                return stamp.version();
            }
            Change::Put(Decoded::Record(item)) => {
                (item.key(), item.version(), item.wanted().then(|| Arc::new(item)), None)
            }
            Change::Deleted(Decoded::Skipped(stamp)) => (stamp.key(), stamp.version(), None, None),
            Change::Deleted(Decoded::Record(item)) => {
                let item = Arc::new(item);
                observer.deleted(&item);
                (item.key(), item.version(), None, item.wanted().then_some(item))
            }
        };
        let difference = self.items.write().saw(key, version, new);
        if let Some((old, new)) = difference {
            // An object that this process deleted has left the cache already.
            let old = old.or(last);
            if old.is_some() || new.is_some() {
                observer.changed(old.as_deref(), new.as_deref());
            }
        }
        version
    }
}
