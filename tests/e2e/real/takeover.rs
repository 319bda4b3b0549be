//! Taking over a cluster that CAPK made, and handing it back with the annotation.

use serde_json::{Value, json};

use super::rig::*;
use crate::support::lab::*;

/// The steps of the migration guide. Returns the KubevirtCluster's path, and CAPK's Service.
pub async fn dry_run_and_take_over(rig: &Rig) -> (String, Value) {
    let (object, before) = rig.provisioned().await;
    let asked = rig.management.annotate(&object, json!({DRY_RUN: "true"})).await;
    assert_says(&rig.event(&object, "DryRun").await, &["would keep the Service", "prod-lb"]);
    assert_eq!(rig.infra.get(&rig.service("prod-lb")).await, before);
    let tried = rig.management.get(&object).await;
    assert_eq!(finalizers(&tried), [CAPK_FINALIZER]);
    assert_eq!(tried["metadata"]["annotations"], asked["metadata"]["annotations"]);

    rig.management.annotate(&object, json!({DRY_RUN: null, MANAGED_BY: "infralb"})).await;
    rig.taken_over(&object).await;
    assert_eq!(published(&rig.cause(&object, "Available").await), published(&asked));
    let during = rig.assert_kept(&before).await;
    assert_eq!(during["metadata"]["labels"]["app.kubernetes.io/managed-by"], "infralb");
    (object, before)
}

async fn take_over_and_hand_back(mut rig: Rig) {
    let (object, before) = dry_run_and_take_over(&rig).await;
    rig.management.annotate(&object, json!({HAND_BACK: "true"})).await;
    let answered = |object: &Value| object["metadata"]["annotations"][HAND_BACK].is_null();
    rig.management.until(&object, answered).await;
    rig.returns_to_capk(&object, &before).await;
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn capks_cluster_makes_a_round_trip() {
    let rig = Rig::new("round-trip").await;
    rig.kubeadm_cluster(json!({})).await;
    take_over_and_hand_back(rig).await;
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn a_class_cluster_makes_a_round_trip() {
    let rig = Rig::new("class-trip").await;
    rig.class_cluster(json!({})).await;
    take_over_and_hand_back(rig).await;
}
