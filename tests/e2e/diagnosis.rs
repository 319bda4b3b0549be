//! Each finding. Those of deletion and of a lost address are in `server` and `lifecycle`.

use infralb::v1::{ServiceType, State};
use serde_json::json;
use testbed::{
    ControlPlane, Setup, eventually,
    fixtures::{kubevirt_cluster, rule, text},
    path,
};

use crate::lab::*;

#[tokio::test]
async fn each_implementations_event_gives_its_cause_and_remedy() {
    let lab = Lab::new("providers").await;
    let hetzner = "Error syncing load balancer: neither load-balancer.hetzner.cloud/location nor load-balancer.hetzner.cloud/network-zone set";
    let cases = [
        (
            "AllocationFailed",
            "Failed to allocate IP: no available IPs",
            "ADDRESS_POOL_EXHAUSTED",
            "IPAddressPool",
        ),
        (
            "AllocationFailed",
            "Failed to allocate IP: unknown pool \"gold\"",
            "PROVIDER_ERROR",
            "metallb.io/address-pool",
        ),
        (
            "SyncLoadBalancerFailed",
            hetzner,
            "PROVIDER_ERROR",
            "Add the annotation load-balancer.hetzner.cloud/location",
        ),
        ("SyncLoadBalancerFailed", "could not find network", "PROVIDER_ERROR", "CloudStack"),
        (
            "SyncLoadBalancerFailed",
            "no addresses available in [vms] range",
            "ADDRESS_POOL_EXHAUSTED",
            "kubevip",
        ),
        (
            "UnAvailableLoadBalancer",
            "There are no available nodes for LoadBalancer",
            "NO_NODES",
            "Ready",
        ),
        (
            "FailedBuildModel",
            "unable to resolve at least one subnet",
            "PROVIDER_ERROR",
            "kubernetes.io/role/elb",
        ),
        ("FailedDeployModel", "AccessDenied", "PROVIDER_ERROR", "IAM"),
        ("NeverHeardOf", "the moon is in the wrong phase", "PROVIDER_ERROR", "log"),
    ];
    for (index, (event, message, reason, remedy)) in cases.into_iter().enumerate() {
        let name = format!("lb-{index}");
        lab.ensure(&name, |_| ()).await;
        let mut watch = lab.watch(&name).await;
        watch.finding("NO_PROVIDER_RESPONSE", &name).await;
        lab.infra.report(&lab.service(&name), "Warning", event, message).await;
        let finding = watch.finding(reason, message).await;
        assert_says(
            &format!("{} {}", finding.message, finding.remedy),
            &[&format!("Service providers/{name}"), event, remedy],
        );
    }
}

#[tokio::test]
async fn ciliums_conditions_count_until_they_turn_true() {
    let lab = Lab::new("cilium").await;
    lab.ensure("lb", |_| ()).await;
    let mut watch = lab.watch("lb").await;
    for (kind, status, cilium, reason) in [
        ("cilium.io/IPAMRequestSatisfied", "False", "out_of_ips", "ADDRESS_POOL_EXHAUSTED"),
        ("io.cilium/lb-ipam-request-satisfied", "False", "no_pool", "PROVIDER_ERROR"),
        ("cilium.io/IPAMRequestSatisfied", "True", "satisfied", "NO_PROVIDER_RESPONSE"),
    ] {
        let condition = json!({"type": kind, "status": status, "reason": cilium, "message": "in Cilium's words", "lastTransitionTime": "2026-01-01T00:00:00Z"});
        lab.infra
            .patch(
                &format!("{}/status", lab.service("lb")),
                json!({"status": {"conditions": [condition]}}),
            )
            .await;
        watch.finding(reason, if status == "False" { "in Cilium's words" } else { "" }).await;
    }
}

#[tokio::test]
async fn a_cause_passes_and_an_earlier_services_events_do_not_count() {
    let lab = Lab::new("passing").await;
    let service = lab.service("lb");
    lab.ensure("lb", |_| ()).await;
    let mut watch = lab.watch("lb").await;
    lab.infra.report(&service, "Normal", "EnsuringLoadBalancer", "").await;
    watch.finding("PROVIDER_WORKING", "EnsuringLoadBalancer").await;
    let leaky = format!(
        "Get https://cloud.test/api?apiKey=HUSH&signature=HUSH: \u{1b}[2Jtoken=HUSH {}",
        "x".repeat(5_000)
    );
    lab.infra.report(&service, "Warning", "SyncLoadBalancerFailed", &leaky).await;
    let message = watch.finding("PROVIDER_ERROR", "cloud.test").await.message;
    assert!(
        !message.contains("HUSH") && !message.contains('\u{1b}') && message.len() < 1_200,
        "{message}"
    );
    lab.infra.assign(&service, json!([{"ip": "192.0.2.40"}])).await;
    assert_eq!(watch.until(|lb| lb.state() == State::Ready).await.findings, []);

    lab.delete("lb", |_| ()).await;
    assert_eq!(
        reasons(&lab.ensure("lb", |_| ()).await.load_balancer.unwrap().findings),
        ["NO_PROVIDER_RESPONSE"]
    );
}

