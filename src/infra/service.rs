//! A Service, reduced to what infralb reads or writes, and what infralb stores on it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::OnceLock,
};

use k8s_openapi::{apimachinery::pkg::util::intstr::IntOrString, jiff::Timestamp};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    k8s::{Condition, Key, Meta, Record, ResourceVersion},
    model::{
        Address, IpFamily, Labels, Owner, Place, Protocol, ServiceMatch, ServiceType,
        TrafficPolicy, VmBackends, has_all,
    },
};

// These keys and their values are a stored format.
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
pub const MANAGER: &str = "infralb";
pub const OWNER: &str = "infralb.io/owner";
pub const NAME: &str = "infralb.io/name";
pub const APPLIED: &str = "infralb.io/applied";
pub const PUBLISHED: &str = "infralb.io/published";
pub const ADVERTISE_HOST: &str = "infralb.io/advertise-host";
pub const VM_BACKENDS: &str = "infralb.io/vm-backends";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Wire")]
pub struct Service {
    pub meta: Meta,
    pub spec: ServiceSpec,
    pub ingress: Box<[Ingress]>,
    pub conditions: Box<[Condition]>,
    /// When the status was last written, to the second.
    pub status_written: Option<Timestamp>,
    /// The hash of a request that this version is known to satisfy.
    pub satisfies: OnceLock<u64>,
}

/// Unset fields serialize as null, which a merge patch takes as a removal.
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
    pub load_balancer_class: Option<String>,
    #[serde(rename = "loadBalancerIP")]
    pub load_balancer_ip: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub load_balancer_source_ranges: Vec<String>,
    pub external_traffic_policy: Option<TrafficPolicy>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ip_families: Vec<IpFamily>,
    pub ip_family_policy: Option<FamilyPolicy>,
    pub session_affinity: Option<Affinity>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[expect(clippy::enum_variant_names, reason = "Kubernetes' names")]
pub enum FamilyPolicy {
    SingleStack,
    PreferDualStack,
    RequireDualStack,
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

impl ServicePort {
    /// `None` where the target is a name.
    pub fn target_number(&self) -> Option<u16> {
        match self.target_port {
            IntOrString::Int(number) => number.try_into().ok(),
            IntOrString::String(_) => None,
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Ingress {
    pub ip: String,
    pub hostname: String,
}

/// What infralb has set, so that it removes only that. Server-side apply cannot do this job:
/// it needs a slower write to create, and cannot rename a port that another manager added.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Applied {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub annotations: Vec<String>,
    pub fields: BTreeSet<String>,
    /// From `PORT/PROTOCOL` to the name that infralb gave the port, if it gave one.
    pub ports: BTreeMap<String, String>,
}

impl Service {
    pub fn place(&self) -> Place {
        Place { namespace: self.meta.namespace.clone(), service: self.meta.name.clone() }
    }

    pub fn owner(&self) -> Option<Owner> {
        Owner::parse(self.meta.annotation(OWNER)?)
    }

    pub fn is_owned_by(&self, owner: &Owner) -> bool {
        self.owner().as_ref() == Some(owner)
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

    pub fn vm_backends(&self) -> Option<VmBackends> {
        self.stored(VM_BACKENDS)
    }

    /// A value that was damaged by hand counts as unset, and the next Ensure rewrites it.
    fn stored<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.meta.annotation(key)?).ok()
    }
}

impl Record for Service {
    fn key(&self) -> Key {
        self.meta.key()
    }

    fn version(&self) -> ResourceVersion {
        self.meta.resource_version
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
    managed_fields: Vec<Manager>,
    #[serde(flatten)]
    meta: Meta,
}

#[derive(Deserialize)]
struct Manager {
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
        let ingress = status.load_balancer.ingress.into_iter();
        spec.ports.shrink_to_fit();
        spec.cluster_ips.shrink_to_fit();
        Self {
            status_written: writes.filter_map(|manager| manager.time).max(),
            satisfies: OnceLock::new(),
            meta: metadata.meta,
            spec,
            ingress: ingress
                .filter(|entry| !entry.ip.is_empty() || !entry.hostname.is_empty())
                .collect(),
            conditions: status.conditions,
        }
    }
}
