//! Nodes that never match their Machine, and Services with no worker.

use serde_json::json;
use testbed::path;

use crate::support::{lab::*, tenancy::*};

#[tokio::test]
async fn a_provider_id_is_repaired_on_request() {
    let (lab, tenant, _controller) = served("identity", "").await;
    let kube = &lab.management;
    let id = async |name: &str| {
        kube.get(&path("kubevirtmachines", lab.ns, name)).await["spec"]["providerID"].take()
    };
    for name in ["joined", "nodeless", "thief", "stuck"] {
        machine(&lab, "prod", name).await;
    }
    let joined = format!("{}/status", path("machines", lab.ns, "joined"));
    kube.patch(&joined, json!({"status": {"nodeRef": {"name": "joined"}}})).await;
    for (name, provider_id) in
        [("joined", "rke2://joined"), ("thief", "kubevirt://nodeless"), ("stuck", "rke2://stuck")]
    {
        tenant.node(name, provider_id).await;
    }
    let nodes = tenant.kube.list(&path("nodes", "", "")).await;
    for object in ["stuck", "prod"] {
        let event = kube.event(lab.ns, object, "ProviderIDMismatch: The Node stuck").await;
        assert_says(&event, &["rke2://stuck", "kubevirt://stuck", "disableComponents", REPAIR]);
    }
    assert_eq!(id("stuck").await, "kubevirt://stuck");

    kube.annotate(
        &path("kubevirtclusters", lab.ns, "prod"),
        json!({SERVICES: null, REPAIR: "true"}),
    )
    .await;
    kube.event(lab.ns, "stuck", "ProviderIDRepaired").await;
    assert_eq!(id("stuck").await, "rke2://stuck");
    for name in ["joined", "nodeless", "thief"] {
        assert_eq!(id(name).await, format!("kubevirt://{name}"));
    }
    assert_eq!(tenant.kube.list(&path("nodes", "", "")).await, nodes);
}

#[tokio::test]
async fn unusable_nodes_are_reported() {
    let (lab, tenant, _controller) = served("workerless", "--node-grace 100ms").await;
    let taints =
        json!([{"key": "node.cloudprovider.kubernetes.io/uninitialized", "effect": "NoSchedule"}]);
    let labels = json!({"node-role.kubernetes.io/control-plane": ""});
    tenant
        .kube
        .patch(
            &path("nodes", "", "worker"),
            json!({"metadata": {"labels": labels}, "spec": {"taints": taints}}),
        )
        .await;
    assert_says(
        &lab.management.event(lab.ns, "prod", "NodeUninitialized").await,
        &["\"worker\"", "cloud-provider=external"],
    );

    let ours = lab.service(&tenant.service("web", json!({})).await);
    lab.infra.assign(&ours, json!([{"ip": "192.0.2.75"}])).await;
    tenant.cause("web", "NoWorkers").await;
    lab.management.event(lab.ns, "prod", "NoWorkers").await;
    tenant.node("new", "kubevirt://new").await;
    tenant.cause("web", "Available").await;
}
