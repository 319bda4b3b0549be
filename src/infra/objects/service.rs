//! A Service, reduced to what infralb reads or writes, and what infralb stores on it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::OnceLock,
};

use k8s_openapi::{apimachinery::pkg::util::intstr::IntOrString, jiff::Timestamp};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    k8s::{Condition, Key, Meta, Record, ResourceVersion},
    model::{
        Address, AddressKind, Binding, Endpoint, Ingress, IpFamily, IpFamilyPolicy, Labels, Owner,
        Phase, Place, Protocol, ServiceMatch, ServiceType, TrafficPolicy, VmBackends, has_all,
    },
};

// These keys and their values are a stored format.
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
pub const MANAGER: &str = "infralb";
pub const OWNER: &str = "infralb.io/owner";
pub const NAME: &str = "infralb.io/name";
pub const APPLIED: &str = "infralb.io/applied";
pub const PUBLISHED: &str = "infralb.io/published";
pub const BEHIND_NAME: &str = "infralb.io/behind-name";
pub const ADVERTISE_HOST: &str = "infralb.io/advertise-host";
pub const VM_BACKENDS: &str = "infralb.io/vm-backends";
pub const RETIRING_SLICES: &str = "infralb.io/retiring-slices";
pub const GATEWAY: &str = "infralb.io/gateway";
pub const RECOVERY: &str = "infralb.io/recovery";
pub const LAST_EDIT: &str = "infralb.io/last-edit";
pub const UNDONE: &str = "infralb.io/undone";
pub const REVISION: &str = "infralb.io/revision";
pub const RELEASED: &str = "infralb.io/released";
pub const AWAITS_ADDRESS: &str = "infralb.io/awaits-address";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Wire")]
pub struct Service {
    pub meta: Meta,
    pub spec: ServiceSpec,
    pub ingress: Box<[Ingress]>,
    pub conditions: Box<[Condition]>,
    /// When the status was last written, to the second.
    pub status_written: Option<Timestamp>,
    /// The field manager, other than infralb, that wrote the metadata or the spec last.
    pub other_writer: Option<Box<str>>,
    /// The hash of a request that this version is known to satisfy.
    pub satisfies: OnceLock<u64>,
    /// A hash of what a placement has saved of this version.
    pub saved_as: OnceLock<u64>,
    /// Whether labels and annotations were left out, so that a call has to read it again.
    pub is_abridged: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSpec {
    #[serde(rename = "type")]
    pub service_type: ServiceType,
    pub ports: Vec<ServicePort>,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub selector: Labels,
    #[serde(rename = "clusterIPs", skip_serializing_if = "Vec::is_empty")]
    pub cluster_ips: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load_balancer_class: Option<String>,
    #[serde(rename = "loadBalancerIP", skip_serializing_if = "Option::is_none")]
    pub load_balancer_ip: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub load_balancer_source_ranges: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub external_traffic_policy: Option<TrafficPolicy>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ip_families: Vec<IpFamily>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ip_family_policy: Option<IpFamilyPolicy>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_affinity: Option<Affinity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_affinity_config: Option<AffinityConfig>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocate_load_balancer_node_ports: Option<bool>,
    /// Never written. A Service that was taken over can have some.
    #[serde(rename = "externalIPs", skip_serializing)]
    pub external_ips: Box<[String]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AffinityConfig {
    #[serde(rename = "clientIP")]
    pub client_ip: ClientIpConfig,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClientIpConfig {
    pub timeout_seconds: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Affinity {
    None,
    ClientIP,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServicePort {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
    pub target_port: IntOrString,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub app_protocol: Option<String>,
}

impl ServiceSpec {
    pub fn is_dual_stack(&self) -> bool {
        self.ip_family_policy.is_some_and(|policy| policy != IpFamilyPolicy::SingleStack)
    }

    /// Keeps only the primary family, which cannot change.
    pub fn make_single_stack(&mut self) {
        self.ip_families.truncate(1);
        self.cluster_ips.truncate(1);
        self.ip_family_policy = Some(IpFamilyPolicy::SingleStack);
    }
}

impl ServicePort {
    /// `None` where the target is a name.
    pub fn target_number(&self) -> Option<u16> {
        match self.target_port {
            IntOrString::Int(number) => number.try_into().ok(),
            IntOrString::String(_) => None,
        }
    }
}

/// What infralb has set, so that it removes only that. Server-side apply cannot do this job:
/// it needs a slower write to create, and cannot rename a port that another manager added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Applied {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub annotations: Vec<String>,
    pub fields: BTreeSet<String>,
    /// From `PORT/PROTOCOL` to the name that infralb gave the port, if it gave one.
    pub ports: BTreeMap<String, String>,
    /// The labels and annotations that are there because of the policy, not the caller.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub policy: BTreeSet<MetaKey>,
    /// Whether the class is the policy's, so that the caller's does not count.
    #[serde(rename = "policyClass", skip_serializing_if = "std::ops::Not::not")]
    pub policy_class: bool,
}

/// A label or an annotation, by its key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum MetaKey {
    Label(String),
    Annotation(String),
}

impl MetaKey {
    pub fn get<'a>(&self, labels: &'a Labels, annotations: &'a Labels) -> Option<&'a String> {
        match self {
            Self::Label(key) => labels.get(key),
            Self::Annotation(key) => annotations.get(key),
        }
    }

    pub fn set(&self, labels: &mut Labels, annotations: &mut Labels, value: Option<&String>) {
        let (map, key) = match self {
            Self::Label(key) => (labels, key),
            Self::Annotation(key) => (annotations, key),
        };
        match value {
            Some(value) => map.insert(key.clone(), value.clone()),
            None => map.remove(key),
        };
    }

    /// The keys of both maps.
    pub fn all(labels: &Labels, annotations: &Labels) -> impl Iterator<Item = Self> {
        let labels = labels.keys().cloned().map(Self::Label);
        labels.chain(annotations.keys().cloned().map(Self::Annotation))
    }
}

impl fmt::Display for MetaKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Label(key) => write!(f, "the label {key}"),
            Self::Annotation(key) => write!(f, "the annotation {key}"),
        }
    }
}

