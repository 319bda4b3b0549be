//! A take-over that would send CAPK's Service to another of MetalLB's pools.

use serde_json::{Value, json};
use testbed::{Scratch, fixtures::text};

use super::rig::*;
use crate::support::lab::*;

const POOL: &str = "metallb.io/address-pool";

/// Runs a dry run and then asks for the take-over. Returns the dry run's Event.
async fn migrate(rig: &Rig, object: &str) -> String {
    rig.management.annotate(object, json!({DRY_RUN: "true"})).await;
    let verdict = rig.event(object, "A take-over would").await;
    rig.management.annotate(object, json!({DRY_RUN: null, MANAGED_BY: "infralb"})).await;
    let answered = |object: &Value| available(object)["reason"] != "LoadBalancerAvailable";
    rig.management.until(object, answered).await;
    verdict
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn a_policys_pool_spares_a_take_over() {
    let files = Scratch::default();
    let policy = json!({"annotations": {"set": {POOL: "reserve"}}});
    let policy = files.write("policy.yaml", policy.to_string());
    let rig = Rig::with_flags("policy-pool", &format!("--policy {policy}")).await;
    rig.plain_cluster(json!({})).await;
    let (object, before) = rig.provisioned().await;

    let verdict = migrate(&rig, &object).await;
    rig.taken_over(&object).await;
    let after = rig.assert_kept(&before).await;
    assert_eq!(after["metadata"]["annotations"][POOL], Value::Null);
    assert_says(&verdict, &["DryRun: ", "policy"]);
    rig.cause(&object, "PolicyDeferred").await;

    // The policy holds for a new Service.
    rig.ensure("new", |_| ()).await;
    let new = rig.infra.until(&rig.service("new"), |new| !address(new).is_empty()).await;
    assert!(address(&new).starts_with("198.51.100."), "{new}");
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn an_edited_pool_stops_a_take_over() {
    let rig = Rig::new("edited-pool").await;
    rig.plain_cluster(json!({})).await;
    let (object, before) = rig.provisioned().await;
    let edit = async |pool: Value| {
        let template = json!({"metadata": {"annotations": {POOL: pool}}});
        let patch = json!({"spec": {"controlPlaneServiceTemplate": template}});
        rig.management.patch(&object, patch).await;
    };
    edit("reserve".into()).await;

    let verdict = migrate(&rig, &object).await;
    assert_eq!(rig.assert_kept(&before).await, before);
    assert_says(&verdict, &["WouldDisrupt: ", POOL]);
    let refused = rig.cause(&object, "WouldDisrupt").await;
    assert_says(text(available(&refused), "/message"), &[POOL]);
    assert_eq!(refused["status"]["ready"], true);

    edit(Value::Null).await;
    rig.taken_over(&object).await;
    rig.assert_kept(&before).await;
}
