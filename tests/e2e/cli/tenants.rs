//! `status` accounts for all that tenants have asked for, and `check` previews their take-over.

use testbed::eventually;

use super::*;
use crate::support::tenancy::{self, *};

/// Waits until `status` has all of `words`, with single spaces between its cells, and returns its exit code.
async fn says(lab: &Lab, words: &[&str]) -> i32 {
    eventually(async || {
        let (code, output, error) = run(local(lab, "status")).await;
        let text = (output + &error).split_whitespace().collect::<Vec<_>>().join(" ");
        words.iter().all(|words| text.contains(words)).then_some(code).ok_or(text)
    })
    .await
}

#[tokio::test]
async fn a_missing_tenant_controller_shows() {
    let (lab, tenant) = (Lab::new("nobody-serves").await, Tenant::start().await);
    let object = capk_cluster(&lab, "prod", "192.0.2.10").await;
    start_vm(&lab, "prod").await;
    tenant.join(&lab, "prod").await;
    lab.management.annotate(&object, json!({SERVICES: "true"})).await;
    let words = [
        "tenant Services infralb Blocked",
        "NO_TENANT_CONTROLLER",
        "tenantController.enabled=true",
    ];
    assert_eq!(says(&lab, &words).await, 4);

    let mut controller = lab.start("tenant-controller").await;
    assert_eq!(says(&lab, &["Nothing needs attention"]).await, 0);
    controller.process.kill();
    for name in ["infralb-tenant-controller", "infralb-controller"] {
        let metadata = json!({"name": format!("{name}.{}", lab.ns), "namespace": lab.ns});
        let spec = json!({"renewTime": "2026-01-01T00:00:00.000000Z"});
        lab.management.create(json!({"kind": "Lease", "metadata": metadata, "spec": spec})).await;
    }
    assert_eq!(says(&lab, &words).await, 4);
}

#[tokio::test]
async fn each_tenant_service_has_a_row() {
    let (lab, mut tenant, mut controller) = served("each-row", "").await;
    tenant.service("portless", json!({"allocateLoadBalancerNodePorts": false})).await;
    tenant.service("pinned", json!({"loadBalancerIP": "192.0.2.9"})).await;
    tenant.service("own", json!({"loadBalancerClass": "example.net/own"})).await;
    let mut made = Vec::new();
    for name in ["web", "lost", "left"] {
        made.push(lab.service(&tenant.service(name, json!({})).await));
        lab.infra.assign(made.last().unwrap(), json!([{"ip": "192.0.2.20"}])).await;
        tenant.cause(name, "Available").await;
    }
    tenant.cause("portless", "Unsupported").await;
    tenant.cause("pinned", "HeldBack").await;
    controller.process.kill();
    lab.infra.delete(&made[1]).await;
    tenant.kube.patch(&at("left"), json!({"metadata": {"finalizers": null}})).await;
    tenant.kube.delete(&at("left")).await;
    tenant.service("late", json!({})).await;
    let rows = [
        "default/portless infralb Broken",
        "UNSUPPORTED: Port 80 has no node port",
        "HELD_BACK: No load balancer is made",
        "default/own none Unchecked",
        "default/web infralb Serving",
        "default/lost in each-row/prod SERVICE_NOT_FOUND",
        "default/left in each-row/prod LEFT_OVER",
        "default/late infralb Starting",
    ];
    assert_eq!(says(&lab, &rows).await, 4);

    tenant.plane.crash();
    says(
        &lab,
        &["tenant Services infralb Unknown", "TENANT_UNREACHABLE", "default/web infralb Serving"],
    )
    .await;
}

#[tokio::test]
async fn an_unsearched_secret_is_named() {
    let lab = Lab::new("unnamed").await;
    let words = ["Not checked: Orphans", "unnamed/infra. Give --secret", "All that was checked"];
    assert_eq!(says(&lab, &words).await, 0);
    assert_says(&run(local(&lab, "status --secret infra")).await.1, &["Nothing needs attention"]);
}

#[tokio::test]
async fn stale_endpoint_slices_are_reported() {
    let mut lab = Lab::new("unfollowed").await;
    lab.infra.namespace(lab.ns).await;
    lab.infra.create(tenancy::vmi(lab.ns, "prod", "vm", "10.244.0.5")).await;
    lab.ensure("web", |spec| {
        spec.selector = [("cluster.x-k8s.io/cluster-name".into(), "prod".into())].into();
        spec.vm_backends = Some(infralb::v1::VmBackends { all: true, ..Default::default() });
    })
    .await;
    lab.infra.assign(&lab.service("web"), json!([{"ip": "192.0.2.20"}])).await;
    lab.server.process.kill();
    let explain = "explain web --secret infra --owner test/owner";
    assert_says(&run(local(&lab, explain)).await.1, &["✓ backends"]);

    let moved = json!({"status": {"interfaces": [{"name": "default", "ipAddress": "10.244.0.6"}]}});
    lab.infra
        .patch(&format!("{}/status", path("virtualmachineinstances", lab.ns, "vm")), moved)
        .await;
    let (code, output, _) = run(local(&lab, explain)).await;
    assert!(code == 4 && output.contains("BACKENDS_STALE"), "{output}");
}

#[tokio::test]
async fn check_previews_a_take_over() {
    let (lab, tenant) = (Lab::new("preview").await, Tenant::start().await);
    let object = capk_cluster(&lab, "prod", "192.0.2.10").await;
    tenant.join(&lab, "prod").await;
    let pool = json!({"metallb.io/address-pool": "gold"});
    for (name, spec, annotations) in [
        ("ranged", json!({"loadBalancerSourceRanges": ["10.0.0.0/8"]}), json!({})),
        ("pooled", json!({}), pool.clone()),
        ("portless", json!({"allocateLoadBalancerNodePorts": false}), json!({})),
    ] {
        lab.infra.create(upstreams(&lab, &tenant.service(name, spec).await, name)).await;
        let metadata = json!({"finalizers": [UPSTREAM], "annotations": annotations});
        tenant.kube.patch(&at(name), json!({"metadata": metadata})).await;
    }
    tenant.service("pending", json!({})).await;
    tenant.kube.annotate(&at("pending"), pool).await;
    let before = lab.infra.list(&lab.service("")).await;
    let check = async |flags: &str| {
        let (code, output, error) = run(local(&lab, &format!("check {flags}"))).await;
        (code, (output + &error).split_whitespace().collect::<Vec<_>>().join(" "))
    };

    let (code, preview) = check("").await;
    assert_says(
        &preview,
        &[
            "prod default/ranged TakeOver",
            "SOURCE_RANGES: Its source ranges would begin to apply, so only 10.0.0.0/8",
            "default/pooled HELD_BACK: The load balancer is made without the annotations metallb.io/address-pool",
            "default/portless Refused UNSUPPORTED",
        ],
    );
    assert!(code == 0 && !preview.contains("default/pending"), "{preview}");

    lab.management.annotate(&object, json!({SERVICES: "true"})).await;
    let (code, asked) = check("").await;
    assert_says(&asked, &["default/pending Refused HELD_BACK"]);
    assert_eq!(code, 4);
    assert_says(&check("--pass-annotation metallb.io/*").await.1, &["default/pending Create"]);
    assert_eq!(lab.infra.list(&lab.service("")).await, before);
}
