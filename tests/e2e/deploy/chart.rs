//! The chart, installed by the real Helm.

use std::process::Command;

use serde_json::{Value, json};
use testbed::{
    ControlPlane, Scratch, Setup, StandIn, crds, documents,
    fixtures::{kubevirt_cluster, text},
    path, tool, until,
};

use super::{Kubelet, kubectl};
use crate::support::{lab::*, tenancy::*};

const SYSTEM: &str = "platform";

/// Runs Helm with `values`, if there are any. It returns the exit code and the two outputs.
pub async fn helm(
    plane: Option<&ControlPlane>,
    line: &str,
    values: &Value,
) -> (i32, String, String) {
    let files = Scratch::default();
    let mut command = Command::new(tool("helm"));
    command.args(line.split(' ')).args(["--namespace", SYSTEM]);
    if !values.is_null() {
        command.args(["--values", &files.write("values.json", values.to_string())]);
    }
    command.env("KUBECONFIG", plane.map_or_else(|| files.path("none"), ControlPlane::kubeconfig));
    command.env("HELM_CACHE_HOME", files.path("cache"));
    run(command).await
}

async fn template(values: Value) -> String {
    let (code, rendered, error) = helm(None, "template infralb deploy/chart", &values).await;
    assert_eq!(code, 0, "{error}");
    rendered
}

fn policy(team: &str) -> Value {
    json!({"rules": [{"annotations": {"set": {"example.net/team": team}}}]})
}

/// Installs, serves a cluster and its tenant in each of two namespaces, upgrades and uninstalls.
async fn life(mut values: Value, reads_other_secrets: bool) {
    let start = || ControlPlane::start(Setup::default());
    let (management, infra) = tokio::join!(start(), start());
    let kube = management.kube();
    crds::install_usual(&kube).await;
    let operators = ["PodMonitor", "PrometheusRule"]
        .map(|kind| crds::small("monitoring.coreos.com", kind, &["v1"], &crds::anything()));
    crds::install(&kube, &operators).await;
    let _stand_ins = [StandIn::start(infra.kube()), StandIn::start(kube.clone())];
    let lab = Lab::on(&management, &infra, "lab", "").await;
    for namespace in [SYSTEM, "local", "other"] {
        kube.namespace(namespace).await;
    }
    kubectl(&management, "label namespace platform pod-security.kubernetes.io/enforce=restricted")
        .await;

    values["tls"] = json!({"source": "job"});
    values["policy"] = policy("first");
    values["priorityClassName"] = "high".into();
    kubectl(&management, "create priorityclass high --value 1000").await;
    for part in ["tenantController", "podMonitor", "prometheusRule", "dashboard"] {
        values[part] = json!({"enabled": true});
    }
    let (code, _, error) = helm(Some(&management), "install infralb deploy/chart", &values).await;
    assert_eq!(code, 0, "{error}");
    let mut kubelet = Kubelet::new(&management, SYSTEM);
    assert_eq!(kubelet.run_job("infralb-init-tls").await.0, 0);
    let servers = [kubelet.run("server", &[]).await, kubelet.run("server", &[]).await];
    let controller = kubelet.run("controller", &servers).await;
    let tenants = kubelet.run("tenant-controller", &servers).await;

    let remote = kube.owned(kubevirt_cluster("lab", "prod"), "KubeadmControlPlane").await;
    let mut local = kubevirt_cluster("local", "prod");
    local["spec"].as_object_mut().unwrap().remove("infraClusterSecretRef");
    let local = kube.owned(local, "KubeadmControlPlane").await;
    for object in [&remote, &local] {
        lab.cause(object, "Available").await;
    }
    let tenant = Tenant::start().await;
    tenant.join(&lab, "prod").await;
    kube.annotate(&remote, json!({SERVICES: "true"})).await;
    tenant.service("web", json!({})).await;
    tenant.kube.until(&at("web"), |web| web["status"]["loadBalancer"]["ingress"].is_array()).await;
    for account in ["infralb-server", "infralb-tenant-controller"] {
        let own = testbed::Kube::new(&management.account_config(SYSTEM, account).await);
        assert_eq!(own.text(&path("secrets", "other", "")).await.is_ok(), reads_other_secrets);
    }

    let secret = kube.get(&path("secrets", SYSTEM, "infralb-tls")).await;
    values["policy"] = policy("second");
    values["image"] = json!({"tag": "next"});
    let (code, _, error) = helm(Some(&management), "upgrade infralb deploy/chart", &values).await;
    assert_eq!(code, 0, "{error}");
    assert_says(&kubelet.run_job("infralb-init-tls").await.1, &["Kept"]);
    assert_eq!(kube.get(&path("secrets", SYSTEM, "infralb-tls")).await, secret);
    kubelet.sync().await;
    until("the running servers have the new policy", async || {
        kube.annotate(&remote, json!({"example.net/touched": fastrand::u64(..).to_string()})).await;
        let service = lab.infra.get(&lab.service("prod-lb")).await;
        service["metadata"]["annotations"]["example.net/team"] == "second"
    })
    .await;

    let uninstall = async || {
        let command = helm(Some(&management), "uninstall infralb", &Value::Null);
        let ((code, _, _), (_, said)) =
            tokio::join!(command, kubelet.run_job("infralb-pre-uninstall"));
        (code, said)
    };
    let (code, said) = uninstall().await;
    assert_ne!(code, 0);
    assert_says(&said, &["KubevirtCluster lab/prod", "local/prod", "infralb.io/tenant-services"]);

    let labels = json!({"cluster.x-k8s.io/cluster-name": "prod", "capk.cluster.x-k8s.io/template-kind": "extra-resource"});
    let extra = json!({"metadata": {"name": "cloud-config", "labels": labels}});
    kube.post(&path("configmaps", "lab", ""), extra).await;
    for object in [&remote, &local] {
        kube.delete(object).await;
        kube.vanishes(object).await;
    }
    assert!(kube.get(&path("configmaps", "lab", "cloud-config")).await.is_null());
    assert_eq!(lab.infra.list(&lab.service("")).await, [Value::Null; 0]);
    assert_eq!(kube.list(&path("services", "local", "")).await, [Value::Null; 0]);
    for daemon in servers.iter().chain([&controller, &tenants]) {
        assert!(!daemon.process.log().contains("forbidden"), "{}", daemon.process.log());
    }
    assert_eq!(uninstall().await, (0, "No cluster depends on infralb.\n".into()));
    let deployments = format!("/apis/apps/v1/namespaces/{SYSTEM}/deployments");
    assert_eq!(kube.list(&deployments).await, [Value::Null; 0]);
}

