//! KubevirtClusters that are replaced, moved or taken over.

use http::Method;
use serde_json::{Value, json};
use testbed::{
    ControlPlane, Link, Proxy, Scratch, Setup, crds,
    fixtures::{kubevirt_cluster, text},
    path,
};

use crate::support::{capk, lab::*};

/// Replaces the object as `kubectl replace` does. Its owner stays, as Cluster API would see to.
async fn put(lab: &Lab, object: &str, mut manifest: Value) {
    testbed::eventually(async || {
        let mut old = lab.management.get(object).await;
        for kept in ["resourceVersion", "ownerReferences"] {
            manifest["metadata"][kept] = old["metadata"][kept].take();
        }
        lab.management.send(Method::PUT, object, &manifest).await.map_err(|error| error.to_string())
    })
    .await;
}

fn with_own_endpoint(lab: &Lab) -> Value {
    let mut manifest = kubevirt_cluster(lab.ns, "prod");
    manifest["spec"]["controlPlaneEndpoint"] = json!({"host": "api.example.net", "port": 6443});
    manifest
}

/// Runs the cluster `prod` with the user's own endpoint. Returns its path and its Service.
async fn running(lab: &Lab) -> (String, Value) {
    let object = lab.management.owned(with_own_endpoint(lab), "KubeadmControlPlane").await;
    lab.infra.assign(&lab.service("prod-lb"), json!([{"ip": "192.0.2.50"}])).await;
    lab.cause(&object, "Available").await;
    (object, lab.infra.get(&lab.service("prod-lb")).await)
}

/// The controller deals with one name's changes in order, so a deletion would precede this edit.
async fn assert_same_service_after_an_edit(lab: &Lab, object: &str, before: &Value) {
    let annotations = json!({capk::MANAGED_BY: "infralb", "infralb.io/extra-ports": "22"});
    lab.management.annotate(object, annotations).await;
    let edited = |service: &Value| service["spec"]["ports"][1]["port"] == 22;
    let after = lab.infra.until(&lab.service("prod-lb"), edited).await;
    assert_eq!(after["metadata"]["uid"], before["metadata"]["uid"], "the Service was deleted");
    assert_eq!(after["status"], before["status"]);
}

#[tokio::test]
async fn a_replaced_object_keeps_its_endpoint() {
    let lab = Lab::new("put-type").await;
    let _controller = lab.start("controller").await;
    let object = lab.ready_cluster("prod", "192.0.2.51").await;
    let before = lab.management.get(&object).await;
    let service = lab.infra.get(&lab.service("prod-lb")).await;

    let mut manifest = kubevirt_cluster(lab.ns, "prod");
    manifest["spec"]["controlPlaneServiceTemplate"]["spec"]["type"] = "ClusterIP".into();
    put(&lab, &object, manifest).await;
    let has_endpoint = |object: &Value| !published(object).starts_with(':');
    assert_eq!(published(&lab.management.until(&object, has_endpoint).await), "192.0.2.51:6443");
    let after = lab.cause(&object, "WouldDisrupt").await;
    assert!(!text(available(&after), "/message").contains("orphan"), "{after}");
    assert_eq!(after["metadata"]["finalizers"], before["metadata"]["finalizers"]);
    assert_runs_as_before(&lab.infra.get(&lab.service("prod-lb")).await, &service);
}

#[tokio::test]
async fn a_stripped_object_keeps_its_service() {
    let lab = Lab::new("put-bare").await;
    let _controller = lab.start("controller").await;
    let (object, service) = running(&lab).await;
    let mut manifest = with_own_endpoint(&lab);
    manifest["metadata"]["annotations"] = Value::Null;
    put(&lab, &object, manifest).await;
    lab.barrier("barrier").await;
    assert_same_service_after_an_edit(&lab, &object, &service).await;
}

#[tokio::test]
async fn an_unseen_move_keeps_the_service() {
    let mut management = ControlPlane::start(Setup::default()).await;
    crds::install_usual(&management.kube()).await;
    let lab = Lab::on(&management, &INFRA, "blind-move", "").await;
    let link = Proxy::start(management.port).await;
    let files = Scratch::default();
    let kubeconfig = files.write("kubeconfig", management.admin_config_via(link.port));
    let _controller = lab.start(&format!("controller --kubeconfig {kubeconfig}")).await;
    let (object, service) = running(&lab).await;

    link.set(Link::Cut);
    let kube = &lab.management;
    let cluster = path("clusters", lab.ns, "prod");
    kube.patch(&cluster, json!({"spec": {"paused": true}})).await;
    let original = kube.get(&object).await;
    kube.annotate(&object, json!({"clusterctl.cluster.x-k8s.io/delete-for-move": ""})).await;
    kube.delete(&object).await;
    kube.patch(&object, json!({"metadata": {"finalizers": null}})).await;
    kube.delete(&cluster).await;
    // A restarted API server cannot replay those steps, so the controller has to list again.
    management.crash();
    management.resume().await;
    link.set(Link::Up);
    lab.barrier("barrier").await;

    // The cluster is moved back.
    let mut copy = with_own_endpoint(&lab);
    for kept in ["annotations", "finalizers"] {
        copy["metadata"][kept] = original["metadata"][kept].clone();
    }
    kube.owned(copy, "KubeadmControlPlane").await;
    assert_same_service_after_an_edit(&lab, &object, &service).await;
}

#[tokio::test]
async fn a_leading_digit_survives_a_take_over() {
    let lab = Lab::on(&MANAGEMENT, &SECOND, "digit", "").await;
    let _controller = lab.start("controller").await;
    lab.infra.namespace(lab.ns).await;
    let before = lab.infra.create(capk::service(lab.ns, "2team")).await;
    lab.infra.assign(&lab.service("2team-lb"), json!([{"ip": "192.0.2.52"}])).await;
    let manifest = capk::object(lab.ns, "2team", "192.0.2.52");
    let object = lab.management.owned(manifest, "KubeadmControlPlane").await;

    lab.management.annotate(&object, json!({capk::MANAGED_BY: "infralb"})).await;
    let taken = lab.management.until(&object, |object| !available(object).is_null()).await;
    let services = lab.infra.list(&lab.service("")).await;
    let names: Vec<_> = services.iter().map(|service| text(service, "/metadata/name")).collect();
    assert_eq!(names, ["2team-lb"]);
    assert_eq!(services[0]["metadata"]["uid"], before["metadata"]["uid"]);
    assert_eq!(available(&taken)["reason"], "Available");

    lab.management.delete(&object).await;
    lab.management.vanishes(&object).await;
    assert_eq!(lab.infra.list(&lab.service("")).await, [Value::Null; 0]);
}
