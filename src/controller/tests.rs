//! Each case feeds an object and replies to the decision, and looks at the action.

use std::time::Duration;

use serde_json::{Value, json};

use super::{
    decide::{Pass, State},
    leave::skipped_finalizer,
};
use crate::{
    api::{status::CallError, v1},
    capi::{FINALIZER, InfraCluster, KUBEVIRT, MANAGED_BY, PLACEMENT, Subject},
    model::Reason,
    reconcile::{Action, Memory, Next, Outcome, Replies},
};

const UPSTREAM: &str = KUBEVIRT.upstream_finalizer;
const PLACED: &str =
    r#"{"name":"prod-lb","service":"prod-lb","namespace":"vms","createToken":"1"}"#;
const PUBLISHED: &str = r#"{"name":"prod-lb","service":"prod-lb","namespace":"vms","published":{"kind":"Ingress","host":"192.0.2.1","port":6443},"infra":"aa"}"#;

struct Case {
    object: Value,
    cluster: Value,
    replies: Replies,
    memory: Memory,
    state: State,
}

impl Case {
    fn new() -> Self {
        let owner =
            json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "name": "prod"});
        let metadata = json!({"name": "prod", "namespace": "lab", "ownerReferences": [owner], "annotations": {MANAGED_BY: "infralb"}});
        let template = json!({"metadata": {"namespace": "vms"}, "spec": {"type": "LoadBalancer"}});
        Self {
            object: json!({"metadata": metadata, "spec": {"controlPlaneServiceTemplate": template}}),
            cluster: json!({"metadata": {}}),
            replies: Replies::default(),
            memory: Memory::default(),
            state: State::default(),
        }
    }

    fn placed(placement: &str) -> Self {
        Self::new().annotated(PLACEMENT, placement).with(
            "/metadata",
            "finalizers",
            json!([FINALIZER]),
        )
    }

    fn running() -> Self {
        let endpoint = json!({"host": "192.0.2.1", "port": 6443});
        Self::placed(PUBLISHED).with("/spec", "controlPlaneEndpoint", endpoint).with(
            "",
            "status",
            json!({"ready": true}),
        )
    }

    fn with(mut self, parent: &str, key: &str, value: Value) -> Self {
        self.object.pointer_mut(parent).unwrap()[key] = value;
        self
    }

    fn annotated(self, key: &str, value: &str) -> Self {
        self.with("/metadata/annotations", key, value.into())
    }

    fn unmanaged(mut self) -> Self {
        self.object["metadata"]["annotations"].as_object_mut().unwrap().remove(MANAGED_BY);
        self
    }

    fn deleted(self) -> Self {
        self.with("/metadata", "deletionTimestamp", "2026-01-01T00:00:00Z".into())
    }

    fn parsed(&self) -> InfraCluster {
        serde_json::from_value(self.object.clone()).unwrap()
    }

    fn found(mut self, balancer: v1::LoadBalancer) -> Self {
        let subject = Subject { adapter: &KUBEVIRT, object: &self.parsed() };
        let reply =
            v1::GetEndpointResponse { load_balancer: Some(balancer), create_token: "1".into() };
        self.replies.gets.push((subject.target(&subject.usual().unwrap()), Ok(reply)));
        self
    }

    fn ensured(mut self, balancer: v1::LoadBalancer) -> Self {
        let create_token = if balancer.state() == v1::State::Absent { "2" } else { "" }.into();
        let outcome = v1::EnsureOutcome::Unchanged.into();
        self.replies.ensure = Some(Ok(v1::EnsureLoadBalancerResponse {
            load_balancer: Some(balancer),
            outcome,
            create_token,
            ..Default::default()
        }));
        self
    }

    fn refused(mut self, reason: Reason) -> Self {
        self.replies.ensure = Some(Err(CallError::from(reason.error("no"))));
        self
    }

    fn delete_gave(mut self, outcome: v1::DeleteOutcome) -> Self {
        self.replies.delete = Some(Ok(v1::DeleteLoadBalancerResponse {
            outcome: outcome.into(),
            ..Default::default()
        }));
        self
    }

    fn decide(mut self) -> Result<Outcome, Box<Action>> {
        let subject = Subject { adapter: &KUBEVIRT, object: &self.parsed() };
        let cluster = serde_json::from_value(self.cluster.take()).unwrap();
        let Self { replies, memory, state, .. } = &mut self;
        Pass {
            subject,
            cluster: Some(&cluster),
            replies,
            memory,
            state,
            outage_grace: Duration::from_secs(30),
        }
        .decide()
    }

    /// The decision in a few words.
    fn words(self) -> String {
        match self.decide().map_err(|action| *action) {
            Ok(Outcome { status, events, next }) => {
                let reasons: Vec<_> = events.iter().map(|event| event.reason.as_str()).collect();
                let next = if matches!(next, Next::After(_)) {
                    "later".into()
                } else {
                    format!("{next:?}")
                };
                format!("{}{reasons:?} {next}", if status.is_some() { "status " } else { "" })
            }
            Err(Action::Patch(patch)) => {
                format!("patch {}", patch["metadata"]["annotations"][PLACEMENT].as_str().unwrap())
            }
            Err(Action::PatchStatus(patch)) => format!("ready={}", patch["status"]["ready"]),
            Err(Action::Release(patch, _)) => {
                format!("release {}", patch["metadata"]["finalizers"])
            }
            Err(Action::Ensure(request)) => format!("ensure token={}", request.create_token),
            Err(Action::Delete(request)) => {
                format!("delete keep={} settle={}", request.keep_service, request.settle_token)
            }
            Err(Action::Get(_)) => "get".into(),
            Err(Action::List(_)) => "list".into(),
            Err(other) => panic!("{other:?}"),
        }
    }
}

