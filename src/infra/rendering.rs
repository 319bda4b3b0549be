//! From a request to the write of a Service: desired + observed → action.
//!
//! `render` builds the desired Service, with its `ports`. `ownership` adopts and releases Services. `plan`
//! checks with `address` that the change is safe, and returns a create, a patch or a refusal.

pub mod ownership;
pub mod plan;
pub mod ports;
pub mod render;
