//! What `status` and `check` find out about a fleet, with the user's own kubeconfig.
//!
//! `fleet` reads the Cluster API objects. For `status`, `listing` reads their Services as `plan` lays
//! out, and `tenants` the Services inside them. `verdict` and `tenant_verdict` give each a state,
//! `rows` puts them together, and `coverage` says what was left out. For `check`, `forecast` reads the
//! reply to a dry run.

pub mod coverage;
pub mod fleet;
pub mod forecast;
pub mod listing;
pub mod plan;
pub mod rows;
pub mod spinner;
pub mod tenant_verdict;
pub mod tenants;
pub mod verdict;
