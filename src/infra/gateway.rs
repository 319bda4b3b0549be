//! Puts a ClusterIP Service behind a Gateway, with a route for each of its names and ports.
//!
//! `caches` watches the Gateway API `objects`. From those, `listeners` finds the listener that a route
//! attaches to, `host` chooses a control plane's hostname and `web` those of `gateway_hostnames`, `routes`
//! computes the writes, and `findings` says whether traffic flows. `calls::routing` does the writes and
//! claims the hostnames. Nothing here runs for other Services.

pub mod caches;
pub mod findings;
pub mod host;
pub mod listeners;
pub mod objects;
pub mod routes;
#[cfg(test)]
mod tests;
pub mod web;

pub use self::{
    caches::Caches,
    objects::{GROUP, SERVICE},
};
