//! Whatever keeps a controller from working shows, and clears by itself once it is put right.

use serde_json::json;
use testbed::{
    ControlPlane, Daemon, Setup, crds, eventually,
    fixtures::{kubevirt_cluster, rule, text},
    path, until,
};

use crate::support::lab::*;

async fn is_blocked(controller: &Daemon, words: &[&str]) {
    eventually(async || {
        let reply = controller.probe("/readyz").await;
        let says_why = words.iter().all(|words| reply.contains(words));
        (reply.contains(" 503 ") && says_why).then_some(()).ok_or(reply)
    })
    .await;
    until("the gauge shows it", async || controller.metric("infralb_blocked").await > 0).await;
}

async fn cannot_write(lab: &Lab, controller: &Daemon, words: &[&str]) {
    is_blocked(controller, words).await;
    let errors =
        async || controller.metric_with("infralb_reconciles_total", r#"result="error""#).await;
    let before = errors().await;
    until("the errors are counted", async || errors().await > before).await;
    assert_says(&lab.management.event(lab.ns, "prod", "CannotWrite").await, words);
    let events = lab.management.list(&path("events", lab.ns, "")).await;
    let reports: Vec<_> = events.iter().filter(|event| event["reason"] == "CannotWrite").collect();
    assert!(reports.len() <= 2, "an Event for each try: {reports:?}");
    assert!(reports.iter().all(|event| event["type"] == "Warning"));
}

async fn recovers(lab: &Lab, controller: &Daemon, object: &str) {
    lab.infra.assign(&lab.service("prod-lb"), json!([{"ip": "192.0.2.40"}])).await;
    lab.cause(object, "Available").await;
    until("it is ready again", async || {
        controller.probe("/readyz").await.contains(" 200 ")
            && controller.metric("infralb_blocked").await == 0
    })
    .await;
}

#[tokio::test]
async fn a_forbidden_list_is_reported() {
    let lab = Lab::new("may-not-list").await;
    let rules = [
        rule("list watch", "clusters virtinkclusters customresourcedefinitions"),
        rule("create patch", "*"),
    ];
    let controller = lab.controller_with(&rules).await;
    let object = lab.management.owned(kubevirt_cluster(lab.ns, "prod"), KUBEADM).await;
    is_blocked(&controller, &["kubevirtclusters", "forbidden"]).await;

    lab.management.grant((lab.ns, "controller"), "", &[rule("list watch", "*")]).await;
    recovers(&lab, &controller, &object).await;
}

#[tokio::test]
async fn a_forbidden_patch_is_reported() {
    let lab = Lab::new("may-not-patch").await;
    let rules = [rule("get list watch", "*"), rule("create", "events")];
    let controller = lab.controller_with(&rules).await;
    let object = lab.management.owned(kubevirt_cluster(lab.ns, "prod"), KUBEADM).await;
    cannot_write(&lab, &controller, &["kubevirtclusters", "cannot patch"]).await;
    assert!(lab.infra.get(&lab.service("prod-lb")).await.is_null(), "made without a finalizer");

    lab.management.grant((lab.ns, "controller"), "", &[rule("patch", "*")]).await;
    recovers(&lab, &controller, &object).await;
}

#[tokio::test]
async fn a_lasting_404_is_reported() {
    let plane = ControlPlane::start(Setup::default()).await;
    crds::install_usual(&plane.kube()).await;
    let lab = Lab::on(&plane, &INFRA, "lasting-404", "").await;
    // Without the subresource, a write of the status gets 404.
    let crd =
        path("customresourcedefinitions", "", "kubevirtclusters.infrastructure.cluster.x-k8s.io");
    let versions = lab.management.get(&crd).await["spec"]["versions"].take();
    let mut bare = versions.clone();
    for version in bare.as_array_mut().unwrap() {
        version.as_object_mut().unwrap().remove("subresources");
    }
    lab.management.patch(&crd, json!({"spec": {"versions": bare}})).await;
    let object = lab.management.owned(kubevirt_cluster(lab.ns, "prod"), KUBEADM).await;
    lab.management.vanishes(&format!("{object}/status")).await;

    let controller = lab.start("controller").await;
    cannot_write(&lab, &controller, &["not found"]).await;

    lab.management.patch(&crd, json!({"spec": {"versions": versions}})).await;
    recovers(&lab, &controller, &object).await;
}

#[tokio::test]
async fn an_empty_switch_counts_as_unset() {
    let lab = Lab::new("empty-switches").await;
    let _controller = lab.start("controller").await;
    let mut object = kubevirt_cluster(lab.ns, "prod");
    object["spec"]["controlPlaneServiceTemplate"]["spec"]["type"] = "ClusterIP".into();
    let annotations = &mut object["metadata"]["annotations"];
    for switch in ["delete-namespace", "abandon", "dry-run", "hand-back", "tenant-services"] {
        annotations[format!("infralb.io/{switch}")] = "".into();
    }
    annotations["infralb.io/repair-provider-id"] = " ".into();
    let object = lab.management.owned(object, KUBEADM).await;
    let shown = lab.management.until(&object, |object| !available(object).is_null()).await;
    assert_eq!(text(available(&shown), "/reason"), "Available", "{}", available(&shown));

    lab.remove(&object).await;
    assert!(lab.infra.get(&lab.service("prod-lb")).await.is_null());
    assert_eq!(lab.infra.get(&path("namespaces", "", lab.ns)).await["status"]["phase"], "Active");
}
