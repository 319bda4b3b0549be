//! LoadBalancer Services inside tenant clusters.

mod admission;
mod fields;
mod identity;
mod kube_vip;
mod leaving;
mod nodes;
mod places;
mod remade;
mod rivals;
mod traffic;

use serde_json::{Value, json};
use testbed::{
    Link, Proxy, documents,
    fixtures::{rule, secret_data, text},
    path,
};

use crate::support::{lab::*, tenancy::*};

#[tokio::test]
async fn an_ingress_gets_its_load_balancer() {
    let (lab, tenant, _controller) = served("ingress", "").await;
    tenant.kube.namespace("edge").await;
    let created =
        tenant.kube.create(documents(include_str!("../cases/tenant-ingress.yaml")).remove(0)).await;
    let (theirs, ours) = (path("services", "edge", "ingress"), lab.service(&infra_name(&created)));
    let spec = lab.infra.appears(&ours).await["spec"].take();
    let ports =
        [0, 1].map(|index| [&spec["ports"][index]["port"], &spec["ports"][index]["targetPort"]]);
    assert_eq!(
        (json!(ports), &spec["loadBalancerSourceRanges"]),
        (json!([[80, 30836], [443, 30387]]), &json!(["192.0.2.0/24"]))
    );
    assert_eq!(
        spec["selector"],
        json!({"cluster.x-k8s.io/cluster-name": "prod", "cluster.x-k8s.io/role": "worker"})
    );

    let causes = [
        ("SyncLoadBalancerFailed", "could not find network"),
        ("UnAvailableLoadBalancer", "no available nodes"),
    ];
    for (reason, words) in causes {
        lab.infra.report(&ours, "Warning", reason, words).await;
        tenant.kube.event("edge", "ingress", words).await;
    }
    assert_says(
        text(shown(&tenant.kube.get(&theirs).await), "/message"),
        &causes.map(|(_, words)| words),
    );
    for ip in ["192.0.2.70", "192.0.2.71"] {
        lab.infra.assign(&ours, json!([{"ip": ip}])).await;
        tenant
            .kube
            .until(&theirs, |service| {
                shown_ip(service) == ip && shown(service)["reason"] == "Available"
            })
            .await;
    }

    let ports = json!([{"name": "dns", "port": 53, "protocol": "UDP"}, {"name": "m3ua", "port": 2905, "protocol": "SCTP"}]);
    let edit = json!({"ports": ports, "sessionAffinity": "ClientIP", "ipFamilyPolicy": "RequireDualStack", "loadBalancerSourceRanges": null});
    tenant.kube.patch(&theirs, json!({"spec": edit})).await;
    let edited =
        lab.infra.until(&ours, |service| service["spec"]["sessionAffinity"] == "ClientIP").await;
    let fields = [
        "/ports/0/protocol",
        "/ports/1/protocol",
        "/ports/2",
        "/ipFamilies",
        "/loadBalancerSourceRanges",
    ];
    assert_eq!(
        json!(fields.map(|field| edited["spec"].pointer(field))),
        json!(["UDP", "SCTP", null, ["IPv4", "IPv6"], null])
    );

    tenant.kube.delete(&theirs).await;
    tenant.kube.vanishes(&theirs).await;
    assert!(lab.infra.get(&ours).await.is_null());
}

#[tokio::test]
async fn a_tenant_gets_only_what_is_allowed() {
    let flags = "--class example.net/vm --pass-annotation example.net/* --max-services 2";
    let (lab, tenant, _controller) = served("untrusted", flags).await;
    let other_class =
        tenant.service("other-class", json!({"loadBalancerClass": "example.net/other"})).await;
    tenant.service("no-node-port", json!({"allocateLoadBalancerNodePorts": false})).await;
    tenant.kube.event("default", "no-node-port", "Unsupported: Port 80 has no node port").await;

    let greedy =
        lab.service(&tenant.service("greedy", json!({"externalIPs": ["192.0.2.8"]})).await);
    lab.infra.assign(&greedy, json!([{"ip": "198.51.100.1"}])).await;
    tenant.cause("greedy", "Available").await;
    tenant.kube.patch(&at("greedy"), json!({"spec": {"loadBalancerIP": "192.0.2.7"}})).await;
    tenant
        .kube
        .annotate(
            &at("greedy"),
            json!({"example.net/tier": "a", "metallb.io/address-pool": "gold"}),
        )
        .await;
    assert_says(
        &tenant.kube.event("default", "greedy", "metallb.io/address-pool").await,
        &["HeldBack", "loadBalancerIP", "externalIPs"],
    );
    let made = lab.infra.get(&greedy).await.to_string();
    assert!(
        made.contains("example.net/tier") && !made.contains("gold") && !made.contains("192.0.2."),
        "{made}"
    );

    lab.infra
        .report(
            &greedy,
            "Warning",
            "AllocationFailed",
            "192.0.2.9 is also in use by untrusted/bank-lb",
        )
        .await;
    let told = tenant.kube.event("default", "greedy", "also in use").await;
    assert!(
        !told.contains("bank") && !told.contains("192.0.2.9") && !told.contains("untrusted"),
        "{told}"
    );

    // The first is still pending, and holds up nothing.
    let classed = tenant.service("classed", json!({"loadBalancerClass": "example.net/vm"})).await;
    lab.infra.assign(&lab.service(&classed), json!([{"hostname": "lb.example.net"}])).await;
    assert_eq!(
        tenant.cause("classed", "Available").await["status"]["loadBalancer"]["ingress"],
        json!([{"hostname": "lb.example.net"}])
    );
    let third = lab.service(&tenant.service("third", json!({})).await);
    tenant.cause("third", "TooManyServices").await;
    tenant.kube.delete(&at("greedy")).await;
    lab.infra.appears(&third).await;
    assert!(lab.infra.get(&lab.service(&other_class)).await.is_null());

    lab.management.delete(&path("secrets", lab.ns, "infra")).await;
    assert!(
        !tenant.cause("third", "SecretNotFound").await["status"].to_string().contains("untrusted")
    );
    lab.management.event(lab.ns, "prod", "Secret untrusted/infra").await;
}