fn balancer(state: v1::State) -> v1::LoadBalancer {
    let owner =
        v1::Owner { kind: "KubevirtCluster".into(), namespace: "lab".into(), name: "prod".into() };
    let endpoint =
        (state == v1::State::Ready).then(|| v1::Endpoint { host: "192.0.2.1".into(), port: 6443 });
    let address = v1::Address { kind: v1::AddressKind::Ingress.into(), endpoint: endpoint.clone() };
    v1::LoadBalancer {
        r#ref: Some(v1::LoadBalancerRef {
            owner: (state != v1::State::Absent).then_some(owner),
            namespace: "vms".into(),
            ..Default::default()
        }),
        service_name: "prod-lb".into(),
        state: state.into(),
        addresses: endpoint.iter().map(|_| address.clone()).collect(),
        endpoint,
        infra_id: "aa".into(),
        backends: Some(v1::BackendCount { ready: 1, total: 1 }),
        ..Default::default()
    }
}

#[track_caller]
fn assert_table(rows: impl IntoIterator<Item = (Case, String)>) {
    for (index, (case, expected)) in rows.into_iter().enumerate() {
        assert_eq!(case.words(), expected, "row {index}");
    }
}

#[test]
fn a_new_cluster_is_recorded_before_it_is_made_and_published_before_it_is_ready() {
    use v1::State::{Absent, Pending, Ready};
    let placed = || Case::placed(PLACED).found(balancer(Absent));
    let mut unanswered = placed().ensured(balancer(Ready));
    unanswered.memory.unanswered = true;
    assert_table([
        (Case::new(), "get".into()),
        (Case::new().found(balancer(Absent)), format!("patch {PLACED}")),
        (placed(), "ensure token=1".into()),
        (placed().ensured(balancer(Absent)), format!("patch {}", PLACED.replace('1', "2"))),
        (placed().ensured(balancer(Pending)), "[] later".into()),
        (placed().ensured(balancer(Ready)), format!("patch {PUBLISHED}")),
        (
            unanswered,
            format!("patch {}", PUBLISHED.replace(r#""aa""#, r#""aa","createToken":"1""#)),
        ),
        (
            Case::running().with("", "status", json!({})).ensured(balancer(Ready)),
            r#"status ["Serving"] later"#.into(),
        ),
        (Case::running(), "ensure token=".into()),
    ]);
}

#[test]
fn a_cluster_with_its_own_endpoint_is_ready_at_once_and_not_yet_reported_as_pending() {
    let own = || {
        Case::placed(r#"{"name":"prod-lb","service":"prod-lb","namespace":"vms","infra":"aa"}"#)
            .with("/spec", "controlPlaneEndpoint", json!({"host": "api.example.net", "port": 443}))
            .ensured(balancer(v1::State::Pending))
    };
    let ready = || own().with("", "status", json!({"ready": true}));
    let mut overdue = ready();
    overdue.memory.patience(&balancer(v1::State::Pending));
    overdue.memory.now += Duration::from_secs(3);
    assert_table([
        (own(), "ready=true".into()),
        (ready(), "[] later".into()),
        (overdue, r#"status ["Pending"] OnChange"#.into()),
    ]);
}

#[test]
fn managed_by_in_another_case_or_with_spaces_is_no_hand_back() {
    let spelt = |value| (Case::running().annotated(MANAGED_BY, value), "ensure token=".into());
    assert_table(["InfraLB", " infralb\n"].map(spelt));
}

#[test]
fn a_refusal_is_shown_at_once_and_an_outage_only_after_its_grace() {
    let running = || Case::running().found(balancer(v1::State::Ready));
    assert_table([
        (running().refused(Reason::WouldDisrupt), r#"status ["WouldDisrupt"] OnChange"#.into()),
        (running().refused(Reason::InfraChanged), r#"status ["InfraChanged"] Retry(0ns)"#.into()),
        (Case::running().refused(Reason::InfraUnreachable), "[] Retry(0ns)".into()),
        (
            running().annotated("infralb.io/prot", "1"),
            r#"status ["InvalidOption"] OnChange"#.into(),
        ),
    ]);
}

#[test]
fn a_replaced_object_finds_its_service_and_its_address_again() {
    let replaced = || Case::new().with("", "status", json!({"ready": true}));
    assert_table([
        (replaced().found(balancer(v1::State::Ready)), format!("patch {PUBLISHED}")),
        (replaced().found(balancer(v1::State::Absent)), "list".into()),
    ]);
}

#[test]
fn a_deletion_settles_only_after_an_unanswered_create_and_keeps_the_finalizer_until_it_is_final() {
    let deleted = || Case::placed(PLACED).deleted().found(balancer(v1::State::Ready));
    let mut unanswered = deleted();
    unanswered.memory.unanswered = true;
    let held = || deleted().delete_gave(v1::DeleteOutcome::Deleting);
    assert_table([
        (deleted(), "delete keep=false settle=".into()),
        (unanswered, "delete keep=false settle=1".into()),
        (held(), r#"status ["FinalizerPending"] OnChange"#.into()),
        (held().annotated("infralb.io/abandon", "true"), "release []".into()),
        (deleted().delete_gave(v1::DeleteOutcome::Deleted), "release []".into()),
    ]);
}

#[test]
fn a_hand_back_is_made_only_where_nothing_would_undo_it() {
    let running = || Case::running().found(balancer(v1::State::Ready));
    let asked = || running().annotated("infralb.io/hand-back", "true");
    let applied_by = |manager: &str| {
        let fields = json!({"f:metadata": {"f:annotations": {format!("f:{MANAGED_BY}"): {}}}});
        asked().with(
            "/metadata",
            "managedFields",
            json!([{"manager": manager, "operation": "Apply", "fieldsV1": fields}]),
        )
    };
    let mut put_back = asked().ensured(balancer(v1::State::Ready));
    put_back.state.handed_back = Some(put_back.memory.now);
    let blocked = r#"status ["HandBackBlocked", "Serving"] OnChange"#;
    assert_table([
        (running().unmanaged(), "delete keep=true settle=".into()),
        (applied_by("kubectl"), "delete keep=true settle=".into()),
        (asked().delete_gave(v1::DeleteOutcome::Released), format!(r#"release ["{UPSTREAM}"]"#)),
        (
            running().annotated(MANAGED_BY, "kamaji").delete_gave(v1::DeleteOutcome::Released),
            "release []".into(),
        ),
        (applied_by("capi-topology").ensured(balancer(v1::State::Ready)), blocked.into()),
        (put_back, blocked.into()),
        (Case::new().unmanaged(), "[] Forget".into()),
    ]);
}

#[test]
fn only_an_object_that_was_deleted_with_its_finalizer_on_loses_its_service_unasked() {
    let moved = Case::running().annotated("clusterctl.cluster.x-k8s.io/delete-for-move", "");
    let cases = [Case::running(), Case::running().deleted(), moved, Case::new()];
    assert_eq!(cases.map(|case| skipped_finalizer(&case.parsed())), [true, false, false, false]);
}
