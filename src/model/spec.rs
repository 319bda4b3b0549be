//! The desired state of a Service. The enums are spelt as Kubernetes spells them.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use super::{GatewayRef, Labels};

/// Kubernetes' default for `sessionAffinityConfig.clientIP.timeoutSeconds`.
pub const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;

/// CAPK labels each VM with the namespace of its cluster's objects.
pub const MACHINE_NAMESPACE: &str = "capk.cluster.x-k8s.io/kubevirt-machine-namespace";

/// A checked spec. `None` and empty mean that the caller does not mention the field.
#[derive(Clone, Debug, Default, Hash)]
pub struct Spec {
    pub service_type: Option<ServiceType>,
    /// Never empty.
    pub ports: Vec<Port>,
    pub selector: Labels,
    pub labels: Labels,
    pub annotations: Labels,
    pub class: Option<String>,
    pub load_balancer_ip: Option<IpAddr>,
    pub source_ranges: Vec<IpNet>,
    pub traffic_policy: Option<TrafficPolicy>,
    pub ip_families: Vec<IpFamily>,
    pub ip_family_policy: Option<IpFamilyPolicy>,
    pub client_ip_affinity: bool,
    pub client_ip_affinity_seconds: Option<u32>,
    pub allocate_node_ports: Option<bool>,
    pub advertise_host: Option<String>,
    pub vm_backends: Option<VmBackends>,
    pub gateway: Option<GatewayRef>,
    pub gateway_host_prefix: Option<String>,
    /// In lower case, without a final dot.
    pub gateway_hostnames: Vec<String>,
    pub address_policy: AddressPolicy,
    pub revision: Option<String>,
    pub allowed_edits: Vec<String>,
}

impl Spec {
    /// Whether its endpoint becomes its published address. With `Prefer`, web names need no such record:
    /// their binding has them all.
    pub fn publishes(&self) -> bool {
        self.gateway_hostnames.is_empty() || self.address_policy == AddressPolicy::Keep
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, EnumString)]
#[strum(ascii_case_insensitive)]
pub enum AddressPolicy {
    #[default]
    Keep,
    Prefer,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Port {
    pub name: String,
    pub protocol: Protocol,
    pub number: u16,
    /// `None` in a reply where the Service names its target port.
    pub target: Option<u16>,
    pub node: Option<u16>,
    pub preferred_node: Option<u16>,
    pub app_protocol: Option<String>,
}

/// The VMIs behind a Service. Its JSON is stored on the Service.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VmBackends {
    pub selector: Labels,
    /// `None` takes every VMI that matches.
    pub names: Option<Vec<String>>,
    pub interface: String,
    /// Whether a VMI's pod network, if it has one, is used instead of `interface`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pod_network: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub terminating: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub last_resort: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, Display, EnumString,
)]
#[strum(ascii_case_insensitive)]
pub enum ServiceType {
    LoadBalancer,
    NodePort,
    #[default]
    ClusterIP,
    /// Only ever read, from a Service that someone else made.
    ExternalName,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, Display, EnumString,
)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE", ascii_case_insensitive)]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    /// The name of a port that needs one and was given none.
    pub fn port_name(self, number: u16) -> String {
        format!("{self}-{number}").to_ascii_lowercase()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, EnumString)]
#[strum(ascii_case_insensitive)]
pub enum TrafficPolicy {
    Cluster,
    Local,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, Display, EnumString)]
#[strum(ascii_case_insensitive)]
pub enum IpFamily {
    IPv4,
    IPv6,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, Display, EnumString)]
#[strum(ascii_case_insensitive)]
#[expect(clippy::enum_variant_names, reason = "Kubernetes' names")]
pub enum IpFamilyPolicy {
    SingleStack,
    PreferDualStack,
    RequireDualStack,
}

impl IpFamily {
    /// The family of `host`, unless it is a name.
    pub fn of(host: &str) -> Option<Self> {
        host.parse().ok().map(|ip: IpAddr| if ip.is_ipv4() { Self::IPv4 } else { Self::IPv6 })
    }
}
