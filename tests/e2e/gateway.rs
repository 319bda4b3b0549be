//! Load balancers behind a Gateway. The tests write the gateway's answers themselves, but for
//! those in `traefik`.

mod api;
mod cli;
mod clusters;
mod links;
mod listeners;
mod moves;
mod names;
mod tenants;
mod traefik;
mod web;

use std::sync::LazyLock;

use infralb::v1;
use serde_json::{Value, json};
use testbed::{
    ControlPlane, Kube, Setup, crds, documents,
    fixtures::{kubevirt_cluster, text},
    path,
};

use crate::support::lab::*;

/// An infra cluster with Gateway API, which the shared one must stay without.
static EDGE: LazyLock<ControlPlane> = LazyLock::new(|| {
    shared(Setup { controllers: true, ..Setup::default() }, async |kube| {
        crds::install(&kube, &crds::releases("gateway-api")[0].crds).await;
        // A pod is a backend only if its Node exists.
        kube.node("host", &[]).await;
    })
});

/// A test with the Gateway `main` in its own namespace.
async fn lab(ns: &'static str, flags: &str) -> Lab {
    let lab = Lab::on(&MANAGEMENT, &EDGE, ns, flags).await;
    lab.infra.namespace(ns).await;
    create_gateway(&lab.infra, ns, "main").await;
    lab
}

/// The example's Gateway, under another name.
fn example_gateway(namespace: &str, name: &str) -> Value {
    let mut gateway = documents(include_str!("../../examples/gateway.yaml")).remove(0);
    gateway["metadata"] = json!({"namespace": namespace, "name": name});
    gateway
}

pub async fn create_gateway(kube: &Kube, namespace: &str, name: &str) {
    kube.create(example_gateway(namespace, name)).await;
    program(kube, namespace, name, "Programmed").await;
}

/// Answers as a Gateway that is accepted, and that has `reason` for its condition `Programmed`.
pub async fn program(kube: &Kube, namespace: &str, name: &str, reason: &str) {
    let gateway = path("gateways", namespace, name);
    let generation = &kube.get(&gateway).await["metadata"]["generation"];
    let status = if reason == "Programmed" { "True" } else { "False" };
    let conditions = [
        condition("Accepted", "True", "Accepted", generation),
        condition("Programmed", status, reason, generation),
    ];
    kube.patch(&format!("{gateway}/status"), json!({"status": {"conditions": conditions}})).await;
}

/// Replaces the listeners of the Gateway `main`. Each is the example's first, with one of `edits` on top.
async fn set_listeners(lab: &Lab, edits: &[Value]) {
    let listeners = edits.iter().map(|edit| {
        let mut listener = example_gateway("", "")["spec"]["listeners"][0].take();
        listener.as_object_mut().unwrap().extend(edit.as_object().unwrap().clone());
        listener
    });
    lab.infra
        .patch(
            &path("gateways", lab.ns, "main"),
            json!({"spec": {"listeners": listeners.collect::<Value>()}}),
        )
        .await;
    program(&lab.infra, lab.ns, "main", "Programmed").await;
}

const GATEWAY: &str = "infralb.io/gateway";
const ADVERTISE: &str = "infralb.io/advertise-host";

async fn cluster(lab: &Lab, name: &str, annotations: Value) -> String {
    let mut object = kubevirt_cluster(lab.ns, name);
    let all = object["metadata"]["annotations"].as_object_mut().unwrap();
    all.extend(annotations.as_object().unwrap().clone());
    lab.management.owned(object, "KubeadmControlPlane").await
}

fn condition(kind: &str, status: &str, reason: &str, generation: &Value) -> Value {
    json!({"type": kind, "status": status, "reason": reason, "message": "", "observedGeneration": generation, "lastTransitionTime": "2026-01-01T00:00:00Z"})
}

fn behind(lab: &Lab) -> impl Fn(&mut v1::LoadBalancerSpec) + Copy + use<> {
    let ns = lab.ns;
    move |spec| spec.gateway = format!("{ns}/main")
}

fn host(lab: &Lab, name: &str) -> String {
    format!("{name}.{}.k8s.example.net", lab.ns)
}

fn route_path(route: &Value) -> String {
    let [version, namespace, name] = ["/apiVersion", "/metadata/namespace", "/metadata/name"]
        .map(|pointer| text(route, pointer));
    let plural = format!("{}s", text(route, "/kind").to_lowercase());
    format!("/apis/{version}/namespaces/{namespace}/{plural}/{name}")
}

/// The address of the Gateway `web`.
const WEB_IP: &str = "192.0.2.80";

/// A test with the Gateway `web` in its own namespace.
async fn web_lab(ns: &'static str, flags: &str) -> Lab {
    let lab = Lab::on(&MANAGEMENT, &EDGE, ns, flags).await;
    lab.infra.namespace(ns).await;
    lab.infra.web_gateway(ns, WEB_IP).await;
    lab
}

/// Waits until the test's namespace has `count` routes of both kinds.
async fn web_routes(lab: &Lab, count: usize) -> Vec<Value> {
    testbed::eventually(async || {
        let routes = lab.infra.routes(lab.ns).await;
        if routes.len() == count { Ok(routes) } else { Err(format!("{} routes", routes.len())) }
    })
    .await
}

async fn accept_web(lab: &Lab, count: usize) -> Vec<Value> {
    let routes = web_routes(lab, count).await;
    for route in &routes {
        lab.infra.accept_route(route).await;
    }
    routes
}

/// Waits until the test's namespace has `count` routes.
async fn routes(lab: &Lab, count: usize) -> Vec<Value> {
    let has_count = |list: &Value| list["items"].as_array().map(Vec::len) == Some(count);
    let list = lab.infra.until(&path("tlsroutes", lab.ns, ""), has_count).await;
    list["items"].as_array().unwrap().clone()
}

/// Answers as the route's first parent. Its backend has no EndpointSlice yet, as in a new cluster.
pub async fn answer(kube: &Kube, route: &Value, reason: &str) {
    let route = kube.get(&route_path(route)).await;
    let generation = &route["metadata"]["generation"];
    let status = if reason == "Accepted" { "True" } else { "False" };
    let conditions = [
        condition("Accepted", status, reason, generation),
        condition("ResolvedRefs", "False", "BackendNotFound", generation),
    ];
    let parent = json!({"controllerName": "example.net/gateway", "parentRef": route["spec"]["parentRefs"][0], "conditions": conditions});
    kube.patch(&format!("{}/status", route_path(&route)), json!({"status": {"parents": [parent]}}))
        .await;
}

async fn accept(lab: &Lab, count: usize) -> Vec<Value> {
    let routes = routes(lab, count).await;
    for route in &routes {
        answer(&lab.infra, route, "Accepted").await;
    }
    routes
}

/// A route that someone else has made to the Gateway `main` of `gateways`.
fn foreign_route(namespace: &str, gateways: &str, host: &str) -> Value {
    json!({
        "apiVersion": "gateway.networking.k8s.io/v1",
        "kind": "TLSRoute",
        "metadata": {"namespace": namespace, "name": "theirs"},
        "spec": {
            "hostnames": [host],
            "parentRefs": [{"namespace": gateways, "name": "main"}],
            "rules": [{"backendRefs": [{"name": "theirs", "port": 443}]}],
        },
    })
}

fn is_ready(balancer: &v1::LoadBalancer) -> bool {
    balancer.state() == v1::State::Ready
}

/// An infra cluster of the test's own, without Gateway API.
async fn bare_infra() -> ControlPlane {
    ControlPlane::start(Setup::default()).await
}
