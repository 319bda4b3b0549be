//! What all Kubernetes objects have in common.

use std::fmt;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};

use crate::model::{Interned, Labels};

/// A kind of object, as the API's paths name it.
#[derive(Clone, Copy, Debug)]
pub struct Kind {
    pub api_version: &'static str,
    pub name: &'static str,
    pub plural: &'static str,
}

impl Kind {
    pub const SERVICE: Self = Self::new("v1", "Service", "services");
    pub const EVENT: Self = Self::new("v1", "Event", "events");
    pub const LEASE: Self = Self::new("coordination.k8s.io/v1", "Lease", "leases");
    pub const SECRET: Self = Self::new("v1", "Secret", "secrets");
    pub const NAMESPACE: Self = Self::new("v1", "Namespace", "namespaces");
    pub const NODE: Self = Self::new("v1", "Node", "nodes");
    pub const SLICE: Self = Self::new("discovery.k8s.io/v1", "EndpointSlice", "endpointslices");

    pub const fn new(api_version: &'static str, name: &'static str, plural: &'static str) -> Self {
        Self { api_version, name, plural }
    }

    /// The path of all its objects in `namespace`, or in the cluster when that is empty.
    pub fn all(&self, namespace: &str) -> String {
        let root = if self.api_version == "v1" { "api" } else { "apis" };
        match namespace {
            "" => format!("/{root}/{}/{}", self.api_version, self.plural),
            _ => format!("/{root}/{}/namespaces/{namespace}/{}", self.api_version, self.plural),
        }
    }

    pub fn one(&self, namespace: &str, name: &str) -> String {
        format!("{}/{name}", self.all(namespace))
    }

    /// `plural.group`, as a CRD and `kubectl` name it.
    pub fn qualified(&self) -> String {
        match self.api_version.split_once('/') {
            Some((group, _)) => format!("{}.{group}", self.plural),
            None => self.plural.to_owned(),
        }
    }
}

/// An object's place in a cache. Each part ends with a space, so that keys sort by part and
/// a shorter key is a prefix of exactly those under it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(Box<str>);

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self([namespace, " ", name, " "].concat().into())
    }

    /// Covers a namespace, or everything when `namespace` is empty.
    pub fn scope(namespace: &str) -> Self {
        if namespace.is_empty() { Self::default() } else { Self([namespace, " "].concat().into()) }
    }

    pub fn child(&self, name: &str) -> Self {
        Self([&self.0, name, " "].concat().into())
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.0.starts_with(&*self.0)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.trim().replace(' ', "/"))
    }
}

/// A `resourceVersion`, which grows with each write to a kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(from = "String")]
pub struct ResourceVersion(pub u64);

impl From<String> for ResourceVersion {
    fn from(text: String) -> Self {
        // Aggregated APIs such as metrics have none, and are never cached.
        Self(text.parse().unwrap_or_default())
    }
}

impl fmt::Display for ResourceVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Serialize for ResourceVersion {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Meta {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: ResourceVersion,
    pub generation: Option<i64>,
    pub creation_timestamp: Option<Timestamp>,
    pub deletion_timestamp: Option<Timestamp>,
    pub labels: Labels,
    pub annotations: Labels,
    pub finalizers: Box<[String]>,
    pub owner_references: Box<[OwnerReference]>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OwnerReference {
    pub api_version: Interned,
    pub kind: Interned,
    pub name: String,
    #[serde(default)]
    pub uid: String,
}

impl Meta {
    pub fn key(&self) -> Key {
        Key::new(&self.namespace, &self.name)
    }

    pub fn is_deleting(&self) -> bool {
        self.deletion_timestamp.is_some()
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        self.finalizers.iter().any(|held| held == finalizer)
    }

    /// The finalizers without those in `remove`, and with `add`.
    pub fn finalizers_with<'a>(&'a self, add: Option<&'a str>, remove: &[&str]) -> Vec<&'a str> {
        let kept = self.finalizers.iter().map(String::as_str).filter(|held| !remove.contains(held));
        kept.chain(add.filter(|new| !self.has_finalizer(new))).collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: Interned,
    pub status: Interned,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: Interned,
    pub message: Option<Interned>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub severity: Option<Interned>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    pub last_transition_time: Option<Timestamp>,
}

/// An object that a [`Cache`](super::Cache) can hold.
pub trait Record: DeserializeOwned + Send + Sync + 'static {
    /// Whether one that cannot be decoded is skipped, and left as it was last read. Otherwise it
    /// breaks the cache. Where an object's absence leads to a write, set this only if the reader
    /// asks [`Cache::is_undecodable`](super::Cache::is_undecodable).
    const SKIP_UNDECODABLE: bool = false;

    fn key(&self) -> Key;

    fn version(&self) -> ResourceVersion;

    /// Whether the cache keeps this object.
    fn wanted(&self) -> bool {
        true
    }

    /// Drops what is too large to keep, before a list or a watch puts it into a cache.
    fn abridge(&mut self) {}
}

/// Only an object's name and version.
#[derive(Deserialize)]
pub struct Stamp {
    metadata: StampMeta,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StampMeta {
    name: Box<str>,
    namespace: Box<str>,
    resource_version: ResourceVersion,
}

impl Stamp {
    pub(super) fn is_named(&self) -> bool {
        !self.metadata.name.is_empty()
    }
}

impl Record for Stamp {
    fn key(&self) -> Key {
        Key::new(&self.metadata.namespace, &self.metadata.name)
    }

    fn version(&self) -> ResourceVersion {
        self.metadata.resource_version
    }
}

pub fn null_as_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Default + Deserialize<'de>,
{
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_sort_by_namespace_first_and_cover_only_their_own() {
        assert!(Key::new("a", "z") < Key::new("a-b", "a"));
        assert!(Key::new("a", "web").covers(&Key::new("a", "web").child("event")));
        assert!(!Key::new("a", "web").covers(&Key::new("a", "web2")));
        assert!(!Key::scope("a").covers(&Key::new("a-b", "web")));
    }
}
