//! Real Kubernetes control planes on loopback, for infralb's tests, demo and benchmark.
//!
//! A helper panics when it fails, with the cause: that is what each of its callers would do.

pub mod crds;
pub mod fixtures;
mod gateway;
mod infralb;
mod kube;
mod net;
mod pki;
mod plane;
mod process;
mod provider;
mod proxy;
pub mod real;
mod tools;
mod wait;
mod webhook;

pub use self::{
    infralb::Daemon,
    kube::{Kube, documents, path},
    net::{Net, ip},
    pki::{Authority, Identity},
    plane::{ControlPlane, Setup},
    process::{Process, Scratch, free_port},
    provider::StandIn,
    proxy::{Link, Proxy},
    tools::tool,
    wait::{eventually, until},
    webhook::Webhook,
};
