//! Switching between a selector and VM backends, during which there must always be a backend.

use infralb::v1;
use serde_json::json;
use testbed::{
    eventually,
    fixtures::{rule, text},
    path, until,
};
use tonic::{Code, Status};

use crate::support::{
    history::History,
    lab::*,
    tenancy::{assert_always_a_backend, ready_addresses, vmi},
};

// They differ, so that a backend shows whose slice it is from.
const POD_IP: &str = "10.244.2.1";
const VM_IP: &str = "10.244.2.2";

fn slices(lab: &Lab) -> String {
    path("endpointslices", lab.ns, "")
}

async fn has_only(lab: &Lab, ip: &str) -> bool {
    ready_addresses(&lab.infra.list(&slices(lab)).await) == [ip]
}

async fn add_vm(lab: &Lab) {
    let mut vm = vmi(lab.ns, "prod", "vm", VM_IP);
    vm["metadata"]["labels"] = json!({"app": "vm"});
    lab.infra.create(vm).await;
}

/// A load balancer whose selector has a backend, and the history of its slices from then on.
async fn serving(lab: &Lab) -> History {
    add_vm(lab).await;
    lab.infra.vm_pod(lab.ns, "launcher", json!({"app": "vm"}), POD_IP, true).await;
    lab.ensure("web", |_| ()).await;
    until("the pod is a backend", async || has_only(lab, POD_IP).await).await;
    History::start(&lab.infra, &slices(lab)).await
}

async fn switch_to_vms(lab: &Lab) -> Result<v1::EnsureLoadBalancerResponse, Status> {
    let all = v1::VmBackends { all: true, ..Default::default() };
    lab.try_ensure("web", |request| spec(request).vm_backends = Some(all)).await
}

async fn switch_succeeds(lab: &Lab) {
    eventually(async || switch_to_vms(lab).await.map_err(|status| status.to_string())).await;
    until("the VM is the only backend", async || has_only(lab, VM_IP).await).await;
}

#[tokio::test]
async fn a_forbidden_switch_keeps_the_slices() {
    let lab = Lab::new("no-slices").await;
    let rules = [
        rule("get list watch create patch delete", "services"),
        rule("get list watch patch delete", "endpointslices endpoints"),
        rule("list watch", "events pods virtualmachineinstances"),
    ];
    lab.use_account(lab.ns, &rules).await;
    let history = serving(&lab).await;

    let refused = switch_to_vms(&lab).await;
    let words = ["`create`", "endpointslices"];
    assert_error(refused, Code::FailedPrecondition, "INFRA_FORBIDDEN", &words);
    assert_always_a_backend(&history).await;

    lab.infra.grant((lab.ns, "limited"), lab.ns, &[rule("create", "endpointslices")]).await;
    switch_succeeds(&lab).await;
    assert_always_a_backend(&history).await;
}

#[tokio::test]
async fn a_slice_quota_leaves_a_backend() {
    const SLICES: &str = "count/endpointslices.discovery.k8s.io";
    let lab = Lab::new("one-slice").await;
    lab.infra.namespace(lab.ns).await;
    let history = serving(&lab).await;
    let metadata = json!({"name": "slices", "namespace": lab.ns});
    let spec = json!({"hard": {SLICES: "1"}});
    lab.infra.create(json!({"kind": "ResourceQuota", "metadata": metadata, "spec": spec})).await;
    let quota = path("resourcequotas", lab.ns, "slices");
    lab.infra.until(&quota, |quota| quota["status"]["used"][SLICES] == "1").await;

    match switch_to_vms(&lab).await {
        Ok(_) => until("the VM is the only backend", async || has_only(&lab, VM_IP).await).await,
        Err(status) => assert_eq!(reason(&status), "QUOTA_EXCEEDED", "{}", status.message()),
    }
    assert_always_a_backend(&history).await;

    lab.infra.delete(&quota).await;
    switch_succeeds(&lab).await;
    assert_always_a_backend(&history).await;
}

/// The test plays the EndpointSlice controller, so that it can be late.
#[tokio::test]
async fn slices_stay_until_they_are_replaced() {
    let lab = Lab::on(&MANAGEMENT, &SECOND, "slices-back", "").await;
    lab.infra.namespace(lab.ns).await;
    add_vm(&lab).await;
    switch_succeeds(&lab).await;
    let history = History::start(&lab.infra, &slices(&lab)).await;

    lab.ensure("web", |_| ()).await;
    let service = lab.infra.get(&lab.service("web")).await;
    assert_eq!(service["spec"]["selector"], json!({"app": "vm"}));
    lab.ensure("web", |_| ()).await;
    assert_always_a_backend(&history).await;

    let labels = json!({
        "kubernetes.io/service-name": "web",
        "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io",
    });
    let uid = &service["metadata"]["uid"];
    let owner = json!({"apiVersion": "v1", "kind": "Service", "name": "web", "uid": uid, "controller": true});
    let successor = json!({
        "kind": "EndpointSlice",
        "metadata": {"name": "web-x7k2p", "namespace": lab.ns, "labels": labels, "ownerReferences": [owner]},
        "addressType": "IPv4",
        "endpoints": [{"addresses": [POD_IP], "conditions": {"ready": true}}],
        "ports": [{"name": text(&service, "/spec/ports/0/name"), "port": 6443}],
    });
    lab.infra.create(successor).await;
    until("infralb's slice is gone", async || {
        lab.ensure("web", |_| ()).await;
        has_only(&lab, POD_IP).await
    })
    .await;
    assert_always_a_backend(&history).await;
}
