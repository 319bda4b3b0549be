//! The I/O around the decisions of the other folders.
//!
//! `ensure`, `read`, `watch`, `delete`, `prune`, `claim`, `permissions` and `instances` each implement a
//! call, and `release` the Delete that keeps its Service. They
//! `locate` the Service, write it with its `namespace`, its EndpointSlices (`slice_sync`) and its routes
//! (`routing`), and reply with its `state`, for which `inspect` reads the backends and `neighbours` the
//! other Services. `upkeep` reconciles between calls.

mod claim;
mod delete;
mod ensure;
mod inspect;
mod instances;
mod locate;
mod namespace;
mod neighbours;
mod permissions;
mod prune;
mod read;
mod release;
mod routing;
mod slice_sync;
mod state;
mod subscriptions;
mod upkeep;
mod watch;

use tracing::Instrument;

pub use self::{
    claim::claim_all,
    delete::{at_placement, delete},
    ensure::{ensure, finish_wait},
    instances::instances,
    permissions::missing_permissions,
    prune::prune,
    read::{get, list},
    watch::Watcher,
};

/// How many times a write is attempted when it meets conflicts.
const ATTEMPTS: u32 = 5;

/// Spawns `work`, so that a client that disconnects cannot cancel it between two writes.
async fn run_to_completion<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    match tokio::spawn(work.in_current_span()).await {
        Ok(result) => result,
        Err(error) => std::panic::resume_unwind(error.into_panic()),
    }
}
