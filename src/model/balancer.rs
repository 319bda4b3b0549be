//! The observed state of a load balancer.

use std::{fmt, net::IpAddr};

use serde::{Deserialize, Serialize};

use super::{
    Finding, FindingReason, GatewayRef, InfraId, Labels, Owner, Place, Port, SecretRef,
    ServiceType, Target, Version,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LoadBalancer {
    /// The Service's own owner, which need not be the caller's.
    pub owner: Option<Owner>,
    pub name: String,
    pub place: Place,
    pub secret: Option<SecretRef>,
    pub state: State,
    /// The preferred first. When ready, the first is the endpoint.
    pub addresses: Vec<Address>,
    pub ports: Vec<Port>,
    pub findings: Vec<Finding>,
    pub service_type: Option<ServiceType>,
    pub backends: Option<BackendCount>,
    pub version: Version,
    pub published: Option<Address>,
    pub infra_id: Option<InfraId>,
    pub source_ranges: Vec<String>,
    pub ingresses: Box<[Ingress]>,
    pub cluster_labels: Labels,
    pub gateway: Option<GatewayRef>,
    pub gateway_hostnames: Box<[String]>,
    /// Opaque outside `infra`.
    pub placement: String,
    pub managed_elsewhere: bool,
}

/// One entry of a Service's `status.loadBalancer.ingress`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Ingress {
    pub ip: String,
    pub hostname: String,
    pub ip_mode: Box<str>,
    pub ports: Box<[PortStatus]>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct PortStatus {
    pub port: i32,
    /// Kubernetes does not check it.
    pub protocol: String,
    pub error: String,
}

impl LoadBalancer {
    /// The address that replies give as the endpoint.
    pub fn endpoint(&self) -> Option<&Address> {
        self.addresses.first().filter(|_| self.state == State::Ready)
    }

    /// `asked`, with the name and namespace at which this load balancer was found.
    pub fn target(&self, asked: &Target) -> Target {
        Target {
            name: self.name.clone(),
            namespace: Some(self.place.namespace.clone()),
            ..asked.clone()
        }
    }

    pub fn has_finding(&self, reason: FindingReason) -> bool {
        self.findings.iter().any(|finding| finding.reason == reason)
    }
}

/// The one of `addresses` that `endpoint` names. `ports` are the numbers of the Service's ports.
pub fn match_endpoint(
    endpoint: &Endpoint,
    addresses: &[Address],
    ports: &[u16],
) -> Option<Address> {
    let on_host = || addresses.iter().filter(|address| endpoint.has_host(&address.endpoint.host));
    if let Some(same) = on_host().find(|address| address.endpoint.port == endpoint.port) {
        return Some(same.clone());
    }
    // `addresses` carry the Service's first port, and the endpoint may use another of its ports.
    let kind = on_host().next()?.kind;
    (kind != AddressKind::Node && ports.contains(&endpoint.port))
        .then(|| Address { kind, endpoint: endpoint.clone() })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Pending,
    Ready,
    Deleting,
    Absent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BackendCount {
    pub ready: usize,
    pub total: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    pub fn is(&self, other: &Self) -> bool {
        self.port == other.port && self.has_host(&other.host)
    }

    pub fn has_host(&self, host: &str) -> bool {
        same_host(&self.host, host)
    }
}

/// Whether two hosts are the same, however either is spelt.
pub fn same_host(one: &str, other: &str) -> bool {
    match (one.parse::<IpAddr>(), other.parse::<IpAddr>()) {
        (Ok(one), Ok(other)) => one == other,
        _ => one.trim_end_matches('.').eq_ignore_ascii_case(other.trim_end_matches('.')),
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

/// One way to reach the first port. Its JSON is stored, on the Service and in a placement.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    pub kind: AddressKind,
    #[serde(flatten)]
    pub endpoint: Endpoint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum AddressKind {
    Advertised,
    Ingress,
    Node,
    ClusterIP,
    Gateway,
}

impl AddressKind {
    /// Whether DNS, and not the Service, decides where this address leads. Such an address can be repointed.
    pub fn is_name(self) -> bool {
        matches!(self, Self::Advertised | Self::Gateway)
    }
}
