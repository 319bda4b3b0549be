//! Delete's dry run, Prune, and how both spare a successor.

use infralb::v1::{self, DeleteOutcome};
use serde_json::json;
use testbed::{
    fixtures::{rule, secret_data, text},
    path, until,
};
use tonic::Code;

use crate::{
    api::placements::{self, renew, settle},
    support::lab::*,
};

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
async fn a_late_delete_spares_a_successor() {
    let lab = Lab::new("successor").await;
    lab.ensure("lb", |_| ()).await;
    let [mut first, mut second] = [const { String::new() }; 2];
    lab.ensure_placed("lb", &mut first, |_| ()).await.unwrap();
    assert_eq!(placements::delete(&lab, &first).await.0, DeleteOutcome::Deleted);

    lab.ensure_placed("lb", &mut second, |_| ()).await.unwrap();
    lab.ensure("plain", |_| ()).await;
    assert_eq!(placements::delete(&lab, &first).await.0, DeleteOutcome::NotOwned);
    let pruned = prune(&lab, |request| request.placement = Some(first)).await;
    assert_eq!(reasons(&pruned.findings), ["LEFT_ALONE"; 2]);
    assert_eq!(names(&lab).await, ["lb", "plain"]);
}

#[tokio::test]
async fn a_waiting_delete_spares_a_successor() {
    let lab = Lab::new("delete-wait").await;
    let hold = |finalizers| json!({"metadata": {"finalizers": finalizers}});
    let flags = "lb --owner Test/owner --secret infra";
    for _ in 0..5 {
        lab.ensure("lb", |_| ()).await;
        let old = lab.infra.patch(&lab.service("lb"), hold(json!(["example.net/cloud"]))).await;
        let streams = async |count| {
            until("they wait", async || lab.server.metric("infralb_streams").await == count).await;
        };
        streams(0).await;
        let by_api = lab.delete("lb", |request| request.wait = Some(seconds(60)));
        let by_cli = async {
            lab.infra
                .until(&lab.service("lb"), |old| old["metadata"]["deletionTimestamp"].is_string())
                .await;
            run(lab.cli(&format!("delete {flags} --wait"))).await
        };
        let ensure = async {
            streams(1).await;
            run(lab.cli(&format!("ensure {flags} --port 80 --type ClusterIP --wait"))).await
        };
        let release = async {
            streams(2).await;
            lab.infra.patch(&lab.service("lb"), hold(json!(null))).await;
        };
        let (by_api, by_cli, ensured, ()) = tokio::join!(by_api, by_cli, ensure, release);
        assert_eq!(
            (by_api.outcome(), by_cli.0, ensured.0),
            (DeleteOutcome::Deleted, 0, 0),
            "{by_cli:?} {ensured:?}"
        );
        let new = lab.infra.get(&lab.service("lb")).await;
        assert!(!new.is_null() && new["metadata"]["uid"] != old["metadata"]["uid"]);
        lab.delete("lb", |_| ()).await;
    }
}

#[tokio::test]
async fn a_delete_names_the_old_namespace() {
    let lab = Lab::new("old-default").await;
    lab.ensure("lb", |_| ()).await;
    let data = secret_data(&[("namespace", "new-default")]);
    lab.management.patch(&path("secrets", lab.ns, "infra"), json!({"data": data})).await;
    until("the change is seen", async || lab.get("lb", false).await.is_err()).await;
    let reply = lab.delete("lb", |_| ()).await;
    assert_eq!(reply.outcome(), DeleteOutcome::Absent);
    assert_says(&reply.findings[0].message, &["old-default/lb"]);
    assert_eq!(names(&lab).await, ["lb"]);
}

#[tokio::test]
async fn a_dry_run_deletes_nothing() {
    let lab = Lab::new("dry-delete").await;
    lab.use_account(lab.ns, &[rule("get list watch create patch", "services")]).await;
    let dry_run = |request: &mut v1::DeleteLoadBalancerRequest| request.dry_run = true;
    assert_eq!(lab.delete("lb", dry_run).await.outcome(), DeleteOutcome::Absent);
    lab.ensure("lb", |_| ()).await;
    let before = lab.infra.get(&lab.service("lb")).await;
    let refused = lab.try_delete("lb", dry_run).await;
    assert_error(refused, Code::FailedPrecondition, "INFRA_FORBIDDEN", &["`delete`"]);

    lab.infra.grant((lab.ns, "limited"), lab.ns, &[rule("delete", "services")]).await;
    assert_eq!(lab.delete("lb", dry_run).await.outcome(), DeleteOutcome::Deleted);
    let release = lab.delete("lb", |request| {
        request.dry_run = true;
        request.keep_service = true;
    });
    assert_eq!(release.await.outcome(), DeleteOutcome::Released);
    assert_eq!(lab.infra.get(&lab.service("lb")).await, before);
    assert_eq!(lab.get("lb", false).await.unwrap().r#ref.unwrap().owner, lab.target("").owner);
}

#[tokio::test]
async fn prune_spares_other_owners() {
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
async fn prune_outlasts_a_late_create() {
    let lab = Lab::new("prune-settle").await;
    let placement = renew(&lab, "").await;
    let call = async || {
        let reply = prune(&lab, |request| request.placement = Some(placement.clone())).await;
        (reply.outcome(), reply.retry_after)
    };
    assert_eq!(call().await.0, DeleteOutcome::Deleting);
    let late = placements::ensure(&lab, &placement).await.unwrap();
    assert_eq!(late.outcome(), v1::EnsureOutcome::Created);
    settle(call).await;
    renew(&lab, &placement).await;
}
