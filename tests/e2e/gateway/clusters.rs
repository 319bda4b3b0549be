//! The controller's annotation.

use testbed::fixtures::kubevirt_cluster;

use super::*;

const GATEWAY: &str = "infralb.io/gateway";
const ADVERTISE: &str = "infralb.io/advertise-host";

async fn cluster(lab: &Lab, name: &str, annotations: Value) -> String {
    let mut object = kubevirt_cluster(lab.ns, name);
    let all = object["metadata"]["annotations"].as_object_mut().unwrap();
    all.extend(annotations.as_object().unwrap().clone());
    lab.management.owned(object, "KubeadmControlPlane").await
}

async fn refused(lab: &Lab, object: &str, words: &str) {
    let says = |object: &Value| {
        available(object)["reason"] == "WouldDisrupt"
            && text(available(object), "/message").contains(words)
    };
    lab.management.until(object, says).await;
}

#[tokio::test]
async fn both_kinds_get_their_clusters_name_and_each_control_plane_its_ports() {
    let lab = lab("gw-kinds", "").await;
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
        lab.management.delete(object).await;
        lab.management.vanishes(object).await;
    }
    assert_eq!(lab.infra.list(&path("tlsroutes", lab.ns, "")).await, [Value::Null; 0]);
}

#[tokio::test]
async fn the_example_waits_for_its_gateway_and_its_route_and_service_are_restored() {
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
async fn an_edit_that_would_change_the_endpoint_or_leave_a_route_unmanaged_is_refused() {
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

#[tokio::test]
async fn a_cluster_with_a_name_moves_in_across_and_out_and_always_has_a_way_in() {
    let lab = lab("gw-move", "").await;
    let _controller = lab.start("controller").await;
    let name = host(&lab, "api");
    let object = cluster(&lab, "prod", json!({ADVERTISE: name})).await;
    let service = lab.service("prod-lb");
    lab.infra.assign(&service, json!([{"ip": "192.0.2.71"}])).await;
    lab.cause(&object, "Available").await;

    lab.management.annotate(&object, json!({GATEWAY: "gw-move/main"})).await;
    let route = routes(&lab, 1).await.remove(0);
    answer(&lab.infra, &route, "NotAllowedByListeners").await;
    assert_eq!(available(&lab.cause(&object, "RouteNotAccepted").await)["status"], "True");
    assert_eq!(
        lab.infra.get(&service).await["status"]["loadBalancer"]["ingress"][0]["ip"],
        "192.0.2.71"
    );
    accept(&lab, 1).await;
    lab.infra.until(&service, |service| service["spec"]["type"] == "ClusterIP").await;
    lab.cause(&object, "Available").await;

    let at = route_path(&route);
    let has_parents = |names: &'static [&str]| {
        move |route: &Value| {
            let parents = route["spec"]["parentRefs"].as_array().unwrap().iter();
            parents.map(|parent| text(parent, "/name")).eq(names.iter().copied())
        }
    };
    lab.management.annotate(&object, json!({GATEWAY: "gw-move/next"})).await;
    lab.cause(&object, "GatewayNotFound").await;
    lab.infra.until(&at, has_parents(&["next", "main"])).await;
    create_gateway(&lab.infra, lab.ns, "next").await;
    accept(&lab, 1).await;
    lab.infra.until(&at, has_parents(&["next"])).await;
    accept(&lab, 1).await;
    lab.cause(&object, "Available").await;

    lab.management.annotate(&object, json!({GATEWAY: null})).await;
    lab.cause(&object, "NoProviderResponse").await;
    assert_eq!(lab.infra.get(&service).await["spec"]["type"], "LoadBalancer");
    assert!(!lab.infra.get(&at).await.is_null());
    lab.infra.assign(&service, json!([{"ip": "192.0.2.72"}])).await;
    lab.infra.vanishes(&at).await;
    lab.infra
        .until(&service, |service| service["metadata"]["annotations"][GATEWAY].is_null())
        .await;
    assert_eq!(published(&lab.cause(&object, "Available").await), format!("{name}:6443"));
}
