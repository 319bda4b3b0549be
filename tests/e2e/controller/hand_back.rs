//! Handing a cluster back where Git or a ClusterClass decides who manages it.

use std::time::Duration;

use http::{Request, header::CONTENT_TYPE};
use serde_json::{Value, json};
use testbed::{
    Daemon,
    fixtures::{kubevirt_cluster, rule, text},
    path,
};

use crate::support::{
    capk::{self, MANAGED_BY},
    lab::*,
};

const HAND_BACK: &str = "infralb.io/hand-back";

/// The ready cluster `prod`, under a controller whose writes are counted. Gives its Service too.
async fn managed(ns: &'static str) -> (Lab, Daemon, Value) {
    let lab = Lab::new(ns).await;
    let controller = lab.controller_with(&[rule("*", "*")]).await;
    lab.ready_cluster("prod", "192.0.2.41").await;
    let service = lab.infra.get(&lab.service("prod-lb")).await;
    (lab, controller, service)
}

fn prod(lab: &Lab) -> String {
    path("kubevirtclusters", lab.ns, "prod")
}

/// Server-side apply, as Cluster API's topology controller and Flux do it.
async fn apply(lab: &Lab, annotations: Value) {
    let mut manifest = kubevirt_cluster(lab.ns, "prod");
    manifest["metadata"]["annotations"] = annotations;
    let request = Request::patch(format!("{}?fieldManager=capi-topology", prod(lab)))
        .header(CONTENT_TYPE, "application/apply-patch+yaml")
        .body(manifest.to_string().into_bytes());
    lab.management.0.request_text(request.unwrap()).await.unwrap();
}

/// Puts `annotations` back whenever one is missing, as Argo CD's self-healing does.
async fn keep_restoring(lab: &Lab, annotations: Value) {
    let kube = &lab.management;
    loop {
        let present = kube.get(&prod(lab)).await["metadata"]["annotations"].take();
        if annotations.as_object().unwrap().keys().any(|key| present[key].is_null()) {
            kube.annotate(&prod(lab), annotations.clone()).await;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

fn writes(lab: &Lab) -> usize {
    let requests = MANAGEMENT.requests(lab.ns);
    let is_write = |line: &&String| line.starts_with("patch") || line.starts_with("create");
    requests.iter().filter(is_write).count()
}

async fn asks_and_is_blocked(lab: &Lab, controller: &Daemon, service: &Value) {
    let before = writes(lab);
    lab.management.annotate(&prod(lab), json!({HAND_BACK: "true"})).await;
    let blocked = lab.cause(&prod(lab), "HandBackBlocked").await;
    assert_says(text(available(&blocked), "/message"), &[MANAGED_BY]);
    for _ in 0..10 {
        lab.touch(controller, &prod(lab)).await;
    }
    let object = lab.management.get(&prod(lab)).await;
    assert_eq!(available(&object)["reason"], "HandBackBlocked");
    assert_eq!(object["status"]["ready"], true);
    let writes = writes(lab) - before;
    assert!(writes <= 12, "{writes} writes");
    service_is_intact(lab, service).await;
}

async fn is_handed_back(lab: &Lab, service: &Value) {
    let kube = &lab.management;
    let is_capks = |object: &Value| object["metadata"]["finalizers"] == json!([capk::FINALIZER]);
    let object = kube.until(&prod(lab), is_capks).await;
    assert!(object["metadata"]["annotations"]["infralb.io/placement"].is_null(), "{object}");
    assert_eq!(published(&object), "192.0.2.41:6443");
    kube.event(lab.ns, "prod", "HandedBack").await;
    let metadata = service_is_intact(lab, service).await["metadata"].take();
    let marks = json!([metadata["labels"], metadata["annotations"]]).to_string();
    assert!(!marks.contains("infralb"), "{marks}");
}

async fn service_is_intact(lab: &Lab, before: &Value) -> Value {
    let service = lab.infra.get(&lab.service("prod-lb")).await;
    for kept in ["/metadata/uid", "/spec", "/status"] {
        assert_eq!(service.pointer(kept), before.pointer(kept));
    }
    service
}

#[tokio::test]
async fn removing_managed_by_hands_back() {
    let (lab, _controller, service) = managed("unmanaged").await;
    lab.management.annotate(&prod(&lab), json!({MANAGED_BY: null})).await;
    is_handed_back(&lab, &service).await;
}

#[tokio::test]
async fn an_applied_managed_by_blocks_it() {
    let (lab, controller, service) = managed("applied").await;
    apply(&lab, json!({MANAGED_BY: "infralb"})).await;
    asks_and_is_blocked(&lab, &controller, &service).await;

    // Its creator owns the annotation too, so that an apply would leave it.
    apply(&lab, json!({})).await;
    lab.management.annotate(&prod(&lab), json!({MANAGED_BY: null})).await;
    is_handed_back(&lab, &service).await;
}

#[tokio::test]
async fn a_restored_managed_by_is_reported() {
    let (lab, _controller, service) = managed("healed").await;
    let kube = &lab.management;
    kube.annotate(&prod(&lab), json!({HAND_BACK: "true"})).await;
    is_handed_back(&lab, &service).await;
    kube.annotate(&prod(&lab), json!({MANAGED_BY: "infralb"})).await;
    kube.event(lab.ns, "prod", "HandBackBlocked: cluster.x-k8s.io/managed-by came back").await;
    lab.cause(&prod(&lab), "Available").await;
    service_is_intact(&lab, &service).await;
}

#[tokio::test]
async fn both_annotations_start_no_loop() {
    let (lab, controller, service) = managed("healed-both").await;
    tokio::select! {
        biased;
        () = asks_and_is_blocked(&lab, &controller, &service) => {}
        () = keep_restoring(&lab, json!({MANAGED_BY: "infralb", HAND_BACK: "true"})) => {}
    }
    lab.management.annotate(&prod(&lab), json!({MANAGED_BY: null})).await;
    is_handed_back(&lab, &service).await;
}
