//! Hand-back where `managed-by` is removed at its source, or comes from another writer.

use http::{Request, header::CONTENT_TYPE};
use serde_json::{Value, json};
use testbed::{Kube, fixtures::text};

use super::{rig::*, takeover::dry_run_and_take_over};
use crate::support::lab::*;

/// Applies the KubevirtCluster on the server, as Flux does.
async fn apply_from_git(rig: &Rig, object: &str, annotations: Value) {
    let request = Request::patch(format!("{object}?fieldManager=gitops&force=true"))
        .header(CONTENT_TYPE, "application/apply-patch+yaml")
        .body(rig.kubevirt_cluster(annotations).to_string().into_bytes());
    rig.management.0.request_text(request.unwrap()).await.unwrap();
}

/// How often anyone writes the object at `path`, from its state `since` until 10 seconds from now.
async fn writes(kube: &Kube, path: &str, since: &Value) -> usize {
    let (list, name) = path.rsplit_once('/').unwrap();
    let query = format!("fieldSelector=metadata.name%3D{name}&resourceVersion={}", version(since));
    let events = kube.text(&format!("{list}?watch=true&timeoutSeconds=10&{query}")).await.unwrap();
    for event in events.lines() {
        assert!(event.starts_with(r#"{"type":"MODIFIED""#), "{event}");
    }
    events.lines().count()
}

/// Checks that the cluster stays with infralb, with the remedy and few writes, once `ask` has run.
async fn assert_blocked(rig: &Rig, object: &str, before: &Value, ask: impl Future) {
    let service = rig.service("prod-lb");
    let object_then = rig.cause(object, "Available").await;
    let service_then = rig.infra.get(&service).await;
    ask.await;
    let asked = |object: &Value| version(object) != version(&object_then);
    rig.management.until(object, asked).await;
    let (object_writes, service_writes) = tokio::join!(
        writes(&rig.management, object, &object_then),
        writes(&rig.infra, &service, &service_then),
    );
    assert!((1..=15).contains(&object_writes), "the object was written {object_writes} times");
    assert!(service_writes <= 6, "the Service was written {service_writes} times");

    let blocked = rig.cause(object, "HandBackBlocked").await;
    assert_says(text(available(&blocked), "/message"), &["managed-by"]);
    assert_eq!(blocked["metadata"]["annotations"][MANAGED_BY], "infralb");
    assert_eq!(finalizers(&blocked), [FINALIZER]);
    assert_eq!(blocked["status"]["ready"], true);
    let during = rig.assert_kept(before).await;
    assert_eq!(during["metadata"]["labels"]["app.kubernetes.io/managed-by"], "infralb");
}

async fn take_over_and_remove_managed_by(mut rig: Rig) {
    let (object, before) = dry_run_and_take_over(&rig).await;
    rig.management.annotate(&object, json!({MANAGED_BY: null})).await;
    rig.returns_to_capk(&object, &before).await;
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn removing_managed_by_hands_back() {
    let rig = Rig::new("reverted").await;
    rig.plain_cluster(json!({})).await;
    take_over_and_remove_managed_by(rig).await;
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn a_cluster_class_cluster_is_handed_back() {
    let rig = Rig::new("class-revert").await;
    rig.class_cluster(json!({})).await;
    take_over_and_remove_managed_by(rig).await;
}

/// CAPK's cluster from a ClusterClass, taken over by a new template.
async fn taken_over_by_template(rig: &Rig) -> (String, Value) {
    rig.class_cluster(json!({})).await;
    let (object, before) = rig.provisioned().await;
    rig.change_class("infralb", json!({MANAGED_BY: "infralb"})).await;
    rig.taken_over(&object).await;
    (object, before)
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn a_templates_managed_by_blocks_it() {
    let mut rig = Rig::new("class-blocks").await;
    let (object, before) = taken_over_by_template(&rig).await;
    let ask = rig.management.annotate(&object, json!({HAND_BACK: "true"}));
    assert_blocked(&rig, &object, &before, ask).await;
    rig.change_class("capk", json!({})).await;
    rig.returns_to_capk(&object, &before).await;
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn a_template_with_both_starts_no_loop() {
    let mut rig = Rig::new("class-both").await;
    let (object, before) = taken_over_by_template(&rig).await;
    let ask = rig.change_class("both", json!({MANAGED_BY: "infralb", HAND_BACK: "true"}));
    assert_blocked(&rig, &object, &before, ask).await;
    rig.change_class("capk", json!({})).await;
    rig.returns_to_capk(&object, &before).await;
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn an_applied_managed_by_blocks_it() {
    let mut rig = Rig::new("git-applies").await;
    rig.plain_cluster(json!({})).await;
    let (object, before) = rig.provisioned().await;
    apply_from_git(&rig, &object, json!({MANAGED_BY: "infralb"})).await;
    rig.taken_over(&object).await;
    let ask = rig.management.annotate(&object, json!({HAND_BACK: "true"}));
    assert_blocked(&rig, &object, &before, ask).await;
    apply_from_git(&rig, &object, json!({})).await;
    rig.returns_to_capk(&object, &before).await;
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn self_healing_starts_no_loop() {
    let mut rig = Rig::new("git-heals").await;
    rig.plain_cluster(json!({})).await;
    let (object, before) = dry_run_and_take_over(&rig).await;
    // Self-healing by client-side apply, as in Argo CD: `managedFields` shows no apply.
    let heal = async {
        for _ in 0..20 {
            let both = json!({MANAGED_BY: "infralb", HAND_BACK: "true"});
            rig.management.annotate(&format!("{object}?fieldManager=gitops"), both).await;
            let settled = |object: &Value| {
                object["metadata"]["annotations"][MANAGED_BY].is_null()
                    || available(object)["reason"] == "HandBackBlocked"
            };
            let now = rig.management.until(&object, settled).await;
            if !now["metadata"]["annotations"][MANAGED_BY].is_null() {
                return;
            }
        }
        panic!("infralb removed managed-by 20 times");
    };
    assert_blocked(&rig, &object, &before, heal).await;
    rig.management.annotate(&object, json!({MANAGED_BY: null, HAND_BACK: null})).await;
    rig.returns_to_capk(&object, &before).await;
}
