//! The server's side of Kubernetes.
//!
//! A call opens a [`Session`] in `access`, which finds the infra cluster and its caches. A module of
//! `calls` then reads, asks the other folders what to do, and writes. Each folder uses only those
//! before it: `objects`, `address`, `diagnosis`, `backends`, `ownership`, `rendering`, `policy`,
//! `gateway`, `access`, `calls`.

mod access;
mod address;
mod backends;
mod calls;
mod diagnosis;
mod gateway;
mod objects;
mod ownership;
mod policy;
mod rendering;

pub use self::{
    access::{
        registry::{ClusterRegistry, Settings},
        reload::reload_policy,
        session::Session,
    },
    calls::{
        Watcher, at_placement, claim_all, delete, ensure, finish_wait, get, instances, list,
        missing_permissions, prune,
    },
    policy::Policy,
};
