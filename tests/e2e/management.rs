//! Whose a Service is: copied manifests, two management clusters, moves and restores.

mod tenants;

use serde_json::{Value, json};
use testbed::{
    Daemon,
    fixtures::{kubevirt_cluster, text},
    path,
};

use crate::support::lab::*;

const RANGES: &str = "infralb.io/source-ranges";
const RECLAIM: &str = "infralb.io/reclaim";
pub const IP: &str = "192.0.2.10";

/// Two management clusters that use one infra namespace, each with a controller.
async fn pair(ns: &'static str, command: &str) -> ([Lab; 2], [Daemon; 2]) {
    let labs = [Lab::new(ns).await, Lab::on(&SECOND, &INFRA, ns, "").await];
    let controllers = [labs[0].start(command).await, labs[1].start(command).await];
    (labs, controllers)
}

async fn remove(lab: &Lab, object: &str) {
    lab.management.delete(object).await;
    lab.management.vanishes(object).await;
}

/// Shows that `lab` manages the Service of `object`, by an edit.
pub async fn manages(lab: &Lab, object: &str, port: u16) {
    lab.management.annotate(object, json!({"infralb.io/extra-ports": port.to_string()})).await;
    lab.infra
        .until(&lab.service("prod-lb"), |service| service["spec"]["ports"][1]["port"] == port)
        .await;
    let object = lab.cause(object, "Available").await;
    assert_eq!(
        (published(&object), &object["status"]["ready"]),
        (format!("{IP}:6443"), &json!(true))
    );
}

async fn copy_of(lab: &Lab, original: &str, edit: impl FnOnce(&mut Value)) -> String {
    let mut copy = lab.management.get(original).await;
    copy["metadata"]["name"] = "copy".into();
    edit(&mut copy);
    lab.management.restore(&copy, &lab.management.cluster(lab.ns, "copy", KUBEADM).await).await;
    path("kubevirtclusters", lab.ns, "copy")
}

fn clear_endpoint(object: &mut Value) {
    object["spec"].as_object_mut().unwrap().remove("controlPlaneEndpoint");
}

#[tokio::test]
async fn a_copy_gets_its_own_service() {
    let lab = Lab::new("manifest-copy").await;
    let _controller = lab.start("controller").await;
    let original = lab.ready_cluster("prod", IP).await;
    let before = lab.infra.list(&lab.service("")).await;
    let copy = copy_of(&lab, &original, clear_endpoint).await;
    lab.infra.assign(&lab.service("copy-lb"), json!([{"ip": "192.0.2.11"}])).await;
    assert_eq!(published(&lab.cause(&copy, "Available").await), "192.0.2.11:6443");
    lab.remove(&copy).await;
    assert_eq!(lab.infra.list(&lab.service("")).await, before);
}

#[tokio::test]
async fn a_copy_of_format_2_is_recognized() {
    let lab = Lab::new("copied-old").await;
    let _controller = lab.start("controller").await;
    let original = lab.ready_cluster("prod", IP).await;
    let old = json!({"name": "prod-lb", "service": "prod-lb", "namespace": lab.ns, "published": {"kind": "Ingress", "host": IP, "port": 6443}});
    let copy = copy_of(&lab, &original, |copy| {
        copy["metadata"]["annotations"]["infralb.io/placement"] = old.to_string().into();
    });
    let copy = copy.await;
    lab.cause(&copy, "InvalidField").await;
    lab.management.patch(&copy, json!({"spec": {"controlPlaneEndpoint": null}})).await;
    lab.infra.assign(&lab.service("copy-lb"), json!([{"ip": "192.0.2.11"}])).await;
    assert_eq!(published(&lab.cause(&copy, "Available").await), "192.0.2.11:6443");
}

#[tokio::test]
async fn a_copied_endpoint_never_gets_ready() {
    let lab = Lab::new("copied-endpoint").await;
    let _controller = lab.start("controller").await;
    let original = lab.ready_cluster("prod", IP).await;
    let copy = copy_of(&lab, &original, |_| ()).await;
    let refused = lab.cause(&copy, "InvalidField").await;
    assert_says(
        text(available(&refused), "/message"),
        &["Clear the endpoint", "spec.controlPlaneEndpoint"],
    );
    assert_eq!(refused["status"]["ready"], false);
    remove(&lab, &copy).await;
    assert_eq!(lab.infra.list(&lab.service("")).await.len(), 1);
}

