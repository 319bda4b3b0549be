//! The gateway's part of each call: the reads and writes around the decisions of `gateway`.
//!
//! In an Ensure, `sync` chooses the hostnames, which are stored on the Service. `names` checks that they are
//! free and claims each with a `lease`, and `sync` writes the routes. `state` adds the Gateway's and routes'
//! status to each reply.

mod lease;
mod names;
mod state;
mod sync;

pub use self::{
    lease::release as release_names,
    state::describe,
    sync::{delete_routes, prepare, write_routes},
};
