//! Real packets through real kube-proxy, in network namespaces of the test's own.

use std::{process::Command, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde_json::json;
use testbed::{
    ControlPlane, Net, Process, Scratch, Setup, StandIn, crds, fixtures::kubevirt_cluster,
    real::enter_network, tool, until,
};

use crate::support::{lab::*, tenancy::*};

#[tokio::test]
#[ignore = "needs root, iproute2 and nftables"]
async fn published_endpoints_carry_traffic() {
    // Fetched now: the new network has no way out.
    let kube_proxy = tool("kube-proxy");
    enter_network();
    std::fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
    let [client, stranger, prod, other, worker] = [1, 2, 3, 4, 5].map(Net::machine);
    prod.answer("prod", &[6443, 9345]);
    other.answer("other", &[6443, 9345, 30836]);
    worker.answer("worker", &[6443, 30836]);

    let (plane, files) = (
        ControlPlane::start(Setup { controllers: true, ..Setup::default() }).await,
        Scratch::default(),
    );
    let management = ControlPlane::start(Setup::default()).await;
    crds::install_usual(&management.kube()).await;
    let lab = Lab::on(&management, &plane, "packets", "").await;
    lab.infra.node("host", &[("InternalIP", "10.200.1.1")]).await;
    let flags = "--proxy-mode nftables --hostname-override host --conntrack-max-per-core 0";
    let mut command = Command::new(kube_proxy);
    command.args(flags.split(' ')).args(["--kubeconfig", &plane.kubeconfig()]);
    let _kube_proxy = Process::start(&mut command, files.path("kube-proxy.log"));
    let _stand_in = StandIn::start(plane.kube());
    let _controllers = (lab.start("controller").await, lab.start("tenant-controller").await);

    let mut endpoints = Vec::new();
    for (name, service_type, reason) in
        [("prod", "LoadBalancer", "Available"), ("other", "NodePort", "NodeAddressUnstable")]
    {
        let mut object = kubevirt_cluster(lab.ns, name);
        object["spec"]["controlPlaneServiceTemplate"]["spec"]["type"] = service_type.into();
        let object = lab.management.owned(object, "RKE2ControlPlane").await;
        endpoints.push((published(&lab.cause(&object, reason).await), object));
    }
    for (cluster, role, subnet) in
        [("prod", "control-plane", 3), ("other", "control-plane", 4), ("prod", "worker", 5)]
    {
        let labels =
            json!({"cluster.x-k8s.io/cluster-name": cluster, "cluster.x-k8s.io/role": role});
        lab.infra
            .vm_pod(lab.ns, &format!("vm-{subnet}"), labels, &format!("10.200.{subnet}.2"), true)
            .await;
    }
    let (endpoint, object) = &endpoints[0];
    let node_port =
        lab.infra.get(&lab.service("prod-lb")).await["spec"]["ports"][0]["nodePort"].take();
    client.reaches(endpoint, "prod:6443").await;
    client.reaches(&endpoint.replace(":6443", ":9345"), "prod:9345").await;
    client.reaches(&format!("10.200.1.1:{node_port}"), "prod:6443").await;
    client.reaches(&endpoints[1].0, "other:6443").await;

    stranger.reaches(endpoint, "prod:6443").await;
    lab.management
        .annotate(object, json!({"infralb.io/source-ranges": "10.200.1.0/24", SERVICES: "true"}))
        .await;
    until("the stranger is shut out", async || stranger.ask(endpoint).is_err()).await;
    client.reaches(endpoint, "prod:6443").await;

    crds::install(&lab.infra, &[crds::vmi()]).await;
    lab.infra.create(vmi(lab.ns, "prod", "vm-5", "10.200.5.2")).await;
    lab.infra.create(vmi(lab.ns, "other", "vm-4", "10.200.4.2")).await;
    let tenant = Tenant::start().await;
    tenant.join(&lab, "prod").await;
    tenant.node("vm-5", "kubevirt://vm-5").await;
    for policy in ["Cluster", "Local"] {
        tenant.ready_pods("web", &["vm-4", "vm-5"]).await;
        tenant.service("web", json!({"externalTrafficPolicy": policy, "ports": [{"port": 80, "nodePort": 30836}]})).await;
        let address = format!("{}:80", shown_ip(&tenant.cause("web", "Available").await));
        client.reaches(&address, "worker:30836").await;
        tenant.kube.delete(&at("web")).await;
        tenant.kube.vanishes(&at("web")).await;
        // The next Service gets the same address, and must not answer by this one's rules.
        until("kube-proxy has dropped it", async || client.ask(&address).is_err()).await;
    }
    a_drain_loses_no_request(&lab, &tenant, &client).await;
}

/// The only pod is terminating for a while before its successor, on another VM, is ready.
async fn a_drain_loses_no_request(lab: &Lab, tenant: &Tenant, client: &Net) {
    let successor = Net::machine(6);
    successor.answer("successor", &[30836]);
    lab.infra.create(vmi(lab.ns, "prod", "vm-6", "10.200.6.2")).await;
    tenant.ready_pods("web", &["vm-5"]).await;
    let spec =
        json!({"externalTrafficPolicy": "Local", "ports": [{"port": 80, "nodePort": 30836}]});
    tenant.service("web", spec).await;
    let address = format!("{}:80", shown_ip(&tenant.cause("web", "Available").await));
    client.reaches(&address, "worker:30836").await;

    let answers = Arc::new(Mutex::new(Vec::new()));
    let (asker, log) = (client.clone(), Arc::downgrade(&answers));
    std::thread::spawn(move || {
        while let Some(log) = log.upgrade() {
            let answer = asker.ask(&address);
            log.lock().push(answer);
            std::thread::sleep(Duration::from_millis(5));
        }
    });
    tenant.pods("web", &[], &["vm-5"]).await;
    // This comes two seconds after the slice has changed, and kube-proxy follows it within one.
    tenant.cause("web", "NoBackends").await;
    let seen = answers.lock().len();
    until("more requests are made", async || answers.lock().len() > seen + 50).await;
    tenant.pods("web", &["vm-6"], &["vm-5"]).await;
    let is_successor = |answer: &Result<String, String>| answer.as_deref() == Ok("successor:30836");
    until("the successor gets all requests", async || {
        answers.lock().iter().rev().take(50).all(is_successor)
    })
    .await;
    let lost: Vec<_> = answers.lock().iter().filter_map(|answer| answer.clone().err()).collect();
    assert_eq!(lost, [""; 0]);
}
