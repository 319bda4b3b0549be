//! Validated types, naming, errors and findings. Nothing here does I/O.

mod balancer;
mod error;
mod finding;
pub mod flag;
mod gateway;
pub mod name;
mod request;
mod spec;
mod target;
pub mod text;
mod tokens;

use std::collections::BTreeMap;

pub use balancer::{
    Address, AddressKind, BackendCount, Endpoint, Ingress, LoadBalancer, State, match_endpoint,
    same_host,
};
pub use error::{Error, Reason, Result, Violation};
pub use finding::{Finding, FindingReason, Severity, Stage};
pub use gateway::{Binding, GatewayRef, Phase};
pub use request::{
    CheckCredentials, Create, Delete, DeleteOutcome, Deleted, Ensure, EnsureOutcome, Ensured, Get,
    Imposed, List, OwnerFilter, Page, Permission, Prune, Pruned, ServiceMatch, View, Watch,
};
pub use spec::{
    DEFAULT_AFFINITY_SECONDS, IpFamily, IpFamilyPolicy, MACHINE_NAMESPACE, Port, Protocol,
    ServiceType, Spec, TrafficPolicy, VmBackends,
};
pub use target::{Owner, Place, SecretRef, Target};
pub use tokens::{CreateToken, InfraId, Version};

/// Labels, annotations or a selector.
pub type Labels = BTreeMap<String, String>;

/// The prefix of every key that infralb reserves.
pub const KEY_PREFIX: &str = "infralb.io/";

/// Whether `labels` holds every pair of `wanted`.
pub fn has_all(labels: &Labels, wanted: &Labels) -> bool {
    wanted.iter().all(|(key, value)| labels.get(key) == Some(value))
}

/// Builds a map from borrowed pairs.
pub fn labels<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Labels {
    pairs.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

/// Labels in the form that `kubectl -l` and the API's `labelSelector` take.
pub fn selector_text(labels: &Labels) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}
