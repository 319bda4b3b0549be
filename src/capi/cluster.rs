//! Cluster API's Cluster, and its rules for pausing and moving.

use serde::Deserialize;

use crate::k8s::{Condition, Key, Kind, Meta, Record, ResourceVersion};

pub const CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";
pub const ROLE: &str = "cluster.x-k8s.io/role";
const PAUSED: &str = "cluster.x-k8s.io/paused";
const DELETE_FOR_MOVE: &str = "clusterctl.cluster.x-k8s.io/delete-for-move";

pub const CLUSTERS: [Kind; 2] = [
    Kind::new("cluster.x-k8s.io/v1beta2", "Cluster", "clusters"),
    Kind::new("cluster.x-k8s.io/v1beta1", "Cluster", "clusters"),
];

#[derive(Debug, Deserialize)]
#[serde(from = "Wire")]
pub struct Cluster {
    key: Key,
    pub name: Box<str>,
    version: ResourceVersion,
    pub facts: ClusterFacts,
}

/// The fields whose change triggers a reconcile.
#[derive(Debug, PartialEq)]
pub struct ClusterFacts {
    paused: bool,
    pub control_plane_kind: Box<str>,
    /// The `RemoteConnectionProbe` condition. `None` if it is absent or Unknown.
    pub probe: Option<bool>,
    /// Whether the control plane has ever come up.
    pub initialized: bool,
}

#[derive(Deserialize)]
struct Wire {
    metadata: Meta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
    /// Where a v1beta1 Cluster has the newer conditions.
    v1beta2: Option<Box<Status>>,
}

impl Status {
    fn condition(&self, kind: &str) -> Option<bool> {
        let own = self.conditions.iter().find(|condition| condition.kind == kind);
        match own.map(|condition| condition.status.as_str()) {
            Some("True") => Some(true),
            Some("False") => Some(false),
            _ => self.v1beta2.as_ref()?.condition(kind),
        }
    }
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
    fn from(Wire { metadata, spec, status }: Wire) -> Self {
        Self {
            key: metadata.key(),
            name: metadata.name.into(),
            version: metadata.resource_version,
            facts: ClusterFacts {
                paused: spec.paused == Some(true) || metadata.annotations.contains_key(PAUSED),
                control_plane_kind: spec.control_plane_ref.kind,
                probe: status.condition("RemoteConnectionProbe"),
                initialized: status.condition("ControlPlaneInitialized") == Some(true),
            },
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

/// Whether `object` or its Cluster is paused, or `clusterctl move` is moving the object.
pub fn is_paused(object: &Meta, cluster: Option<&Cluster>) -> bool {
    [PAUSED, DELETE_FOR_MOVE].iter().any(|key| object.annotations.contains_key(key))
        || cluster.is_some_and(|cluster| cluster.facts.paused)
}
