//! A Gateway of the infra cluster, and a Service's place behind it.

use std::{fmt, str::FromStr};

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
    /// `None` until the Gateway shows how names end.
    pub host: Option<String>,
    pub phase: Phase,
}

/// A running Service that moves keeps the old way in until the new one works.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// It keeps its type until its routes are accepted.
    Entering,
    Behind,
    /// It keeps its routes until it has an address of its own.
    Leaving,
}
