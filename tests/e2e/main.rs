//! The real binary against real API servers.

mod controller;
mod diagnosis;
mod errors;
mod lab;
mod lifecycle;
mod server;
mod takeover;
