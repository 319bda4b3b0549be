//! Keeps a load balancer's address.
//!
//! `address_policy` decides which address to keep, and `published` what Kubernetes needs to keep it.
//! `guard` refuses an edit that would lose it, using the implementations' rules in `selection`, `pools` and
//! `sharing`. `undo` reverts an edit that lost it anyway, and `recovery` requests a lost one again.

pub mod address_policy;
pub mod guard;
pub mod pools;
pub mod published;
pub mod recovery;
pub mod selection;
pub mod sharing;
pub mod undo;
