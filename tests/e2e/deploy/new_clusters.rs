//! The admission policy that makes new clusters infralb's.

use http::Method;
use serde_json::{Value, json};
use testbed::{
    ControlPlane, Kube, Setup, crds, eventually,
    fixtures::{kubevirt_cluster, text},
    path,
};

use super::chart::helm;
use crate::support::{capk::MANAGED_BY, lab::*};

/// What Kubernetes 1.34 needs for `MutatingAdmissionPolicy`.
pub fn api_server_flags() -> Vec<String> {
    vec![
        "--feature-gates=MutatingAdmissionPolicy=true".into(),
        "--runtime-config=admissionregistration.k8s.io/v1beta1=true".into(),
    ]
}

fn unmarked(namespace: &str, name: &str) -> Value {
    let mut object = kubevirt_cluster(namespace, name);
    object["metadata"] = json!({"name": name, "namespace": namespace});
    object
}

fn manager(object: &Value) -> Option<&str> {
    object["metadata"]["annotations"][MANAGED_BY].as_str()
}

/// A policy takes effect a moment after it is created, and after its CRD is.
pub async fn until_marking(kube: &Kube, namespace: &str) {
    let dry_run = format!("{}?dryRun=All", path("kubevirtclusters", namespace, ""));
    eventually(async || {
        match kube.send(Method::POST, &dry_run, &unmarked(namespace, "probe")).await {
            Ok(object) if manager(&object) == Some("infralb") => Ok(()),
            other => Err(format!("the policy is not in force: {other:?}")),
        }
    })
    .await;
}

/// Objects in `chosen` that are not new, or are not meant for infralb.
fn exceptions() -> Vec<Value> {
    let owner = json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "name": "a", "uid": "1"});
    [
        ("kamaji", "metadata", "annotations", json!({MANAGED_BY: "kamaji"})),
        ("nameless-manager", "metadata", "annotations", json!({MANAGED_BY: ""})),
        ("opted-out", "metadata", "annotations", json!({"infralb.io/hand-back": "true"})),
        ("dry-run", "metadata", "annotations", json!({"infralb.io/dry-run": "true"})),
        ("moved", "spec", "controlPlaneEndpoint", json!({"host": "192.0.2.1", "port": 6443})),
        (
            "pending",
            "metadata",
            "finalizers",
            json!(["kubevirtcluster.infrastructure.cluster.x-k8s.io"]),
        ),
        ("owned", "metadata", "ownerReferences", json!([owner])),
        ("restored", "metadata", "labels", json!({"velero.io/restore-name": "monday"})),
    ]
    .map(|(name, part, field, value)| {
        let mut object = unmarked("chosen", name);
        object[part][field] = value;
        object
    })
    .into()
}

#[tokio::test]
async fn only_new_clusters_are_marked() {
    let plane = ControlPlane::start(Setup { flags: api_server_flags(), ..Setup::default() }).await;
    let kube = plane.kube();
    crds::install_usual(&kube).await;
    for (name, team) in [("chosen", "a"), ("not-selected", "b"), ("not-served", "a")] {
        let metadata = json!({"name": name, "labels": {"team": team}});
        kube.create(json!({"kind": "Namespace", "metadata": metadata})).await;
    }
    kube.create(unmarked("chosen", "existing")).await;
    let values = json!({
        "tls": {"source": "existing"},
        "namespaces": ["chosen", "not-selected"],
        "defaultForNewClusters": {"enabled": true, "namespaceSelector": {"matchLabels": {"team": "a"}}},
    });
    let install = "install infralb deploy/chart --create-namespace";
    let (code, _, error) = helm(Some(&plane), install, &values).await;
    assert_eq!(code, 0, "{error}");
    until_marking(&kube, "chosen").await;

    assert_eq!(manager(&kube.create(unmarked("chosen", "new")).await), Some("infralb"));
    let mut annotated = unmarked("chosen", "annotated");
    annotated["metadata"]["annotations"] = json!({"infralb.io/port": "443"});
    annotated["spec"]["controlPlaneEndpoint"] = json!({"host": "", "port": 0});
    assert_eq!(
        kube.create(annotated).await["metadata"]["annotations"],
        json!({"infralb.io/port": "443", MANAGED_BY: "infralb"})
    );

    let elsewhere = ["not-selected", "not-served"].map(|namespace| unmarked(namespace, namespace));
    for object in exceptions().into_iter().chain(elsewhere) {
        let created = kube.create(object.clone()).await;
        assert_eq!(manager(&created), manager(&object), "{}", text(&object, "/metadata/name"));
    }
    // An edit of a cluster that was there before, and a hand-back.
    for name in ["existing", "new"] {
        let edit = json!({MANAGED_BY: null, "example.net/note": "edited"});
        let edited = kube.annotate(&path("kubevirtclusters", "chosen", name), edit).await;
        assert_eq!(manager(&edited), None, "{name}");
    }
}

#[tokio::test]
async fn the_install_fails_without_the_feature() {
    let values = json!({"defaultForNewClusters": {"enabled": true}});
    let (code, _, error) = helm(Some(&MANAGEMENT), "install infralb deploy/chart", &values).await;
    assert_ne!(code, 0);
    assert_says(&error, &["needs MutatingAdmissionPolicy", "--feature-gates"]);
}
