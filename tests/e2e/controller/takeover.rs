//! Taking a running cluster over from upstream's controller, and handing it back.

use serde_json::{Value, json};
use testbed::fixtures::text;

use crate::support::{
    capk::{self, MANAGED_BY},
    lab::*,
};

const VIRTINK: &str = "capch.cluster.x-k8s.io";

/// A cluster as CAPK leaves it, after `by_hand` has been patched into its Service.
pub async fn from_capk(
    lab: &Lab,
    name: &str,
    control_plane: &str,
    by_hand: Value,
) -> (String, Value) {
    let mut service = capk::service(lab.ns, name);
    service["status"] = json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.30"}]}});
    lab.infra.create(service).await;
    let service = lab.infra.patch(&lab.service(&format!("{name}-lb")), by_hand).await;
    let object = capk::object(lab.ns, name, "192.0.2.30");
    (lab.management.owned(object, control_plane).await, service)
}

async fn lab(ns: &'static str) -> (Lab, testbed::Daemon) {
    let lab = Lab::new(ns).await;
    lab.infra.namespace(ns).await;
    let controller = lab.start("controller").await;
    (lab, controller)
}

#[tokio::test]
async fn a_round_trip_keeps_the_address() {
    let (lab, _controller) = lab("takeover").await;
    let ((object, before), service) =
        (from_capk(&lab, "prod", "RKE2ControlPlane", json!({})).await, lab.service("prod-lb"));
    let untouched = lab.management.annotate(&object, json!({"infralb.io/dry-run": "true"})).await;
    assert_says(
        &lab.management.event(lab.ns, "prod", "DryRun").await,
        &["would keep the Service takeover/prod-lb", "spec.ports"],
    );
    assert_eq!(
        (lab.infra.get(&service).await, lab.management.get(&object).await),
        (before.clone(), untouched)
    );

    lab.management
        .annotate(&object, json!({MANAGED_BY: "infralb", "infralb.io/dry-run": null}))
        .await;
    let taken = lab.cause(&object, "Available").await;
    assert_eq!(
        (&taken["metadata"]["finalizers"], published(&taken).as_str()),
        (&json!(["infralb.io/load-balancer"]), "192.0.2.30:6443")
    );
    let during = lab.infra.get(&service).await;
    let kept = |service: &Value| {
        ["/metadata/uid", "/spec/clusterIP", "/spec/ports/0/nodePort", "/status"]
            .map(|pointer| service.pointer(pointer).cloned())
    };
    assert_eq!(kept(&during), kept(&before));
    assert_eq!(
        (&during["spec"]["ports"][0]["name"], &during["spec"]["ports"][1]["port"]),
        (&json!("tcp-6443"), &json!(9345))
    );

    lab.management.annotate(&object, json!({"infralb.io/hand-back": "true"})).await;
    let back =
        lab.management.until(&object, |object| object["metadata"]["annotations"].is_null()).await;
    assert_eq!(
        (&back["metadata"]["finalizers"], &back["spec"]),
        (&json!([capk::FINALIZER]), &taken["spec"])
    );
    let after = lab.infra.get(&service).await;
    assert_eq!(
        (&after["spec"], &after["metadata"]["labels"], &after["metadata"]["annotations"]),
        (&during["spec"], &before["metadata"]["labels"], &Value::Null)
    );
    assert_eq!(kept(&after), kept(&before));
}

#[tokio::test]
async fn manual_patches_survive_a_take_over() {
    let (lab, _controller) = lab("by-hand").await;
    let ports =
        json!([{"name": "api", "port": 6443, "appProtocol": "https"}, {"name": "ssh", "port": 22}]);
    let spec = json!({"ports": ports, "externalTrafficPolicy": "Local", "loadBalancerSourceRanges": ["192.0.2.0/24"], "externalIPs": ["192.0.2.31"]});
    let (object, before) = from_capk(
        &lab,
        "prod",
        "KubeadmControlPlane",
        json!({"metadata": {"annotations": {"pool": "b"}}, "spec": spec}),
    )
    .await;
    lab.management.annotate(&object, json!({MANAGED_BY: "infralb"})).await;
    lab.management.event(lab.ns, "prod", "changing only its owner").await;
    lab.management.annotate(&object, json!({"infralb.io/advertise-host": "api.example.net"})).await;
    let after = lab
        .infra
        .until(&lab.service("prod-lb"), |service| {
            !service["metadata"]["annotations"]["infralb.io/advertise-host"].is_null()
        })
        .await;
    assert_eq!(
        (&after["spec"], &after["metadata"]["annotations"]["pool"]),
        (&before["spec"], &json!("b"))
    );
}

