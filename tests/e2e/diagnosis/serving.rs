//! `EndpointServing`, and what `Ready` and the metrics say with it.

use infralb::v1;
use serde_json::{Value, json};
use testbed::{
    fixtures::{condition, kubevirt_cluster, rule, text},
    path, until,
};

use crate::support::lab::*;

fn serving(object: &Value) -> &Value {
    condition(object, "EndpointServing")
}

/// Waits until the condition has `status` and `reason`, and returns its message and that of `Ready`.
async fn shows(lab: &Lab, object: &str, status: &str, reason: &str) -> [String; 2] {
    let fits =
        |object: &Value| serving(object)["status"] == status && serving(object)["reason"] == reason;
    let object = lab.management.until(object, fits).await;
    assert_eq!(condition(&object, "Ready")["status"], "True");
    [serving(&object), condition(&object, "Ready")].map(|shown| text(shown, "/message").to_owned())
}

fn control_plane(cluster: &str) -> Value {
    json!({"cluster.x-k8s.io/cluster-name": cluster, "cluster.x-k8s.io/role": "control-plane"})
}

async fn set_ready(lab: &Lab, pod: &str, status: &str) {
    let patch = json!({"status": {"conditions": [{"type": "Ready", "status": status}]}});
    lab.infra.patch(&format!("{}/status", path("pods", lab.ns, pod)), patch).await;
}

