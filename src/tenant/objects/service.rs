//! A tenant's Service.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    capi::FINALIZER,
    k8s::{Condition, Key, Meta, Record, ResourceVersion},
    model::{IpFamily, IpFamilyPolicy, Labels, Protocol, ServiceType, TrafficPolicy},
};

/// The finalizer that cloud-provider-kubevirt leaves on a tenant's Service.
pub const UPSTREAM_FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";

pub const SOURCE_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";

/// The names under which a Service is reached through the shared gateway.
pub const HOSTNAMES: &str = "infralb.io/hostnames";

/// The longest value of an annotation that is kept in memory.
pub const MAX_ANNOTATION: usize = 16 << 10;

#[derive(Debug, Default, Deserialize)]
#[serde(from = "Wire")]
pub struct Service {
    /// Without labels and long annotations.
    pub meta: Meta,
    pub spec: ServiceSpec,
    pub status: ServiceStatus,
    /// The keys of the annotations that are over [`MAX_ANNOTATION`].
    pub long_annotations: Vec<String>,
    /// The field manager, other than infralb, whose ingress the status has.
    pub other_writer: Option<String>,
    /// About how much memory it takes, with its task.
    pub bytes: usize,
}

#[derive(Deserialize)]
struct Wire {
    metadata: WireMeta,
    spec: ServiceSpec,
    #[serde(default)]
    status: ServiceStatus,
}

#[derive(Deserialize)]
struct WireMeta {
    #[serde(default, rename = "managedFields")]
    writes: Vec<Value>,
    #[serde(flatten)]
    meta: Meta,
}

impl From<Wire> for Service {
    fn from(Wire { metadata, spec, status }: Wire) -> Self {
        let WireMeta { mut meta, writes } = metadata;
        meta.labels = Labels::new();
        meta.owner_references = [].into();
        let mut long_annotations = Vec::new();
        meta.annotations.retain(|key, value| {
            let is_long = value.len() > MAX_ANNOTATION && key != SOURCE_RANGES && key != HOSTNAMES;
            if is_long {
                long_annotations.push(key.clone());
            }
            !is_long
        });
        let ingress_writer = writes.iter().rfind(|write| {
            write["manager"] != "infralb"
                && write["fieldsV1"]["f:status"]["f:loadBalancer"]["f:ingress"].is_object()
        });
        let other_writer =
            ingress_writer.and_then(|write| write["manager"].as_str()).map(Into::into);

        let texts = (meta
            .annotations
            .iter()
            .chain(spec.selector.iter())
            .flat_map(|(key, value)| [key, value]))
        .chain(&long_annotations)
        .chain(&meta.finalizers)
        .chain(&spec.external_ips)
        .chain(&spec.load_balancer_source_ranges)
        .chain([&spec.load_balancer_ip]);
        let bytes = 4_096
            + texts.map(|text| text.len() + size_of::<String>()).sum::<usize>()
            + spec.ports.len() * 256
            + serde_json::to_vec(&status).map_or(0, |status| status.len());
        Self { meta, spec, status, long_annotations, other_writer, bytes }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSpec {
    #[serde(rename = "type")]
    pub service_type: ServiceType,
    pub ports: Vec<ServicePort>,
    pub selector: Labels,
    pub load_balancer_class: Option<String>,
    #[serde(rename = "loadBalancerIP")]
    pub load_balancer_ip: String,
    #[serde(rename = "externalIPs")]
    pub external_ips: Vec<String>,
    pub load_balancer_source_ranges: Vec<String>,
    pub external_traffic_policy: Option<TrafficPolicy>,
    pub ip_families: Vec<IpFamily>,
    pub ip_family_policy: Option<IpFamilyPolicy>,
    pub session_affinity: String,
    pub session_affinity_config: Value,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServicePort {
    pub name: String,
    pub protocol: Protocol,
    pub port: i32,
    pub node_port: i32,
    pub app_protocol: String,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceStatus {
    pub load_balancer: Balancer,
    pub conditions: Vec<Condition>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Balancer {
    pub ingress: Vec<Ingress>,
}

#[derive(Clone, Debug, Default, PartialEq, Hash, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Ingress {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub ip: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub hostname: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub ip_mode: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<PortStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Hash, Deserialize, Serialize)]
#[serde(default)]
pub struct PortStatus {
    pub port: i32,
    pub protocol: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub error: String,
}

impl Service {
    /// Whether the status has an ingress that infralb wrote. A tenant that forges this harms only itself.
    pub fn has_address(&self) -> bool {
        !self.status.load_balancer.ingress.is_empty() && self.other_writer.is_none()
    }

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
