//! Each finding. Those of deletion and of a lost address are in `api::calls` and
//! `controller::lifecycle`.

mod serving;

use infralb::v1::{self, ServiceType, State};
use serde_json::json;
use testbed::{
    eventually,
    fixtures::{kubevirt_cluster, rule, text},
    path, until,
};

use crate::support::lab::*;

#[tokio::test]
async fn each_providers_event_has_a_remedy() {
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
            "a node without the label",
        ),
        (
            "FailedBuildModel",
            "unable to resolve at least one subnet",
            "PROVIDER_ERROR",
            "kubernetes.io/role/internal-elb",
        ),
        (
            "AllocationFailed",
            "Failed to allocate IP for \"vms/lb\": no available IPs",
            "ADDRESS_POOL_EXHAUSTED",
            "family, that its autoAssign is not false, and that its serviceAllocation",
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
async fn ciliums_false_conditions_count() {
    const SHARING: &str = "already_allocated_incompatible_service";
    let lab = Lab::new("cilium").await;
    lab.ensure("lb", |_| ()).await;
    let mut watch = lab.watch("lb").await;
    for (kind, status, cilium, reason) in [
        ("cilium.io/IPAMRequestSatisfied", "False", "out_of_ips", "ADDRESS_POOL_EXHAUSTED"),
        ("io.cilium/lb-ipam-request-satisfied", "False", "no_pool", "PROVIDER_ERROR"),
        ("cilium.io/IPAMRequestSatisfied", "False", SHARING, "PROVIDER_ERROR"),
        ("cilium.io/IPAMRequestSatisfied", "True", "satisfied", "NO_PROVIDER_RESPONSE"),
    ] {
        let condition = json!({"type": kind, "status": status, "reason": cilium, "message": "in Cilium's words", "lastTransitionTime": "2026-01-01T00:00:00Z"});
        lab.infra
            .patch(
                &format!("{}/status", lab.service("lb")),
                json!({"status": {"conditions": [condition]}}),
            )
            .await;
        let finding = watch.finding(reason, if status == "False" { cilium } else { "" }).await;
        assert_eq!(finding.message.contains("in Cilium's words"), status == "False");
        assert_eq!(finding.remedy.contains("sharing-key"), cilium == SHARING);
    }
}

#[tokio::test]
async fn past_causes_do_not_count() {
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
async fn a_refusal_outlasts_its_event() {
    const REFUSAL: &str = "/metadata/annotations/infralb.io~1refusal";
    let mut lab = Lab::new("expired").await;
    lab.use_account(lab.ns, &[rule("get list watch create patch", "services events")]).await;
    let controller = lab.start_verbose("controller").await;
    let object =
        lab.management.owned(kubevirt_cluster(lab.ns, "prod"), "KubeadmControlPlane").await;
    let service = lab.service("prod-lb");
    let refuse = async |lab: &Lab| {
        lab.infra.report(&service, "Warning", "AllocationFailed", "no available IPs").await;
    };
    refuse(&lab).await;
    let before = lab.cause(&object, "AddressPoolExhausted").await;
    lab.infra.until(&service, |service| service.pointer(REFUSAL).is_some()).await;
    // MetalLB answers the write by refusing again.
    refuse(&lab).await;
    lab.touch(&controller, &object).await;

    // To a watch, an Event that expires is one that is deleted.
    lab.infra.delete(&path("events", lab.ns, "")).await;
    lab.server.restart().await;
    let findings =
        eventually(async || lab.get("prod-lb", false).await.map_err(|status| status.to_string()));
    assert_eq!(reasons(&findings.await.findings), ["ADDRESS_POOL_EXHAUSTED"]);
    until("the controller is back", async || answered(&lab.server, "EnsureLoadBalancer").await > 0)
        .await;
    lab.touch(&controller, &object).await;
    let after = lab.cause(&object, "AddressPoolExhausted").await;
    assert_eq!(available(&after)["message"], available(&before)["message"]);
    let patches = INFRA.requests(lab.ns).into_iter().filter(|request| request.starts_with("patch"));
    assert_eq!(patches.count(), 1);

    lab.infra.assign(&service, json!([{"ip": "192.0.2.42"}])).await;
    lab.cause(&object, "Available").await;
    lab.infra.until(&service, |service| service.pointer(REFUSAL).is_none()).await;
}

#[tokio::test]
async fn a_half_success_keeps_its_failure() {
    let lab = Lab::new("half-success").await;
    let announced = r#"announcing from node "host" with protocol "layer2""#;
    for (name, failure, (success, words), reason) in [
        ("metallb", "announceFailed", ("nodeAssigned", announced), "PROVIDER_ERROR"),
        ("cloud", "UnAvailableLoadBalancer", ("EnsuredLoadBalancer", ""), "NO_NODES"),
    ] {
        let service = lab.service(name);
        lab.ensure(name, |_| ()).await;
        lab.infra.report(&service, "Warning", failure, "it failed").await;
        lab.infra.report(&service, "Normal", success, words).await;
        lab.infra.assign(&service, json!([{"ip": "192.0.2.43"}])).await;
        // A new replica has listed every Event.
        let replica = lab.replica().await;
        let request =
            v1::GetEndpointRequest { r#ref: Some(lab.target(name)), ..Default::default() };
        let reply = connect(&replica).get_endpoint(request).await.unwrap().into_inner();
        let balancer = reply.load_balancer.unwrap();
        assert_eq!((balancer.state(), reasons(&balancer.findings)), (State::Ready, vec![reason]));
    }
    let mut watch = lab.watch("cloud").await;
    lab.infra.report(&lab.service("cloud"), "Normal", "UpdatedLoadBalancer", "").await;
    watch.until(|balancer| balancer.findings.is_empty()).await;
}

#[tokio::test]
async fn a_refused_cloud_deletion_is_named() {
    let lab = Lab::new("undeletable").await;
    let service = lab.service("lb");
    lab.ensure("lb", |_| ()).await;
    let finalizers = json!(["service.kubernetes.io/load-balancer-cleanup"]);
    lab.infra.patch(&service, json!({"metadata": {"finalizers": finalizers}})).await;
    lab.infra.assign(&service, json!([{"ip": "192.0.2.44"}])).await;
    lab.delete("lb", |_| ()).await;
    let words = "Error syncing load balancer: failed to delete load balancer: it is protected";
    lab.infra.report(&service, "Warning", "SyncLoadBalancerFailed", words).await;
    let findings = lab.watch("lb").await.until(|lb| lb.findings.len() == 2).await.findings;
    assert_eq!(reasons(&findings), ["FINALIZER_PENDING", "PROVIDER_ERROR"]);
    assert_says(&findings[1].remedy, &["keeps the cloud from deleting"]);
}

#[tokio::test]
async fn a_new_cause_floods_no_events() {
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
async fn explain_follows_the_selector() {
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
async fn a_missing_permission_is_a_finding() {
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
    let infra = Spare::take().await;
    let lab = Lab::on(&MANAGEMENT, &infra, "nodes", "").await;
    lab.ensure("lb", |spec| spec.set_type(ServiceType::NodePort)).await;
    let mut watch = lab.watch("lb").await;
    watch.finding("NO_NODES", "NodePort").await;
    lab.infra
        .node("b", &[("InternalIP", "10.0.0.2"), ("ExternalIP", "192.0.2.2"), ("Hostname", "b")])
        .await;
    watch.finding("NODE_ADDRESS_UNSTABLE", "192.0.2.2:").await;
    lab.ensure("lb", |spec| spec.set_type(ServiceType::NodePort)).await;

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

#[tokio::test]
async fn a_bystanders_warning_is_no_cause() {
    let lab = Lab::new("bystander").await;
    let hinted = |spec: &mut v1::LoadBalancerSpec| {
        spec.annotations.insert("service.kubernetes.io/topology-mode".into(), "Auto".into());
    };
    lab.ensure("lb", hinted).await;
    lab.infra.event(lab.ns, "lb", "TopologyAwareHintsDisabled").await;
    let service = lab.service("lb");
    for (reason, words) in [
        ("PolicyViolation", "policy require-labels/team fail"),
        ("FailedToUpdateEndpoint", "the object has been modified"),
        ("FailedToUpdateEndpointSlices", "exceeded quota"),
    ] {
        lab.infra.report(&service, "Warning", reason, words).await;
    }
    let mut watch = lab.watch("lb").await;
    watch.until(|lb| lb.findings.iter().any(|found| found.message.contains("quota"))).await;
    let findings = lab.ensure("lb", hinted).await.load_balancer.unwrap().findings;
    assert_eq!(reasons(&findings), ["NO_PROVIDER_RESPONSE", "PROVIDER_ERROR"]);
    let annotations = lab.infra.get(&service).await["metadata"]["annotations"].take();
    assert!(annotations["infralb.io/refusal"].is_null(), "{annotations}");

    lab.infra.report(&service, "Warning", "NeverHeardOf", "no address today").await;
    watch.finding("PROVIDER_ERROR", "no address today").await;
}
