//! Traffic goes to the VMs that can serve it.

use serde_json::{Value, json};
use testbed::{ControlPlane, Daemon, Setup, crds, fixtures::rule, path, until};

use crate::support::{history::History, lab::*, tenancy::*};

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const MACHINE_NAMESPACE: &str = "capk.cluster.x-k8s.io/kubevirt-machine-namespace";

async fn pause(lab: &Lab, vm: &str) {
    let status = json!({"status": {"conditions": [{"type": "Paused", "status": "True"}]}});
    lab.infra
        .patch(&format!("{}/status", path("virtualmachineinstances", lab.ns, vm)), status)
        .await;
}

async fn exclude(tenant: &Tenant, node: &str) {
    tenant
        .kube
        .patch(&path("nodes", "", node), json!({"metadata": {"labels": {EXCLUDED: ""}}}))
        .await;
}

#[tokio::test]
async fn a_node_finds_its_vm_by_any_name() {
    let (lab, tenant, controller) = served("called", "").await;
    tenant.node("w3.vms.example", "kubevirt://w3").await;
    tenant.node("w4.vms.example", "k3s://w4.vms.example").await;
    tenant.ready_pods("web", &["w3.vms.example", "w4.vms.example"]).await;
    let ours = lab.service(&tenant.service("web", json!({"externalTrafficPolicy": "Local"})).await);
    lab.infra.assign(&ours, json!([{"ip": "192.0.2.30"}])).await;
    let told = tenant.cause("web", "NoBackends").await;
    assert!(!told["status"].to_string().contains(lab.ns), "{told}");
    lab.management.event(lab.ns, "prod", "None of the VMs chosen").await;
    counts(&controller, "NoBackends", 1).await;

    lab.infra.create(vmi(lab.ns, "prod", "w3", "10.244.5.3")).await;
    let mut renamed = vmi(lab.ns, "prod", "w4", "10.244.5.4");
    renamed["spec"] = json!({"networks": [{"name": "podnet", "pod": {}}]});
    renamed["status"]["interfaces"][0]["name"] = "podnet".into();
    lab.infra.create(renamed).await;
    backends(&lab, &["10.244.5.3", "10.244.5.4"]).await;
    counts(&controller, "Available", 1).await;
    counts(&controller, "NoBackends", 0).await;

    tenant.kube.delete(&at("web")).await;
    counts(&controller, "Available", 0).await;
}

#[tokio::test]
async fn local_policy_uses_unfit_vms_last() {
    let (lab, tenant, _controller) = served("unfit-local", "").await;
    let names = ["fit", "excluded", "down", "paused"];
    for (index, name) in names.into_iter().enumerate() {
        tenant.node(name, &format!("kubevirt://{name}")).await;
        lab.infra.create(vmi(lab.ns, "prod", name, &format!("10.244.6.{index}"))).await;
    }
    exclude(&tenant, "excluded").await;
    tenant.set_ready("down", "Unknown").await;
    pause(&lab, "paused").await;
    tenant.service("web", json!({"externalTrafficPolicy": "Local"})).await;
    for (hosts, ip) in [(&names[..], 0), (&names[1..3], 1), (&names[2..], 2), (&names[3..], 3)] {
        tenant.ready_pods("web", hosts).await;
        backends(&lab, &[&format!("10.244.6.{ip}")]).await;
    }

    tenant.pods("web", &[], &["fit"]).await;
    let draining = json!({"ready": false, "serving": true, "terminating": true});
    let is_draining = |slices: &Value| {
        let backend = &slices["items"][0]["endpoints"][0];
        backend["addresses"][0] == "10.244.6.0" && backend["conditions"] == draining
    };
    lab.infra.until(&path("endpointslices", lab.ns, ""), is_draining).await;
}

#[tokio::test]
async fn cluster_policy_spares_unfit_vms() {
    let (lab, tenant, _controller) = served("unfit-cluster", "").await;
    let mut control_plane = vmi(lab.ns, "prod", "cp", "10.244.7.1");
    control_plane["metadata"]["labels"]["cluster.x-k8s.io/role"] = "control-plane".into();
    lab.infra.create(control_plane).await;
    tenant.node("cp", "kubevirt://cp").await;
    let role = json!({"metadata": {"labels": {"node-role.kubernetes.io/control-plane": ""}}});
    tenant.kube.patch(&path("nodes", "", "cp"), role).await;
    lab.infra.create(vmi(lab.ns, "prod", "worker", WORKER_IP)).await;
    let ours = lab.service(&tenant.service("web", json!({})).await);
    backends(&lab, &[WORKER_IP]).await;
    let history = History::start(&lab.infra, &path("endpointslices", lab.ns, "")).await;
    let has_selector =
        |wanted| move |service: &Value| service["spec"]["selector"].is_object() == wanted;

    machine(&lab, "prod", "new").await;
    lab.infra.until(&ours, has_selector(false)).await;
    let new = vmi(lab.ns, "prod", "new", "10.244.7.2");
    lab.infra.vm_pod(lab.ns, "new", new["metadata"]["labels"].clone(), "10.244.7.2", true).await;
    lab.infra.create(new).await;
    let is_listed = |slices: &Value| slices.to_string().contains("10.244.7.2");
    lab.infra.until(&path("endpointslices", lab.ns, ""), is_listed).await;
    backends(&lab, &[WORKER_IP]).await;

    tenant.node("new", "kubevirt://new").await;
    lab.infra.until(&ours, has_selector(true)).await;
    backends(&lab, &[WORKER_IP, "10.244.7.2"]).await;
    tenant.set_ready("worker", "Unknown").await;
    backends(&lab, &["10.244.7.2"]).await;
    tenant.set_ready("new", "False").await;
    backends(&lab, &["10.244.7.1"]).await;
    tenant.set_ready("worker", "True").await;
    backends(&lab, &[WORKER_IP]).await;
    assert_always_a_backend(&history).await;
}

