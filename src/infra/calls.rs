//! One module for each call: the I/O around the decisions.

mod create;
mod delete;
mod ensure;
mod inspect;
mod limit;
mod permissions;
mod prune;
mod read;
mod refusal;
mod slice_sync;
mod watch;

use tracing::Instrument;

pub use self::{
    delete::{delete, finish_delete},
    ensure::ensure,
    permissions::missing_permissions,
    prune::prune,
    read::{get, list},
    watch::Watcher,
};

/// How often a write is planned again after losing a race.
const ATTEMPTS: u32 = 5;

/// Finishes `work` even if the caller leaves, which would otherwise drop it between two writes.
async fn to_the_end<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    match tokio::spawn(work.in_current_span()).await {
        Ok(result) => result,
        Err(error) => std::panic::resume_unwind(error.into_panic()),
    }
}
