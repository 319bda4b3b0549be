//! `deploy/`, applied to real API servers. The test stands in for the kubelet and cert-manager.

use std::process::Command;

use serde_json::{Value, json};
use testbed::{
    Authority, ControlPlane, Daemon, Scratch, Setup, StandIn, crds,
    fixtures::{kubevirt_cluster, text},
    path, tool, until,
};

use crate::{lab::*, tenancy::*};

const SYSTEM: &str = "infralb-system";

async fn kubectl(plane: &ControlPlane, line: &str) {
    let mut command = Command::new(tool("kubectl"));
    command.args(["--kubeconfig", &plane.kubeconfig(), "--warnings-as-errors"]);
    command.args(line.split(' '));
    let (code, _, error) = run(command).await;
    assert_eq!(code, 0, "kubectl {line}: {error}");
}

struct Kubelet<'a> {
    plane: &'a ControlPlane,
    authority: Authority,
    files: Vec<Scratch>,
}

impl Kubelet<'_> {
    /// Runs a pod of the Deployment, with its arguments, its volume and its ServiceAccount.
    async fn run(&mut self, component: &str, servers: &[Daemon]) -> Daemon {
        let (kube, files) = (self.plane.kube(), Scratch::default());
        let deployment =
            format!("/apis/apps/v1/namespaces/{SYSTEM}/deployments/infralb-{component}");
        let pod = kube.get(&deployment).await["spec"]["template"].take();
        // The namespace enforces the restricted level on pods, not on Deployments.
        let metadata = json!({"generateName": "pod-", "namespace": SYSTEM});
        kube.create(json!({"kind": "Pod", "metadata": metadata, "spec": pod["spec"]})).await;

        let (account, container) =
            (text(&pod, "/spec/serviceAccountName"), &pod["spec"]["containers"][0]);
        let serving = self.authority.issue("infralb", "");
        let issued = json!({"ca.crt": self.authority.pem(), "tls.crt": serving.cert, "tls.key": serving.key});
        for source in pod["spec"]["volumes"][0]["projected"]["sources"].as_array().unwrap() {
            if let Some(token) = source.get("serviceAccountToken") {
                files.write(
                    text(token, "/path"),
                    kube.token(SYSTEM, account, &[text(token, "/audience")]).await,
                );
            }
            for item in source["secret"]["items"].as_array().into_iter().flatten() {
                files.write(text(item, "/path"), issued[text(item, "/key")].as_str().unwrap());
            }
        }
        let urls = servers.iter().map(Daemon::tls_url).collect::<Vec<_>>().join(",");
        let arguments = container["args"].as_array().unwrap().iter().filter_map(Value::as_str);
        let arguments =
            arguments.filter(|argument| !argument.contains("listen=")).map(|argument| {
                argument
                    .replace(text(container, "/volumeMounts/0/mountPath"), &files.path(""))
                    .replace("https://infralb.infralb-system.svc:50051", &urls)
            });
        let config = self.plane.account_config(SYSTEM, account).await;
        let mut command = Command::new(INFRALB);
        command.args(arguments).env("KUBECONFIG", files.write("kubeconfig", config));
        let daemon = Daemon::start(command).await;
        for probe in ["/livenessProbe/httpGet/path", "/readinessProbe/httpGet/path"] {
            assert_says(&daemon.probe(text(container, probe)).await, &["200 OK"]);
        }
        self.files.push(files);
        daemon
    }
}

#[tokio::test]
async fn the_deployments_do_every_job_with_the_shipped_roles() {
    let with_controllers = Setup { controllers: true, ..Setup::default() };
    let (management, infra) =
        tokio::join!(ControlPlane::start(Setup::default()), ControlPlane::start(with_controllers));
    let (kube, status) = (management.kube(), crds::anything());
    crds::install(
        &kube,
        &["Issuer", "Certificate"]
            .map(|kind| crds::small("cert-manager.io", kind, &["v1"], &status)),
    )
    .await;
    crds::install(&infra.kube(), &[crds::vmi()]).await;
    infra.kube().namespace("narrow").await;
    infra.kube().node("host", &[("InternalIP", NODE_IP)]).await;
    kubectl(&management, "apply -k deploy").await;
    kubectl(&management, "apply -k deploy/with-tenants").await;
    kubectl(&infra, "apply -k deploy/infra/cluster-wide").await;
    kubectl(&infra, "apply -f deploy/infra/delete-namespaces.yaml").await;
    kubectl(&infra, "apply -k deploy/infra/one-namespace -n narrow").await;
    let _stand_in = StandIn::start(infra.kube());

    let mut kubelet =
        Kubelet { plane: &management, authority: Authority::default(), files: Vec::new() };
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
