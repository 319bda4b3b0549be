//! From a caller's credentials to an infra cluster.
//!
//! A `session` gets the `cluster` for a kubeconfig Secret from the `registry`. A cluster has the client and
//! the watches that all calls share, each owner's Service `counts`, and the write conflicts with other
//! writers (`contest`). `failure` turns a failed request into an error, and `reload` reloads the policy
//! file.

pub mod cluster;
pub mod contest;
pub mod counts;
pub mod failure;
pub mod registry;
pub mod reload;
pub mod session;
