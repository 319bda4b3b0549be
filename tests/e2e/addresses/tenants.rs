//! The addresses of Services inside tenant clusters.

use serde_json::{Value, json};
use testbed::{Daemon, fixtures::text, path};

use super::{scene::*, site::Site};
use crate::support::{
    lab::*,
    tenancy::{self, Tenant, at},
};

/// A tenant whose Service `web` has host 2, while host 1 is free.
struct Served {
    scene: Scene,
    tenant: Tenant,
    controller: Daemon,
    /// The path of the infra Service.
    service: String,
}

impl Served {
    async fn new(site: Site, ns: &'static str, flags: &str) -> Self {
        let tenant = Tenant::start().await;
        let scene = Scene::new(site, ns).await;
        let lab = &scene.lab;
        tenant.register(lab, "prod").await;
        let controller = lab.start(&format!("tenant-controller {flags}")).await;

        let lower = scene.occupy(ns, "lower", &scene.ip(1)).await;
        let service = lab.service(&tenant.service("web", json!({})).await);
        let served = Self { scene, tenant, controller, service };
        served.shows("web", 2).await;
        served.scene.free(&lower).await;
        served
    }

    /// Waits until a Service of the tenant's has that host.
    async fn shows(&self, name: &str, host: u8) {
        let ip = self.scene.ip(host);
        self.tenant.kube.until(&at(name), |service| ingress(service) == [&ip]).await;
    }
}

pub async fn a_new_policy_moves_no_tenant_service(site: Site) {
    let mut served = Served::new(site, "guest-rules", "").await;
    let history = served.scene.history().await;
    let policy = json!({POOL: served.scene.pool("other"), "example.net/team": "a"});
    served.scene.restart_with_policy(&policy).await;
    let scene = &served.scene;
    let applied = |service: &Value| service["metadata"]["annotations"]["example.net/team"] == "a";
    scene.lab.infra.until(&served.service, applied).await;

    let new = scene.lab.service(&served.tenant.service("new", json!({})).await);
    let ip = scene.address(&new).await;
    scene.assert_kept(&history, &served.service, &scene.ip(2)).await;
    assert_eq!(ip, scene.ip(OTHER));
    served.shows("web", 2).await;
}

pub async fn a_tenants_address_survives_deletion(site: Site) {
    let served = Served::new(site, "guest-remade", "").await;
    served.scene.lab.infra.delete(&served.service).await;
    assert_eq!(served.scene.address(&served.service).await, served.scene.ip(2));
    served.shows("web", 2).await;
}

pub async fn a_tenant_is_warned_of_a_taken_address(site: Site) {
    let mut served = Served::new(site, "guest-displaced", "").await;
    served.controller.process.kill();
    let scene = &served.scene;
    scene.free(&served.service).await;
    scene.occupy(scene.lab.ns, "bank-lb", &scene.ip(2)).await;
    served.controller.restart().await;

    served.shows("web", 1).await;
    let warnings = "fieldSelector=type%3DWarning,reason%3DAddressChanged,involvedObject.name%3Dweb";
    let warnings = format!("{}?{warnings}", path("events", "default", ""));
    let events = served.tenant.kube.until(&warnings, |list| list["items"][0].is_object()).await;
    let message = text(&events, "/items/0/message");
    assert_says(message, &["address"]);
    assert!(!message.contains("bank-lb"), "{message}");
}

pub async fn a_tenant_may_ask_for_another_address(site: Site) {
    let served = Served::new(site, "guest-asks", "--pass-load-balancer-ip").await;
    for host in [30, 31] {
        let edit = json!({"spec": {"loadBalancerIP": served.scene.ip(host)}});
        served.tenant.kube.patch(&at("web"), edit).await;
        served.shows("web", host).await;
        // This infra cluster has no VM, and any trouble with the address would be named first.
        served.tenant.cause("web", "NoBackends").await;
    }
}

pub async fn a_private_request_is_never_exposed(site: Site) {
    let served = Served::new(site, "guest-private", "").await;
    let pool = json!({POOL: served.scene.pool("other")});
    let metadata = json!({"name": "db", "namespace": "default", "annotations": pool});
    let spec = json!({"type": "LoadBalancer", "ports": [{"port": 5432}]});
    let made = served
        .tenant
        .kube
        .create(json!({"kind": "Service", "metadata": metadata, "spec": spec}))
        .await;
    served.tenant.cause("db", "HeldBack").await;
    let lab = &served.scene.lab;
    assert!(lab.infra.get(&lab.service(&tenancy::infra_name(&made))).await.is_null());

    served.tenant.kube.annotate(&at("web"), pool).await;
    served.tenant.kube.event("default", "web", "HeldBack").await;
    served.scene.gets(&served.service, &served.scene.ip(2)).await;
}
