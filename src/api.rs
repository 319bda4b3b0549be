//! The gRPC API: generated code, conversions to and from the model, and the client.

mod check;
pub mod client;
pub mod codec;
mod enums;
mod maps;
mod remote;
mod reply;
mod request;
mod spec;
pub mod status;
mod tracker;
mod watches;

/// The messages, client and server trait of the package `infralb.v1`.
#[allow(missing_docs, clippy::all, clippy::pedantic)]
pub mod v1 {
    tonic::include_proto!("infralb.v1");
}

pub use enums::Wire;
pub use maps::check_map_sizes;
pub use remote::Remote;
pub use reply::retry_after;
pub use request::MAX_WAIT;
pub use spec::parse_port;
pub use tracker::Tracker;

/// The API's descriptors, for reflection and for JSON output.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
