//! `infralb controller`: maps each InfraCluster to calls, and the replies to its endpoint and status.
//!
//! `adapter`, `options`, `intent` and `status` decide. `worker` and its parts do the I/O.

mod adapter;
mod intent;
mod object;
mod options;
mod placement;
mod status;
mod worker;

use std::sync::Arc;

use self::{adapter::Adapter, worker::ClusterWorker};
pub use self::{
    adapter::{ADAPTERS, KUBEVIRT},
    intent::target_of,
    object::InfraCluster,
    options::{
        ABANDON, BACKEND_INTERFACE, REPAIR_PROVIDER_ID, TENANT_PLACEMENT, TENANT_SERVICES, switch,
    },
};
use crate::reconcile::{Catalog, Context, Store, Tasks, Turns, changes, clusters::Clusters};

/// Enough to keep two API servers busy.
const PARALLEL_PASSES: usize = 32;

/// What the workers of one kind share.
struct Shared {
    adapter: &'static Adapter,
    context: Context,
    clusters: Arc<Clusters>,
    turns: Arc<Turns>,
    objects: Store<InfraCluster>,
}

pub async fn run(context: Context) {
    let catalog = Catalog::new(&context.api);
    let clusters = Arc::new(Clusters::start(&catalog, &context.namespace));
    let turns = Turns::new(PARALLEL_PASSES);
    let kinds = ADAPTERS.map(async |adapter| {
        let (observer, mut changed) = changes();
        let objects = catalog.store(&[adapter.kind], &context.namespace, observer);
        let shared = Arc::new(Shared {
            adapter,
            context: context.clone(),
            clusters: clusters.clone(),
            turns: turns.clone(),
            objects,
        });
        let tasks = Arc::new(Tasks::default());
        while let Some(key) = changed.recv().await {
            tasks.wake(key, |key, bell| {
                ClusterWorker::new(shared.clone(), key.clone(), bell.clone())
            });
        }
    });
    futures::future::join_all(kinds).await;
}
