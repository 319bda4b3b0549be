//! A Service that is deleted by accident comes back as it last ran.

use serde_json::{Value, json};
use testbed::fixtures::text;

use super::{scene::*, site::Site};
use crate::support::{capk::MANAGED_BY, lab::*};

/// Deletes the cluster's Service, and returns the next one once that has the same address.
async fn comes_back(scene: &Scene, cluster: &Cluster) -> Value {
    let infra = &scene.lab.infra;
    let uid = infra.get(&cluster.service).await["metadata"]["uid"].take();
    infra.delete(&cluster.service).await;
    infra
        .until(&cluster.service, |now| {
            now["metadata"]["uid"] != uid && ingress(now) == [&cluster.ip]
        })
        .await
}

async fn remembers(scene: &Scene, cluster: &Cluster, words: &str) {
    let has_words = |object: &Value| {
        text(object, "/metadata/annotations/infralb.io~1placement").contains(words)
    };
    scene.lab.management.until(&cluster.object, has_words).await;
}

pub async fn a_refusal_outlives_the_service(site: Site) {
    let scene = Scene::new(site, "remade-refused").await;
    let cluster = scene.cluster_above_a_free_address().await;
    scene
        .lab
        .management
        .patch(&cluster.object, template(&json!({"annotations": {POOL: scene.pool("other")}})))
        .await;
    scene.keeps_address_with(&cluster, "WouldDisrupt").await;
    assert!(comes_back(&scene, &cluster).await["metadata"]["annotations"][POOL].is_null());
    scene.keeps_address_with(&cluster, "WouldDisrupt").await;
}

pub async fn manual_source_ranges_come_back(site: Site) {
    let scene = Scene::new(site, "remade-ranges").await;
    let cluster = scene.capk_cluster("prod").await;
    let ranges = json!(["198.51.100.0/24"]);
    scene
        .lab
        .infra
        .patch(&cluster.service, json!({"spec": {"loadBalancerSourceRanges": ranges}}))
        .await;
    scene.lab.management.annotate(&cluster.object, json!({MANAGED_BY: "infralb"})).await;
    remembers(&scene, &cluster, "198.51.100.0/24").await;
    let history = scene.history().await;
    comes_back(&scene, &cluster).await;
    for state in history.of("prod-lb").await.iter().filter(|state| !state.is_null()) {
        assert_eq!(state["spec"]["loadBalancerSourceRanges"], ranges);
    }
}

pub async fn the_ip_behind_a_name_comes_back(site: Site) {
    let mut scene = Scene::new(site, "remade-named").await;
    let lower = scene.occupy(scene.lab.ns, "lower", &scene.ip(1)).await;
    let named = |object: &mut Value| {
        object["metadata"]["annotations"]["infralb.io/advertise-host"] = "api.example.net".into();
    };
    let cluster = scene.cluster("prod", named).await;
    scene.free(&lower).await;
    remembers(&scene, &cluster, &cluster.ip).await;
    comes_back(&scene, &cluster).await;

    scene.controller.process.kill();
    scene.free(&cluster.service).await;
    let holder = scene.occupy(scene.lab.ns, "holder", &cluster.ip).await;
    scene.controller.restart().await;
    let lost = scene.lab.cause(&cluster.object, "AddressChanged").await;
    assert_says(text(available(&lost), "/message"), &[&cluster.ip, "holder"]);
    scene.free(&holder).await;
    scene.gets(&cluster.service, &cluster.ip).await;
    scene.lab.cause(&cluster.object, "Available").await;
}
