//! The server's side of Kubernetes: credentials, caches, ownership and diagnosis.
//!
//! A call opens a [`Session`] in the [`ClusterRegistry`], which finds the infra cluster and its
//! caches. A module under `calls` then reads, asks the pure modules what to do, and writes. Those
//! are `plan` (with `render`, `ports`, `ownership`, `published`, `guard`, `undo` and `recovery`),
//! `slices`, and for findings `describe`, `provider` and `backends`.

mod backends;
mod calls;
mod cluster;
mod contest;
mod describe;
mod failure;
mod gateway;
mod guard;
mod namespace;
mod observed;
mod ownership;
mod plan;
mod policy;
mod pools;
mod ports;
mod provider;
mod published;
mod recovery;
mod registry;
mod render;
mod service;
mod session;
mod slices;
mod undo;

pub use calls::{Watcher, delete, ensure, finish_delete, get, list, missing_permissions, prune};
pub use policy::{Policy, reload_policy};
pub use registry::{ClusterRegistry, Settings};
pub use session::Session;
