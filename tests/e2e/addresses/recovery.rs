//! Addresses that are lost by another's hand.

use serde_json::{Value, json};
use testbed::{
    fixtures::{rule, text},
    until,
};

use super::{scene::*, site::Site};
use crate::support::lab::*;

/// While the controller is down, a cluster falls to host 1, and `bank-lb` takes its address.
/// Returns the path of that holder too. The controller stays down.
async fn displaced(scene: &mut Scene, namespace: &str) -> (Cluster, String) {
    let cluster = scene.cluster_above_a_free_address().await;
    scene.controller.process.kill();
    scene.lab.infra.assign(&cluster.service, Value::Null).await;
    scene.gets(&cluster.service, &scene.ip(1)).await;
    let holder = scene.occupy(namespace, "bank-lb", &cluster.ip).await;
    (cluster, holder)
}

async fn is_restored(scene: &Scene, cluster: &Cluster) {
    let lab = &scene.lab;
    let event = lab.management.event(lab.ns, &cluster.name, "AddressRestored").await;
    assert_says(&event, &[&cluster.ip]);
    scene.gets(&cluster.service, &cluster.ip).await;
    let object = lab.cause(&cluster.object, "Available").await;
    assert_eq!(published(&object), format!("{}:6443", cluster.ip));
}

/// MetalLB takes both addresses from a dual-stack Service that asks for only one.
pub async fn a_lost_address_comes_back_to_stay(site: Site) {
    let scene = Scene::new(site, "lost-dual").await;
    let lab = &scene.lab;
    scene.add_ipv6().await;
    let cluster = scene.cluster_above_a_free_address().await;
    lab.infra.assign(&cluster.service, Value::Null).await;
    is_restored(&scene, &cluster).await;

    let history = scene.history().await;
    lab.management.annotate(&cluster.object, json!({"infralb.io/ip-families": "IPv4, IPv6"})).await;
    until("the edit is made or refused", async || {
        lab.infra.get(&cluster.service).await["spec"]["ipFamilies"][1] == "IPv6"
            || available(&lab.management.get(&cluster.object).await)["reason"] == "WouldDisrupt"
    })
    .await;
    scene.assert_kept(&history, &cluster.service, &cluster.ip).await;
}

pub async fn an_address_returns_when_its_holder_goes(site: Site) {
    let mut scene = Scene::new(site, "held").await;
    let (cluster, holder) = displaced(&mut scene, "held").await;
    let history = scene.history().await;
    scene.controller.restart().await;
    let object = scene.lab.cause(&cluster.object, "AddressChanged").await;
    assert_says(text(available(&object), "/message"), &["held/bank-lb"]);
    history.falls_quiet(10).await;
    scene.assert_kept(&history, &cluster.service, &scene.ip(1)).await;

    scene.lab.infra.delete(&holder).await;
    is_restored(&scene, &cluster).await;
}

pub async fn an_unseen_holder_costs_no_address(site: Site) {
    let mut scene = Scene::new(site, "unseen").await;
    let ns = scene.lab.ns;
    let elsewhere = scene.elsewhere();
    let infra = scene.lab.infra.clone();
    infra.namespace(&elsewhere).await;
    infra.account(ns, "limited").await;
    let rules = [
        rule("get list watch create patch delete", "services"),
        rule("list watch", "events endpointslices pods"),
    ];
    infra.grant((ns, "limited"), ns, &rules).await;
    scene.lab.use_kubeconfig(&site.infra.account_config(ns, "limited").await).await;

    let (cluster, holder) = displaced(&mut scene, &elsewhere).await;
    let history = scene.history().await;
    scene.controller.restart().await;
    let lab = &scene.lab;
    lab.cause(&cluster.object, "AddressChanged").await;
    // It cannot see the holder, so it may have to ask in order to find out.
    until("it is left with an address", async || {
        history.falls_quiet(20).await;
        !ingress(&infra.get(&cluster.service).await).is_empty()
    })
    .await;
    assert_eq!(ingress(&infra.get(&holder).await), [&cluster.ip]);

    let object = lab.cause(&cluster.object, "AddressChanged").await;
    let told = format!("{} {:?}", object["status"], lab.management.events(ns, "prod").await);
    assert!(told.contains("cannot see") && !told.contains("bank-lb has it"), "{told}");
    assert!(!told.contains("backing off"), "{told}");
}

pub async fn swapped_addresses_are_swapped_back(site: Site) {
    let mut scene = Scene::new(site, "swapped").await;
    let first = scene.cluster("first", |_| ()).await;
    let second = scene.cluster("second", |_| ()).await;
    scene.controller.process.kill();
    for (cluster, ip) in [(&first, &scene.ip(9)), (&second, &first.ip), (&first, &second.ip)] {
        scene.lab.infra.assign(&cluster.service, json!([{"ip": ip}])).await;
        scene.provider_catches_up().await;
        scene.gets(&cluster.service, ip).await;
    }
    scene.controller.restart().await;
    is_restored(&scene, &first).await;
    is_restored(&scene, &second).await;
}
