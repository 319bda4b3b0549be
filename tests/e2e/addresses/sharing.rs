//! Services that share an address.

use serde_json::{Value, json};
use testbed::fixtures::text;

use super::{scene::*, site::Site};
use crate::support::{
    lab::*,
    tenancy::{self, Tenant, at, shown},
};

pub const KEY: &str = "metallb.io/allow-shared-ip";
const POLICY: &str = "infralb.io/external-traffic-policy";

/// A cluster that shares its address with a Service on port 80, which is not infralb's.
async fn sharing(scene: &Scene) -> Cluster {
    let shares = |object: &mut Value| {
        object["spec"]["controlPlaneServiceTemplate"]["metadata"] =
            json!({"annotations": {KEY: "k"}});
    };
    let cluster = scene.cluster("prod", shares).await;
    let metadata = json!({"name": "partner", "namespace": scene.lab.ns, "annotations": {KEY: "k"}});
    let spec = json!({"type": "LoadBalancer", "ports": [{"port": 80}]});
    scene.lab.infra.create(json!({"kind": "Service", "metadata": metadata, "spec": spec})).await;
    scene.gets(&scene.lab.service("partner"), &cluster.ip).await;
    cluster
}

pub async fn ending_the_sharing_is_refused(site: Site) {
    let scene = Scene::new(site, "shared-edit").await;
    let cluster = sharing(&scene).await;
    let history = scene.history().await;
    let kube = &scene.lab.management;
    for (option, value, words) in
        [(POLICY, "Local", "policy Local"), ("infralb.io/extra-ports", "80", "port in common")]
    {
        kube.annotate(&cluster.object, json!({option: value})).await;
        assert_says(
            text(&scene.keeps_address_with(&cluster, "WouldDisrupt").await, "/message"),
            &[words],
        );
        kube.annotate(&cluster.object, json!({option: null})).await;
        scene.keeps_address_with(&cluster, "Available").await;
    }
    scene.free(&scene.lab.service("partner")).await;
    kube.annotate(&cluster.object, json!({POLICY: "Local"})).await;
    scene
        .lab
        .infra
        .until(&cluster.service, |service| service["spec"]["externalTrafficPolicy"] == "Local")
        .await;
    scene.assert_kept(&history, &cluster.service, &cluster.ip).await;
}

pub async fn a_sharing_partner_is_no_rival(site: Site) {
    let scene = Scene::new(site, "shared-loss").await;
    let cluster = sharing(&scene).await;
    let set_policy = async |policy: &str| {
        scene
            .lab
            .infra
            .patch(&cluster.service, json!({"spec": {"externalTrafficPolicy": policy}}))
            .await;
    };
    set_policy("Local").await;
    let says_why = |object: &Value| text(available(object), "/message").contains("cannot share it");
    let lost = scene.lab.management.until(&cluster.object, says_why).await;
    assert!(!text(available(&lost), "/message").contains("Delete"), "{lost}");
    set_policy("Cluster").await;
    scene.gets(&cluster.service, &cluster.ip).await;
    scene.lab.cause(&cluster.object, "Available").await;
}

pub async fn local_policy_shares_only_with_same_pods(site: Site) {
    let tenant = Tenant::start().await;
    let scene = Scene::new(site, "shared-local").await;
    let lab = &scene.lab;
    tenant.join(lab, "prod").await;
    tenancy::cluster(lab, "prod").await;
    let _controller = lab.start(&format!("tenant-controller --pass-annotation {KEY}")).await;
    let create = async |name: &str, port: u16, app: &str| {
        let metadata = json!({"name": name, "namespace": "default", "annotations": {KEY: "local"}});
        let spec = json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local", "selector": {"app": app}, "ports": [{"port": port}]});
        let made = tenant
            .kube
            .create(json!({"kind": "Service", "metadata": metadata, "spec": spec}))
            .await;
        lab.service(&tenancy::infra_name(&made))
    };
    let ip = scene.address(&create("dns", 53, "dns").await).await;
    scene.gets(&create("dns-tls", 853, "dns").await, &ip).await;
    let web = create("web", 80, "web").await;
    assert_says(
        text(shown(&tenant.cause("web", "InvalidField").await), "/message"),
        &["sharing key", "Local"],
    );
    assert!(lab.infra.get(&web).await.is_null());
    tenant.kube.annotate(&at("web"), json!({KEY: null})).await;
    assert_ne!(scene.address(&web).await, ip);
}
