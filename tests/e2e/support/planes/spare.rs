//! Bare control planes that one test after another has to itself, since a start costs seconds of CPU.

use std::{ops::Deref, path::PathBuf, time::Duration};

use http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};
use testbed::{ControlPlane, Kube, Setup, eventually, fixtures::text, path};

/// An idle API server uses CPU too, so it is stopped after this long.
const IDLE: Duration = Duration::from_secs(30);

static POOL: Mutex<Vec<Idle>> = Mutex::new(Vec::new());

struct Idle {
    id: u64,
    /// A plane can be reached only from the network namespace that it was started in.
    network: PathBuf,
    plane: ControlPlane,
}

/// A control plane without controllers, and without Services, EndpointSlices, Nodes or Events.
///
/// Objects of other kinds stay from earlier tests, so their names must be unique.
pub struct Spare {
    plane: Option<ControlPlane>,
    is_reusable: bool,
}

impl Spare {
    pub async fn take() -> Self {
        let network = network();
        let idle = {
            let mut pool = POOL.lock();
            pool.iter().rposition(|idle| idle.network == network).map(|index| pool.remove(index))
        };
        let plane = if let Some(Idle { plane, .. }) = idle {
            clear(&plane.kube()).await;
            plane
        } else {
            ControlPlane::start(Setup::default()).await
        };
        Self { plane: Some(plane), is_reusable: true }
    }

    /// Kills the API server. No other test gets this plane.
    pub fn crash(&mut self) {
        self.is_reusable = false;
        self.plane.as_mut().unwrap().crash();
    }
}

/// One that a test has started itself, and that ends with the test.
impl From<ControlPlane> for Spare {
    fn from(plane: ControlPlane) -> Self {
        Self { plane: Some(plane), is_reusable: false }
    }
}

impl Deref for Spare {
    type Target = ControlPlane;

    fn deref(&self) -> &ControlPlane {
        self.plane.as_ref().unwrap()
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        if self.is_reusable && !std::thread::panicking() {
            // The test's controllers may still run. Its runtime drops this task after them.
            let returned = Returned(self.plane.take());
            tokio::spawn(async move {
                let _returned = returned;
                std::future::pending::<()>().await;
            });
        }
    }
}

/// Puts its plane into the pool when dropped.
struct Returned(Option<ControlPlane>);

impl Drop for Returned {
    fn drop(&mut self) {
        let id = fastrand::u64(..);
        POOL.lock().push(Idle { id, network: network(), plane: self.0.take().unwrap() });
        std::thread::spawn(move || {
            std::thread::sleep(IDLE);
            POOL.lock().retain(|idle| idle.id != id);
        });
    }
}

fn network() -> PathBuf {
    std::fs::read_link("/proc/thread-self/ns/net").unwrap()
}

async fn clear(kube: &Kube) {
    for plural in ["services", "endpointslices", "nodes", "events"] {
        let list = format!("{}?fieldSelector=metadata.name!%3Dkubernetes", path(plural, "", ""));
        eventually(async || {
            let stored = kube.list(&list).await;
            for object in &stored {
                let at = path(
                    plural,
                    text(object, "/metadata/namespace"),
                    text(object, "/metadata/name"),
                );
                if object["metadata"]["finalizers"].is_array() {
                    let patch = json!({"metadata": {"finalizers": null}});
                    kube.send(Method::PATCH, &at, &patch).await.ok();
                }
                kube.send(Method::DELETE, &at, &Value::Null).await.ok();
            }
            // A controller's first list may come from the API server's cache.
            let cached = kube.list(&format!("{list}&resourceVersion=0")).await;
            let is_clear = stored.is_empty() && cached.is_empty();
            is_clear.then_some(()).ok_or_else(|| format!("{plural} are left: {stored:?}"))
        })
        .await;
    }
}
