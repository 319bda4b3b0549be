//! Puts a ClusterIP Service behind a Gateway, with a `TLSRoute` for each port.
//!
//! An Ensure has `sync` settle the name before the Service is written, stores that on the Service
//! as a [`Binding`](crate::model::Binding), and then has `sync` write the routes. `state` adds what
//! the gateway says to each reply. `host`, `routes` and `findings` decide, from what `caches` has
//! seen. Nothing here runs for other Services.

mod caches;
mod findings;
mod host;
mod objects;
mod routes;
mod state;
mod sync;
#[cfg(test)]
mod tests;

pub use self::{
    caches::Caches,
    objects::{GROUP, SERVICE},
    state::{describe, describe_cached},
    sync::{delete_routes, prepare, write_routes},
};
