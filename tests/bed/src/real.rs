//! Other projects' controllers, from the folder in `INFRALB_TEST_REAL`.
//!
//! They dial the addresses that objects give them, so they run only after [`enter_network`].

mod cloud_provider;
mod cluster_api;
mod metallb;

use std::{fs, path::PathBuf, process::Command, sync::Mutex};

use serde_json::Value;
use tokio::runtime::{Handle, RuntimeFlavor};

pub use self::{cloud_provider::CloudProvider, cluster_api::ClusterApi, metallb::MetalLb};
use crate::{Net, documents, tool};

/// The namespaces that [`enter_network`] has made.
static ISOLATED: Mutex<Vec<Net>> = Mutex::new(Vec::new());

/// Fetches the test bed's tools, and then moves the calling thread, with all that it starts from
/// now on, into a new network namespace that has only loopback.
///
/// Call it first in a test. Threads that exist already stay outside, a runtime's blocking pool
/// included. Do not touch a control plane that tests outside share: if it runs it is out of
/// reach, and if it does not it would start in here, out of theirs.
pub fn enter_network() -> Net {
    if let Ok(runtime) = Handle::try_current() {
        let flavor = runtime.runtime_flavor();
        assert_eq!(flavor, RuntimeFlavor::CurrentThread, "worker threads would stay outside");
    }
    for name in ["etcd", "kube-apiserver", "kube-controller-manager", "kubectl"] {
        tool(name);
    }
    let net = Net::isolated();
    net.enter();
    ISOLATED.lock().expect("no panic under the lock").push(net.clone());
    net
}

/// The folder of programs and manifests.
pub fn folder() -> PathBuf {
    let folder = std::env::var_os("INFRALB_TEST_REAL").expect(
        "set INFRALB_TEST_REAL to the folder of programs and manifests that \
         docs/real-controllers.md describes",
    );
    std::path::absolute(folder).expect("INFRALB_TEST_REAL is not empty")
}

fn file(name: &str) -> PathBuf {
    let path = folder().join(name);
    assert!(path.is_file(), "INFRALB_TEST_REAL has no {}", path.display());
    path
}

/// A program in the folder. It gets no variables, so it finds no kubeconfig or proxy of the user's.
fn program(name: &str) -> Command {
    let isolated = ISOLATED.lock().expect("no panic under the lock").iter().any(Net::is_current);
    assert!(isolated, "{name} runs only in a network namespace from enter_network()");
    let mut command = Command::new(file(name));
    command.env_clear();
    command
}

/// The objects of a manifest in the folder.
fn manifest(name: &str) -> Vec<Value> {
    documents(&fs::read_to_string(file(name)).expect("a readable manifest"))
}
