//! `infralb controller`: maps each InfraCluster to calls, and the replies to its endpoint and status.
//!
//! `adapter`, `options`, `intent`, `status` and `bypass` decide. `worker` does the I/O.

mod adapter;
mod bypass;
mod intent;
mod object;
mod options;
mod placement;
mod status;
mod worker;

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;

use self::{adapter::Adapter, worker::ClusterWorker};
pub use self::{
    adapter::{ADAPTERS, KUBEVIRT},
    intent::target_of,
    object::InfraCluster,
    options::{
        ABANDON, BACKEND_INTERFACE, REPAIR_PROVIDER_ID, TENANT_PLACEMENT, TENANT_SERVICES, switch,
    },
};
use crate::{
    api::v1,
    k8s::{Key, Record},
    reconcile::{Catalog, Context, Store, Tasks, Turns, changes, clusters::Clusters},
};

/// Enough to keep two API servers busy.
const PARALLEL_PASSES: usize = 32;

/// What the workers of one kind share.
struct Shared {
    adapter: &'static Adapter,
    context: Context,
    clusters: Arc<Clusters>,
    turns: Arc<Turns>,
    objects: Store<InfraCluster>,
    /// See [`bypass`].
    owed: Arc<Mutex<HashMap<Key, v1::DeleteLoadBalancerRequest>>>,
}

pub async fn run(context: Context) {
    let catalog = Catalog::new(&context.api);
    let clusters = Arc::new(Clusters::start(&catalog, &context.namespace));
    let turns = Turns::new(PARALLEL_PASSES);
    let kinds = ADAPTERS.map(async |adapter| {
        let ((announce, mut changed), owed) = (changes(), Arc::new(Mutex::new(HashMap::new())));
        let ledger = owed.clone();
        let observer = move |old: Option<&InfraCluster>, new: Option<&InfraCluster>| {
            if let Some(old) = old
                && let Some(request) = bypass::owed(adapter, old, new, Timestamp::now())
            {
                ledger.lock().insert(old.key(), request);
            }
            announce(old, new);
        };
        let objects = catalog.store(&[adapter.kind], &context.namespace, observer);
        let shared = Arc::new(Shared {
            adapter,
            context: context.clone(),
            clusters: clusters.clone(),
            turns: turns.clone(),
            objects,
            owed,
        });
        let tasks = Arc::new(Tasks::default());
        while let Some(key) = changed.recv().await {
            tasks.wake(key, |key, wakeup| {
                ClusterWorker::new(shared.clone(), key.clone(), wakeup.clone())
            });
        }
    });
    futures::future::join_all(kinds).await;
}
