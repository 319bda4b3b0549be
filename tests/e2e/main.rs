//! The real binary against real API servers.

mod access;
mod addresses;
mod capk;
mod cli;
mod controller;
mod deploy;
mod diagnosis;
mod errors;
mod faults;
mod harm;
mod history;
mod identity;
mod lab;
mod lifecycle;
mod limits;
mod packets;
mod readme;
mod real;
mod requests;
mod server;
mod serving;
mod takeover;
mod telemetry;
mod tenancy;
mod tenant;
