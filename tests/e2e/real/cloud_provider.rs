//! The tenant controller beside cloud-provider-kubevirt.

use serde_json::{Value, json};
use testbed::{
    ControlPlane, Setup, crds, path,
    real::{CloudProvider, folder},
};

use super::rig::{HAND_BACK, SITE, finalizers};
use crate::support::{lab::*, tenancy::*};

/// The tenant `prod`, for which no option is set. Its one API server is its management cluster too.
async fn tenant(ns: &'static str) -> (Lab, Tenant, String) {
    folder();
    SITE.net.enter();
    let plane = ControlPlane::start(Setup::default()).await;
    crds::install_usual(&plane.kube()).await;
    let lab = Lab::on(&plane, &SITE.infra, ns, "").await;
    lab.infra.namespace(ns).await;
    let tenant = Tenant { kube: plane.kube(), plane: plane.into() };
    tenant.join(&lab, "prod").await;
    let object = cluster(&lab, "prod").await;
    lab.management.annotate(&object, json!({SERVICES: null})).await;
    (lab, tenant, object)
}

/// Registers Nodes, and returns what each has become. Then it deletes them.
async fn initialize(tenant: &Tenant) -> Vec<Value> {
    let mut chooser = waiting_node("chooser");
    chooser["metadata"]["annotations"] = json!({"alpha.kubernetes.io/provided-node-ip": "fd00::3"});
    let mut labelled = waiting_node("alias");
    labelled["metadata"]["labels"] = json!({"node.kubernetes.io/instance-id": "labelled"});
    let mut results = Vec::new();
    for node in [waiting_node("plain"), chooser, labelled, waiting_node("stopped")] {
        let name =
            tenant.kube.register(node).await["metadata"]["name"].as_str().unwrap().to_owned();
        let at = path("nodes", "", &name);
        tenant.initialized(&name).await;
        if name == "stopped" {
            tenant.set_ready(&name, "Unknown").await;
            tenant.kube.until(&at, |node| has_taint(node, SHUTDOWN)).await;
        }
        let node = tenant.kube.until(&at, |node| node["status"]["addresses"][1].is_object()).await;
        let Value::Object(meta) = &node["metadata"] else { panic!("{node}") };
        results.push(json!([
            name,
            meta.get("labels"),
            meta.get("annotations"),
            node["spec"],
            node["status"]["addresses"]
        ]));
        tenant.kube.delete(&at).await;
    }
    results
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn both_make_the_same_nodes() {
    let (lab, tenant, object) = tenant("same-nodes").await;
    let topology =
        json!({"topology.kubernetes.io/zone": "z1", "topology.kubernetes.io/region": "r1"});
    lab.infra
        .create(json!({"kind": "Node", "metadata": {"name": "zoned", "labels": topology}}))
        .await;
    for (index, name) in ["plain", "labelled", "chooser", "stopped"].into_iter().enumerate() {
        let ip = format!("10.244.0.{}", index + 2);
        let mut vm = vmi(lab.ns, "prod", name, &ip);
        vm["metadata"]["annotations"] = json!({"kubevirt.io/instancetype-name": "small"});
        vm["status"]["nodeName"] = "zoned".into();
        vm["status"]["interfaces"][0]["ipAddresses"] = json!([ip, format!("fd00::{}", index + 1)]);
        if name == "stopped" {
            vm["status"]["phase"] = "Succeeded".into();
        }
        lab.infra.create(vm).await;
    }
    let provider = CloudProvider::start(&tenant.plane, &SITE.infra, lab.ns).await;
    let theirs = initialize(&tenant).await;
    drop(provider);

    lab.management.annotate(&object, json!({NODES: "true"})).await;
    let _controller = lab.start("tenant-controller").await;
    assert_eq!(initialize(&tenant).await, theirs);
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn services_make_a_round_trip() {
    let (lab, tenant, object) = tenant("there-and-back").await;
    lab.infra.node("host", &[("InternalIP", NODE_IP)]).await;
    worker_pod(&lab).await;
    lab.infra.create(vmi(lab.ns, "prod", "worker", WORKER_IP)).await;
    tenant.node("worker", "kubevirt://worker").await;
    let mut services = Vec::new();
    let mut add = async |name: &'static str, policy: &str| {
        tenant.ready_pods(name, &["worker"]).await;
        let ours =
            lab.service(&tenant.service(name, json!({"externalTrafficPolicy": policy})).await);
        tenant.kube.until(&at(name), |service| !shown_ip(service).is_empty()).await;
        services.push((name, lab.infra.get(&ours).await, ours));
    };
    let provider = CloudProvider::start(&tenant.plane, &SITE.infra, lab.ns).await;
    add("theirs", "Cluster").await;
    add("theirs-local", "Local").await;
    drop(provider);

    lab.management.annotate(&object, json!({SERVICES: "true"})).await;
    let controller = lab.start("tenant-controller").await;
    add("ours", "Cluster").await;
    add("ours-local", "Local").await;
    for (name, ..) in &services {
        tenant.cause(name, "Available").await;
    }
    lab.management.annotate(&object, json!({SERVICES: null, HAND_BACK: "true"})).await;
    lab.management.until(&object, |object| finalizers(object).is_empty()).await;
    assert_eq!(run(lab.cli("pre-uninstall")).await.0, 0);
    drop(controller);

    let _provider = CloudProvider::start(&tenant.plane, &SITE.infra, lab.ns).await;
    for (name, before, ours) in &services {
        tenant.kube.patch(&at(name), json!({"spec": {"ports": [{"port": 81}]}})).await;
        let after =
            lab.infra.until(ours, |service| service["spec"]["ports"][0]["port"] == 81).await;
        assert_eq!(
            (&after["metadata"]["uid"], &after["status"]),
            (&before["metadata"]["uid"], &before["status"])
        );
        assert_eq!(after["spec"]["selector"], services[0].1["spec"]["selector"]);
        assert_eq!(shown_ip(&tenant.kube.get(&at(name)).await), shown_ip(before));
        tenant.kube.delete(&at(name)).await;
        tenant.kube.vanishes(&at(name)).await;
        assert!(lab.infra.get(ours).await.is_null());
    }
}
