//! Delete's precondition and dry run, and Prune.

use infralb::v1::{self, DeleteOutcome};
use serde_json::json;
use testbed::fixtures::{rule, text};
use tonic::{Code, Status};

use super::{
    replies::get,
    tokens::{new_token, settle},
};
use crate::lab::*;

async fn delete(
    lab: &Lab,
    edit: impl FnOnce(&mut v1::DeleteLoadBalancerRequest),
) -> Result<DeleteOutcome, Status> {
    let mut request =
        v1::DeleteLoadBalancerRequest { r#ref: Some(lab.target("lb")), ..Default::default() };
    edit(&mut request);
    Ok(lab.rpc.clone().delete_load_balancer(request).await?.into_inner().outcome())
}

async fn prune(
    lab: &Lab,
    edit: impl FnOnce(&mut v1::PruneLoadBalancersRequest),
) -> v1::PruneLoadBalancersResponse {
    let v1::LoadBalancerRef { owner, kubeconfig_secret, .. } = lab.target("");
    let mut request =
        v1::PruneLoadBalancersRequest { owner, kubeconfig_secret, ..Default::default() };
    edit(&mut request);
    let mut reply = lab.rpc.clone().prune_load_balancers(request).await.unwrap().into_inner();
    reply.names.sort();
    reply
}

async fn names(lab: &Lab) -> Vec<String> {
    let services = lab.infra.list(&lab.service("")).await;
    services.iter().map(|service| text(service, "/metadata/name").into()).collect()
}

#[tokio::test]
async fn a_delete_that_was_held_up_does_not_hit_a_successor() {
    let lab = Lab::new("seen-version").await;
    let read = async || {
        let reply = get(&lab, |request| request.allow_absent = true).await.unwrap();
        reply.load_balancer.unwrap().version
    };
    let delete_seen =
        async |version: &str| delete(&lab, |request| request.seen_version = version.into()).await;
    let absent = read().await;
    assert_eq!(delete_seen(&absent).await.unwrap(), DeleteOutcome::Absent);
    lab.ensure("lb", |_| ()).await;
    assert_error(delete_seen(&absent).await, Code::Aborted, "CONFLICT", &[]);

    let first = read().await;
    assert_eq!(delete_seen(&first).await.unwrap(), DeleteOutcome::Deleted);
    assert_eq!(delete_seen(&first).await.unwrap(), DeleteOutcome::Absent);
    lab.ensure("lb", |_| ()).await;
    assert_error(delete_seen(&first).await, Code::Aborted, "CONFLICT", &[]);
    assert_eq!(names(&lab).await, ["lb"]);
}

#[tokio::test]
async fn a_dry_run_of_a_delete_changes_nothing_and_meets_the_same_refusal() {
    let lab = Lab::new("dry-delete").await;
    lab.use_account(lab.ns, &[rule("get list watch create patch", "services")]).await;
    let dry_run = |request: &mut v1::DeleteLoadBalancerRequest| request.dry_run = true;
    assert_eq!(delete(&lab, dry_run).await.unwrap(), DeleteOutcome::Absent);
    lab.ensure("lb", |_| ()).await;
    let before = lab.infra.get(&lab.service("lb")).await;
    let refused = delete(&lab, dry_run).await;
    assert_error(refused, Code::FailedPrecondition, "INFRA_FORBIDDEN", &["`delete`"]);

    lab.infra.grant((lab.ns, "limited"), lab.ns, &[rule("delete", "services")]).await;
    assert_eq!(delete(&lab, dry_run).await.unwrap(), DeleteOutcome::Deleted);
    let release = delete(&lab, |request| {
        request.dry_run = true;
        request.keep_service = true;
    });
    assert_eq!(release.await.unwrap(), DeleteOutcome::Released);
    assert_eq!(lab.infra.get(&lab.service("lb")).await, before);
    assert_eq!(lab.get("lb", false).await.unwrap().r#ref.unwrap().owner, lab.target("").owner);
}

#[tokio::test]
async fn prune_deletes_one_owners_load_balancers_and_no_other() {
    let lab = Lab::new("prune").await;
    for name in ["9.lives", "held", "kept"] {
        lab.ensure(name, |_| ()).await;
    }
    lab.try_ensure("far", |request| target(request).namespace = "prune-far".into()).await.unwrap();
    for (name, kind, owner) in [("kindless", "", "owner"), ("others", "Test", "other")] {
        let owner = v1::Owner { kind: kind.into(), namespace: lab.ns.into(), name: owner.into() };
        lab.try_ensure(name, |request| target(request).owner = Some(owner)).await.unwrap();
    }
    let hold = |finalizers| json!({"metadata": {"finalizers": finalizers}});
    lab.infra.patch(&lab.service("held"), hold(json!(["example.net/cloud"]))).await;

    let before = lab.infra.list(&lab.service("")).await;
    let rehearsed = prune(&lab, |request| request.dry_run = true).await;
    assert_eq!(rehearsed.names, ["9.lives", "far", "held", "kept"]);
    assert_eq!(lab.infra.list(&lab.service("")).await, before);

    let first = prune(&lab, |request| {
        request.namespace = lab.ns.into();
        request.keep = vec!["kept".into()];
    });
    let first = first.await;
    assert_eq!(first.outcome(), DeleteOutcome::Deleting);
    assert_eq!(first.names, ["9.lives", "held"]);
    assert_eq!(reasons(&first.findings), ["FINALIZER_PENDING"]);
    assert!(first.retry_after.is_some());
    assert_eq!(names(&lab).await, ["held", "kept", "kindless", "others"]);

    lab.infra.patch(&lab.service("held"), hold(json!(null))).await;
    let rest = prune(&lab, |_| ()).await;
    assert_eq!(rest.outcome(), DeleteOutcome::Deleted);
    assert_eq!(rest.names, ["far", "kept"]);
    assert_eq!(prune(&lab, |_| ()).await.outcome(), DeleteOutcome::Absent);
    assert_eq!(names(&lab).await, ["kindless", "others"]);
}

#[tokio::test]
async fn prune_with_a_token_outlasts_a_late_create() {
    let lab = Lab::new("prune-settle").await;
    let token = new_token(&lab, "").await;
    let call = async || {
        let reply = prune(&lab, |request| request.settle_token.clone_from(&token)).await;
        (reply.outcome(), reply.retry_after)
    };
    assert_eq!(call().await.0, DeleteOutcome::Deleting);
    let late = lab.try_ensure("lb", |request| {
        request.only_existing = true;
        request.create_token.clone_from(&token);
    });
    assert_eq!(late.await.unwrap().outcome(), v1::EnsureOutcome::Created);
    settle(call).await;
    new_token(&lab, &token).await;
}