#[tokio::test]
async fn local_policy_follows_the_ready_pods() {
    let (lab, tenant, _controller) = served("local", "").await;
    for (cluster, name, ip) in [
        ("prod", "vm-1", "10.244.1.1"),
        ("prod", "vm-2", "10.244.1.2"),
        ("prod", "unready", "10.244.1.3"),
        ("bank", "bank-vm", "10.244.1.4"),
    ] {
        lab.infra.create(vmi(lab.ns, cluster, name, ip)).await;
    }
    let ours = lab.service(&tenant.service("web", json!({"externalTrafficPolicy": "Local"})).await);
    lab.infra.assign(&ours, json!([{"ip": "192.0.2.72"}])).await;
    tenant.cause("web", "NoBackends").await;
    // A tenant names its nodes as it likes, and must not get another's VM that way.
    tenant.ready_pods("web", &["vm-1", "bank-vm"]).await;
    backends(&lab, &["10.244.1.1"]).await;
    tenant.ready_pods("web", &["vm-1", "vm-2"]).await;
    backends(&lab, &["10.244.1.1", "10.244.1.2"]).await;
    lab.infra.delete(&path("virtualmachineinstances", lab.ns, "vm-1")).await;
    backends(&lab, &["10.244.1.2"]).await;
    lab.infra.create(vmi(lab.ns, "prod", "vm-1", "10.244.1.5")).await;
    backends(&lab, &["10.244.1.2", "10.244.1.5"]).await;

    tenant.kube.patch(&at("web"), json!({"spec": {"externalTrafficPolicy": "Cluster"}})).await;
    lab.infra
        .until(&ours, |service| service["spec"]["selector"]["cluster.x-k8s.io/role"] == "worker")
        .await;
    backends(&lab, &[WORKER_IP]).await;

    let storage =
        json!({"name": "lan", "ipAddress": "fe80::1", "ipAddresses": ["fe80::1", "172.16.0.2"]});
    let status = format!("{}/status", path("virtualmachineinstances", lab.ns, "vm-2"));
    lab.infra.patch(&status, json!({"status": {"interfaces": [{"name": "default", "ipAddress": "10.244.1.2"}, storage]}})).await;
    lab.management
        .annotate(
            &path("kubevirtclusters", lab.ns, "prod"),
            json!({"infralb.io/backend-interface": "lan"}),
        )
        .await;
    backends(&lab, &["172.16.0.2"]).await;
}

#[tokio::test]
async fn no_load_balancer_leaks() {
    let (lab, mut tenant, mut controller) = served("leaks", "").await;
    let mut ours = Vec::new();
    for name in ["retyped", "remade", "forced", "deleted", "last"] {
        ours.push(lab.service(&tenant.service(name, json!({})).await));
        lab.infra.assign(ours.last().unwrap(), json!([{"ip": "192.0.2.73"}])).await;
        tenant.cause(name, "Available").await;
    }
    tenant.kube.patch(&at("retyped"), json!({"spec": {"type": "ClusterIP"}})).await;
    let retyped = tenant
        .kube
        .until(&at("retyped"), |service| service["metadata"]["finalizers"].is_null())
        .await;
    assert_eq!(
        (retyped["status"].clone(), lab.infra.get(&ours[0]).await),
        (json!({"loadBalancer": {}}), Value::Null)
    );

    controller.process.kill();
    for name in ["remade", "forced"] {
        tenant.kube.patch(&at(name), json!({"metadata": {"finalizers": null}})).await;
        tenant.kube.delete(&at(name)).await;
    }
    tenant.kube.delete(&at("deleted")).await;
    let remade = lab.service(&tenant.service("remade", json!({})).await);
    controller.restart().await;
    for gone in &ours[1..4] {
        lab.infra.vanishes(gone).await;
    }
    lab.infra.appears(&remade).await;
    tenant.kube.vanishes(&at("deleted")).await;

    // Soon after a create, a repeat of it may still be under way.
    lab.delete_and_straggle(&remade, tenant.kube.delete(&at("remade"))).await;
    lab.infra.vanishes(&remade).await;

    lab.infra.appears(&lab.service(&tenant.service("latest", json!({})).await)).await;
    controller.process.kill();
    tenant.plane.crash();
    let object = path("kubevirtclusters", lab.ns, "prod");
    lab.management.delete(&path("clusters", lab.ns, "prod")).await;
    lab.management.delete(&object).await;
    lab.delete_and_straggle(&ours[4], controller.restart()).await;
    lab.management.vanishes(&object).await;
    assert_eq!(lab.infra.list(&lab.service("")).await, [Value::Null; 0]);
}

