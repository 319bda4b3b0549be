//! A local copy of a set of objects, which says whether it can be believed.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    ops::Bound::{Excluded, Included, Unbounded},
    sync::Arc,
    time::Duration,
};

use parking_lot::RwLock;
use tokio::{sync::watch, time::Instant};

use super::{Api, Failure, Key, Record, Source, Version, feed::Change};

#[derive(Clone)]
enum Health {
    Starting,
    Live,
    Broken(Failure),
}

pub struct Mirror<T> {
    items: RwLock<Items<T>>,
    health: watch::Sender<Health>,
}

/// Told of each object that changed, with its earlier and its new state.
pub trait Observer<T>: Fn(Option<&T>, Option<&T>) {}
impl<T, F: Fn(Option<&T>, Option<&T>)> Observer<T> for F {}

impl<T: Record> Mirror<T> {
    pub fn new() -> Self {
        Self { items: RwLock::new(Items::default()), health: watch::Sender::new(Health::Starting) }
    }

    pub fn is_live(&self) -> bool {
        matches!(*self.health.borrow(), Health::Live)
    }

    /// Whether the latest [`Self::follow`] got as far as being live.
    pub fn was_live(&self) -> bool {
        self.items.read().version != Version::default()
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

    pub fn get(&self, key: &Key) -> Option<Arc<T>> {
        self.items.read().entries.get(key)?.item.clone()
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
        let start = after.filter(|after| *after >= prefix).map_or(Included(prefix), Excluded);
        let items = self.items.read();
        let entries =
            items.entries.range((start, Unbounded)).take_while(|(key, _)| prefix.covers(key));
        entries
            .filter_map(|(_, entry)| entry.item.as_ref())
            .filter(|item| keep(item))
            .take(limit)
            .cloned()
            .collect()
    }

    /// Records what a request just returned, so that the next read sees it without the watch.
    pub fn wrote(&self, item: &Arc<T>) {
        self.items.write().wrote(
            item.key(),
            item.version(),
            Some(item.clone()).filter(|item| item.wanted()),
        );
    }

    /// Records that `item`, as it was last seen, has been deleted.
    pub fn deleted(&self, item: &T) {
        self.items.write().deleted(item.key(), item.version());
    }

    /// Lists, then watches until something fails. The mirror is live only in between.
    pub async fn follow(&self, api: &Api, source: &Source, observer: impl Observer<T>) -> Failure {
        let Err(failure) = self.run(api, source, observer).await;
        self.health.send_replace(Health::Broken(failure.clone()));
        failure
    }

    async fn run(
        &self,
        api: &Api,
        source: &Source,
        observer: impl Observer<T>,
    ) -> Result<Infallible, Failure> {
        self.health.send_replace(Health::Starting);
        self.items.write().restart();
        let (listed, mut version) = api.list_records::<T>(source).await?;
        let mut watch = api.watch(source, version).await?;
        let changes = self.items.write().replace(listed, version);
        self.health.send_replace(Health::Live);
        for (old, new) in changes {
            observer(old.as_deref(), new.as_deref());
        }
        loop {
            let opened = Instant::now();
            while let Some(change) = watch.next::<T>().await? {
                let (item, present) = match change {
                    Change::Put(item) => (item, true),
                    Change::Gone(item) => (item, false),
                    Change::Reached(reached) => {
                        version = reached;
                        continue;
                    }
                };
                version = item.version();
                let item = Arc::new(item);
                let new = Some(item.clone()).filter(|item| present && item.wanted());
                let Some((old, new)) = self.items.write().saw(item.key(), version, new) else {
                    continue;
                };
                // An object that this process deleted has left the mirror already.
                let old = old.or(Some(item).filter(|item| !present && item.wanted()));
                if old.is_some() || new.is_some() {
                    observer(old.as_deref(), new.as_deref());
                }
            }
            if opened.elapsed() < Duration::from_secs(1) {
                return Err(Failure::Unreachable("the watch was closed at once".into()));
            }
            // Until the watch is open again, changes go unseen.
            self.health.send_replace(Health::Starting);
            watch = api.watch(source, version).await?;
            self.health.send_replace(Health::Live);
        }
    }
}

struct Items<T> {
    entries: BTreeMap<Key, Entry<T>>,
    /// How far the watch has come.
    version: Version,
}

struct Entry<T> {
    version: Version,
    /// `None` hides an object from the watch's older news of it.
    item: Option<Arc<T>>,
    /// Whether it came from a request and the watch has yet to catch up.
    ahead: bool,
}

type Difference<T> = (Option<Arc<T>>, Option<Arc<T>>);

impl<T> Default for Items<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), version: Version::default() }
    }
}

