//! The objects of a tenant, and its machines, reduced to what matters.

mod node;
mod service;

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::Value;

pub use self::node::{CAUSE, Cloud, Fitness, Node, NodeAddress, SHUTDOWN, UNINITIALIZED};
pub use self::service::{
    HOSTNAMES, Ingress, MAX_ANNOTATION, PortStatus, SOURCE_RANGES, Service, ServicePort,
    UPSTREAM_FINALIZER,
};
use crate::{
    capi::CLUSTER_NAME,
    k8s::{Key, Kind, Meta, Record, ResourceVersion, null_as_default},
    model::{Labels, SecretRef},
};

pub const MACHINES: [Kind; 2] = [
    Kind::new("cluster.x-k8s.io/v1beta2", "Machine", "machines"),
    Kind::new("cluster.x-k8s.io/v1beta1", "Machine", "machines"),
];
pub const KUBEVIRT_MACHINE: Kind =
    Kind::new("infrastructure.cluster.x-k8s.io/v1alpha1", "KubevirtMachine", "kubevirtmachines");

/// Where a Service's pods are.
#[derive(Debug, Deserialize)]
#[serde(from = "WireSlice")]
pub struct Slice {
    pub service: Key,
    name: String,
    version: ResourceVersion,
    pub hosts: Hosts,
}

/// Names of Nodes.
#[derive(Debug, Default, PartialEq)]
pub struct Hosts {
    pub ready: BTreeSet<String>,
    /// Those with a pod that is terminating and still serves.
    pub terminating: BTreeSet<String>,
    /// Whether a ready endpoint names no Node, as that of a proxy which runs on all of them.
    pub has_nodeless: bool,
}

#[derive(Deserialize)]
struct WireSlice {
    metadata: Meta,
    #[serde(default, deserialize_with = "null_as_default")]
    endpoints: Vec<Value>,
}

impl From<WireSlice> for Slice {
    fn from(WireSlice { metadata, endpoints }: WireSlice) -> Self {
        let mut hosts = Hosts::default();
        for endpoint in &endpoints {
            let conditions = &endpoint["conditions"];
            let Some(node) = endpoint["nodeName"].as_str() else {
                hosts.has_nodeless |= conditions["ready"] != false;
                continue;
            };
            if conditions["ready"] != false {
                hosts.ready.insert(node.into());
            } else if conditions["terminating"] == true && conditions["serving"] != false {
                hosts.terminating.insert(node.into());
            }
        }
        let service = Key::new(
            &metadata.namespace,
            metadata.label("kubernetes.io/service-name").unwrap_or_default(),
        );
        Self { service, name: metadata.name, version: metadata.resource_version, hosts }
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

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// A Machine or a KubevirtMachine. Each has only some of these fields.
#[derive(Debug, Deserialize)]
#[serde(from = "Loose")]
pub struct Machine {
    /// Without labels and annotations.
    pub meta: Meta,
    pub kind: Kind,
    cluster: String,
    pub facts: MachineFacts,
}

#[derive(Debug, PartialEq)]
pub struct MachineFacts {
    pub is_worker: bool,
    pub provider_id: String,
    /// The name of a Machine's KubevirtMachine.
    pub infrastructure: String,
    pub has_node: bool,
    /// The namespace in a KubevirtMachine's template.
    pub vm_namespace: String,
    /// A KubevirtMachine's `infraClusterSecretRef`.
    pub secret: Option<SecretRef>,
}

impl From<Loose> for Machine {
    fn from(Loose { api_version, metadata, spec, status }: Loose) -> Self {
        let infrastructure = &spec["infrastructureRef"];
        let secret = &spec["infraClusterSecretRef"];
        let facts = MachineFacts {
            is_worker: metadata.label("cluster.x-k8s.io/control-plane").is_none(),
            provider_id: text(&spec["providerID"]),
            infrastructure: if infrastructure["kind"] == KUBEVIRT_MACHINE.name {
                text(&infrastructure["name"])
            } else {
                String::new()
            },
            has_node: !text(&status["nodeRef"]["name"]).is_empty(),
            vm_namespace: text(&spec["virtualMachineTemplate"]["metadata"]["namespace"]),
            secret: secret["name"]
                .as_str()
                .map(|name| SecretRef { namespace: text(&secret["namespace"]), name: name.into() }),
        };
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
            facts,
            meta: Meta {
                labels: Labels::new(),
                annotations: Labels::new(),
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
