//! Nothing is lost between a tenant's Service and its load balancer.

use serde_json::{Value, json};
use testbed::{ControlPlane, Setup, documents, fixtures::rule};

use crate::support::{lab::*, tenancy::*};

#[tokio::test]
async fn the_usual_charts_get_no_warning() {
    let (lab, tenant, controller) = served("charts", "").await;
    lab.infra.create(vmi(lab.ns, "prod", "worker", "10.244.4.1")).await;
    let charts = documents(include_str!("../../cases/tenant-charts.yaml"));
    let count = charts.len() as u64;
    for (index, chart) in charts.into_iter().enumerate() {
        let name = chart["metadata"]["name"].as_str().unwrap().to_owned();
        tenant.ready_pods(&name, &["worker"]).await;
        let theirs = tenant.kube.create(chart).await;
        let ours = lab.service(&infra_name(&theirs));
        let ip = format!("192.0.2.{index}");
        lab.infra.assign(&ours, json!([{"ip": ip}])).await;
        assert_eq!(shown_ip(&tenant.cause(&name, "Available").await), ip);

        let crossing = |service: &Value, target: &str| {
            let spec = &service["spec"];
            let ports = spec["ports"].as_array().unwrap().iter();
            let ports = ports.map(|port| {
                json!(["name", "port", "protocol", "appProtocol", target].map(|key| &port[key]))
            });
            let fields = [
                "externalTrafficPolicy",
                "ipFamilies",
                "ipFamilyPolicy",
                "sessionAffinityConfig",
                "loadBalancerSourceRanges",
            ];
            json!([ports.collect::<Vec<_>>(), fields.map(|key| &spec[key])])
        };
        assert_eq!(
            crossing(&lab.infra.get(&ours).await, "targetPort"),
            crossing(&theirs, "nodePort"),
            "{name}"
        );
    }
    counts(&controller, "Available", count).await;
    assert_eq!(tenant.warnings().await, [""; 0]);
}

#[tokio::test]
async fn every_port_reaches_the_infra_cluster() {
    let (lab, tenant, _controller) = served("many-ports", "").await;
    let ports = (10_000..10_150)
        .map(|port| json!({"name": format!("rtp-{port}"), "port": port, "protocol": "UDP"}));
    let ours =
        lab.service(&tenant.service("rtp", json!({"ports": ports.collect::<Value>()})).await);
    let ports = json!([{"port": 10_000, "protocol": "UDP", "error": "example.net/Busy"}]);
    for mode in ["Proxy", "VIP"] {
        let ingress = json!([{"ip": "192.0.2.20", "hostname": "lb.example.net", "ipMode": mode, "ports": ports}]);
        lab.infra.assign(&ours, ingress.clone()).await;
        tenant
            .kube
            .until(&at("rtp"), |service| service["status"]["loadBalancer"]["ingress"] == ingress)
            .await;
    }
    assert_eq!(lab.infra.get(&ours).await["spec"]["ports"].as_array().unwrap().len(), 150);
}

#[tokio::test]
async fn prefer_dual_stack_takes_one_family() {
    let flags = vec!["--service-cluster-ip-range=10.96.0.0/16".into()];
    let (infra, tenant) =
        tokio::join!(ControlPlane::start(Setup { flags, ..Setup::default() }), Tenant::start());
    let lab = Lab::on(&MANAGEMENT, &infra, "lone-family", "").await;
    let _controller = tenant.serve(&lab, "").await;
    for (name, families) in [("traefik", ["IPv4", "IPv6"]), ("six-first", ["IPv6", "IPv4"])] {
        let spec = json!({"ipFamilyPolicy": "PreferDualStack", "ipFamilies": families});
        let ours = lab.service(&tenant.service(name, spec).await);
        assert_eq!(lab.infra.appears(&ours).await["spec"]["ipFamilies"], json!(["IPv4"]));
        lab.infra.assign(&ours, json!([{"ip": "192.0.2.21"}])).await;
        tenant.kube.until(&at(name), |service| shown_ip(service) == "192.0.2.21").await;
    }
    tenant.service("both", json!({"ipFamilyPolicy": "RequireDualStack"})).await;
    tenant.kube.event("default", "both", "not configured").await;
}

#[tokio::test]
async fn narrow_credentials_still_serve() {
    let (tenant, lab) = (Tenant::start().await, Lab::new("unlistable").await);
    lab.use_account(lab.ns, &[rule("get list watch create patch delete", "services")]).await;
    let _controller = tenant.serve(&lab, "").await;
    tenant.node("down", "kubevirt://down").await;
    tenant.set_ready("down", "Unknown").await;
    let ours = lab.service(&tenant.service("web", json!({})).await);
    tenant.cause("web", "CannotInspect").await;
    lab.management.event(lab.ns, "prod", "system:serviceaccount:unlistable:limited").await;

    lab.infra.assign(&ours, json!([{"ip": "192.0.2.22"}])).await;
    tenant.cause("web", "Available").await;
    assert!(lab.infra.get(&ours).await["spec"]["selector"].is_object());
    let warnings = tenant.warnings().await;
    assert_eq!(warnings.len(), 1, "{warnings:?}");
    assert!(
        !warnings[0].contains("unlistable") && !warnings[0].contains("limited"),
        "{warnings:?}"
    );
}

#[tokio::test]
async fn a_take_over_says_what_it_keeps() {
    let (lab, tenant, mut controller) = served("kccm-fields", "").await;
    controller.process.kill();
    let name = tenant.service("web", json!({"externalIPs": ["192.0.2.24"]})).await;
    let pool = json!({"metallb.io/address-pool": "gold"});
    tenant.kube.annotate(&at("web"), pool.clone()).await;
    tenant.kube.annotate(&at("web"), json!({"metallb.io/allow-shared-ip": "later"})).await;
    let mut upstreams = upstreams(&lab, &name, "web");
    upstreams["metadata"]["annotations"] = pool;
    upstreams["spec"]["externalIPs"] = json!(["192.0.2.24"]);
    lab.infra.create(upstreams).await;
    controller.restart().await;

    let words = [
        "made without the annotations metallb.io/allow-shared-ip,",
        "keeps the annotations metallb.io/address-pool and externalIPs from before",
    ];
    assert_says(&tenant.kube.event("default", "web", "HeldBack").await, &words);
    let after = lab.infra.get(&lab.service(&name)).await;
    assert_eq!(after["spec"]["externalIPs"], json!(["192.0.2.24"]));
    assert_eq!(after["metadata"]["annotations"]["metallb.io/address-pool"], "gold");
}
