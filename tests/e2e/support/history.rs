//! Every change to a list of objects, for tests of what must never happen, however briefly.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt};
use kube::api::WatchEvent;
use parking_lot::Mutex;
use serde_json::Value;
use testbed::{Kube, eventually, fixtures::text};
use tokio_util::task::AbortOnDropHandle;

use super::lab::version;

/// An object's name, and what it became: null if it was deleted.
pub type Change = (String, Value);

pub struct History {
    kube: Kube,
    list: String,
    changes: Arc<Mutex<Vec<Change>>>,
    watch: AbortOnDropHandle<()>,
}

impl History {
    /// The objects that `list` has now are its first changes.
    pub async fn start(kube: &Kube, list: &str) -> Self {
        let listed = kube.get(list).await;
        let first = listed["items"].as_array().unwrap().iter().cloned().map(named).collect();
        let changes = Arc::new(Mutex::new(first));
        let watch = record(kube.clone(), list.into(), version(&listed).into(), changes.clone());
        let watch = AbortOnDropHandle::new(tokio::spawn(watch));
        Self { kube: kube.clone(), list: list.into(), changes, watch }
    }

    /// Those that have arrived.
    pub fn so_far(&self) -> Vec<Change> {
        assert!(!self.watch.is_finished(), "the watch of {} broke", self.list);
        self.changes.lock().clone()
    }

    /// All up to now.
    pub async fn changes(&self) -> Vec<Change> {
        eventually(async || {
            let listed = self.kube.list(&self.list).await;
            let changes = self.so_far();
            let mut newest: BTreeMap<_, _> = changes.iter().cloned().collect();
            newest.retain(|_, object| !object.is_null());
            let caught_up = newest.values().map(version).eq(listed.iter().map(version));
            caught_up.then_some(changes).ok_or_else(|| format!("{} keeps changing", self.list))
        })
        .await
    }

    /// What the object `name` has been, up to now.
    pub async fn of(&self, name: &str) -> Vec<Value> {
        let changes = self.changes().await.into_iter();
        changes.filter(|(changed, _)| changed == name).map(|(_, object)| object).collect()
    }

    /// Waits for some seconds without a change, since no condition shows that a writer has
    /// stopped. Fails as soon as there are more than `limit` in all.
    pub async fn falls_quiet(&self, limit: usize) {
        let mut seen = 0;
        loop {
            let count = self.so_far().len();
            assert!(count <= limit, "{count} changes to {}", self.list);
            if count == seen {
                return;
            }
            seen = count;
            tokio::time::sleep(Duration::from_secs(4)).await;
        }
    }
}

fn named(object: Value) -> Change {
    (text(&object, "/metadata/name").into(), object)
}

async fn record(kube: Kube, list: String, from: String, changes: Arc<Mutex<Vec<Change>>>) {
    let joiner = if list.contains('?') { '&' } else { '?' };
    let url = format!("{list}{joiner}watch=true&timeoutSeconds=86400&resourceVersion={from}");
    let request = http::Request::get(url).body(Vec::new()).unwrap();
    let mut events = kube.0.request_events::<Value>(request).await.unwrap().boxed();
    while let Ok(Some(event)) = events.try_next().await {
        let change = match event {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => named(object),
            WatchEvent::Deleted(object) => (named(object).0, Value::Null),
            WatchEvent::Bookmark(_) | WatchEvent::Error(_) => return,
        };
        changes.lock().push(change);
    }
}
