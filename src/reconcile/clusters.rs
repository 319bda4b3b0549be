//! Cluster API's Cluster, and its rules for pausing and moving.

use std::sync::Arc;

use serde::Deserialize;
use tokio::sync::Notify;

use super::{Catalog, Store};
use crate::k8s::{Key, Kind, Meta, Record, ResourceVersion, Signals, Subscription};

pub const CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";
pub const ROLE: &str = "cluster.x-k8s.io/role";
const PAUSED: &str = "cluster.x-k8s.io/paused";
const DELETE_FOR_MOVE: &str = "clusterctl.cluster.x-k8s.io/delete-for-move";

const VERSIONS: [Kind; 2] = [
    Kind::new("cluster.x-k8s.io/v1beta2", "Cluster", "clusters"),
    Kind::new("cluster.x-k8s.io/v1beta1", "Cluster", "clusters"),
];

#[derive(Debug, Deserialize)]
#[serde(from = "Wire")]
pub struct Cluster {
    key: Key,
    version: ResourceVersion,
    paused: bool,
    pub control_plane_kind: Box<str>,
}

#[derive(Deserialize)]
struct Wire {
    metadata: Meta,
    #[serde(default)]
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    paused: Option<bool>,
    control_plane_ref: Reference,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reference {
    kind: Box<str>,
}

impl From<Wire> for Cluster {
    fn from(Wire { metadata, spec }: Wire) -> Self {
        Self {
            key: metadata.key(),
            version: metadata.resource_version,
            paused: spec.paused == Some(true) || metadata.annotations.contains_key(PAUSED),
            control_plane_kind: spec.control_plane_ref.kind,
        }
    }
}

impl Record for Cluster {
    const SKIP_UNDECODABLE: bool = true;

    fn key(&self) -> Key {
        self.key.clone()
    }

    fn version(&self) -> ResourceVersion {
        self.version
    }
}

/// The name of the Cluster that owns an object. With ClusterClass the object's own name differs.
pub fn cluster_name(object: &Meta) -> Option<&str> {
    let mut owners = object.owner_references.iter();
    owners
        .find(|owner| owner.kind == "Cluster" && owner.api_version.starts_with("cluster.x-k8s.io/"))
        .map(|owner| owner.name.as_str())
}

pub enum Standing {
    /// Paused, or being moved: neither the object nor its Services may be touched.
    Paused,
    Active(Option<Arc<Cluster>>),
}

pub struct Clusters {
    store: Store<Cluster>,
    catalog: Catalog,
    signals: Signals,
}

impl Clusters {
    pub fn start(catalog: &Catalog, namespace: &str) -> Self {
        let signals = Signals::default();
        let woken = signals.clone();
        let store = catalog.store(&VERSIONS, namespace, move |old: Option<&Cluster>, new| {
            let same = old.zip(new).is_some_and(|(old, new)| {
                (old.paused, &old.control_plane_kind) == (new.paused, &new.control_plane_kind)
            });
            old.or(new).filter(|_| !same).inspect(|cluster| woken.wake(&cluster.key));
        });
        Self { store, catalog: catalog.clone(), signals }
    }

    /// Rings `wakeup` when the Cluster that owns `object` changes.
    pub fn subscribe(&self, object: &Meta, wakeup: &Arc<Notify>) -> Option<Subscription> {
        Some(self.signals.subscribe(Key::new(&object.namespace, cluster_name(object)?), wakeup))
    }

    /// Fails while the Clusters cannot be seen, since one may have been paused. Deletion goes on
    /// once their CRD is gone.
    pub async fn standing(&self, object: &Meta) -> Result<Standing, crate::k8s::Failure> {
        match self.store.started().await {
            Err(failure)
                if !object.is_deleting()
                    || !self.catalog.lacks(&Key::new("", &VERSIONS[0].qualified())).await =>
            {
                return Err(failure);
            }
            _ => {}
        }
        let cluster = cluster_name(object)
            .and_then(|name| self.store.get(&Key::new(&object.namespace, name)));
        let marked =
            [PAUSED, DELETE_FOR_MOVE].iter().any(|key| object.annotations.contains_key(*key));
        Ok(if marked || cluster.as_ref().is_some_and(|cluster| cluster.paused) {
            Standing::Paused
        } else {
            Standing::Active(cluster)
        })
    }
}
