//! A Gateway of the infra cluster, and a Service's place behind it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
};

use serde::{Deserialize, Serialize};

use super::name;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GatewayRef {
    pub namespace: String,
    pub name: String,
}

impl GatewayRef {
    pub const EXPECTED: &str = "a Gateway as NAMESPACE/NAME";
}

impl FromStr for GatewayRef {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (namespace, name) = text.split_once('/').ok_or(())?;
        let gateway = Self { namespace: namespace.trim().into(), name: name.trim().into() };
        if (name::DNS_LABEL.holds)(&gateway.namespace) && (name::OBJECT_NAME.holds)(&gateway.name) {
            Ok(gateway)
        } else {
            Err(())
        }
    }
}

impl fmt::Display for GatewayRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// Says which routes a Service has. Its JSON is stored on the Service.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binding {
    pub gateway: GatewayRef,
    /// `None` until the Gateway's hostname suffix is known.
    pub host: Option<String>,
    pub phase: Phase,
    /// Set with `gateway_hostnames`. `host` is then only the endpoint's, and one of those covers it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub web: Option<Box<Web>>,
}

/// The names and ports of a load balancer with `gateway_hostnames`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Web {
    /// The owner's domain. `None` on a Gateway without a wildcard listener.
    pub domain: Option<String>,
    pub hostnames: Vec<String>,
    pub ports: BTreeMap<u16, RouteKind>,
    /// Every kind that a port has had, so that the routes of a removed port are still found.
    pub kinds: BTreeSet<RouteKind>,
}

impl Web {
    pub const MAX_HOSTNAMES: usize = 100;
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
)]
pub enum RouteKind {
    #[serde(rename = "HTTPRoute")]
    #[strum(serialize = "HTTPRoute")]
    Http,
    #[default]
    #[serde(rename = "TLSRoute")]
    #[strum(serialize = "TLSRoute")]
    Tls,
}

impl RouteKind {
    pub fn plural(self) -> &'static str {
        match self {
            Self::Http => "httproutes",
            Self::Tls => "tlsroutes",
        }
    }
}

impl Binding {
    /// The hostnames of its routes.
    pub fn names(&self) -> &[String] {
        self.web.as_ref().map_or(self.host.as_slice(), |web| &web.hostnames)
    }

    pub fn has_name(&self, gateway: &GatewayRef, name: &str) -> bool {
        self.gateway == *gateway && self.names().iter().any(|held| held == name)
    }

    /// The kinds of route that it may have.
    pub fn kinds(&self) -> BTreeSet<RouteKind> {
        self.web.as_ref().map_or_else(|| [RouteKind::Tls].into(), |web| web.kinds.clone())
    }

    pub fn without(mut self, name: &str) -> Self {
        self.host.take_if(|host| name::covers(name, host));
        if let Some(web) = &mut self.web {
            web.hostnames.retain(|held| held != name);
        }
        self
    }
}

/// A Service that moves to or from a gateway stays reachable the old way until the new way works.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// It keeps its type until the gateway carries its traffic.
    Entering,
    Behind,
    /// It keeps its routes until it has an address of its own.
    Leaving,
}
