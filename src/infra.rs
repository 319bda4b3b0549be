//! The server's side of Kubernetes: credentials, caches, ownership and diagnosis.
//!
//! `plan`, `ports`, `published`, `describe`, `provider`, `backends` and `slices` decide, and do
//! no I/O. The modules under `calls` carry their decisions out.

mod backends;
mod calls;
mod cluster;
mod describe;
mod failure;
mod namespace;
mod observed;
mod plan;
mod policy;
mod ports;
mod provider;
mod published;
mod registry;
mod service;
mod slices;

pub use calls::Watcher;
pub use policy::Policy;
pub use registry::{ClusterRegistry, Session, Settings};