#[tokio::test]
async fn a_tenant_costs_one_connection() {
    let (lab, tenant, mut controller) = served("one-connection", "").await;
    controller.process.kill();
    let proxy = Proxy::start(tenant.plane.port).await;
    let data = secret_data(&[("value", &tenant.plane.admin_config_via(proxy.port))]);
    lab.management.patch(&path("secrets", lab.ns, "prod-kubeconfig"), json!({"data": data})).await;
    let mut made = Vec::new();
    for index in 0..8 {
        made.push(lab.service(&tenant.service(&format!("web-{index}"), json!({})).await));
    }

    controller.restart().await;
    for service in made {
        lab.infra.appears(&service).await;
    }
    assert_eq!(proxy.connections(), 1);
}

#[tokio::test]
async fn an_unlistable_tenant_stops_no_other() {
    let (lab, tenant, mut controller) = served("list-refused", "").await;
    let ours = lab.service(&tenant.service("web", json!({})).await);
    let before = lab.infra.appears(&ours).await;
    controller.process.kill();

    tenant.kube.account("default", "blind").await;
    tenant.kube.grant(("default", "blind"), "", &[rule("list watch", "nodes")]).await;
    let data = secret_data(&[("value", &tenant.plane.account_config("default", "blind").await)]);
    lab.management.patch(&path("secrets", lab.ns, "prod-kubeconfig"), json!({"data": data})).await;
    let stalled = Proxy::start(tenant.plane.port).await;
    stalled.set(Link::Stalled);
    let unsafe_config =
        tenant.plane.config(tenant.plane.port, &json!({"tokenFile": "token"}), "default");
    let dead =
        (0..20).map(|index| (format!("dead-{index}"), tenant.plane.admin_config_via(stalled.port)));
    for (name, config) in dead.chain([("unsafe".into(), unsafe_config)]) {
        lab.management.secret(lab.ns, &format!("{name}-kubeconfig"), &[("value", &config)]).await;
        cluster(&lab, &name).await;
    }
    let healthy = Tenant::start().await;
    healthy.join(&lab, "healthy").await;
    cluster(&lab, "healthy").await;

    controller.restart().await;
    lab.infra.appears(&lab.service(&healthy.service("web", json!({})).await)).await;
    assert_eq!(
        lab.management.events(lab.ns, "dead-0").await,
        [""; 0],
        "it waited for a dead tenant"
    );
    assert_says(
        &lab.management.event(lab.ns, "prod", "TenantUnreachable").await,
        &["cannot list resource \"services\""],
    );
    lab.management.event(lab.ns, "unsafe", "KubeconfigUnsafe").await;
    lab.management.event(lab.ns, "dead-0", "TenantUnreachable").await;
    assert_eq!(lab.infra.get(&ours).await, before);
}

#[tokio::test]
async fn kccms_services_are_taken_over() {
    let (lab, tenant, mut controller) = served("kccm", "").await;
    controller.process.kill();
    let mut before = Vec::new();
    for (name, cluster) in [("web", "prod"), ("alien", "bank")] {
        let ports = json!([{"port": 80, "nodePort": 30080 + before.len()}]);
        let ours = tenant
            .service(name, json!({"ports": ports, "loadBalancerSourceRanges": ["192.0.2.0/24"]}))
            .await;
        tenant.kube.patch(&at(name), json!({"metadata": {"finalizers": [UPSTREAM]}})).await;
        let mut made = upstreams(&lab, &ours, name);
        made["metadata"]["labels"]["cluster.x-k8s.io/cluster-name"] = cluster.into();
        before.push(lab.infra.create(made).await);
    }
    controller.restart().await;
    let web = tenant.cause("web", "Available").await;
    assert_eq!(
        (shown_ip(&web), &web["metadata"]["finalizers"]),
        ("192.0.2.74", &json!(["infralb.io/load-balancer"]))
    );
    let after = lab.infra.get(&lab.service(&infra_name(&web))).await;
    for kept in ["/metadata/uid", "/spec/ports", "/status"] {
        assert_eq!(after.pointer(kept), before[0].pointer(kept));
    }
    assert_eq!(after["spec"]["loadBalancerSourceRanges"], json!(["192.0.2.0/24"]));

    let alien = lab.service(&infra_name(&tenant.cause("alien", "NameTaken").await));
    tenant.kube.delete(&at("alien")).await;
    tenant.kube.vanishes(&at("alien")).await;
    assert_eq!(lab.infra.get(&alien).await, before[1]);
}
