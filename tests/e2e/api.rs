//! The gRPC API, as a caller meets it.

mod calls;
mod errors;
mod fields;
mod instances;
pub mod placements;
mod plain;
mod replies;
mod streams;
mod versions;