#[tokio::test]
async fn without_slice_rights_the_selector_stays() {
    let (tenant, lab) = (Tenant::start().await, Lab::new("unspared").await);
    let rules = [
        rule("get list watch create patch delete", "services"),
        rule("list watch", "events endpointslices"),
    ];
    lab.use_account(lab.ns, &rules).await;
    let _controller = tenant.serve(&lab, "").await;
    tenant.node("excluded", "kubevirt://excluded").await;
    exclude(&tenant, "excluded").await;
    let ours = lab.service(&tenant.service("web", json!({})).await);
    let told = lab.management.event(lab.ns, "prod", "still goes to every worker").await;
    assert_says(&told, &["InfraForbidden", "virtualmachineinstances"]);

    lab.infra.assign(&ours, json!([{"ip": "192.0.2.31"}])).await;
    tenant.cause("web", "NoBackends").await;
    worker_pod(&lab).await;
    tenant.cause("web", "Available").await;
}

#[tokio::test]
async fn namesakes_each_get_their_own_vms() {
    // The management cluster is this test's own, since the controller sees every namespace.
    let (tenant, management) = tokio::join!(Tenant::start(), ControlPlane::start(Setup::default()));
    crds::install_usual(&management.kube()).await;
    let lab = Lab::on(&management, &INFRA, "twin-a", "").await;
    lab.infra.namespace(lab.ns).await;
    tenant.register(&lab, "prod").await;
    let mut command = lab.cli("tenant-controller");
    command.env_remove("INFRALB_NAMESPACE");
    let _controller = Daemon::start(command).await;
    for (name, owner, ip) in
        [("worker", "twin-a", "10.244.8.1"), ("theirs", "twin-b", "10.244.8.2")]
    {
        let mut vm = vmi(lab.ns, "prod", name, ip);
        vm["metadata"]["labels"][MACHINE_NAMESPACE] = owner.into();
        lab.infra.vm_pod(lab.ns, name, vm["metadata"]["labels"].clone(), ip, true).await;
        lab.infra.create(vm).await;
    }
    let ours = lab.service(&tenant.service("web", json!({})).await);
    backends(&lab, &["10.244.8.1", "10.244.8.2"]).await;
    let history = History::start(&lab.infra, &path("endpointslices", lab.ns, "")).await;

    lab.management.namespace("twin-b").await;
    lab.management.cluster("twin-b", "prod", "KubeadmControlPlane").await;
    backends(&lab, &["10.244.8.1"]).await;
    assert_always_a_backend(&history).await;

    tenant.ready_pods("web", &["worker", "theirs"]).await;
    tenant.kube.patch(&at("web"), json!({"spec": {"externalTrafficPolicy": "Local"}})).await;
    lab.infra.until(&ours, |service| service["spec"]["selector"].is_null()).await;
    until("only infralb's slice is left", async || {
        let slices = lab.infra.list(&path("endpointslices", lab.ns, "")).await;
        slices.iter().all(|slice| slice["metadata"]["labels"].to_string().contains("infralb.io"))
    })
    .await;
    backends(&lab, &["10.244.8.1"]).await;
}

#[tokio::test]
async fn a_nodeless_endpoint_is_on_every_worker() {
    let (lab, tenant, _controller) = served("nodeless", "").await;
    let metadata = json!({"name": "gateway", "namespace": "default", "labels": {"kubernetes.io/service-name": "gateway"}});
    let endpoints = json!([{"addresses": ["192.192.192.192"], "conditions": {"ready": true}}]);
    let slice = json!({"kind": "EndpointSlice", "metadata": metadata, "addressType": "IPv4", "endpoints": endpoints});
    tenant.kube.create(slice).await;
    let ours = tenant.service("gateway", json!({"externalTrafficPolicy": "Local"})).await;
    lab.infra.assign(&lab.service(&ours), json!([{"ip": "192.0.2.33"}])).await;
    backends(&lab, &[WORKER_IP]).await;
    tenant.cause("gateway", "Available").await;
}
