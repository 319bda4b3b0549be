//! The addresses of Services inside tenant clusters.

use serde_json::{Value, json};
use testbed::{Daemon, fixtures::text, path};

use super::{scene::*, site::Site};
use crate::support::{
    lab::*,
    tenancy::{self, Tenant, at},
};

/// A tenant whose Service `web` has host 2, while host 1 is free. The string is its infra Service's path.
async fn served(site: Site, ns: &'static str, flags: &str) -> (Scene, Tenant, Daemon, String) {
    let (tenant, scene) = (Tenant::start().await, Scene::new(site, ns).await);
    let controller = tenant.serve(&scene.lab, flags).await;
    let lower = scene.occupy(ns, "lower", &scene.ip(1)).await;
    let service = scene.lab.service(&tenant.service("web", json!({})).await);
    shows(&tenant, "web", &scene.ip(2)).await;
    scene.free(&lower).await;
    (scene, tenant, controller, service)
}

/// Waits until a Service of the tenant's has only `ip`.
pub async fn shows(tenant: &Tenant, name: &str, ip: &str) {
    tenant.kube.until(&at(name), |service| ingress(service) == [ip]).await;
}

pub async fn a_new_policy_moves_no_tenant_service(site: Site) {
    let (mut scene, tenant, _controller, web) = served(site, "guest-rules", "").await;
    let history = scene.history().await;
    let policy = json!({POOL: scene.pool("other"), "example.net/team": "a"});
    scene.restart_with_policy(&policy).await;
    let applied = |service: &Value| service["metadata"]["annotations"]["example.net/team"] == "a";
    scene.lab.infra.until(&web, applied).await;

    let new = scene.lab.service(&tenant.service("new", json!({})).await);
    let ip = scene.address(&new).await;
    scene.assert_kept(&history, &web, &scene.ip(2)).await;
    assert_eq!(ip, scene.ip(OTHER));
    shows(&tenant, "web", &scene.ip(2)).await;
}

pub async fn a_tenants_address_survives_deletion(site: Site) {
    let (scene, tenant, _controller, web) = served(site, "guest-remade", "").await;
    scene.lab.infra.delete(&web).await;
    assert_eq!(scene.address(&web).await, scene.ip(2));
    shows(&tenant, "web", &scene.ip(2)).await;
}

pub async fn a_tenant_is_warned_of_a_taken_address(site: Site) {
    let (scene, tenant, mut controller, web) = served(site, "guest-displaced", "").await;
    controller.process.kill();
    scene.free(&web).await;
    scene.occupy(scene.lab.ns, "bank-lb", &scene.ip(2)).await;
    controller.restart().await;

    shows(&tenant, "web", &scene.ip(1)).await;
    let warnings = "fieldSelector=type%3DWarning,reason%3DAddressChanged,involvedObject.name%3Dweb";
    let warnings = format!("{}?{warnings}", path("events", "default", ""));
    let events = tenant.kube.until(&warnings, |list| list["items"][0].is_object()).await;
    let message = text(&events, "/items/0/message");
    assert_says(message, &["address"]);
    assert!(!message.contains("bank-lb"), "{message}");
}

pub async fn a_tenant_may_ask_for_another_address(site: Site) {
    let (scene, tenant, _controller, _) =
        served(site, "guest-asks", "--pass-load-balancer-ip").await;
    for host in [30, 31] {
        let edit = json!({"spec": {"loadBalancerIP": scene.ip(host)}});
        tenant.kube.patch(&at("web"), edit).await;
        shows(&tenant, "web", &scene.ip(host)).await;
        // This infra cluster has no VM, and any trouble with the address would be named first.
        tenant.cause("web", "NoBackends").await;
    }
}

pub async fn a_private_request_is_never_exposed(site: Site) {
    let (scene, tenant, _controller, web) = served(site, "guest-private", "").await;
    let pool = json!({POOL: scene.pool("other")});
    let metadata = json!({"name": "db", "namespace": "default", "annotations": pool});
    let spec = json!({"type": "LoadBalancer", "ports": [{"port": 5432}]});
    let made =
        tenant.kube.create(json!({"kind": "Service", "metadata": metadata, "spec": spec})).await;
    tenant.cause("db", "HeldBack").await;
    let lab = &scene.lab;
    assert!(lab.infra.get(&lab.service(&tenancy::infra_name(&made))).await.is_null());

    tenant.kube.annotate(&at("web"), pool).await;
    tenant.kube.event("default", "web", "HeldBack").await;
    scene.gets(&web, &scene.ip(2)).await;
}
