//! Access to any Kubernetes API server: requests with deadlines, shared watches, and
//! kubeconfigs from Secrets. Objects are read into small types of the caller's own, because a
//! fleet's worth of full ones would not fit the memory budget.

mod api;
mod cache;
mod failure;
mod feed;
pub mod kubeconfig;
mod object;
pub mod proxy;
mod scoped;
mod secrets;
mod signals;
mod tls;
mod transport;

pub use api::{Api, Mode, Refresh, Written};
pub use cache::{Cache, Observer};
pub use failure::Failure;
pub use feed::Source;
pub use object::{Condition, Key, Kind, Meta, Record, ResourceVersion, Stamp, null_as_default};
pub use scoped::{Reach, Scoped, cluster_wide_or};
pub use secrets::{Secret, Secrets};
pub use signals::{Signals, Subscription};