#[tokio::test]
async fn a_namesake_elsewhere_touches_nothing() {
    let ([first, second], _controllers) = pair("namesakes", "controller").await;
    let object = first.ready_cluster("prod", IP).await;
    first.management.annotate(&object, json!({RANGES: "198.51.100.0/24"})).await;
    let has_ranges = |service: &Value| service["spec"]["loadBalancerSourceRanges"].is_array();
    let before = first.infra.until(&first.service("prod-lb"), has_ranges).await;

    second.management.owned(kubevirt_cluster(second.ns, "prod"), KUBEADM).await;
    let refused = second.cause(&object, "OwnedElsewhere").await;
    assert_says(text(available(&refused), "/message"), &["another management cluster", RECLAIM]);
    assert_eq!(text(&refused, "/spec/controlPlaneEndpoint/host"), "");
    let (code, shown, _) = run(second.cli("status")).await;
    assert!(code == 4 && shown.contains("OWNED_ELSEWHERE"), "{shown}");
    remove(&second, &object).await;
    assert_eq!(first.infra.get(&first.service("prod-lb")).await, before);
}

#[tokio::test]
async fn a_service_owned_elsewhere_is_no_orphan() {
    let ([first, second], _controllers) = pair("no-orphans", "controller").await;
    first.ready_cluster("prod", IP).await;
    let before = first.infra.get(&first.service("prod-lb")).await;
    for local in ["", "--local"] {
        let (code, shown, _) = run(second.cli(&format!("status --secret infra {local}"))).await;
        assert!(code == 0 && !shown.contains("Orphan"), "{shown}");
        for command in ["prune", "delete prod-lb"] {
            let line = format!("{command} --owner KubevirtCluster/prod --secret infra {local}");
            assert_says(&run(second.cli(&line)).await.1, &["another management cluster"]);
        }
    }
    assert_eq!(first.infra.get(&first.service("prod-lb")).await, before);
}

#[tokio::test]
async fn a_restore_takes_the_service() {
    let ([first, second], _controllers) = pair("restored", "controller").await;
    let object = first.ready_cluster("prod", IP).await;
    let cluster = second.management.cluster(second.ns, "prod", KUBEADM).await;
    second.management.restore(&first.management.get(&object).await, &cluster).await;
    manages(&second, &object, 1).await;
    first.cause(&object, "OwnedElsewhere").await;
    first.management.annotate(&object, json!({"infralb.io/hand-back": "true"})).await;
    first.cause(&object, "WouldDisrupt").await;
    remove(&first, &object).await;
    manages(&second, &object, 2).await;
}

#[tokio::test]
async fn reclaim_takes_the_service_once() {
    let ([first, second], _controllers) = pair("reclaimed", "controller").await;
    let object = first.ready_cluster("prod", IP).await;
    first.management.annotate(&object, json!({RECLAIM: "true"})).await;
    let mut from_git = kubevirt_cluster(second.ns, "prod");
    from_git["metadata"]["annotations"][RECLAIM] = "true".into();
    second.management.owned(from_git, KUBEADM).await;
    manages(&second, &object, 1).await;
    let lost = first.cause(&object, "OwnedElsewhere").await;
    assert_says(text(available(&lost), "/message"), &["has gone to another"]);
    remove(&first, &object).await;
    manages(&second, &object, 2).await;
}

#[tokio::test]
async fn an_unfit_orphan_is_not_published() {
    let lab = Lab::new("orphans-here").await;
    let mut controller = lab.start("controller").await;
    let object = lab.ready_cluster("prod", IP).await;
    controller.process.kill();
    let gone = lab.management.patch(&object, json!({"metadata": {"finalizers": null}})).await;
    remove(&lab, &object).await;
    controller.restart().await;

    let mut successor = kubevirt_cluster(lab.ns, "prod");
    successor["metadata"]["annotations"]["infralb.io/load-balancer-ip"] = "192.0.2.11".into();
    successor["metadata"]["annotations"][RANGES] = "198.51.100.0/24".into();
    lab.management.restore(&successor, &gone["metadata"]["ownerReferences"][0]).await;
    let refused = lab.cause(&object, "WouldDisrupt").await;
    assert_says(text(available(&refused), "/message"), &["orphan"]);
    assert_eq!(
        (text(&refused, "/spec/controlPlaneEndpoint/host"), &refused["status"]["ready"]),
        ("", &json!(false))
    );

    lab.infra.delete(&lab.service("prod-lb")).await;
    lab.infra
        .until(&lab.service("prod-lb"), |service| service["spec"]["loadBalancerIP"] == "192.0.2.11")
        .await;
}
