//! Merges a list, a watch and this process's own writes, whichever order they arrive in.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound::{Excluded, Included, Unbounded},
    sync::Arc,
};

use crate::k8s::{Key, Record, ResourceVersion};

pub struct Items<T> {
    entries: BTreeMap<Key, Entry<T>>,
    /// The last `resourceVersion` that the list or the watch delivered.
    version: ResourceVersion,
    /// By namespace and name. An entry for one of these is its last state that could be decoded.
    pub undecodable: BTreeSet<Key>,
}

struct Entry<T> {
    version: ResourceVersion,
    /// `None` is a tombstone, which keeps older watch events from reviving a deleted object.
    item: Option<Arc<T>>,
    /// Whether it came from a request and the watch has yet to catch up.
    ahead: bool,
}

type Difference<T> = (Option<Arc<T>>, Option<Arc<T>>);

impl<T> Default for Items<T> {
    fn default() -> Self {
        Self {
            entries: BTreeMap::new(),
            version: ResourceVersion::default(),
            undecodable: BTreeSet::new(),
        }
    }
}

impl<T: Record> Items<T> {
    /// Whether a list has come since the last restart.
    pub fn is_listed(&self) -> bool {
        self.version != ResourceVersion::default()
    }

    pub fn version(&self) -> ResourceVersion {
        self.version
    }

    pub fn get(&self, key: &Key) -> Option<&Arc<T>> {
        self.entries.get(key)?.item.as_ref()
    }

    /// The objects under `prefix` that come after `after`, in order.
    pub fn under(&self, prefix: &Key, after: Option<&Key>) -> impl Iterator<Item = &Arc<T>> {
        let start = after.filter(|after| *after >= prefix).map_or(Included(prefix), Excluded);
        let entries =
            self.entries.range((start, Unbounded)).take_while(|(key, _)| prefix.covers(key));
        entries.filter_map(|(_, entry)| entry.item.as_ref())
    }

    /// Forgets versions, which go backwards when etcd is restored.
    pub fn restart(&mut self) {
        self.version = ResourceVersion::default();
        for entry in self.entries.values_mut() {
            entry.ahead = false;
        }
    }

    pub fn wrote(&mut self, key: Key, version: ResourceVersion, item: Option<Arc<T>>) {
        if version > self.version
            && self.entries.get(&key).is_none_or(|entry| entry.version < version)
        {
            self.entries.insert(key, Entry { version, item, ahead: true });
        }
    }

    pub fn deleted(&mut self, key: Key, version: ResourceVersion) {
        let known =
            self.entries.get(&key).map_or(version > self.version, |entry| entry.version <= version);
        if known {
            self.entries.insert(key, Entry { version, item: None, ahead: true });
        }
    }

    /// Applies a watch event, unless something newer is known.
    pub fn saw(
        &mut self,
        key: Key,
        version: ResourceVersion,
        item: Option<Arc<T>>,
    ) -> Option<Difference<T>> {
        self.version = version;
        self.undecodable.remove(&key);
        if let Some(entry) = self.entries.get(&key)
            && entry.ahead
        {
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

    pub fn replace(&mut self, listed: Vec<Arc<T>>, version: ResourceVersion) -> Vec<Difference<T>> {
        self.version = version;
        let mut before = std::mem::take(&mut self.entries);
        let mut changes = Vec::new();
        for item in listed {
            let key = item.key();
            let current = item.version();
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

    fn at(version: u64) -> ResourceVersion {
        version.to_string().into()
    }

    fn stamp(version: u64) -> Arc<Stamp> {
        serde_json::from_value(json!({"metadata": {"name": "a", "resourceVersion": at(version)}}))
            .unwrap()
    }

    fn key() -> Key {
        stamp(0).key()
    }

    fn held(items: &Items<Stamp>) -> Option<ResourceVersion> {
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
