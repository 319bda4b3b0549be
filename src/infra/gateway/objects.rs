//! Gateway API's objects, reduced to what infralb reads or writes.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    infra::objects::service::OWNER,
    k8s::{Key, Kind, Meta, Record, ResourceVersion},
    model::{GatewayRef, Ingress, IpFamily, RouteKind, name},
};

pub const GROUP: &str = "gateway.networking.k8s.io";
pub const GATEWAY: Kind = Kind::new("gateway.networking.k8s.io/v1", "Gateway", "gateways");
pub const LISTENER_SET: Kind =
    Kind::new("gateway.networking.k8s.io/v1", "ListenerSet", "listenersets");
/// The preferred version of a kind first. They agree in every field that infralb uses.
pub const ROUTE_VERSIONS: [Kind; 4] = [
    Kind::new("gateway.networking.k8s.io/v1", "TLSRoute", "tlsroutes"),
    Kind::new("gateway.networking.k8s.io/v1alpha3", "TLSRoute", "tlsroutes"),
    Kind::new("gateway.networking.k8s.io/v1alpha2", "TLSRoute", "tlsroutes"),
    Kind::new("gateway.networking.k8s.io/v1", "HTTPRoute", "httproutes"),
];

/// The label by which a route names its Service. This is a stored format.
pub const SERVICE: &str = "infralb.io/service";

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub observed_generation: Option<i64>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Gateway {
    pub metadata: Meta,
    pub spec: GatewaySpec,
    pub status: GatewayStatus,
    /// The `ListenerSet`s attached to this Gateway that the credentials can list.
    #[serde(skip)]
    pub sets: Vec<Arc<ListenerSet>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ListenerSet {
    pub metadata: Meta,
    pub spec: ListenerSetSpec,
    pub status: GatewayStatus,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListenerSetSpec {
    parent_ref: Reference,
    pub listeners: Vec<Listener>,
}

impl Gateway {
    pub fn allows_sets(&self) -> bool {
        !["", "None"].contains(&self.spec.allowed_listeners.namespaces.from.as_str())
    }

    /// Its hostnames, else its IPs. `Proxy` keeps a kube-proxy from taking all the traffic for that IP.
    pub fn ingress(&self) -> Vec<Ingress> {
        let addresses = self.status.addresses.iter().filter(|address| {
            ["", "IPAddress", "Hostname"].contains(&address.kind.as_str())
                && (name::HOST.holds)(&address.value)
        });
        let (ips, names): (Vec<_>, Vec<_>) = addresses
            .map(|address| name::normalize_host(&address.value))
            .partition(|host| IpFamily::of(host).is_some());
        if names.is_empty() {
            let proxy = |ip| Ingress { ip, ip_mode: "Proxy".into(), ..Ingress::default() };
            return ips.into_iter().map(proxy).collect();
        }
        names.into_iter().map(|hostname| Ingress { hostname, ..Ingress::default() }).collect()
    }

    /// A selector of namespaces is taken to match, unless the set's status says that it does not.
    pub fn has_set(&self, set: &ListenerSet) -> bool {
        let (parent, own) = (&set.spec.parent_ref, &self.metadata);
        let is_refused = |held: &Condition| held.kind == "Accepted" && held.status == "False";
        parent.name == own.name
            && *parent.namespace.as_ref().unwrap_or(&set.metadata.namespace) == own.namespace
            && (self.spec.allowed_listeners.namespaces.from != "Same"
                || set.metadata.namespace == own.namespace)
            && !set.status.conditions.iter().any(is_refused)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GatewaySpec {
    pub listeners: Vec<Listener>,
    allowed_listeners: AllowedRoutes,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Listener {
    pub name: String,
    pub hostname: String,
    pub port: u16,
    pub protocol: String,
    pub allowed_routes: AllowedRoutes,
    tls: ListenerTls,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct AllowedRoutes {
    pub namespaces: RouteNamespaces,
    /// Empty allows the protocol's default kinds.
    pub kinds: Vec<Reference>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct RouteNamespaces {
    /// `All`, `Selector`, or else the Gateway's own.
    pub from: String,
    pub selector: LabelSelector,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct ListenerTls {
    mode: String,
}

impl Listener {
    /// The kind of route that infralb attaches to it. `None` where it ends TLS, or has no hostnames.
    pub fn route_kind(&self) -> Option<RouteKind> {
        match self.protocol.as_str() {
            "HTTP" => Some(RouteKind::Http),
            "TLS" if self.tls.mode == "Passthrough" => Some(RouteKind::Tls),
            _ => None,
        }
    }

    /// `.k8s.example.net`, for a passthrough listener of `*.k8s.example.net`.
    pub fn suffix(&self) -> Option<&str> {
        self.web_suffix().filter(|_| self.route_kind() == Some(RouteKind::Tls))
    }

    /// The same for an HTTP listener too.
    pub fn web_suffix(&self) -> Option<&str> {
        self.route_kind().and(self.hostname.strip_prefix('*'))
    }

    pub fn serves(&self, host: &str) -> bool {
        self.hostname.is_empty() || name::covers(&self.hostname, host)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct GatewayStatus {
    pub conditions: Vec<Condition>,
    pub listeners: Vec<ListenerStatus>,
    addresses: Vec<GatewayAddress>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct GatewayAddress {
    #[serde(rename = "type")]
    kind: String,
    value: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ListenerStatus {
    pub name: String,
    pub conditions: Vec<Condition>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Route {
    api_version: Box<str>,
    pub kind: RouteKind,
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
    /// Only an `HTTPRoute` has them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub matches: Vec<Value>,
    pub backend_refs: Vec<Reference>,
}

/// A `parentRef` or `backendRef`. infralb sets the CRD's defaults itself, so that a route reads back
/// unchanged.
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
    /// The version in which it was read.
    pub fn served(&self) -> Kind {
        let is_its = |version: &Kind| {
            version.plural == self.kind.plural() && *version.api_version == *self.api_version
        };
        ROUTE_VERSIONS.into_iter().find(is_its).unwrap_or(ROUTE_VERSIONS[0])
    }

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
    pub fn last_accepted_condition(&self, gateway: &GatewayRef) -> Option<&Condition> {
        let parents = self.status.parents.iter();
        parents
            .filter(|parent| self.gateway_of(&parent.parent_ref) == *gateway)
            .flat_map(|parent| &parent.conditions)
            .filter(|condition| condition.kind == "Accepted")
            .max_by_key(|condition| condition.observed_generation)
    }

    /// The `Accepted` condition from `gateway`, if it is for the route's current generation.
    pub fn accepted_condition(&self, gateway: &GatewayRef) -> Option<&Condition> {
        let generation = self.metadata.generation;
        self.last_accepted_condition(gateway).filter(|condition| {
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

impl Record for ListenerSet {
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
