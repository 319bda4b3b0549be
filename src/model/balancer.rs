//! A load balancer as it stands.

use std::{fmt, net::IpAddr};

use serde::{Deserialize, Serialize};

use super::{Finding, Owner, Place, Port, SecretRef, ServiceType};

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
    /// Whether `host` is this host, however either is spelt.
    pub fn has_host(&self, host: &str) -> bool {
        match (self.host.parse::<IpAddr>(), host.parse::<IpAddr>()) {
            (Ok(ours), Ok(theirs)) => ours == theirs,
            _ => self.host.trim_end_matches('.').eq_ignore_ascii_case(host.trim_end_matches('.')),
        }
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
}
