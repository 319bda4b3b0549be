//! Works out the cause: observations → state and findings.
//!
//! `describe` gives a Service's addresses or why it has none, using the implementation's reports from
//! `provider`. `backends` and `gateway` add their own findings.

pub mod describe;
pub mod provider;