impl<T: Record> Items<T> {
    /// Forgets versions, which go backwards when etcd is restored.
    fn restart(&mut self) {
        self.version = Version::default();
        self.entries.values_mut().for_each(|entry| entry.ahead = false);
    }

    fn wrote(&mut self, key: Key, version: Version, item: Option<Arc<T>>) {
        if version > self.version
            && self.entries.get(&key).is_none_or(|entry| entry.version < version)
        {
            self.entries.insert(key, Entry { version, item, ahead: true });
        }
    }

    fn deleted(&mut self, key: Key, version: Version) {
        let known =
            self.entries.get(&key).map_or(version > self.version, |entry| entry.version <= version);
        if known {
            self.entries.insert(key, Entry { version, item: None, ahead: true });
        }
    }

    /// Applies a watch event, unless something newer is known.
    fn saw(&mut self, key: Key, version: Version, item: Option<Arc<T>>) -> Option<Difference<T>> {
        self.version = version;
        if let Some(entry) = self.entries.get(&key).filter(|entry| entry.ahead) {
            let hidden = entry.item.is_none() && item.is_some();
            if entry.version > version || (entry.version == version && hidden) {
                return None;
            }
        }
        let old = match item.clone() {
            None => self.entries.remove(&key),
            item => self.entries.insert(key, Entry { version, item, ahead: false }),
        };
        Some((old.and_then(|old| old.item), item))
    }

    fn replace(&mut self, listed: Vec<Arc<T>>, version: Version) -> Vec<Difference<T>> {
        self.version = version;
        let mut before = std::mem::take(&mut self.entries);
        let mut changes = Vec::new();
        for item in listed {
            let (key, current) = (item.key(), item.version());
            let entry = match before.remove(&key) {
                Some(old) if old.version == current || (old.ahead && old.version > current) => old,
                old => {
                    changes.push((old.and_then(|old| old.item), Some(item.clone())));
                    Entry { version: current, item: Some(item), ahead: false }
                }
            };
            self.entries.insert(key, entry);
        }
        for (key, old) in before {
            if old.ahead && old.version > version {
                self.entries.insert(key, old);
            } else if old.item.is_some() {
                changes.push((old.item, None));
            }
        }
        changes
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::k8s::Stamp;

    fn at(version: u64) -> Version {
        version.to_string().into()
    }

    fn stamp(version: u64) -> Arc<Stamp> {
        serde_json::from_value(json!({"metadata": {"name": "a", "resourceVersion": at(version)}}))
            .unwrap()
    }

    fn key() -> Key {
        stamp(0).key()
    }

    fn held(items: &Items<Stamp>) -> Option<Version> {
        items.entries.get(&key())?.item.as_ref().map(|item| item.version())
    }

    #[test]
    fn a_lagging_watch_or_list_does_not_undo_a_write() {
        let mut items = Items::default();
        items.wrote(key(), at(9), Some(stamp(9)));
        items.replace(Vec::new(), at(4));
        items.saw(key(), at(5), Some(stamp(5)));
        items.saw(key(), at(6), None);
        assert_eq!(held(&items), Some(at(9)));
    }

    #[test]
    fn a_late_reply_does_not_revive_what_the_watch_saw_deleted() {
        let mut items = Items::<Stamp>::default();
        items.saw(key(), at(7), None);
        items.wrote(key(), at(6), Some(stamp(6)));
        assert_eq!(held(&items), None);
    }

    #[test]
    fn a_deleted_object_stays_hidden_until_the_watch_confirms_it() {
        let mut items = Items::default();
        items.deleted(key(), at(5));
        items.saw(key(), at(5), Some(stamp(5)));
        assert_eq!(held(&items), None);
        items.saw(key(), at(6), None);
        assert!(items.entries.is_empty());
    }

    #[test]
    fn a_restored_etcd_is_believed_after_the_next_list() {
        let mut items = Items::default();
        items.wrote(key(), at(900), Some(stamp(900)));
        items.restart();
        items.replace(vec![stamp(3)], at(4));
        assert_eq!(held(&items), Some(at(3)));
    }
}