#[tokio::test]
async fn a_new_cause_reaches_the_condition_and_the_events_without_a_flood() {
    let lab = Lab::new("flood").await;
    let _controller = lab.start("controller").await;
    let (object, service) = (
        lab.management.owned(kubevirt_cluster(lab.ns, "prod"), "KubeadmControlPlane").await,
        lab.service("prod-lb"),
    );
    for _ in 0..20 {
        lab.infra.report(&service, "Warning", "AllocationFailed", "no available IPs").await;
    }
    lab.cause(&object, "AddressPoolExhausted").await;
    for attempt in 0..40 {
        lab.infra
            .report(&service, "Warning", "AllocationFailed", &format!("request {attempt} failed"))
            .await;
    }
    lab.management
        .until(&object, |object| text(available(object), "/message").contains("request 39 failed"))
        .await;
    lab.infra.assign(&service, json!([{"ip": "192.0.2.41"}])).await;
    lab.management.event(lab.ns, "prod", "Available: ").await;
    let events = lab.management.events(lab.ns, "prod").await;
    assert!(
        events.iter().filter(|event| event.starts_with("AddressPoolExhausted")).count() == 1
            && events.len() <= 9,
        "{events:#?}"
    );
}

#[tokio::test]
async fn explain_follows_the_selector_to_the_vms() {
    let lab = Lab::new("backends").await;
    lab.ensure("lb", |spec| {
        (spec.r#type, spec.selector) =
            (ServiceType::ClusterIp.into(), [("vm".into(), "backends".into())].into());
    })
    .await;
    assert_eq!(lab.get("lb", false).await.unwrap().findings, []);
    assert_eq!(reasons(&lab.get("lb", true).await.unwrap().findings), ["NO_BACKENDS"]);

    lab.infra.namespace("backends-vms").await;
    lab.infra.vm_pod("backends-vms", "astray", json!({"vm": "backends"}), "10.244.0.2", true).await;
    let astray = lab.get("lb", true).await.unwrap().findings;
    assert_eq!(reasons(&astray), ["BACKENDS_IN_OTHER_NAMESPACE"]);
    assert_says(&astray[0].message, &["vm=backends", "backends-vms"]);

    lab.infra.vm_pod(lab.ns, "booting", json!({"vm": "backends"}), "10.244.0.3", false).await;
    let booting = lab.get("lb", true).await.unwrap().findings;
    assert_eq!(reasons(&booting), ["BACKENDS_NOT_READY"]);
    assert_says(&booting[0].message, &["booting"]);

    lab.infra.vm_pod(lab.ns, "up", json!({"vm": "backends"}), "10.244.0.4", true).await;
    eventually(async || {
        let balancer = lab.get("lb", true).await.unwrap();
        let counted =
            balancer.backends.is_some_and(|backends| (backends.ready, backends.total) == (1, 2));
        (counted && balancer.findings.is_empty())
            .then_some(())
            .ok_or_else(|| format!("{balancer:?}"))
    })
    .await;
}

#[tokio::test]
async fn a_missing_read_permission_is_a_finding_that_passes_once_it_is_granted() {
    let lab = Lab::new("blind").await;
    lab.use_account(lab.ns, &[rule("get list watch create", "services")]).await;
    let on_node = lab
        .ensure("on-node", |spec| spec.set_type(ServiceType::NodePort))
        .await
        .load_balancer
        .unwrap();
    assert_eq!(
        (on_node.state(), reasons(&on_node.findings)),
        (State::Pending, vec!["CANNOT_INSPECT"])
    );
    assert_says(&on_node.findings[0].remedy, &["`nodes`", "advertise-host"]);

    lab.ensure("lb", |_| ()).await;
    let findings = lab.get("lb", true).await.unwrap().findings;
    assert_eq!(reasons(&findings), ["CANNOT_INSPECT", "CANNOT_INSPECT"]);
    assert_says(&format!("{findings:?}"), &["`events`", "`endpointslices`"]);
    let mut watch = lab.watch("lb").await;
    lab.infra.grant((lab.ns, "limited"), lab.ns, &[rule("list watch", "events")]).await;
    watch.finding("NO_PROVIDER_RESPONSE", "").await;
}

#[tokio::test]
async fn a_node_port_keeps_to_one_ready_node() {
    let infra = ControlPlane::start(Setup::default()).await;
    let lab = Lab::on(&MANAGEMENT, &infra, "nodes", "").await;
    lab.ensure("lb", |spec| spec.set_type(ServiceType::NodePort)).await;
    let mut watch = lab.watch("lb").await;
    watch.finding("NO_NODES", "NodePort").await;
    lab.infra
        .node("b", &[("InternalIP", "10.0.0.2"), ("ExternalIP", "192.0.2.2"), ("Hostname", "b")])
        .await;
    watch.finding("NODE_ADDRESS_UNSTABLE", "192.0.2.2:").await;
    let published = lab.get("lb", false).await.unwrap().addresses.remove(0);
    lab.try_ensure("lb", |request| {
        (request.published_address, spec(request).r#type) =
            (Some(published), ServiceType::NodePort.into());
    })
    .await
    .unwrap();

    lab.infra.node("a", &[("ExternalIP", "192.0.2.1")]).await;
    assert_says(&endpoint(&watch.until(|lb| lb.addresses.len() == 4).await), &["192.0.2.2:"]);
    lab.infra
        .patch(
            &format!("{}/status", path("nodes", "", "b")),
            json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}}),
        )
        .await;
    watch.finding("ADDRESS_CHANGED", "It has 192.0.2.1:").await;

    let headless = json!({"kind": "Service", "metadata": {"name": "headless", "namespace": lab.ns}, "spec": {"clusterIP": "None", "ports": [{"port": 80}]}});
    lab.infra.create(headless).await;
    assert_eq!(reasons(&lab.get("headless", false).await.unwrap().findings), ["NO_ADDRESS"]);
}