impl Service {
    pub fn place(&self) -> Place {
        Place { namespace: self.meta.namespace.clone(), service: self.meta.name.clone() }
    }

    /// The name in requests.
    pub fn request_name(&self) -> &str {
        self.meta.annotation(NAME).unwrap_or(&self.meta.name)
    }

    pub fn owner(&self) -> Option<Owner> {
        Owner::parse(self.meta.annotation(OWNER)?)
    }

    pub fn is_owned_by(&self, owner: &Owner) -> bool {
        self.meta.annotation(OWNER).is_some_and(|stored| owner.is(stored))
    }

    /// Whether it has no owner and is the Service that `wanted` describes.
    pub fn is_adoptable(&self, wanted: &ServiceMatch) -> bool {
        self.meta.annotation(OWNER).is_none()
            && (wanted.selector.is_empty() || wanted.selector == self.spec.selector)
            && has_all(&self.meta.labels, &wanted.labels)
    }

    pub fn applied(&self) -> Applied {
        self.stored(APPLIED).unwrap_or_default()
    }

    pub fn published(&self) -> Option<Address> {
        self.stored(PUBLISHED)
    }

    /// The ingress address that the Service must keep: `published`, or the one behind a published DNS name.
    pub fn kept_ingress(&self, published: Option<&Address>) -> Option<Address> {
        let published = published.filter(|published| published.kind == AddressKind::Ingress);
        published.cloned().or_else(|| self.stored(BEHIND_NAME))
    }

    pub fn vm_backends(&self) -> Option<VmBackends> {
        self.stored(VM_BACKENDS)
    }

    pub fn binding(&self) -> Option<Binding> {
        self.stored(GATEWAY)
    }

    /// Its hostname on the gateway, once traffic goes through the gateway.
    pub fn gateway_host(&self) -> Option<String> {
        self.binding().filter(|binding| binding.phase == Phase::Behind)?.host
    }

