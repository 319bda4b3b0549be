//! Other writers of a tenant's status and of its slices, and a tenant that asks too much.

use std::time::Duration;

use serde_json::{Value, json};
use testbed::{Kube, fixtures::text, path};
use tokio_util::task::AbortOnDropHandle;

use crate::support::{history::History, lab::*, tenancy::*};

const EPS_CONTROLLER: &str = "kubevirt-eps-controller";
const SLICE_MANAGER: &str = "endpointslice.kubernetes.io/managed-by";

fn keep_doing<F: Future<Output = ()> + Send>(
    work: impl Fn() -> F + Send + 'static,
) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            work().await;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }))
}

/// As the load balancer of k3s: it keeps its own address in the status, and its finalizer on the Service.
async fn service_lb(kube: Kube) {
    let service = kube.get(&at("web")).await;
    let mut finalizers = service["metadata"]["finalizers"].as_array().cloned().unwrap_or_default();
    if !finalizers.contains(&json!(UPSTREAM)) {
        finalizers.push(json!(UPSTREAM));
        let patch =
            json!({"metadata": {"finalizers": finalizers, "resourceVersion": version(&service)}});
        kube.send(http::Method::PATCH, &at("web"), &patch).await.ok();
    }
    if shown_ip(&service) != "10.0.2.2" {
        let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": "10.0.2.2"}]}}});
        kube.patch(&format!("{}/status?fieldManager=k3s", at("web")), status).await;
    }
}

#[tokio::test]
async fn infralb_backs_off_from_servicelb() {
    let (lab, tenant, _controller) = served("servicelb", "").await;
    let ours = lab.service(&tenant.service("web", json!({})).await);
    lab.infra.assign(&ours, json!([{"ip": "192.0.2.50"}])).await;
    tenant.cause("web", "Available").await;
    let history = History::start(&tenant.kube, &at("")).await;

    let kube = tenant.kube.clone();
    let rival = keep_doing(move || service_lb(kube.clone()));
    let told = tenant.cause("web", "Contested").await;
    assert_says(text(shown(&told), "/message"), &["\"k3s\"", "--only-class"]);
    history.falls_quiet(20).await;

    drop(rival);
    assert_eq!(shown_ip(&tenant.cause("web", "Available").await), "192.0.2.50");
}

#[tokio::test]
async fn only_class_skips_classless_services() {
    let (lab, tenant, mut controller) =
        served("only-class", "--class example.net/vm --only-class").await;
    controller.process.kill();
    tenant.service("a-plain", json!({})).await;
    let plain =
        tenant.kube.patch(&at("a-plain"), json!({"metadata": {"finalizers": [UPSTREAM]}})).await;
    let ours = lab
        .service(&tenant.service("classed", json!({"loadBalancerClass": "example.net/vm"})).await);
    controller.restart().await;
    lab.infra.assign(&ours, json!([{"ip": "192.0.2.51"}])).await;
    tenant.cause("classed", "Available").await;
    assert_eq!(tenant.kube.get(&at("a-plain")).await, plain);
    assert_eq!(lab.infra.list(&lab.service("")).await.len(), 1);

    let (code, _, error) = run(lab.cli("tenant-controller --only-class")).await;
    assert_ne!(code, 0);
    assert_says(&error, &["--class"]);
}

fn upstreams_slice(lab: &Lab, service: &str, ip: &str) -> Value {
    let labels = json!({"kubernetes.io/service-name": service, SLICE_MANAGER: EPS_CONTROLLER});
    let conditions = json!({"ready": true, "serving": true, "terminating": false});
    json!({
        "kind": "EndpointSlice",
        "metadata": {"generateName": service, "namespace": lab.ns, "labels": labels},
        "addressType": "IPv4",
        "endpoints": [{"addresses": [ip], "nodeName": "host", "conditions": conditions}],
        "ports": [{"name": "", "port": 30080, "protocol": "TCP"}],
    })
}

