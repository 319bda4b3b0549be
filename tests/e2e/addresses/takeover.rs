//! Take-overs that would move the address that CAPK published.

use serde_json::json;
use testbed::eventually;

use super::{scene::*, site::Site};
use crate::support::{capk::MANAGED_BY, lab::*};

/// Returns the dry run's Event.
async fn dry_run(scene: &Scene, cluster: &Cluster) -> String {
    let kube = &scene.lab.management;
    kube.annotate(&cluster.object, json!({"infralb.io/dry-run": "true"})).await;
    eventually(async || {
        let mut events = kube.events(scene.lab.ns, &cluster.name).await;
        events.retain(|event| event.contains("take-over"));
        events.pop().ok_or_else(|| "the dry run has no Event".into())
    })
    .await
}

async fn take_over(scene: &Scene, cluster: &Cluster) {
    let annotations = json!({MANAGED_BY: "infralb", "infralb.io/dry-run": null});
    scene.lab.management.annotate(&cluster.object, annotations).await;
}

pub async fn a_policy_spares_a_take_over(site: Site) {
    let mut scene = Scene::new(site, "adopted").await;
    scene.restart_with_policy(&json!({POOL: scene.pool("other")})).await;
    let cluster = scene.capk_cluster("prod").await;
    let history = scene.history().await;
    let forecast = dry_run(&scene, &cluster).await;

    take_over(&scene, &cluster).await;
    assert_eq!(scene.keeps_address_with(&cluster, "PolicyDeferred").await["status"], "True");
    scene.lab.management.event(scene.lab.ns, "prod", "TakenOver").await;
    scene.assert_kept(&history, &cluster.service, &cluster.ip).await;
    assert_says(&forecast, &["DryRun", "policy"]);
}

pub async fn an_edited_template_stops_a_take_over(site: Site) {
    let scene = Scene::new(site, "drifted").await;
    let lab = &scene.lab;
    let cluster = scene.capk_cluster("prod").await;
    let pool = |name: Option<String>| template(&json!({"annotations": {POOL: name}}));
    lab.management.patch(&cluster.object, pool(Some(scene.pool("other")))).await;
    let history = scene.history().await;
    assert_says(&dry_run(&scene, &cluster).await, &["WouldDisrupt", POOL]);

    take_over(&scene, &cluster).await;
    scene.keeps_address_with(&cluster, "WouldDisrupt").await;
    assert_eq!(history.of("prod-lb").await.len(), 1, "the Service was written");

    lab.management.patch(&cluster.object, pool(None)).await;
    scene.keeps_address_with(&cluster, "Available").await;
    scene.assert_kept(&history, &cluster.service, &cluster.ip).await;
}
