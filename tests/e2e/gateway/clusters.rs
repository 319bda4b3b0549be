//! The controller's annotation.

use super::*;

async fn refused(lab: &Lab, object: &str, words: &str) {
    let says = |object: &Value| {
        available(object)["reason"] == "WouldDisrupt"
            && text(available(object), "/message").contains(words)
    };
    lab.management.until(object, says).await;
}

#[tokio::test]
async fn each_control_plane_gets_its_routes() {
    let lab = lab("gw-kinds", "").await;
    let listener = |port| json!({"name": format!("tls-{port}"), "port": port});
    set_listeners(&lab, &[6443, 8132, 9345, 9443, 50001].map(listener)).await;
    let _controller = lab.start("controller").await;
    let annotations =
        json!({"cluster.x-k8s.io/managed-by": "infralb", GATEWAY: " gw-kinds / main "});
    let mut objects = Vec::new();
    for (name, kind) in
        [("k0s", "K0sControlPlane"), ("rke2", "RKE2ControlPlane"), ("talos", "TalosControlPlane")]
    {
        let mut object = kubevirt_cluster(lab.ns, name);
        object["metadata"]["annotations"] = annotations.clone();
        objects.push((name, lab.management.owned(object, kind).await));
    }
    let owner = lab.management.cluster(lab.ns, "virtink", "KubeadmControlPlane").await;
    let metadata = json!({"name": "generated-x7", "namespace": lab.ns, "annotations": annotations, "ownerReferences": [owner]});
    let spec = json!({"infraClusterSecretRef": {"name": "infra"}});
    lab.management
        .create(json!({"kind": "VirtinkCluster", "metadata": metadata, "spec": spec}))
        .await;
    objects.push(("virtink", path("virtinkclusters", lab.ns, "generated-x7")));

    let all = accept(&lab, 8).await;
    let ports: Vec<_> = all.iter().map(|route| &route["spec"]["parentRefs"][0]["port"]).collect();
    assert_eq!(ports, [6443, 8132, 9443, 6443, 9345, 50001, 6443, 6443]);
    for (name, object) in &objects {
        let ready = lab.management.until(object, |object| object["status"]["ready"] == true).await;
        assert_eq!(published(&ready), format!("{}:6443", host(&lab, name)));
        lab.remove(object).await;
    }
    assert_eq!(lab.infra.list(&path("tlsroutes", lab.ns, "")).await, [Value::Null; 0]);
}

#[tokio::test]
async fn the_examples_route_is_restored() {
    let lab = lab("gw-restore", "").await;
    let _controller = lab.start("controller").await;
    let mut example = documents(include_str!("../../../examples/behind-gateway.yaml")).remove(0);
    example["metadata"]["namespace"] = lab.ns.into();
    let object = lab.management.owned(example, "KubeadmControlPlane").await;
    assert_ne!(lab.cause(&object, "GatewayNotFound").await["status"]["ready"], true);
    lab.infra.namespace("gateways").await;
    create_gateway(&lab.infra, "gateways", "control-planes").await;
    let route = accept(&lab, 1).await.remove(0);
    let at = route_path(&route);
    lab.cause(&object, "Available").await;

    // The name is published, so it no longer follows the listener.
    let mut listeners = example_gateway("", "")["spec"]["listeners"].take();
    listeners[0]["hostname"] = "*.example.net".into();
    let gateway = path("gateways", "gateways", "control-planes");
    lab.infra.patch(&gateway, json!({"spec": {"listeners": listeners}})).await;

    let edit = json!({"spec": {"hostnames": ["elsewhere.example.net"]}, "metadata": {"labels": null, "annotations": null}});
    lab.infra.patch(&at, edit).await;
    let is_whole = |now: &Value| {
        now["spec"] == route["spec"] && now["metadata"]["labels"] == route["metadata"]["labels"]
    };
    lab.infra.until(&at, is_whole).await;
    lab.infra.delete(&at).await;
    lab.infra
        .until(&at, |now| is_whole(now) && now["metadata"]["uid"] != route["metadata"]["uid"])
        .await;

    let service = lab.service("prod-lb");
    lab.infra.delete(&service).await;
    let remade = lab.infra.appears(&service).await;
    let uid = &remade["metadata"]["uid"];
    lab.infra
        .until(&at, |now| is_whole(now) && now["metadata"]["ownerReferences"][0]["uid"] == *uid)
        .await;
    accept(&lab, 1).await;
    assert_eq!(
        published(&lab.cause(&object, "Available").await),
        format!("{}:6443", host(&lab, "prod"))
    );
}

#[tokio::test]
async fn a_disruptive_edit_is_refused() {
    let lab = lab("gw-guard", "").await;
    let _controller = lab.start("controller").await;
    let on_ip = lab.ready_cluster("plain", "192.0.2.70").await;
    lab.management.annotate(&on_ip, json!({GATEWAY: "gw-guard/main"})).await;
    refused(&lab, &on_ip, "192.0.2.70").await;
    assert_eq!(lab.infra.get(&lab.service("plain-lb")).await["spec"]["type"], "LoadBalancer");

    let object = cluster(&lab, "prod", json!({GATEWAY: "gw-guard/main"})).await;
    let route = accept(&lab, 1).await.remove(0);
    lab.cause(&object, "Available").await;
    let before = lab.infra.get(&route_path(&route)).await;
    for (key, value, words) in [
        (ADVERTISE, json!(host(&lab, "other")), "other.gw-guard"),
        ("infralb.io/port", json!("443"), "that port"),
        (GATEWAY, Value::Null, "advertise-host"),
        ("infralb.io/hand-back", json!("true"), "TLSRoutes"),
    ] {
        lab.management.annotate(&object, json!({key: value})).await;
        refused(&lab, &object, words).await;
        assert_eq!(lab.infra.get(&route_path(&route)).await, before, "{key}");
        lab.management.annotate(&object, json!({key: null})).await;
        lab.management.annotate(&object, json!({GATEWAY: "gw-guard/main"})).await;
        lab.cause(&object, "Available").await;
    }
}
