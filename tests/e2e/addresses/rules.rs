//! The policy's rules, for tenants that draw on different pools.

use serde_json::{Value, json};

use super::{scene::*, site::Site, tenants::shows};
use crate::support::{
    lab::*,
    tenancy::{Tenant, at},
};

async fn tenant(lab: &Lab, name: &str) -> Tenant {
    let tenant = Tenant::start().await;
    tenant.register(lab, name).await;
    tenant
}

pub async fn each_tenant_gets_its_own_pool(site: Site) {
    let scene = Scene::new(site, "two-pools").await;
    let (bank, shop) = tokio::join!(tenant(&scene.lab, "bank"), tenant(&scene.lab, "shop"));
    let _controller = scene.lab.start("tenant-controller --pass-load-balancer-ip").await;
    let old = scene.lab.service(&shop.service("old", json!({})).await);
    shows(&shop, "old", &scene.ip(1)).await;
    let history = scene.history().await;

    let owners = |name| json!({"kind": "TenantServices", "name": name});
    let by_label = json!({"owners": owners("bank"), "labels": {"tier": "gold"}, "addresses": [scene.range(GOLD)]});
    let by_annotation = json!({
        "owners": owners("shop"),
        "annotations": {"set": {POOL: scene.pool("other")}},
        "addresses": [scene.range(OTHER)],
    });
    scene.lab.use_policy(&json!({"rules": [by_label, by_annotation]}).to_string()).await;
    for (tenant, host) in [(&bank, GOLD), (&shop, OTHER)] {
        tenant.service("web", json!({})).await;
        shows(tenant, "web", &scene.ip(host)).await;
    }

    // A restore makes the Service again under a new UID, so it gets a new load balancer.
    let reserved = scene.ip(GOLD + 7);
    let asking = json!({"loadBalancerIP": reserved});
    bank.service("mail", asking.clone()).await;
    shows(&bank, "mail", &reserved).await;
    bank.kube.delete(&at("mail")).await;
    bank.kube.vanishes(&at("mail")).await;
    let refused = scene.lab.service(&shop.service("mail", asking.clone()).await);
    shop.cause("mail", "PolicyDenied").await;
    shop.kube.event("default", "mail", "policy denies the address").await;
    scene.lab.management.event(scene.lab.ns, "shop", "`addresses`").await;
    assert_eq!(scene.lab.infra.get(&refused).await, Value::Null);
    bank.service("mail", asking).await;
    shows(&bank, "mail", &reserved).await;

    // The Service from before the rules still follows edits, on its address from another pool.
    shop.kube.patch(&at("old"), json!({"spec": {"sessionAffinity": "ClientIP"}})).await;
    scene.lab.infra.until(&old, |old| old["spec"]["sessionAffinity"] == "ClientIP").await;
    scene.assert_kept(&history, &old, &scene.ip(1)).await;

    // Once it is deleted nothing shows that the address was its own, so it takes one that it may.
    scene.lab.infra.delete(&old).await;
    shows(&shop, "old", &scene.ip(OTHER + 1)).await;
    shop.kube.event("default", "old", "AddressChanged").await;
}
