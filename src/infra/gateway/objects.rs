//! Gateway API's objects, reduced to what infralb reads or writes.

use serde::{Deserialize, Serialize};

use crate::{
    infra::service::OWNER,
    k8s::{Key, Kind, Meta, Record, ResourceVersion},
    model::GatewayRef,
};

pub const GROUP: &str = "gateway.networking.k8s.io";
pub const GATEWAY: Kind = Kind::new("gateway.networking.k8s.io/v1", "Gateway", "gateways");
/// The preferred first. They agree in every field that infralb uses.
pub const ROUTE_VERSIONS: [Kind; 3] = [
    Kind::new("gateway.networking.k8s.io/v1", "TLSRoute", "tlsroutes"),
    Kind::new("gateway.networking.k8s.io/v1alpha3", "TLSRoute", "tlsroutes"),
    Kind::new("gateway.networking.k8s.io/v1alpha2", "TLSRoute", "tlsroutes"),
];

/// The label by which a route names its Service. This is a stored format.
pub const SERVICE: &str = "infralb.io/service";

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub observed_generation: Option<i64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Gateway {
    pub metadata: Meta,
    pub spec: GatewaySpec,
    pub status: GatewayStatus,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct GatewaySpec {
    pub listeners: Vec<Listener>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Listener {
    pub name: String,
    pub hostname: String,
    pub port: u16,
    pub protocol: String,
    tls: ListenerTls,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct ListenerTls {
    mode: String,
}

impl Listener {
    pub fn is_passthrough(&self) -> bool {
        self.protocol == "TLS" && self.tls.mode == "Passthrough"
    }

    /// `.k8s.example.net`, for a passthrough listener of `*.k8s.example.net`.
    pub fn suffix(&self) -> Option<&str> {
        if self.is_passthrough() { self.hostname.strip_prefix('*') } else { None }
    }

    pub fn serves(&self, host: &str) -> bool {
        match self.hostname.strip_prefix('*') {
            Some(suffix) => host.ends_with(suffix),
            None => self.hostname.is_empty() || self.hostname == host,
        }
    }
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct GatewayStatus {
    pub conditions: Vec<Condition>,
    pub listeners: Vec<ListenerStatus>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ListenerStatus {
    pub name: String,
    pub conditions: Vec<Condition>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Route {
    pub metadata: Meta,
    pub spec: RouteSpec,
    status: RouteStatus,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RouteSpec {
    pub hostnames: Vec<String>,
    pub parent_refs: Vec<Reference>,
    pub rules: Vec<RouteRule>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RouteRule {
    pub backend_refs: Vec<Reference>,
}

/// To a parent or a backend. infralb writes what the CRD would default, so that a route reads
/// back as it was written.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Reference {
    pub group: String,
    pub kind: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    pub name: String,
    pub port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub section_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<u32>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct RouteStatus {
    parents: Vec<ParentStatus>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ParentStatus {
    parent_ref: Reference,
    conditions: Vec<Condition>,
}

impl Route {
    /// The Service that infralb made it for.
    pub fn service(&self) -> Option<&str> {
        self.metadata.label(SERVICE)
    }

    pub fn is_marked(&self, service: &str, owner: &str) -> bool {
        self.service() == Some(service) && self.metadata.annotation(OWNER) == Some(owner)
    }

    /// The Gateway that one of its parents names.
    pub fn gateway_of(&self, parent: &Reference) -> GatewayRef {
        let namespace = parent.namespace.as_ref().unwrap_or(&self.metadata.namespace);
        GatewayRef { namespace: namespace.clone(), name: parent.name.clone() }
    }

    /// The condition `Accepted` that `gateway` wrote last, perhaps for an earlier generation.
    pub fn last_verdict(&self, gateway: &GatewayRef) -> Option<&Condition> {
        let parents = self.status.parents.iter();
        parents
            .filter(|parent| self.gateway_of(&parent.parent_ref) == *gateway)
            .flat_map(|parent| &parent.conditions)
            .filter(|condition| condition.kind == "Accepted")
            .max_by_key(|condition| condition.observed_generation)
    }

    /// The same, if it is about the route as it is now.
    pub fn verdict(&self, gateway: &GatewayRef) -> Option<&Condition> {
        let generation = self.metadata.generation;
        self.last_verdict(gateway).filter(|condition| {
            condition.observed_generation.is_none() || condition.observed_generation == generation
        })
    }
}

impl Record for Gateway {
    const SKIP_UNDECODABLE: bool = true;

    fn key(&self) -> Key {
        self.metadata.key()
    }

    fn version(&self) -> ResourceVersion {
        self.metadata.resource_version
    }
}

impl Record for Route {
    // A route that is skipped is not overwritten: creating it again fails.
    const SKIP_UNDECODABLE: bool = true;

    fn key(&self) -> Key {
        self.metadata.key()
    }

    fn version(&self) -> ResourceVersion {
        self.metadata.resource_version
    }
}
