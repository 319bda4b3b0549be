//! Load balancers behind a Gateway. The tests write the gateway's answers themselves, but for
//! those in `traefik`.

mod api;
mod cli;
mod clusters;
mod names;
mod traefik;

use std::sync::LazyLock;

use infralb::v1;
use serde_json::{Value, json};
use testbed::{ControlPlane, Kube, Setup, crds, documents, fixtures::text, path};

use crate::lab::*;

/// An infra cluster with Gateway API, which the shared one must stay without.
static EDGE: LazyLock<ControlPlane> = LazyLock::new(|| {
    shared(true, async |kube| crds::install(&kube, &crds::releases("gateway-api")[0].crds).await)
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

async fn create_gateway(kube: &Kube, namespace: &str, name: &str) {
    let mut gateway = example_gateway(namespace, name);
    let conditions =
        ["Accepted", "Programmed"].map(|kind| condition(kind, "True", kind, &json!(1)));
    gateway["status"] = json!({"conditions": conditions});
    kube.create(gateway).await;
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
    format!("/apis/{version}/namespaces/{namespace}/tlsroutes/{name}")
}

/// Waits until the test's namespace has `count` routes.
async fn routes(lab: &Lab, count: usize) -> Vec<Value> {
    let has_count = |list: &Value| list["items"].as_array().map(Vec::len) == Some(count);
    let list = lab.infra.until(&path("tlsroutes", lab.ns, ""), has_count).await;
    list["items"].as_array().unwrap().clone()
}

/// Answers as the route's first parent. Its backend has no EndpointSlice yet, as in a new cluster.
async fn answer(kube: &Kube, route: &Value, reason: &str) {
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
