//! Watches the Clusters, since pausing one also pauses the objects that it owns.

use std::sync::Arc;

use tokio::sync::Notify;

use super::{Catalog, Error, Store};
use crate::{
    capi::{CLUSTERS, Cluster, cluster_name},
    k8s::{Key, Meta, Record, Signals, Subscription},
};

pub struct Clusters {
    store: Store<Cluster>,
    catalog: Catalog,
    signals: Signals,
    /// Keyed by a Cluster's name alone.
    namesakes: Signals,
}

impl Clusters {
    pub fn start(catalog: &Catalog) -> Self {
        let signals = Signals::default();
        let woken = signals.clone();
        let namesakes = Signals::default();
        let named = namesakes.clone();
        let store =
            catalog.store(&CLUSTERS, move |old: Option<&Cluster>, new: Option<&Cluster>| {
                if old.map(|old| &old.facts) != new.map(|new| &new.facts)
                    && let Some(cluster) = old.or(new)
                {
                    woken.wake(&cluster.key());
                }
                if let (Some(cluster), None) | (None, Some(cluster)) = (old, new) {
                    named.wake(&Key::new("", &cluster.name));
                }
            });
        Self { store, catalog: catalog.clone(), signals, namesakes }
    }

    /// Notifies `wakeup` when the Cluster that owns `object` changes.
    pub fn subscribe(&self, object: &Meta, wakeup: &Arc<Notify>) -> Option<Subscription> {
        Some(self.signals.subscribe(Key::new(&object.namespace, cluster_name(object)?), wakeup))
    }

    /// Notifies `wakeup` when a Cluster called `name` comes or goes, in any namespace.
    pub fn subscribe_to_namesakes(&self, name: &str, wakeup: &Arc<Notify>) -> Subscription {
        self.namesakes.subscribe(Key::new("", name), wakeup)
    }

    /// Whether another namespace has a Cluster called `name`.
    pub fn has_namesake(&self, namespace: &str, name: &str) -> bool {
        let is_namesake =
            |other: &Cluster| *other.name == *name && other.key() != Key::new(namespace, name);
        !self.store.select(&Key::default(), None, 1, is_namesake).is_empty()
    }

    /// Fails while the Cluster watch is down, since a pause could be missed. A deleted object
    /// proceeds if the Cluster CRD has been removed.
    pub async fn owner_of(&self, object: &Meta) -> Result<Option<Arc<Cluster>>, Error> {
        if let Err(failure) = self.store.started().await
            && !(object.is_deleting() && self.catalog.lacks(CLUSTERS[0]).await)
        {
            return Err(Error::Read("the Clusters", failure));
        }
        Ok(cluster_name(object).and_then(|name| self.store.get(&Key::new(&object.namespace, name))))
    }
}
