//! `tenant-nodes`.

use serde_json::{Value, json};
use testbed::{
    Daemon, documents,
    fixtures::{rule, text},
    path,
};

use crate::support::{lab::*, tenancy::*};

const HOME: &str = "capk.cluster.x-k8s.io/kubevirt-machine-namespace";

fn node(name: &str) -> String {
    path("nodes", "", name)
}

/// The cluster `prod`, which has only `tenant-nodes`.
async fn initializing(lab: &Lab) -> (Tenant, Daemon) {
    let tenant = Tenant::start().await;
    tenant.join(lab, "prod").await;
    lab.management
        .annotate(&cluster(lab, "prod").await, json!({SERVICES: null, NODES: " True"}))
        .await;
    (tenant, lab.start("tenant-controller").await)
}

async fn set_status(lab: &Lab, vm: &str, status: Value) {
    let vmi = path("virtualmachineinstances", lab.ns, vm);
    lab.infra.patch(&format!("{vmi}/status"), json!({"status": status})).await;
}

async fn has_address(tenant: &Tenant, name: &str, ip: &str) {
    tenant.kube.until(&node(name), |node| text(node, "/status/addresses/0/address") == ip).await;
}

#[tokio::test]
async fn a_node_follows_its_vm() {
    let lab = Lab::new("node-life").await;
    lab.infra.namespace(lab.ns).await;
    let topology =
        json!({"topology.kubernetes.io/zone": "z1", "topology.kubernetes.io/region": "r1"});
    lab.infra
        .create(json!({"kind": "Node", "metadata": {"name": "zoned", "labels": topology}}))
        .await;
    let mut vm = vmi(lab.ns, "prod", "vm", "10.244.0.2");
    vm["metadata"]["annotations"] = json!({"kubevirt.io/cluster-instancetype-name": "u1.large"});
    vm["status"]["nodeName"] = "zoned".into();
    lab.infra.create(vm.clone()).await;
    let (tenant, _controller) = initializing(&lab).await;

    let name = "vm.example.net";
    let own_taint = json!({"key": "example.net/gpu", "effect": "NoSchedule"});
    let mut registered = waiting_node(name);
    registered["metadata"]["labels"] = json!({"example.net/own": "kept"});
    registered["spec"]["taints"].as_array_mut().unwrap().push(own_taint.clone());
    tenant.kube.register(registered).await;
    let ready = tenant.initialized(name).await;
    assert_eq!(ready["spec"]["providerID"], "kubevirt://vm");
    assert!(ready["spec"]["taints"].as_array().unwrap().contains(&own_taint));
    assert_eq!(
        ready["status"]["addresses"],
        json!([{"type": "InternalIP", "address": "10.244.0.2"}, {"type": "Hostname", "address": name}])
    );
    for (key, value) in [
        ("example.net/own", "kept"),
        ("node.kubernetes.io/instance-type", "u1.large"),
        ("topology.kubernetes.io/zone", "z1"),
        ("topology.kubernetes.io/region", "r1"),
    ] {
        assert_eq!(ready["metadata"]["labels"][key], value);
    }

    let lan = json!({"name": "lan", "ipAddresses": ["fe80::1", "172.16.0.2"]});
    set_status(
        &lab,
        "vm",
        json!({"interfaces": [{"name": "default", "ipAddress": "10.244.1.2"}, lan]}),
    )
    .await;
    has_address(&tenant, name, "10.244.1.2").await;
    let object = path("kubevirtclusters", lab.ns, "prod");
    lab.management.annotate(&object, json!({"infralb.io/backend-interface": "lan"})).await;
    has_address(&tenant, name, "172.16.0.2").await;

    tenant.set_ready(name, "Unknown").await;
    lab.infra.delete(&path("virtualmachineinstances", lab.ns, "vm")).await;
    let off = tenant.kube.until(&node(name), |node| has_taint(node, SHUTDOWN)).await;
    assert_eq!(text(&off, "/status/addresses/0/address"), "172.16.0.2");
    vm["status"]["interfaces"] = json!([{"name": "lan", "ipAddress": "172.16.0.3"}]);
    lab.infra.create(vm).await;
    has_address(&tenant, name, "172.16.0.3").await;
    let on = tenant.kube.until(&node(name), |node| !has_taint(node, SHUTDOWN)).await;
    assert_eq!(on["metadata"]["uid"], ready["metadata"]["uid"]);
    assert!(lab.management.get(&object).await["metadata"]["finalizers"].is_null());
}

