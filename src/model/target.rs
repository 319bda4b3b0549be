//! What names a load balancer.

use std::fmt;

/// The object in the management cluster that a load balancer belongs to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Owner {
    pub kind: String,
    pub namespace: String,
    pub name: String,
}

impl Owner {
    /// Reads the stored form, `KIND/NAMESPACE/NAME`.
    pub fn parse(text: &str) -> Option<Self> {
        let [kind, namespace, name] = parts(text)?;
        Some(Self { kind: kind.into(), namespace: namespace.into(), name: name.into() })
    }

    /// Whether `text` is this owner's stored form.
    pub fn is(&self, text: &str) -> bool {
        parts(text) == Some([&self.kind, &self.namespace, &self.name])
    }
}

fn parts(owner: &str) -> Option<[&str; 3]> {
    let (kind, rest) = owner.split_once('/')?;
    let (namespace, name) = rest.split_once('/')?;
    Some([kind, namespace, name])
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.kind, self.namespace, self.name)
    }
}

/// A Secret in the management cluster that holds a kubeconfig.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct SecretRef {
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for SecretRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Secret {}/{}", self.namespace, self.name)
    }
}

/// A load balancer as a caller names it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Target {
    pub owner: Owner,
    pub name: String,
    pub namespace: Option<String>,
    pub secret: Option<SecretRef>,
}

/// Where a Service is on its infra cluster.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub namespace: String,
    pub service: String,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Service {}/{}", self.namespace, self.service)
    }
}
