//! Cluster API's objects as infralb reads them, what it stores on them, and what they ask for.
//! The controllers and the CLI share this. Only `orphans` does I/O.

mod adapter;
mod cluster;
pub mod extras;
mod infra_cluster;
mod intent;
pub mod options;
pub mod orphans;
mod placement;
mod serving;
pub mod tenants;

/// The owner kind of the load balancers for a KubevirtCluster's tenant Services.
pub const TENANT_OWNER: &str = "TenantServices";

pub use self::{
    adapter::{ADAPTERS, Adapter, KUBEVIRT},
    cluster::{CLUSTER_NAME, CLUSTERS, Cluster, ROLE, cluster_name, is_paused},
    infra_cluster::{AVAILABLE, FINALIZER, InfraCluster, MANAGED_BY},
    intent::{Intent, Subject},
    options::{PLACEMENT, TENANT_PLACEMENT},
    placement::TenantPlacement,
    serving::{SERVING, ServingCondition, is_coming_up, serving, suspects},
};