#[tokio::test]
async fn a_neighbours_vm_stays_unknown() {
    let lab = Lab::new("nosy-nodes").await;
    lab.use_account(lab.ns, &[rule("list watch", "virtualmachineinstances")]).await;
    let mut namesakes = vmi(lab.ns, "prod", "namesakes", "10.244.0.4");
    namesakes["metadata"]["labels"][HOME] = "elsewhere".into();
    for vm in [vmi(lab.ns, "bank", "banks", "10.244.0.3"), namesakes] {
        lab.infra.create(vm).await;
    }
    let (tenant, _controller) = initializing(&lab).await;
    let names = ["banks", "namesakes", "late"];
    for name in names {
        tenant.kube.register(waiting_node(name)).await;
    }
    for name in names {
        let told = tenant.kube.event("default", name, "NodeUninitialized").await;
        assert_says(&told, &[&format!("No VM of this cluster is the Node {name:?}")]);
        let waiting = tenant.kube.get(&node(name)).await;
        assert!(has_taint(&waiting, UNINITIALIZED) && !waiting.to_string().contains("10.244."));
    }
    let mut status = lab.cli("status");
    status.env_remove("INFRALB_SERVER");
    let (code, shown, _) = run(status).await;
    assert_says(&shown, &["Node/banks", "NODE_UNINITIALIZED: No VM of this cluster"]);
    assert_eq!(code, 4);

    // These credentials may not read the infra Nodes.
    lab.infra.create(vmi(lab.ns, "prod", "late", "10.244.0.5")).await;
    let late = tenant.initialized("late").await;
    assert_eq!(text(&late, "/status/addresses/0/address"), "10.244.0.5");
    assert!(late["metadata"]["annotations"].is_null() && late["metadata"]["labels"].is_null());
    assert_says(
        &lab.management.event(lab.ns, "prod", "CannotInspect").await,
        &["zones", "`nodes`"],
    );
}

#[tokio::test]
async fn kamajis_cluster_needs_only_the_tenants_side() {
    let (lab, tenant) = (Lab::new("kamaji").await, Tenant::start().await);
    lab.infra.namespace(lab.ns).await;
    let mut example = documents(include_str!("../../../examples/kamaji.yaml")).remove(0);
    example["metadata"]["namespace"] = lab.ns.into();
    example["metadata"]["annotations"][REPAIR] = "true".into();
    let object = lab.management.owned(example, "KamajiControlPlane").await;
    tenant.join(&lab, "hosted").await;
    let _controllers = [lab.start("controller").await, lab.start("tenant-controller").await];

    machine(&lab, "hosted", "vm").await;
    lab.infra.create(vmi(lab.ns, "hosted", "vm", WORKER_IP)).await;
    let mut registered = waiting_node("vm");
    registered["spec"]["providerID"] = "k3s://vm".into();
    tenant.kube.register(registered).await;
    assert_eq!(tenant.initialized("vm").await["spec"]["providerID"], "k3s://vm");
    let machine = path("kubevirtmachines", lab.ns, "vm");
    lab.management.until(&machine, |machine| machine["spec"]["providerID"] == "k3s://vm").await;

    let ours = lab.service(&tenant.service("web", json!({})).await);
    lab.infra.assign(&ours, json!([{"ip": "192.0.2.30"}])).await;
    tenant.kube.until(&at("web"), |service| shown_ip(service) == "192.0.2.30").await;
    assert_eq!(lab.infra.list(&lab.service("")).await.len(), 1);
    let object = lab.management.get(&object).await;
    assert_eq!(object["metadata"]["annotations"]["cluster.x-k8s.io/managed-by"], "kamaji");
    assert!(available(&object).is_null() && object["spec"]["controlPlaneEndpoint"].is_null());
}
