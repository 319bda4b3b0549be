//! Validated types, naming, errors and findings. Nothing here does I/O.

pub mod annotations;
mod balancer;
mod error;
mod finding;
pub mod flag;
mod gateway;
mod instance;
mod interned;
mod labels;
pub mod name;
mod request;
mod spec;
mod target;
pub mod text;
mod tokens;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

pub use balancer::{
    Address, AddressKind, BackendCount, Endpoint, Ingress, LoadBalancer, State, match_endpoint,
    same_host,
};
pub use error::{Error, Reason, Result, Violation};
pub use finding::{Finding, FindingReason, Severity, Stage};
pub use gateway::{Binding, GatewayRef, Phase, RouteKind, Web};
pub use instance::{Instance, Instances, WatchInstances};
pub use interned::Interned;
pub use labels::{Labels, has_all, labels, selector_text};
pub use request::{
    CheckCredentials, ClaimAll, Delete, DeleteOutcome, Deleted, Ensure, EnsureOutcome, Ensured,
    Get, Imposed, List, OwnerFilter, Page, Permission, Prune, Pruned, ServiceMatch, View, Watch,
};
pub use spec::{
    AddressPolicy, DEFAULT_AFFINITY_SECONDS, IpFamily, IpFamilyPolicy, MACHINE_NAMESPACE, Port,
    Protocol, ServiceType, Spec, TrafficPolicy, VmBackends,
};
pub use target::{Owner, Place, SecretRef, Target};
pub use tokens::{CreateToken, InfraId, Version};

/// The prefix of every key that infralb reserves.
pub const KEY_PREFIX: &str = "infralb.io/";

/// For comparisons within one process. It differs between releases, so it is never stored.
pub fn hash(value: &impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
