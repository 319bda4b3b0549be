//! A second infra cluster behind one Secret, and a second writer of one Service.

use serde_json::{Value, json};
use testbed::{fixtures::text, until};

use crate::support::{history::History, lab::*};

#[tokio::test]
async fn a_swapped_kubeconfig_changes_nothing() {
    let lab = Lab::new("other-infra").await;
    let other = SECOND.kube();
    let _controller = lab.start("controller").await;
    let object = lab.ready_cluster("prod", "192.0.2.53").await;
    lab.age(&object).await;
    let service = lab.service("prod-lb");
    let before = lab.infra.get(&service).await;

    lab.use_kubeconfig(&SECOND.admin_config()).await;
    until("the change is noticed", async || {
        let noticed = available(&lab.management.get(&object).await)["reason"] == "InfraChanged";
        assert!(other.get(&service).await.is_null(), "a second Service was made");
        noticed
    })
    .await;

    lab.management.delete(&object).await;
    let waits = |object: &Value| {
        assert!(!object.is_null(), "the deletion did not wait");
        text(available(object), "/message").contains("Deletion waits")
    };
    assert_eq!(available(&lab.management.until(&object, waits).await)["reason"], "InfraChanged");
    assert_eq!(lab.infra.get(&service).await, before);

    lab.use_kubeconfig(&INFRA.admin_config()).await;
    lab.management.vanishes(&object).await;
    assert!(lab.infra.get(&service).await.is_null());
    assert!(other.get(&testbed::path("namespaces", "", lab.ns)).await.is_null());
}

#[tokio::test]
async fn a_new_url_is_the_same_cluster() {
    let lab = Lab::new("other-url").await;
    let mut controller = lab.start("controller").await;
    let object = lab.ready_cluster("prod", "192.0.2.54").await;
    let service = lab.service("prod-lb");

    // Only a missing Service raises the question of which cluster this is.
    controller.process.kill();
    lab.infra.delete(&service).await;
    let proxy = lab.use_proxy().await;
    until("the server uses the new URL", async || {
        lab.get("prod-lb", false).await.ok();
        proxy.connections() > 0
    })
    .await;
    controller.restart().await;
    assert_eq!(lab.infra.appears(&service).await["spec"]["loadBalancerIP"], "192.0.2.54");

    lab.management.delete(&object).await;
    lab.management.vanishes(&object).await;
    assert!(lab.infra.get(&service).await.is_null());
}

#[tokio::test]
async fn a_fight_with_another_writer_stops() {
    const FEW: usize = 20;
    let first = Lab::new("contested").await;
    let _controller = first.start("controller").await;
    let object = first.ready_cluster("prod", "192.0.2.55").await;
    let history = History::start(&first.infra, &first.service("")).await;

    let undo = json!({"spec": {"selector": {"cluster.x-k8s.io/role": "worker"}}});
    until("it says Contested", async || {
        let writes = history.so_far().len();
        assert!(writes <= FEW, "{writes} writes");
        first.infra.patch(&first.service("prod-lb"), undo.clone()).await;
        available(&first.management.get(&object).await)["reason"] == "Contested"
    })
    .await;
    history.falls_quiet(FEW).await;
}
