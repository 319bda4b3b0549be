//! The fixture, [`lab::Lab`], and the helpers that several subjects share.

pub mod capk;
pub mod history;
pub mod lab;
mod planes;
pub mod relay;
pub mod tenancy;
