//! The real binary against real API servers.

mod addresses;
mod api;
mod backends;
mod cli;
mod controller;
mod deletion;
mod deploy;
mod diagnosis;
mod faults;
mod gateway;
mod limits;
mod management;
mod monitoring;
mod policy;
mod real;
mod security;
mod support;
mod tenant;
mod upgrade;
