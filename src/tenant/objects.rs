//! The objects of a tenant, and its machines, reduced to what matters.

use serde::Deserialize;
use serde_json::Value;

use crate::{
    capi::{CLUSTER_NAME, FINALIZER},
    k8s::{Condition, Key, Kind, Meta, Record, ResourceVersion, null_as_default},
    model::{IpFamily, Protocol, ServiceType, TrafficPolicy},
};

/// The finalizer that cloud-provider-kubevirt leaves on a tenant's Service.
pub const UPSTREAM_FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";

pub const SOURCE_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";

pub const MACHINES: [Kind; 2] = [
    Kind::new("cluster.x-k8s.io/v1beta2", "Machine", "machines"),
    Kind::new("cluster.x-k8s.io/v1beta1", "Machine", "machines"),
];
pub const KUBEVIRT_MACHINE: Kind =
    Kind::new("infrastructure.cluster.x-k8s.io/v1alpha1", "KubevirtMachine", "kubevirtmachines");

#[derive(Debug, Default, Deserialize)]
pub struct Service {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: ServiceSpec,
    #[serde(default)]
    pub status: ServiceStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSpec {
    #[serde(rename = "type")]
    pub service_type: ServiceType,
    pub ports: Vec<ServicePort>,
    pub load_balancer_class: Option<String>,
    #[serde(rename = "loadBalancerIP")]
    pub load_balancer_ip: String,
    #[serde(rename = "externalIPs")]
    pub external_ips: Vec<String>,
    pub load_balancer_source_ranges: Vec<String>,
    pub external_traffic_policy: Option<TrafficPolicy>,
    pub ip_families: Vec<IpFamily>,
    pub session_affinity: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServicePort {
    pub name: String,
    pub protocol: Protocol,
    pub port: i32,
    pub node_port: i32,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceStatus {
    pub load_balancer: Balancer,
    pub conditions: Vec<Condition>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Balancer {
    pub ingress: Vec<Ingress>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, serde::Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Ingress {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub ip: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub hostname: String,
}

impl Service {
    pub fn wants_load_balancer(&self) -> bool {
        self.spec.service_type == ServiceType::LoadBalancer && !self.meta.is_deleting()
    }
}

impl AsRef<Meta> for Service {
    fn as_ref(&self) -> &Meta {
        &self.meta
    }
}

impl Record for Service {
    fn key(&self) -> Key {
        self.meta.key()
    }

    fn version(&self) -> ResourceVersion {
        self.meta.resource_version
    }

    fn wanted(&self) -> bool {
        self.spec.service_type == ServiceType::LoadBalancer
            || [FINALIZER, UPSTREAM_FINALIZER].iter().any(|held| self.meta.has_finalizer(held))
    }
}

/// Where a Service's ready pods are.
#[derive(Debug, Deserialize)]
#[serde(from = "WireSlice")]
pub struct Slice {
    pub service: Key,
    name: String,
    version: ResourceVersion,
    pub ready_nodes: Vec<String>,
}

#[derive(Deserialize)]
struct WireSlice {
    metadata: Meta,
    #[serde(default, deserialize_with = "null_as_default")]
    endpoints: Vec<Value>,
}

impl From<WireSlice> for Slice {
    fn from(WireSlice { metadata, endpoints }: WireSlice) -> Self {
        let ready = endpoints.iter().filter(|endpoint| endpoint["conditions"]["ready"] != false);
        let mut ready_nodes: Vec<String> =
            ready.filter_map(|endpoint| Some(endpoint["nodeName"].as_str()?.to_owned())).collect();
        ready_nodes.sort();
        ready_nodes.dedup();
        let service = Key::new(
            &metadata.namespace,
            metadata.label("kubernetes.io/service-name").unwrap_or_default(),
        );
        Self { service, name: metadata.name, version: metadata.resource_version, ready_nodes }
    }
}

impl Record for Slice {
    fn key(&self) -> Key {
        self.service.child(&self.name)
    }

    fn version(&self) -> ResourceVersion {
        self.version
    }
}

#[derive(Debug, Deserialize)]
#[serde(from = "Loose")]
pub struct Node {
    pub name: String,
    version: ResourceVersion,
    pub facts: NodeFacts,
}

#[derive(Debug, PartialEq)]
pub struct NodeFacts {
    pub provider_id: String,
    pub is_worker: bool,
    /// When it was made, if it still waits for a cloud controller.
    pub uninitialized_since: Option<k8s_openapi::jiff::Timestamp>,
}

/// An object whose few fields of interest are picked out by path.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Loose {
    #[serde(default)]
    api_version: String,
    metadata: Meta,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

impl From<Loose> for Node {
    fn from(Loose { metadata, spec, .. }: Loose) -> Self {
        let tainted = spec["taints"]
            .as_array()
            .into_iter()
            .flatten()
            .any(|taint| taint["key"] == "node.cloudprovider.kubernetes.io/uninitialized");
        let facts = NodeFacts {
            provider_id: text(&spec["providerID"]),
            is_worker: !["control-plane", "master"].iter().any(|role| {
                metadata.labels.contains_key(&format!("node-role.kubernetes.io/{role}"))
            }),
            uninitialized_since: metadata.creation_timestamp.filter(|_| tainted),
        };
        Self { name: metadata.name, version: metadata.resource_version, facts }
    }
}

impl Record for Node {
    fn key(&self) -> Key {
        Key::new("", &self.name)
    }

    fn version(&self) -> ResourceVersion {
        self.version
    }
}

/// A Machine or a KubevirtMachine. Each has only some of these fields.
#[derive(Debug, Deserialize)]
#[serde(from = "Loose")]
pub struct Machine {
    /// Without labels and annotations.
    pub meta: Meta,
    pub kind: Kind,
    cluster: String,
    pub provider_id: String,
    /// The name of a Machine's KubevirtMachine.
    pub infrastructure: String,
    pub has_node: bool,
    /// The namespace in a KubevirtMachine's template.
    pub vm_namespace: String,
}

impl From<Loose> for Machine {
    fn from(Loose { api_version, metadata, spec, status }: Loose) -> Self {
        let infrastructure = &spec["infrastructureRef"];
        Self {
            kind: MACHINES
                .into_iter()
                .find(|kind| kind.api_version == api_version)
                .unwrap_or(KUBEVIRT_MACHINE),
            cluster: spec["clusterName"]
                .as_str()
                .or(metadata.label(CLUSTER_NAME))
                .unwrap_or_default()
                .to_owned(),
            provider_id: text(&spec["providerID"]),
            infrastructure: if infrastructure["kind"] == KUBEVIRT_MACHINE.name {
                text(&infrastructure["name"])
            } else {
                String::new()
            },
            has_node: !text(&status["nodeRef"]["name"]).is_empty(),
            vm_namespace: text(&spec["virtualMachineTemplate"]["metadata"]["namespace"]),
            meta: Meta {
                labels: crate::model::Labels::new(),
                annotations: crate::model::Labels::new(),
                owner_references: [].into(),
                ..metadata
            },
        }
    }
}

impl Machine {
    pub fn cluster(&self) -> Key {
        Key::new(&self.meta.namespace, &self.cluster)
    }
}

impl Record for Machine {
    const SKIP_UNDECODABLE: bool = true;

    fn key(&self) -> Key {
        self.cluster().child(&self.meta.name)
    }

    fn version(&self) -> ResourceVersion {
        self.meta.resource_version
    }
}
