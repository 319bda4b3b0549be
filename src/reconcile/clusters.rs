//! Follows the Clusters, whose pause holds for the objects that they own.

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
}

impl Clusters {
    pub fn start(catalog: &Catalog) -> Self {
        let signals = Signals::default();
        let woken = signals.clone();
        let store =
            catalog.store(&CLUSTERS, move |old: Option<&Cluster>, new: Option<&Cluster>| {
                if old.map(|old| &old.facts) != new.map(|new| &new.facts)
                    && let Some(cluster) = old.or(new)
                {
                    woken.wake(&cluster.key());
                }
            });
        Self { store, catalog: catalog.clone(), signals }
    }

    /// Notifies `wakeup` when the Cluster that owns `object` changes.
    pub fn subscribe(&self, object: &Meta, wakeup: &Arc<Notify>) -> Option<Subscription> {
        Some(self.signals.subscribe(Key::new(&object.namespace, cluster_name(object)?), wakeup))
    }

    /// Fails while the Clusters cannot be seen, since one may have been paused. Deletion goes on
    /// once their CRD is gone.
    pub async fn owner_of(&self, object: &Meta) -> Result<Option<Arc<Cluster>>, Error> {
        if let Err(failure) = self.store.started().await
            && !(object.is_deleting() && self.catalog.lacks(CLUSTERS[0]).await)
        {
            return Err(Error::Read("the Clusters", failure));
        }
        Ok(cluster_name(object).and_then(|name| self.store.get(&Key::new(&object.namespace, name))))
    }
}
