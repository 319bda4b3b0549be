//! A tenant's Node.

use k8s_openapi::{api::core::v1::Taint, jiff::Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Loose, items, text};
use crate::k8s::{Key, Meta, Record, ResourceVersion};

pub const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
pub const SHUTDOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";
/// The annotation that says why a Node still has the taint [`UNINITIALIZED`].
pub const CAUSE: &str = "infralb.io/uninitialized";
const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

#[derive(Debug, Deserialize)]
#[serde(from = "Loose")]
pub struct Node {
    /// Without labels and annotations.
    pub meta: Meta,
    pub facts: NodeFacts,
    pub cloud: Cloud,
}

/// What the backends of Services and the Machines depend on.
#[derive(Debug, PartialEq)]
pub struct NodeFacts {
    pub provider_id: String,
    pub is_worker: bool,
    pub fitness: Fitness,
    /// Its creation time, if it still has the taint [`UNINITIALIZED`].
    pub uninitialized_since: Option<Timestamp>,
}

/// What else a cloud provider reads and writes.
#[derive(Debug, PartialEq)]
pub struct Cloud {
    pub taints: Vec<Taint>,
    pub addresses: Vec<NodeAddress>,
    pub is_ready: bool,
    /// The kubelet's `--node-ip`.
    pub provided_ips: Option<Box<str>>,
    /// The label that names its VM.
    pub instance_id: Option<Box<str>>,
    /// See [`CAUSE`].
    pub cause: Option<Box<str>>,
}

#[derive(Clone, Debug, PartialEq, Hash, Deserialize, Serialize)]
pub struct NodeAddress {
    #[serde(rename = "type")]
    pub kind: String,
    pub address: String,
}

/// How fit a Node is for traffic, the best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fitness {
    Fit,
    /// Ready, but excluded from load balancers by a label, a taint or its deletion.
    Excluded,
    NotReady,
}

impl Cloud {
    pub fn has_taint(&self, key: &str) -> bool {
        self.taints.iter().any(|taint| taint.key == key)
    }
}

impl From<Loose> for Node {
    fn from(Loose { metadata, spec, status, .. }: Loose) -> Self {
        let ready = items(&status["conditions"]).find(|condition| condition["type"] == "Ready");
        let is_true = |condition: &Value| condition["status"] == "True";
        let cloud = Cloud {
            taints: Vec::deserialize(&spec["taints"]).unwrap_or_default(),
            addresses: Vec::deserialize(&status["addresses"]).unwrap_or_default(),
            is_ready: ready.is_some_and(is_true),
            provided_ips: metadata
                .annotation("alpha.kubernetes.io/provided-node-ip")
                .map(Into::into),
            instance_id: metadata.label("node.kubernetes.io/instance-id").map(Into::into),
            cause: metadata.annotation(CAUSE).map(Into::into),
        };
        // The same signs that Kubernetes' own service controller goes by.
        let is_excluded = metadata.label(EXCLUDED).is_some_and(|value| value != "false")
            || cloud.has_taint("ToBeDeletedByClusterAutoscaler")
            || metadata.is_deleting();
        let fitness = match (ready.is_none_or(is_true), is_excluded) {
            (false, _) => Fitness::NotReady,
            (true, true) => Fitness::Excluded,
            (true, false) => Fitness::Fit,
        };
        let facts = NodeFacts {
            provider_id: text(&spec["providerID"]),
            is_worker: !["control-plane", "master"].iter().any(|role| {
                metadata.labels.contains_key(&format!("node-role.kubernetes.io/{role}"))
            }),
            fitness,
            uninitialized_since: metadata
                .creation_timestamp
                .filter(|_| cloud.has_taint(UNINITIALIZED)),
        };
        let Meta { name, uid, resource_version, .. } = metadata;
        Self { meta: Meta { name, uid, resource_version, ..Meta::default() }, facts, cloud }
    }
}

impl AsRef<Meta> for Node {
    fn as_ref(&self) -> &Meta {
        &self.meta
    }
}

impl Record for Node {
    fn key(&self) -> Key {
        self.meta.key()
    }

    fn version(&self) -> ResourceVersion {
        self.meta.resource_version
    }
}
