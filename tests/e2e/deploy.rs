//! `deploy/`, applied to real API servers.

mod chart;
pub mod home;
pub mod kubelet;
pub mod new_clusters;
mod readme;
mod walk;

use std::process::Command;

use serde_json::{Value, json};
use testbed::{
    ControlPlane, Scratch, Setup, StandIn, crds, fixtures::kubevirt_cluster, path, tool, until,
};

use self::kubelet::Kubelet;
use crate::support::{lab::*, tenancy::*};

const SYSTEM: &str = "infralb-system";

async fn kubectl(plane: &ControlPlane, line: &str) {
    let mut command = Command::new(tool("kubectl"));
    command.args(["--kubeconfig", &plane.kubeconfig(), "--warnings-as-errors"]);
    command.args(line.split(' '));
    let (code, _, error) = run(command).await;
    assert_eq!(code, 0, "kubectl {line}: {error}");
}

pub fn cert_manager() -> [Value; 2] {
    ["Issuer", "Certificate"]
        .map(|kind| crds::small("cert-manager.io", kind, &["v1"], &crds::anything()))
}

#[tokio::test]
async fn the_shipped_roles_are_enough() {
    let with_controllers = Setup { controllers: true, ..Setup::default() };
    let (management, infra) =
        tokio::join!(ControlPlane::start(Setup::default()), ControlPlane::start(with_controllers));
    let kube = management.kube();
    crds::install(&kube, &cert_manager()).await;
    crds::install(&infra.kube(), &[crds::vmi()]).await;
    infra.kube().namespace("narrow").await;
    infra.kube().node("host", &[("InternalIP", NODE_IP)]).await;
    kubectl(&management, "apply -k deploy").await;
    kubectl(&management, "apply -k deploy/with-tenants").await;
    kubectl(&infra, "apply -k deploy/infra/cluster-wide").await;
    kubectl(&infra, "apply -f deploy/infra/delete-namespaces.yaml").await;
    kubectl(&infra, "apply -k deploy/infra/one-namespace -n narrow").await;
    let _stand_in = StandIn::start(infra.kube());

    let mut kubelet = Kubelet::new(&management, SYSTEM);
    kubelet.issue_certificate().await;
    let servers = [kubelet.run("server", &[]).await, kubelet.run("server", &[]).await];
    let mut leader = kubelet.run("controller", &servers).await;
    leader.process.says("waiting for the CRD").await;
    let standby = kubelet.run("controller", &servers).await;
    let tenants = kubelet.run("tenant-controller", &servers).await;
    crds::install_usual(&kube).await;

    let lab = Lab::on(&management, &infra, "lab", "").await;
    lab.use_kubeconfig(&infra.account_config("infralb-infra", "infralb-infra").await).await;
    kube.secret(
        "lab",
        "narrow",
        &[("kubeconfig", &infra.account_config("narrow", "infralb-infra").await)],
    )
    .await;
    let mut objects = Vec::new();
    for (name, secret, service_type, reason) in [
        ("wide", json!({"name": "infra"}), "NodePort", "NodeAddressUnstable"),
        ("narrow", json!({"name": "narrow"}), "LoadBalancer", "Available"),
        ("local", Value::Null, "ClusterIP", "Available"),
    ] {
        let mut object = kubevirt_cluster("lab", name);
        object["metadata"]["annotations"]["infralb.io/delete-namespace"] =
            (name == "wide").to_string().into();
        object["spec"] = json!({"controlPlaneServiceTemplate": {"spec": {"type": service_type}}, "infraClusterSecretRef": secret});
        objects.push(kube.owned(object, "KubeadmControlPlane").await);
        lab.cause(objects.last().unwrap(), reason).await;
        kube.event("lab", name, reason).await;
    }
    let metadata = json!({"name": "virtink", "namespace": "lab", "annotations": {"cluster.x-k8s.io/managed-by": "infralb"}});
    objects.push(
        kube.owned(
            json!({"kind": "VirtinkCluster", "metadata": metadata, "spec": {}}),
            "KubeadmControlPlane",
        )
        .await,
    );
    kube.until(&objects[3], |object| object["status"]["ready"] == true).await;

    let tenant = Tenant::start().await;
    tenant.join(&lab, "narrow").await;
    kube.annotate(&objects[1], json!({SERVICES: "true", REPAIR: "true"})).await;
    lab.infra.create(vmi("narrow", "narrow", "vm-1", "10.244.0.5")).await;
    tenant.ready_pods("web", &["vm-1"]).await;
    tenant.service("web", json!({"externalTrafficPolicy": "Local"})).await;
    tenant.cause("web", "Available").await;
    machine(&lab, "narrow", "vm-1").await;
    tenant.node("vm-1", "rke2://vm-1").await;
    kube.event("lab", "vm-1", "ProviderIDRepaired").await;

    assert_eq!(standby.metric("infralb_leader").await, 0);
    assert!(leader.process.terminate().await.success());
    until("the standby leads", async || standby.metric("infralb_leader").await == 1).await;
    for object in &objects {
        kube.delete(object).await;
        kube.vanishes(object).await;
    }
    assert_eq!(lab.infra.list(&path("services", "narrow", "")).await, [Value::Null; 0]);
    assert_ne!(lab.infra.get(&path("namespaces", "", "lab")).await["status"]["phase"], "Active");
    for daemon in servers.iter().chain([&leader, &standby, &tenants]) {
        assert!(!daemon.process.log().contains("forbidden"), "{}", daemon.process.log());
    }
    kube.account("lab", "provider").await;
    kubectl(
        &management,
        "create rolebinding p -n lab --clusterrole infralb-provider --serviceaccount lab:provider",
    )
    .await;
    kube.granted(("lab", "provider"), "lab", "update", "loadbalancers.infralb.io").await;
}

#[tokio::test]
async fn an_overlay_can_change_the_namespace() {
    let files = Scratch::default();
    std::os::unix::fs::symlink(std::path::absolute("deploy").unwrap(), files.path("deploy"))
        .unwrap();
    files.write("kustomization.yaml", "{namespace: platform, resources: [deploy/with-tenants]}");
    let mut command = Command::new(tool("kubectl"));
    command.args(["kustomize", &files.path("")]);
    let (code, rendered, error) = run(command).await;
    assert_eq!(code, 0, "{error}");

    // The controllers call the Service by its short name, which the certificate has.
    assert_eq!(rendered.matches("--server=https://infralb:50051\n").count(), 2);
    assert_says(&rendered, &["dnsNames:\n  - infralb\n"]);
    let left: Vec<_> = rendered.lines().filter(|line| line.contains(SYSTEM)).collect();
    assert_eq!(left, ["  - infralb.infralb-system.svc"]);
}
