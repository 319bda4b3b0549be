//! The objects related to a Service, reduced to the fields that infralb uses.

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, de::IgnoredAny};

use crate::{
    k8s::{Condition, Key, Kind, Meta, Record, ResourceVersion, null_as_default},
    model::{Labels, Protocol},
};

pub const VMI: Kind =
    Kind::new("kubevirt.io/v1", "VirtualMachineInstance", "virtualmachineinstances");
pub const POD: Kind = Kind::new("v1", "Pod", "pods");
pub const SLICE_MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
pub const CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";
pub const SERVICE_NAME: &str = "kubernetes.io/service-name";

/// Metadata without labels and annotations.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BareMeta {
    pub name: String,
    pub namespace: String,
    resource_version: ResourceVersion,
    pub creation_timestamp: Option<Timestamp>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Event {
    pub metadata: BareMeta,
    pub involved_object: Involved,
    #[serde(rename = "type")]
    pub kind: String,
    pub reason: String,
    pub message: String,
    pub reporting_component: String,
    source: EventSource,
    last_timestamp: Option<Timestamp>,
    event_time: Option<Timestamp>,
    series: Option<Series>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Involved {
    pub name: String,
    pub uid: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct EventSource {
    component: String,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Series {
    last_observed_time: Option<Timestamp>,
}

impl Event {
    /// When it last happened. Times are in whole seconds, so the version breaks ties.
    pub fn order(&self) -> (i64, ResourceVersion) {
        let repeated = self.series.as_ref().and_then(|series| series.last_observed_time);
        let time = repeated
            .or(self.last_timestamp)
            .or(self.event_time)
            .or(self.metadata.creation_timestamp);
        (time.map_or(0, Timestamp::as_second), self.metadata.resource_version)
    }

    pub fn reporter(&self) -> Option<&str> {
        [&self.source.component, &self.reporting_component]
            .into_iter()
            .map(String::as_str)
            .find(|name| !name.is_empty())
    }

    pub fn service(&self) -> Key {
        Key::new(&self.metadata.namespace, &self.involved_object.name)
    }
}

impl Record for Event {
    const SKIP_UNDECODABLE: bool = true;

    fn key(&self) -> Key {
        self.service().child(&self.metadata.name)
    }

    fn version(&self) -> ResourceVersion {
        self.metadata.resource_version
    }

    /// Truncates the text fields, whose size the core Event API does not limit.
    fn abridge(&mut self) {
        const MAX_BYTES: usize = 4 << 10;
        let Self { reason, message, reporting_component, source, .. } = self;
        for text in [reason, message, reporting_component, &mut source.component] {
            text.truncate(text.floor_char_boundary(MAX_BYTES));
            text.shrink_to_fit();
        }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Node {
    pub metadata: NodeMeta,
    pub status: NodeStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeMeta {
    pub name: String,
    resource_version: ResourceVersion,
    pub creation_timestamp: Option<Timestamp>,
    pub labels: Topology,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Topology {
    #[serde(rename = "topology.kubernetes.io/zone")]
    pub zone: String,
    #[serde(rename = "topology.kubernetes.io/region")]
    pub region: String,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    pub addresses: Vec<NodeAddress>,
    #[serde(rename = "conditions", deserialize_with = "is_ready")]
    pub ready: bool,
}

#[derive(Debug, PartialEq, Deserialize)]
pub struct NodeAddress {
    #[serde(rename = "type")]
    pub kind: String,
    pub address: String,
}

fn is_ready<'de, D: serde::Deserializer<'de>>(conditions: D) -> Result<bool, D::Error> {
    let conditions: Vec<Condition> = null_as_default(conditions)?;
    Ok(conditions.iter().any(|condition| condition.kind == "Ready" && condition.status == "True"))
}

impl Record for Node {
    const SKIP_UNDECODABLE: bool = true;

    fn key(&self) -> Key {
        Key::new("", &self.metadata.name)
    }

    fn version(&self) -> ResourceVersion {
        self.metadata.resource_version
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: PodMeta,
    pub status: PodStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodMeta {
    pub name: String,
    pub namespace: String,
    resource_version: ResourceVersion,
    pub labels: Labels,
}

/// The key under which the pods of the Cluster that `labels` name are cached.
pub fn cluster_key(labels: &Labels) -> Option<Key> {
    labels.get(CLUSTER_NAME).map(|name| Key::new("", name))
}

impl Record for Pod {
    fn key(&self) -> Key {
        let PodMeta { name, namespace, labels, .. } = &self.metadata;
        cluster_key(labels).unwrap_or_default().child(namespace).child(name)
    }

    fn version(&self) -> ResourceVersion {
        self.metadata.resource_version
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodStatus {
    pub phase: String,
    #[serde(rename = "conditions", deserialize_with = "is_ready")]
    pub ready: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Vmi {
    pub metadata: Meta,
    pub spec: VmiSpec,
    pub status: VmiStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct VmiSpec {
    pub hostname: String,
    #[serde(deserialize_with = "null_as_default")]
    networks: Vec<Network>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Network {
    name: String,
    pod: Option<IgnoredAny>,
    multus: Option<Multus>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Multus {
    /// Whether this network replaces the cluster network as the pod's default.
    default: bool,
}

const INSTANCE_TYPES: [&str; 2] =
    ["kubevirt.io/instancetype-name", "kubevirt.io/cluster-instancetype-name"];

impl Vmi {
    pub fn instance_type(&self) -> Option<&str> {
        INSTANCE_TYPES.iter().find_map(|key| self.metadata.annotation(key))
    }

    pub fn pod_network(&self) -> Option<&str> {
        let is_pods = |network: &&Network| {
            network.pod.is_some() || network.multus.as_ref().is_some_and(|multus| multus.default)
        };
        self.spec.networks.iter().find(is_pods).map(|network| network.name.as_str())
    }

    pub fn has_condition(&self, kind: &str, status: &str) -> bool {
        let mut conditions = self.status.conditions.iter();
        conditions.any(|condition| condition.kind == kind && condition.status == status)
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VmiStatus {
    pub phase: String,
    pub node_name: Option<String>,
    #[serde(deserialize_with = "null_as_default")]
    pub interfaces: Vec<Interface>,
    #[serde(deserialize_with = "null_as_default")]
    conditions: Vec<Condition>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Interface {
    pub name: String,
    pub ip_address: String,
    #[serde(deserialize_with = "null_as_default")]
    pub ip_addresses: Vec<String>,
}

impl Record for Vmi {
    const SKIP_UNDECODABLE: bool = true;

    fn key(&self) -> Key {
        self.metadata.key()
    }

    fn version(&self) -> ResourceVersion {
        self.metadata.resource_version
    }

    fn abridge(&mut self) {
        self.metadata.annotations.retain(|key, _| INSTANCE_TYPES.contains(&key.as_str()));
        self.metadata.finalizers = [].into();
        self.metadata.owner_references = [].into();
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Slice {
    #[serde(deserialize_with = "slice_meta")]
    pub metadata: Meta,
    pub address_type: Box<str>,
    #[serde(deserialize_with = "null_as_default")]
    pub endpoints: Vec<Backend>,
    #[serde(deserialize_with = "null_as_default")]
    pub ports: Vec<SlicePort>,
}

#[derive(Debug, Default, PartialEq, Deserialize, serde::Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Backend {
    pub addresses: Vec<String>,
    pub conditions: BackendConditions,
    pub node_name: Option<String>,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub target_ref: Labels,
}

#[derive(Debug, Default, PartialEq, Deserialize, serde::Serialize)]
pub struct BackendConditions {
    pub ready: Option<bool>,
    pub serving: Option<bool>,
    pub terminating: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, serde::Serialize)]
#[serde(default)]
pub struct SlicePort {
    pub name: String,
    pub protocol: Protocol,
    pub port: Option<u16>,
}

/// Keeps only two labels, to save memory: every Service has a slice, which copies all its labels.
fn slice_meta<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Meta, D::Error> {
    let meta = Meta::deserialize(deserializer)?;
    let labels =
        meta.labels.into_iter().filter(|(key, _)| key == SERVICE_NAME || key == SLICE_MANAGED_BY);
    Ok(Meta {
        labels: labels.collect(),
        annotations: Labels::new(),
        owner_references: [].into(),
        ..meta
    })
}

impl Backend {
    pub fn is_ready(&self) -> bool {
        self.conditions.ready != Some(false)
    }

    /// Whether it is terminating and still serves, so that it gets traffic if none is ready.
    pub fn is_draining(&self) -> bool {
        self.conditions.terminating == Some(true) && self.conditions.serving != Some(false)
    }
}

impl Slice {
    pub fn service(&self) -> Key {
        Key::new(&self.metadata.namespace, self.metadata.label(SERVICE_NAME).unwrap_or_default())
    }
}

impl Record for Slice {
    fn key(&self) -> Key {
        self.service().child(&self.metadata.name)
    }

    fn version(&self) -> ResourceVersion {
        self.metadata.resource_version
    }
}

/// Any object, by its metadata.
#[derive(Deserialize)]
pub struct Object {
    pub metadata: Meta,
}
