//! A cluster that is no longer served.

use serde_json::{Value, json};
use testbed::{fixtures::text, path};

use crate::support::{history::History, lab::*, tenancy::*};

const HAND_BACK: &str = "infralb.io/hand-back";

async fn only_what_exists_is_kept_up(namespace: &'static str, option: Value) {
    let (lab, tenant, mut controller) = served(namespace, "").await;
    let mut ours = Vec::new();
    for name in ["kept", "deleted"] {
        ours.push(lab.service(&tenant.service(name, json!({})).await));
        lab.infra.appears(ours.last().unwrap()).await;
    }
    controller.process.kill();
    lab.management
        .annotate(&path("kubevirtclusters", lab.ns, "prod"), json!({SERVICES: option}))
        .await;
    tenant.service("added", json!({})).await;
    tenant.service("forged", json!({})).await;
    tenant
        .kube
        .patch(&at("forged"), json!({"metadata": {"finalizers": ["infralb.io/load-balancer"]}}))
        .await;
    controller.restart().await;

    tenant.kube.delete(&at("deleted")).await;
    tenant.kube.vanishes(&at("deleted")).await;
    tenant.cause("forged", "NotServed").await;
    tenant.kube.patch(&at("kept"), json!({"spec": {"ports": [{"port": 81}]}})).await;
    lab.infra.until(&ours[0], |service| service["spec"]["ports"][0]["port"] == 81).await;
    lab.infra.delete(&ours[0]).await;
    lab.infra.assign(&ours[0], json!([{"ip": "192.0.2.20"}])).await;
    assert_eq!(shown_ip(&tenant.cause("kept", "Available").await), "192.0.2.20");
    assert_eq!(lab.infra.list(&lab.service("")).await.len(), 1);
    assert!(tenant.kube.get(&at("added")).await["metadata"]["finalizers"].is_null());
}

/// A mistyped value counts as none.
#[tokio::test]
async fn without_the_option_nothing_is_added() {
    tokio::join!(
        only_what_exists_is_kept_up("switched-off", Value::Null),
        only_what_exists_is_kept_up("mistyped", "ture".into()),
    );
}

#[tokio::test]
async fn a_hand_back_leaves_nothing_of_infralb() {
    let (lab, tenant, _tenant_controller) = served("tenant-back", "--class example.net/vm").await;
    let _controller = lab.start("controller").await;
    let object = path("kubevirtclusters", lab.ns, "prod");
    lab.management.annotate(&object, json!({"cluster.x-k8s.io/managed-by": "infralb"})).await;
    lab.infra.assign(&lab.service("prod-lb"), json!([{"ip": "192.0.2.10"}])).await;
    lab.cause(&object, "Available").await;
    lab.infra.create(vmi(lab.ns, "prod", "worker", WORKER_IP)).await;
    tenant.ready_pods("local", &["worker"]).await;
    let name = tenant.service("local", json!({"externalTrafficPolicy": "Local"})).await;
    let local = lab.service(&name);
    lab.infra.assign(&local, json!([{"ip": "192.0.2.21"}])).await;
    tenant.cause("local", "Available").await;
    let before = lab.infra.get(&local).await;
    let classed = tenant.service("classed", json!({"loadBalancerClass": "example.net/vm"})).await;
    lab.infra.appears(&lab.service(&classed)).await;
    let slices = format!(
        "{}?labelSelector=kubernetes.io/service-name%3D{name}",
        path("endpointslices", lab.ns, "")
    );
    let history = History::start(&lab.infra, &slices).await;

    lab.management.annotate(&object, json!({SERVICES: null, HAND_BACK: "true"})).await;
    let blocked = lab.management.event(lab.ns, "prod", "HandBackBlocked").await;
    assert_says(&blocked, &["default/classed", "loadBalancerClass"]);
    assert!(lab.infra.get(&local).await["spec"]["selector"].is_null());
    tenant.kube.delete(&at("classed")).await;

    let left = lab
        .management
        .until(&object, |object| !object["metadata"].to_string().contains("infralb.io/"))
        .await;
    assert_eq!(
        left["metadata"]["finalizers"],
        json!(["kubevirtcluster.infrastructure.cluster.x-k8s.io"])
    );
    let after = lab.infra.get(&local).await;
    assert_eq!(after["spec"]["selector"], upstreams(&lab, "", "")["spec"]["selector"]);
    assert_eq!(after["metadata"]["labels"], upstreams(&lab, "", "local")["metadata"]["labels"]);
    assert!(after["metadata"]["annotations"].is_null(), "{after}");
    assert_eq!(
        (&after["metadata"]["uid"], &after["status"]),
        (&before["metadata"]["uid"], &before["status"])
    );
    assert_always_a_backend(&history).await;
    for slice in lab.infra.list(&slices).await {
        assert!(!slice["metadata"]["labels"].to_string().contains("infralb.io"), "{slice}");
    }
    let inside = tenant.kube.get(&at("local")).await;
    assert_eq!(inside["metadata"]["finalizers"], json!([UPSTREAM]));
    assert!(shown(&inside).is_null() && shown_ip(&inside) == "192.0.2.21");
    assert_eq!(run(lab.cli("pre-uninstall")).await.0, 0);
}

#[tokio::test]
async fn abandon_needs_neither_tenant_nor_its_controller() {
    let (lab, mut tenant, mut tenant_controller) = served("tenant-abandoned", "").await;
    tenant.join(&lab, "other").await;
    let web = lab.service(&tenant.service("web", json!({})).await);
    lab.infra.appears(&web).await;
    tenant_controller.process.kill();
    let _controller = lab.start("controller").await;
    let object = path("kubevirtclusters", lab.ns, "prod");
    lab.management.annotate(&object, json!({"infralb.io/abandon": "true"})).await;
    lab.management.delete(&object).await;
    lab.management.vanishes(&object).await;
    assert!(lab.infra.get(&web).await.is_null());

    let object = cluster(&lab, "other").await;
    tenant_controller.restart().await;
    lab.infra.appears(&web).await;
    tenant.plane.crash();
    lab.management
        .annotate(&object, json!({SERVICES: null, HAND_BACK: "true", "infralb.io/abandon": "true"}))
        .await;
    assert_says(
        &lab.management.event(lab.ns, "other", "Abandoned").await,
        &["infralb.io/load-balancer"],
    );
    assert!(lab.management.get(&object).await["metadata"]["finalizers"].is_null());
    assert_eq!(
        text(&lab.infra.get(&web).await, "/metadata/labels/app.kubernetes.io~1managed-by"),
        ""
    );
}
