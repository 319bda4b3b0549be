//! Load balancers for Kubernetes clusters that run as VMs.
//!
//! The product is the `infralb` command and its gRPC API. This library offers that API's
//! generated types and client in [`v1`].

mod api;
mod backoff;
mod capi;
mod cli;
mod controller;
mod descriptors;
mod infra;
mod k8s;
mod limiter;
mod model;
mod reconcile;
mod report;
mod server;
mod streak;
mod survey;
mod telemetry;
mod tenant;

pub use api::v1;
#[doc(hidden)]
pub use cli::main;

/// The settings of every property test: quick, and the same on each run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(6443),
        failure_persistence: None,
        ..proptest::test_runner::Config::default()
    }
}