/// As cloud-provider-kubevirt's controller: one slice as it wants it, and no other.
async fn eps_controller(kube: Kube, wanted: Value) {
    let list = path("endpointslices", text(&wanted, "/metadata/namespace"), "");
    let (own, others): (Vec<_>, Vec<_>) = (kube.list(&list).await.into_iter())
        .partition(|slice| slice["metadata"]["labels"][SLICE_MANAGER] == EPS_CONTROLLER);
    let at = |slice: &Value| format!("{list}/{}", text(slice, "/metadata/name"));
    match own.first() {
        Some(slice) if slice["endpoints"] == wanted["endpoints"] => {}
        Some(slice) => {
            drop(kube.patch(&at(slice), json!({"endpoints": wanted["endpoints"]})).await);
        }
        None => drop(kube.create(wanted).await),
    }
    for slice in others {
        kube.send(http::Method::DELETE, &at(&slice), &Value::Null).await.ok();
    }
}

#[tokio::test]
async fn kccms_slice_controller_is_not_fought() {
    let (lab, tenant, mut controller) = served("eps", "").await;
    controller.process.kill();
    lab.infra.create(vmi(lab.ns, "prod", "vm-1", "10.244.9.1")).await;
    lab.infra.create(vmi(lab.ns, "prod", "vm-2", "10.244.9.2")).await;
    tenant.ready_pods("web", &["vm-1"]).await;
    let spec =
        json!({"externalTrafficPolicy": "Local", "ports": [{"port": 80, "nodePort": 30080}]});
    let name = tenant.service("web", spec).await;
    let mut selectorless = upstreams(&lab, &name, "web");
    selectorless["spec"]["selector"] = Value::Null;
    lab.infra.create(selectorless).await;
    let (kube, wanted) = (lab.infra.clone(), upstreams_slice(&lab, &name, "10.244.9.1"));
    let rival = keep_doing(move || eps_controller(kube.clone(), wanted.clone()));
    backends(&lab, &["10.244.9.1"]).await;
    let history = History::start(&lab.infra, &path("endpointslices", lab.ns, "")).await;

    controller.restart().await;
    tenant.cause("web", "Available").await;
    assert_eq!(history.changes().await.len(), 1, "the two agree, so nothing is written");

    tenant.ready_pods("web", &["vm-2"]).await;
    lab.management.event(lab.ns, "prod", "enableEPSController").await;
    history.falls_quiet(14).await;

    drop(rival);
    backends(&lab, &["10.244.9.2"]).await;
    tenant.kube.patch(&at("web"), json!({"spec": {"externalTrafficPolicy": "Cluster"}})).await;
    backends(&lab, &[WORKER_IP]).await;
    assert_always_a_backend(&history).await;
}

#[tokio::test]
async fn a_tenant_has_a_resource_budget() {
    let (lab, mut tenant, controller) =
        served("budget", "--max-services 40 --pass-annotation long").await;
    let ours = lab.service(&tenant.service("web", json!({})).await);
    let before = lab.infra.appears(&ours).await;
    tenant.kube.annotate(&at("web"), json!({"long": "x".repeat(120 << 10)})).await;
    tenant.kube.event("default", "web", "\"long\" is over 16384 bytes").await;

    lab.management.delete(&path("secrets", lab.ns, "infra")).await;
    for index in 0..39 {
        tenant.service(&format!("s{index}"), json!({})).await;
    }
    counts(&controller, "SecretNotFound", 39).await;
    let events = lab.management.events(lab.ns, "prod").await;
    assert_eq!(events.iter().filter(|event| event.contains("The tenant's Service")).count(), 30);
    let logged = || controller.process.log().matches("Secret budget/infra").count();
    testbed::until("the log has the others too", async || logged() >= 39).await;

    let annotations: Value =
        (0..15).map(|key| (format!("k{key}"), json!("x".repeat(16_000)))).collect();
    for index in 0..140 {
        let metadata = json!({"name": format!("fat{index}"), "namespace": "default", "annotations": annotations});
        let spec = json!({"type": "LoadBalancer", "ports": [{"port": 80}]});
        tenant.kube.create(json!({"kind": "Service", "metadata": metadata, "spec": spec})).await;
    }
    lab.management.event(lab.ns, "prod", "TenantTooLarge").await;
    counts(&controller, "TooManyServices", 0).await;
    assert_eq!(lab.infra.get(&ours).await, before);
    // Clearing it would cost more than starting another.
    tenant.plane.crash();
}
