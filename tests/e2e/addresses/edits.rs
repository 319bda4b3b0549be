//! Edits and policies that reach a running cluster.

use serde_json::{Value, json};
use testbed::fixtures::{kubevirt_cluster, text};

use super::{scene::*, site::Site};
use crate::support::lab::*;

/// The annotations with which MetalLB would move a Service out of the pool `main`.
fn moving_annotations(scene: &Scene) -> [(&'static str, String); 4] {
    [
        (POOL, scene.pool("other")),
        ("metallb.universe.tf/address-pool", scene.pool("other")),
        ("metallb.io/loadBalancerIPs", scene.ip(30)),
        ("metallb.universe.tf/loadBalancerIPs", scene.ip(31)),
    ]
}

/// Sees `edit` refused with a message that has `words`, and the cluster recover after `undo`.
async fn assert_refused(scene: &Scene, cluster: &Cluster, edit: Value, undo: Value, words: &str) {
    let history = scene.history().await;
    scene.lab.management.patch(&cluster.object, edit).await;
    let refusal = scene.keeps_address_with(cluster, "WouldDisrupt").await;
    assert_says(text(&refusal, "/message"), &[words]);
    scene.lab.management.patch(&cluster.object, undo).await;
    scene.keeps_address_with(cluster, "Available").await;
    scene.assert_kept(&history, &cluster.service, &cluster.ip).await;
}

/// Without infralb. If this fails, the scenarios in which nothing moves prove nothing.
pub async fn unguarded_edits_lose_the_address(site: Site) {
    let scene = Scene::new(site, "bare-provider").await;
    let lab = &scene.lab;
    let annotate =
        |(key, value): (&str, String)| json!({"metadata": {"annotations": {key: value}}});
    let [pool, old_pool, ips, old_ips] = moving_annotations(&scene).map(annotate);
    let cases = [
        (pool, Some(OTHER)),
        (old_pool, Some(OTHER + 1)),
        (ips, Some(30)),
        (old_ips, Some(31)),
        (json!({"spec": {"loadBalancerIP": scene.ip(32)}}), Some(32)),
        (json!({"metadata": {"labels": {"tier": "tin"}}}), Some(1)),
        (json!({"spec": {"ipFamilyPolicy": "RequireDualStack"}}), None),
    ];
    for (index, (edit, host)) in cases.into_iter().enumerate() {
        let name = format!("s{index}");
        let metadata = json!({"name": name, "labels": {"tier": "gold"}});
        let spec = json!({"type": "LoadBalancer", "ports": [{"port": 80}]});
        lab.infra.post(&lab.service(""), json!({"metadata": metadata, "spec": spec})).await;
        let service = lab.service(&name);
        scene.gets(&service, &scene.ip(GOLD)).await;
        lab.infra.patch(&service, edit).await;
        let expected = Vec::from_iter(host.map(|host| scene.ip(host)));
        lab.infra.until(&service, |service| ingress(service) == expected).await;
    }
    assert_says(&lab.infra.event(lab.ns, "s6", "AllocationFailed").await, &["no available IPs"]);
}

pub async fn a_new_policy_moves_no_cluster(site: Site) {
    let mut scene = Scene::new(site, "new-rules").await;
    let clusters = [scene.cluster("plain", |_| ()).await, scene.cluster("gold", gold).await];
    let history = scene.history().await;
    scene.restart_with_policy(&json!({POOL: scene.pool("other"), "example.net/team": "a"})).await;
    for cluster in &clusters {
        let deferred = scene.keeps_address_with(cluster, "PolicyDeferred").await;
        assert_eq!(deferred["status"], "True");
        assert_says(text(&deferred, "/message"), &[POOL]);
        let annotations = &scene.lab.infra.get(&cluster.service).await["metadata"]["annotations"];
        assert_eq!(annotations["example.net/team"], "a", "the harmless part applies");
    }
    assert_eq!(scene.cluster("new", |_| ()).await.ip, scene.ip(OTHER));
    for cluster in &clusters {
        scene.assert_kept(&history, &cluster.service, &cluster.ip).await;
    }
}

/// The endpoint is the address, an advertised host, or the user's own host.
pub async fn a_moving_annotation_is_refused(site: Site) {
    let scene = Scene::new(site, "annotated").await;
    let advertise = |object: &mut Value| {
        object["metadata"]["annotations"]["infralb.io/advertise-host"] = "api.example.net".into();
    };
    let own_host = |object: &mut Value| {
        object["spec"]["controlPlaneEndpoint"] = json!({"host": "own.example.net", "port": 6443});
    };
    for cluster in [
        scene.cluster("plain", |_| ()).await,
        scene.cluster("advertised", advertise).await,
        scene.cluster("own-host", own_host).await,
    ] {
        for (key, value) in moving_annotations(&scene) {
            let edit = template(&json!({"annotations": {key: value}}));
            let undo = template(&json!({"annotations": {key: null}}));
            assert_refused(&scene, &cluster, edit, undo, key).await;
        }
    }
}

pub async fn a_pools_label_cannot_change(site: Site) {
    let scene = Scene::new(site, "relabelled").await;
    let cluster = scene.cluster("prod", gold).await;
    assert_eq!(cluster.ip, scene.ip(GOLD));
    let tier = |value: Value| template(&json!({"labels": {"tier": value}}));
    for value in [json!("tin"), Value::Null] {
        assert_refused(&scene, &cluster, tier(value), tier(json!("gold")), "tier").await;
    }
}

pub async fn a_harmless_edit_goes_through(site: Site) {
    let scene = Scene::new(site, "harmless").await;
    let cluster = scene.cluster("prod", gold).await;
    let history = scene.history().await;
    for (section, key, value) in [
        ("annotations", POOL, json!(scene.pool("gold"))),
        ("annotations", "metallb.io/loadBalancerIPs", json!(cluster.ip)),
        ("labels", "team", json!("a")),
        ("labels", "team", json!("b")),
        ("labels", "team", Value::Null),
    ] {
        scene
            .lab
            .management
            .patch(&cluster.object, template(&json!({section: {key: value}})))
            .await;
        let has_it = |service: &Value| service["metadata"][section][key] == value;
        scene.lab.infra.until(&cluster.service, has_it).await;
    }
    scene.keeps_address_with(&cluster, "Available").await;
    scene.assert_kept(&history, &cluster.service, &cluster.ip).await;
}

/// Returns the Service's addresses afterwards.
async fn add_a_family(scene: &Scene) -> Vec<String> {
    let lab = &scene.lab;
    let cluster = scene.cluster_above_a_free_address().await;
    let history = scene.history().await;
    lab.management.annotate(&cluster.object, json!({"infralb.io/ip-families": "IPv4, IPv6"})).await;
    lab.infra.until(&cluster.service, |service| service["spec"]["ipFamilies"][1] == "IPv6").await;
    scene.assert_kept(&history, &cluster.service, &cluster.ip).await;
    let works = |object: &Value| available(object)["status"] == "True";
    let object = scene.keeps_address_until(&cluster, works).await;
    assert_eq!(published(&object), format!("{}:6443", cluster.ip));
    ingress(&lab.infra.get(&cluster.service).await).into_iter().map(Into::into).collect()
}

pub async fn a_second_family_is_gained(site: Site) {
    let scene = Scene::new(site, "two-families").await;
    scene.add_ipv6().await;
    let addresses = add_a_family(&scene).await;
    assert!(addresses.len() == 2 && addresses[1].starts_with("2001:db8:"), "{addresses:?}");
}

pub async fn a_missing_family_costs_no_address(site: Site) {
    let scene = Scene::new(site, "one-family").await;
    assert_eq!(add_a_family(&scene).await, [scene.ip(2)]);
}

pub async fn requiring_dual_stack_late_is_refused(site: Site) {
    let scene = Scene::new(site, "required").await;
    scene.add_ipv6().await;
    let cluster = scene.cluster_above_a_free_address().await;
    let options = |families: Option<&str>, policy: Option<&str>| {
        let options =
            json!({"infralb.io/ip-families": families, "infralb.io/ip-family-policy": policy});
        json!({"metadata": {"annotations": options}})
    };
    for families in [Some("IPv4, IPv6"), None] {
        let edit = options(families, Some("RequireDualStack"));
        assert_refused(&scene, &cluster, edit, options(None, None), &cluster.ip).await;
    }

    // A new cluster has nothing to lose.
    let mut new = kubevirt_cluster(scene.lab.ns, "new");
    new["metadata"]["annotations"]["infralb.io/ip-family-policy"] = "RequireDualStack".into();
    scene.lab.management.owned(new, "KubeadmControlPlane").await;
    scene.lab.infra.until(&scene.lab.service("new-lb"), |new| ingress(new).len() == 2).await;
}