#[tokio::test]
async fn the_chart_works_cluster_wide() {
    Box::pin(life(json!({}), true)).await;
}

#[tokio::test]
async fn the_chart_works_in_given_namespaces() {
    Box::pin(life(json!({"namespaces": ["lab", "local"]}), false)).await;
}

#[tokio::test]
async fn a_confined_chart_has_no_cluster_objects() {
    let values = json!({"namespaces": ["1", "b"], "sharedSecretNamespaces": ["shared"], "tenantController": {"enabled": true}});
    let objects = documents(&template(values).await);
    let mut namespaces: Vec<_> =
        objects.iter().map(|one| text(one, "/metadata/namespace")).collect();
    namespaces.sort_unstable();
    namespaces.dedup();
    assert_eq!(namespaces, ["1", "b", SYSTEM, "shared"]);
}

#[tokio::test]
async fn rendering_is_reproducible() {
    let values = json!({"tls": {"source": "job"}});
    let rendered = template(values.clone()).await;
    assert_eq!(rendered, template(values).await);
    assert!(!rendered.contains("cert-manager.io") && !rendered.contains("kind: Secret"));
}

#[tokio::test]
async fn extra_resources_can_be_kept() {
    let rendered = template(json!({"controller": {"deleteExtraResources": false}})).await;
    assert_says(&rendered, &["- --delete-extra-resources=false\n"]);
    assert!(!rendered.contains("rolebindings"), "{rendered}");
}

#[tokio::test]
async fn the_chart_works_as_a_dependency() {
    let parent = Scratch::default();
    let dependency = json!({"name": "infralb", "version": "*", "condition": "infralb.enabled"});
    let chart = json!({"apiVersion": "v2", "name": "all", "version": "1.0.0", "dependencies": [dependency]});
    parent.write("Chart.yaml", chart.to_string());
    let package = format!("package deploy/chart --destination {}", parent.path("charts"));
    assert_eq!(helm(None, &package, &Value::Null).await.0, 0);
    for (enabled, expected) in [(true, documents(&template(Value::Null).await).len()), (false, 0)] {
        let line = format!("template all {}", parent.path(""));
        let (code, rendered, error) =
            helm(None, &line, &json!({"infralb": {"enabled": enabled}})).await;
        assert_eq!(code, 0, "{error}");
        assert_eq!(documents(&rendered).len(), expected);
    }
}

#[tokio::test]
async fn the_schema_names_a_bad_value() {
    for (values, words) in [
        (json!({"tenantControler": {"enabled": true}}), "tenantControler"),
        (json!({"tls": {"source": "helm"}}), "certManager"),
        (json!({"namespaces": ["Lab"]}), "Lab"),
    ] {
        let (code, _, error) = helm(None, "template infralb deploy/chart", &values).await;
        assert_ne!(code, 0);
        assert_says(&error, &[words]);
    }
}