#[tokio::test]
async fn a_foreign_service_is_not_taken() {
    let (lab, _controller) = lab("not-taken").await;
    let manage = json!({"metadata": {"annotations": {MANAGED_BY: "infralb"}}});
    let with = |path: &str, value: Value| {
        let mut patch = manage.clone();
        let (section, field) = path.split_once('.').unwrap();
        patch[section][field] = value;
        patch
    };
    for (name, by_hand, patch, reason, words) in [
        (
            "selector",
            json!({"spec": {"selector": {"cluster.x-k8s.io/role": "worker"}}}),
            manage.clone(),
            "NameTaken",
            "does not have the selector",
        ),
        (
            "finalizer",
            json!({}),
            with("metadata.finalizers", Value::Null),
            "NameTaken",
            "not made by infralb",
        ),
        (
            "retyped",
            json!({}),
            with("spec.controlPlaneServiceTemplate", Value::Null),
            "WouldDisrupt",
            "has type LoadBalancer",
        ),
    ] {
        let (object, before) = from_capk(&lab, name, "KubeadmControlPlane", by_hand).await;
        lab.management.patch(&object, patch).await;
        let refused = lab.cause(&object, reason).await;
        assert_says(text(available(&refused), "/message"), &[words]);
        assert_eq!(
            (&refused["status"]["ready"], lab.infra.get(&lab.service(&format!("{name}-lb"))).await),
            (&json!(true), before)
        );
    }
}

#[tokio::test]
async fn an_early_deletion_leaks_nothing() {
    let (lab, mut controller) = lab("half-taken").await;
    controller.process.kill();
    let (object, _) = from_capk(&lab, "prod", "KubeadmControlPlane", json!({})).await;
    lab.management.annotate(&object, json!({MANAGED_BY: "infralb"})).await;
    lab.management.delete(&object).await;
    controller.restart().await;
    lab.management.vanishes(&object).await;
    assert!(lab.infra.get(&lab.service("prod-lb")).await.is_null());
}

#[tokio::test]
async fn virtink_keeps_its_endpoint() {
    let (lab, _controller) = lab("virtink-back").await;
    let kube = &lab.management;
    let selector =
        json!({"cluster.x-k8s.io/cluster-name": "old", "cluster.x-k8s.io/control-plane": ""});
    let before = kube.create(json!({"kind": "Service", "metadata": {"name": "old", "namespace": lab.ns}, "spec": {"selector": selector, "ports": [{"port": 6443}]}})).await;
    let metadata = json!({"name": "old", "namespace": lab.ns, "finalizers": [VIRTINK], "annotations": {MANAGED_BY: "infralb"}});
    let spec = json!({"controlPlaneEndpoint": {"host": before["spec"]["clusterIP"], "port": 6443}});
    let old = kube
        .owned(
            json!({"kind": "VirtinkCluster", "metadata": metadata, "spec": spec}),
            "KubeadmControlPlane",
        )
        .await;
    kube.until(&old, |object| {
        object["metadata"]["finalizers"] == json!(["infralb.io/load-balancer"])
    })
    .await;
    kube.annotate(&old, json!({"infralb.io/hand-back": "true"})).await;
    kube.until(&old, |object| object["metadata"]["finalizers"] == json!([VIRTINK])).await;
    assert_eq!(kube.get(&lab.service("old")).await["spec"], before["spec"]);

    let metadata = json!({"name": "new", "namespace": lab.ns, "annotations": {MANAGED_BY: "infralb", "infralb.io/port": "443"}});
    let new = kube
        .owned(
            json!({"kind": "VirtinkCluster", "metadata": metadata, "spec": {}}),
            "KubeadmControlPlane",
        )
        .await;
    kube.until(&new, |object| object["status"]["ready"] == true).await;
    kube.annotate(&new, json!({"infralb.io/hand-back": "true"})).await;
    assert_says(&kube.event(lab.ns, "new", "WouldDisrupt").await, &["would replace the endpoint"]);
    assert_eq!(kube.get(&new).await["metadata"]["annotations"][MANAGED_BY], "infralb");
}