    /// A value that was damaged by hand counts as unset, and the next Ensure rewrites it.
    pub fn stored<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.meta.annotation(key)?).ok()
    }

    /// Sets the annotation `key` to the JSON of `value`, or removes it.
    pub fn store(&mut self, key: &str, value: Option<&impl Serialize>) {
        match value {
            Some(value) => self.meta.annotations.insert(
                key.into(),
                serde_json::to_string(value).expect("stored values have only string keys"),
            ),
            None => self.meta.annotations.remove(key),
        };
    }

    pub fn ingress_hosts(&self) -> impl Iterator<Item = &str> {
        let hosts = self.ingress.iter().flat_map(|entry| [entry.ip.as_str(), &entry.hostname]);
        hosts.filter(|host| !host.is_empty())
    }

    pub fn has_ingress(&self, endpoint: &Endpoint) -> bool {
        self.ingress_hosts().any(|host| endpoint.has_host(host))
    }

    /// Whether infralb writes EndpointSlices for it, or has some left to remove.
    pub fn has_own_slices(&self) -> bool {
        [VM_BACKENDS, RETIRING_SLICES].iter().any(|key| self.meta.annotation(key).is_some())
    }

    /// See [`Version::incarnation`](crate::model::Version::incarnation).
    pub fn incarnation(&self) -> u32 {
        let start = self.meta.uid.get(..8).unwrap_or_default();
        u32::from_str_radix(start, 16).unwrap_or_default()
    }
}

impl Record for Service {
    const SKIP_UNDECODABLE: bool = true;

    fn key(&self) -> Key {
        self.meta.key()
    }

    fn version(&self) -> ResourceVersion {
        self.meta.resource_version
    }

    /// Drops the metadata of a large unmanaged Service, since the cache holds those too.
    fn abridge(&mut self) {
        const MAX_BYTES: usize = 16 << 10;
        let Meta { labels, annotations, .. } = &mut self.meta;
        let entries = labels.iter().chain(annotations.iter());
        let bytes: usize = entries.map(|(key, value)| key.len() + value.len()).sum();
        if bytes > MAX_BYTES && !annotations.contains_key(OWNER) {
            *annotations = Labels::new();
            labels.retain(|key, _| key.starts_with("cluster.x-k8s.io/"));
            self.is_abridged = true;
        }
    }
}

#[derive(Deserialize)]
struct Wire {
    metadata: WireMeta,
    spec: ServiceSpec,
    #[serde(default)]
    status: WireStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireMeta {
    #[serde(default)]
    managed_fields: Vec<ManagedFieldsEntry>,
    #[serde(flatten)]
    meta: Meta,
}

#[derive(Deserialize)]
struct ManagedFieldsEntry {
    #[serde(default)]
    manager: Box<str>,
    subresource: Option<String>,
    time: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireStatus {
    load_balancer: WireBalancer,
    conditions: Box<[Condition]>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireBalancer {
    ingress: Vec<Ingress>,
}

impl From<Wire> for Service {
    fn from(Wire { metadata, mut spec, status }: Wire) -> Self {
        let writes = metadata
            .managed_fields
            .iter()
            .filter(|manager| manager.subresource.as_deref() == Some("status"));
        let edits = metadata.managed_fields.iter().filter(|manager| manager.subresource.is_none());
        let last_edit = edits.max_by_key(|manager| (manager.time, &*manager.manager != MANAGER));
        let other_writer =
            last_edit.map(|edit| edit.manager.clone()).filter(|name| &**name != MANAGER);
        let ingress = status.load_balancer.ingress.into_iter();
        spec.ports.shrink_to_fit();
        spec.cluster_ips.shrink_to_fit();
        Self {
            status_written: writes.filter_map(|manager| manager.time).max(),
            other_writer,
            satisfies: OnceLock::new(),
            saved_as: OnceLock::new(),
            is_abridged: false,
            meta: metadata.meta,
            spec,
            ingress: ingress
                .filter(|entry| !entry.ip.is_empty() || !entry.hostname.is_empty())
                .collect(),
            conditions: status.conditions,
        }
    }
}
