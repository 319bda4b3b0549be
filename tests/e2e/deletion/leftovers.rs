//! What a cluster's deletion takes with it, and what it says about the rest.

use serde_json::{Value, json};
use testbed::{
    ControlPlane, Setup, crds,
    fixtures::{rule, text},
    path,
};

use crate::support::{capk, lab::*};

/// One object of each kind that CAPK's `*-kccm` templates make. Returns their paths.
async fn extra_resources(lab: &Lab, cluster: &str) -> Vec<String> {
    let labels = json!({"cluster.x-k8s.io/cluster-name": cluster, "capk.cluster.x-k8s.io/template-kind": "extra-resource"});
    let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "kccm", "image": "kccm"}]}});
    let rbac = "apis/rbac.authorization.k8s.io/v1";
    let mut paths = Vec::new();
    for (group, plural, mut object) in [
        ("api/v1", "configmaps", json!({})),
        ("api/v1", "serviceaccounts", json!({})),
        (
            "apis/apps/v1",
            "deployments",
            json!({"spec": {"selector": {"matchLabels": labels}, "template": pod}}),
        ),
        (rbac, "roles", json!({})),
        (rbac, "rolebindings", json!({"roleRef": {"kind": "Role", "name": cluster}})),
    ] {
        object["metadata"] = json!({"name": cluster, "labels": labels});
        let all = format!("/{group}/namespaces/{}/{plural}", lab.ns);
        lab.management.post(&all, object).await;
        paths.push(format!("{all}/{cluster}"));
    }
    paths
}

async fn existing(lab: &Lab, paths: &[String]) -> usize {
    let objects = futures::future::join_all(paths.iter().map(|path| lab.management.get(path)));
    objects.await.iter().filter(|object| !object.is_null()).count()
}

#[tokio::test]
async fn extra_resources_go_with_their_cluster() {
    let left = async |ns, flags: &str| {
        let lab = Lab::new(ns).await;
        let _controller = lab.start(&format!("controller {flags}")).await;
        let extras = extra_resources(&lab, "prod").await;
        let other = extra_resources(&lab, "other").await;
        let object = lab.ready_cluster("prod", "192.0.2.90").await;
        assert_eq!(existing(&lab, &extras).await, 5);

        lab.remove(&object).await;
        assert_eq!(existing(&lab, &other).await, 5);
        existing(&lab, &extras).await
    };
    let left = tokio::join!(
        left("extras", ""),
        left("extras-on", "--delete-extra-resources"),
        left("extras-off", "--delete-extra-resources=false"),
    );
    assert_eq!(left, (0, 0, 5));
}

#[tokio::test]
async fn forbidden_extra_resources_are_named() {
    let lab = Lab::new("extras-forbidden").await;
    let rules = [
        rule("*", "kubevirtclusters kubevirtclusters/status virtinkclusters clusters events"),
        rule("*", "customresourcedefinitions configmaps serviceaccounts"),
        rule("list", "deployments"),
    ];
    let _controller = lab.controller_with(&rules).await;
    let extras = extra_resources(&lab, "prod").await;
    let object = lab.ready_cluster("prod", "192.0.2.92").await;

    lab.remove(&object).await;
    let event = lab.management.event(lab.ns, "prod", "Abandoned").await;
    assert_says(&event, &["stay: the Deployment prod, any RoleBinding, any Role. ", "forbidden"]);
    assert_eq!(existing(&lab, &extras).await, 3);
    assert_eq!(lab.infra.list(&lab.service("")).await, [Value::Null; 0]);
}

#[tokio::test]
async fn a_service_left_behind_is_named() {
    let lab = Lab::new("never-taken").await;
    lab.infra.namespace(lab.ns).await;
    let mut service = capk::service(lab.ns, "prod");
    service["spec"]["selector"] = json!({"app": "haproxy"});
    let service = lab.infra.create(service).await;
    let _controller = lab.start("controller").await;
    let object = capk::object(lab.ns, "prod", "192.0.2.91");
    let object = lab.management.owned(object, "KubeadmControlPlane").await;
    lab.management.annotate(&object, json!({capk::MANAGED_BY: "infralb"})).await;
    lab.cause(&object, "NameTaken").await;

    lab.management.delete(&object).await;
    lab.management.vanishes(&object).await;
    lab.management.event(lab.ns, "prod", "Abandoned: The Service never-taken/prod-lb stays").await;
    let kept: Value = lab.infra.get(&path("services", lab.ns, "prod-lb")).await;
    assert_eq!(text(&kept, "/metadata/uid"), text(&service, "/metadata/uid"));
}

#[tokio::test]
async fn a_deleted_namespace_leaks_nothing() {
    let management = ControlPlane::start(Setup { controllers: true, ..Setup::default() }).await;
    crds::install_usual(&management.kube()).await;
    let lab = Lab::on(&management, &INFRA, "swept-away", "").await;
    let mut controller = lab.start("controller").await;
    for index in 0..5 {
        lab.ready_cluster(&format!("c{index}"), &format!("192.0.2.10{index}")).await;
    }
    let secret = path("secrets", lab.ns, "infra");
    lab.management.delete(&secret).await;
    lab.cause(&path("kubevirtclusters", lab.ns, "c0"), "SecretNotFound").await;
    let data = [("kubeconfig", &*INFRA.admin_config()), ("namespace", lab.ns)];
    lab.management.secret(lab.ns, "infra", &data).await;
    lab.cause(&path("kubevirtclusters", lab.ns, "c0"), "Available").await;

    // The worst order: the Secret is gone before any cluster's deletion is seen.
    controller.process.kill();
    let namespace = path("namespaces", "", lab.ns);
    lab.management.delete(&namespace).await;
    lab.management.vanishes(&secret).await;
    controller.restart().await;
    lab.management.vanishes(&namespace).await;
    assert_eq!(lab.infra.list(&lab.service("")).await, [Value::Null; 0]);
}
