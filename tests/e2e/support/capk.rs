//! A running cluster as CAPK leaves it.

use serde_json::{Value, json};
use testbed::fixtures::kubevirt_cluster;

pub const MANAGED_BY: &str = "cluster.x-k8s.io/managed-by";
pub const FINALIZER: &str = "kubevirtcluster.infrastructure.cluster.x-k8s.io";

/// Its Service, before that has an address.
pub fn service(namespace: &str, cluster: &str) -> Value {
    let labels = json!({"cluster.x-k8s.io/cluster-name": cluster});
    let mut selector = labels.clone();
    selector["cluster.x-k8s.io/role"] = "control-plane".into();
    json!({
        "kind": "Service",
        "metadata": {"name": format!("{cluster}-lb"), "namespace": namespace, "labels": labels},
        "spec": {"type": "LoadBalancer", "selector": selector, "ports": [{"port": 6443}]},
    })
}

/// Its KubevirtCluster, with the endpoint `ip`.
pub fn object(namespace: &str, cluster: &str, ip: &str) -> Value {
    let finalizers = [FINALIZER];
    let mut object = kubevirt_cluster(namespace, cluster);
    object["metadata"] = json!({"name": cluster, "namespace": namespace, "finalizers": finalizers});
    object["spec"]["controlPlaneEndpoint"] = json!({"host": ip, "port": 6443});
    object["status"] = json!({"ready": true});
    object
}