async fn set_probe(lab: &Lab, cluster: &str, status: &str) {
    let probe = json!({"type": "RemoteConnectionProbe", "status": status, "reason": "Probed", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    let patch = json!({"status": {"conditions": [probe]}});
    lab.management.patch(&format!("{}/status", path("clusters", lab.ns, cluster)), patch).await;
}

async fn warnings(lab: &Lab, name: &str) -> Vec<String> {
    let query = format!(
        "{}?fieldSelector=type%3DWarning,involvedObject.name%3D{name}",
        path("events", lab.ns, "")
    );
    let events = lab.management.list(&query).await;
    events.iter().map(|event| text(event, "/reason").to_owned()).collect()
}

#[tokio::test]
async fn the_condition_follows_the_backends() {
    let lab = Lab::new("serving").await;
    let controller = lab.start("controller").await;
    let mut manifest = kubevirt_cluster(lab.ns, "truthful");
    manifest["spec"]["controlPlaneServiceTemplate"]["spec"]["type"] = "ClusterIP".into();
    let object = lab.management.owned(manifest, "KubeadmControlPlane").await;
    let [_, ready] = shows(&lab, &object, "False", "NoBackends").await;
    assert_says(&ready, &["NoBackends", "has no backend"]);
    assert!(!text(available(&lab.management.get(&object).await), "/message").contains("answers"));

    set_probe(&lab, "truthful", "False").await;
    lab.infra.vm_pod(lab.ns, "vm", control_plane("truthful"), "10.244.3.2", false).await;
    shows(&lab, &object, "False", "BackendsNotReady").await;
    set_ready(&lab, "vm", "True").await;
    for message in shows(&lab, &object, "False", "EndpointUnreachable").await {
        assert_says(&message, &["a cluster IP of the infra cluster"]);
    }
    set_probe(&lab, "truthful", "True").await;
    let [_, ready] = shows(&lab, &object, "True", "Serving").await;
    assert_eq!(ready, "The control plane has its endpoint.");
    lab.management.event(lab.ns, "truthful", "Serving: ").await;
    assert_eq!(warnings(&lab, "truthful").await, [""; 0]);

    // A refused edit does not hide what happens to the load balancer.
    lab.management.annotate(&object, json!({"infralb.io/port": "443"})).await;
    lab.cause(&object, "WouldDisrupt").await;
    set_ready(&lab, "vm", "False").await;
    shows(&lab, &object, "False", "BackendsNotReady").await;
    lab.management.annotate(&object, json!({"infralb.io/port": null})).await;
    lab.cause(&object, "Available").await;
    let series = r#"infralb_clusters{kind="KubevirtCluster",condition="EndpointServing",status="False",reason="BackendsNotReady"}"#;
    until("it is counted", async || controller.metric(series).await == 1).await;
    lab.remove(&object).await;
    until("it is no longer counted", async || controller.metric("infralb_clusters{").await == 0)
        .await;
}

#[tokio::test]
async fn the_ready_message_names_the_cause() {
    let lab = Lab::new("astray").await;
    let _controller = lab.start("controller").await;
    let object = lab.ready_cluster("astray", "192.0.2.80").await;
    lab.infra.namespace("astray-vms").await;
    lab.infra.vm_pod("astray-vms", "vm", control_plane("astray"), "10.244.3.3", true).await;
    for message in shows(&lab, &object, "False", "BackendsInOtherNamespace").await {
        assert_says(&message, &["astray-vms"]);
    }
    until("it is a warning", async || {
        warnings(&lab, "astray").await.contains(&"BackendsInOtherNamespace".into())
    })
    .await;

    lab.infra.assign(&lab.service("astray-lb"), json!([{"ip": "192.0.2.81"}])).await;
    for message in shows(&lab, &object, "False", "AddressChanged").await {
        assert_says(&message, &["192.0.2.80:6443"]);
    }
}

#[tokio::test]
async fn a_flapping_vm_costs_few_writes() {
    const FLAPS: usize = 30;
    let lab = Lab::new("flapping").await;
    let _controller = lab.start("controller").await;
    let object = lab.ready_cluster("flapping", "192.0.2.82").await;
    lab.infra.vm_pod(lab.ns, "vm", control_plane("flapping"), "10.244.3.4", true).await;
    shows(&lab, &object, "True", "Serving").await;

    let request =
        v1::WatchEndpointRequest { r#ref: Some(lab.target("flapping-lb")), backends: true };
    let mut stream = lab.rpc.clone().watch_endpoint(request).await.unwrap().into_inner();
    let mut versions = std::collections::BTreeSet::new();
    for flap in 0..FLAPS {
        let ready = i32::from(flap % 2 == 1);
        set_ready(&lab, "vm", if ready == 1 { "True" } else { "False" }).await;
        until("the watch shows it", async || {
            let message =
                tokio::time::timeout(std::time::Duration::from_secs(90), stream.message()).await;
            message.unwrap().unwrap().unwrap().load_balancer.unwrap().backends.unwrap().ready
                == ready
        })
        .await;
        versions.insert(version(&lab.management.get(&object).await).to_owned());
    }
    assert!((2..FLAPS / 2).contains(&versions.len()), "{} writes", versions.len());
    shows(&lab, &object, "True", "Serving").await;
    assert!(warnings(&lab, "flapping").await.contains(&"BackendsNotReady".into()));
}

#[tokio::test]
async fn unreadable_backends_are_unknown() {
    let lab = Lab::new("sightless").await;
    lab.use_account(lab.ns, &[rule("get list watch create patch delete", "services")]).await;
    let _controller = lab.start("controller").await;
    let object = lab.ready_cluster("unseen", "192.0.2.83").await;
    let [message, _] = shows(&lab, &object, "Unknown", "CannotInspect").await;
    assert_says(&message, &["`endpointslices`"]);

    let request = v1::CheckCredentialsRequest { r#ref: Some(lab.target("")), ..Default::default() };
    let missing = lab.rpc.clone().check_credentials(request).await.unwrap().into_inner().missing;
    let resources: Vec<_> = missing.iter().map(|permission| permission.resource.as_str()).collect();
    assert!(
        resources.contains(&"endpointslices") && !resources.contains(&"services"),
        "{resources:?}"
    );

    lab.infra.grant((lab.ns, "limited"), lab.ns, &[rule("list watch", "endpointslices")]).await;
    shows(&lab, &object, "False", "NoBackends").await;
}

#[tokio::test]
async fn virtink_gets_events_for_backends() {
    let lab = Lab::new("virtink-events").await;
    let _controller = lab.start("controller").await;
    let metadata = json!({"name": "edge", "namespace": lab.ns, "annotations": {"cluster.x-k8s.io/managed-by": "infralb"}});
    let spec = json!({"infraClusterSecretRef": {"name": "infra", "namespace": lab.ns}});
    lab.management
        .owned(
            json!({"kind": "VirtinkCluster", "metadata": metadata, "spec": spec}),
            "KubeadmControlPlane",
        )
        .await;
    lab.management.event(lab.ns, "edge", "Available: ").await;
    let labels =
        json!({"cluster.x-k8s.io/cluster-name": "edge", "cluster.x-k8s.io/control-plane": ""});
    lab.infra.vm_pod(lab.ns, "vm", labels, "10.244.3.5", true).await;
    lab.management.event(lab.ns, "edge", "Serving: ").await;
    set_ready(&lab, "vm", "False").await;
    lab.management.event(lab.ns, "edge", "BackendsNotReady: ").await;
}

#[tokio::test]
async fn an_orphan_is_counted_but_kept() {
    let lab = Lab::new("orphaned").await;
    let mut controller = lab.start("controller --resync 200ms").await;
    lab.ready_cluster("stays", "192.0.2.84").await;
    let gone = lab.ready_cluster("gone", "192.0.2.85").await;
    let replaced = lab.ready_cluster("replaced", "192.0.2.86").await;
    controller.process.kill();
    for object in [&gone, &replaced] {
        lab.management
            .patch(object, json!({"metadata": {"finalizers": null, "annotations": null}}))
            .await;
    }
    lab.management.delete(&gone).await;
    controller.restart().await;
    until("an orphan is counted", async || controller.metric("infralb_orphans").await > 0).await;
    assert_eq!(controller.metric("infralb_orphans").await, 1);
    assert_eq!(lab.infra.list(&lab.service("")).await.len(), 3);
}
