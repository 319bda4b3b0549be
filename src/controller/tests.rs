//! Each case gives an object, and perhaps a reply, to one of the decisions.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    decide::{self, Due},
    memory::Memory,
    patches,
    serving::{Facts, Seen},
    status,
};
use crate::{
    api::{status::CallError, v1},
    capi::{FINALIZER, InfraCluster, KUBEVIRT, MANAGED_BY, PLACEMENT, Subject},
    model::{FindingReason, Reason},
    reconcile::StatusUpdate,
    report::Report,
};

const UPSTREAM: &str = KUBEVIRT.upstream_finalizer;

struct Case(Value);

impl Case {
    fn new() -> Self {
        let owner =
            json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "name": "prod"});
        let metadata = json!({"name": "prod", "namespace": "lab", "ownerReferences": [owner], "annotations": {MANAGED_BY: "infralb"}});
        let template = json!({"metadata": {"namespace": "vms"}, "spec": {"type": "LoadBalancer"}});
        Self(json!({"metadata": metadata, "spec": {"controlPlaneServiceTemplate": template}}))
    }

    fn placed() -> Self {
        Self::new().annotated(PLACEMENT, "stored").with(
            "/metadata",
            "finalizers",
            json!([FINALIZER]),
        )
    }

    fn moved() -> Self {
        Self::placed().with(
            "/spec",
            "controlPlaneEndpoint",
            json!({"host": "192.0.2.1", "port": 6443}),
        )
    }

    fn running() -> Self {
        Self::moved().with("", "status", json!({"ready": true}))
    }

    fn with(mut self, parent: &str, key: &str, value: Value) -> Self {
        self.0.pointer_mut(parent).unwrap()[key] = value;
        self
    }

    fn annotated(self, key: &str, value: &str) -> Self {
        self.with("/metadata/annotations", key, value.into())
    }

    fn unmanaged(mut self) -> Self {
        self.0["metadata"]["annotations"].as_object_mut().unwrap().remove(MANAGED_BY);
        self
    }

    fn deleted(self) -> Self {
        self.with("/metadata", "deletionTimestamp", "2026-01-01T00:00:00Z".into())
    }

    fn ask<T>(&self, decision: impl FnOnce(Subject) -> T) -> T {
        let object: InfraCluster = serde_json::from_value(self.0.clone()).unwrap();
        decision(Subject { adapter: &KUBEVIRT, object: &object })
    }

    fn due(&self, memory: &Memory) -> &'static str {
        let cluster = serde_json::from_value(json!({"metadata": {}})).unwrap();
        self.ask(|subject| match decide::due(subject, Some(&cluster), memory) {
            Due::Nothing(_) => "nothing",
            Due::Refuse(_) => "refuse",
            Due::Manage(_) => "manage",
            Due::DryRun(_) => "dry run",
            Due::Follow => "follow",
            Due::HandBack => "hand back",
            Due::Finalize => "finalize",
            Due::AbandonTenant => "abandon tenant",
        })
    }

    fn failed(&self, reason: Reason, seen: &Seen) -> StatusUpdate {
        let report = Report::of_error(&CallError::from(reason.error("no")));
        self.ask(|subject| {
            let facts = Facts { subject, cluster: None, seen, now: Instant::now() };
            status::update(facts, &mut Memory::default(), &report, Duration::from_secs(30))
        })
    }
}

fn ready() -> v1::LoadBalancer {
    let endpoint = Some(v1::Endpoint { host: "192.0.2.1".into(), port: 6443 });
    v1::LoadBalancer {
        r#ref: Case::new().ask(|subject| subject.get().r#ref),
        state: v1::State::Ready.into(),
        published_address: Some(v1::Address {
            kind: v1::AddressKind::Ingress.into(),
            endpoint: endpoint.clone(),
        }),
        endpoint,
        placement: "stored".into(),
        backends: Some(v1::BackendCount { ready: 1, total: 1 }),
        ..Default::default()
    }
}

#[test]
fn each_object_gets_what_is_due() {
    for (case, due) in [
        (Case::new(), "manage"),
        (Case::running().annotated(MANAGED_BY, " InfraLB\n"), "manage"),
        (Case::running().annotated("infralb.io/prot", "1"), "refuse"),
        (Case::new().annotated("infralb.io/existing-service", "mine"), "follow"),
        (Case::new().unmanaged(), "nothing"),
        (Case::new().unmanaged().annotated("infralb.io/dry-run", "true"), "dry run"),
        (Case::running().unmanaged(), "hand back"),
        (Case::running().deleted(), "finalize"),
        (Case::new().deleted(), "nothing"),
    ] {
        assert_eq!(case.due(&Memory::default()), due, "{}", case.0);
    }
}

#[test]
fn a_hand_back_is_made_only_where_nothing_would_undo_it() {
    let asked = || Case::running().annotated("infralb.io/hand-back", "true");
    let applied_by = |manager: &str| {
        let fields = json!({"f:metadata": {"f:annotations": {format!("f:{MANAGED_BY}"): {}}}});
        asked().with(
            "/metadata",
            "managedFields",
            json!([{"manager": manager, "operation": "Apply", "fieldsV1": fields}]),
        )
    };
    assert_eq!(applied_by("kubectl").due(&Memory::default()), "hand back");
    assert_eq!(applied_by("capi-topology").due(&Memory::default()), "manage");
    assert_eq!(
        asked().due(&Memory { handed_back: Some(Instant::now()), ..Memory::default() }),
        "manage"
    );
}

#[test]
fn a_hand_back_gives_upstream_its_finalizer_unless_another_manages_the_object() {
    let finalizers = |case: Case| case.ask(patches::hand_back)["metadata"]["finalizers"].clone();
    assert_eq!(finalizers(Case::running()), json!([UPSTREAM]));
    assert_eq!(finalizers(Case::running().annotated(MANAGED_BY, "kamaji")), json!([]));
}

#[test]
fn a_placement_is_stored_with_the_finalizer_and_only_if_it_differs() {
    let reserve = |case: Case| case.ask(|subject| patches::reserve(subject, "stored"));
    let metadata = json!({"finalizers": [FINALIZER], "annotations": {PLACEMENT: "stored"}});
    assert_eq!(reserve(Case::new()), Some(json!({"metadata": metadata})));
    assert_eq!(reserve(Case::placed()), None);
}

#[test]
fn only_an_address_that_works_is_published_and_only_once() {
    let publish = |case: Case, balancer| case.ask(|subject| patches::publish(subject, &balancer));
    let lost = v1::LoadBalancer {
        findings: vec![FindingReason::AddressChanged.finding("", "").into()],
        ..ready()
    };
    assert_eq!(
        publish(Case::placed(), ready()).unwrap()["spec"]["controlPlaneEndpoint"]["host"],
        "192.0.2.1"
    );
    assert_eq!(publish(Case::placed(), lost), None);
    assert_eq!(publish(Case::running(), ready()), None);
}

#[test]
fn a_refusal_is_shown_at_once_and_an_outage_only_after_its_grace() {
    let refused = Case::running().failed(Reason::WouldDisrupt, &Seen::Nothing);
    assert!(refused.patch.is_some() && refused.events[0].reason == "WouldDisrupt");
    let outage = Case::running().failed(Reason::InfraUnreachable, &Seen::Nothing);
    assert!(outage.patch.is_none() && outage.events.is_empty());
}

#[test]
fn a_moved_cluster_is_ready_beside_a_refusal_only_if_its_load_balancer_is_its_own() {
    for managed_elsewhere in [false, true] {
        let seen = Seen::Unchanged(Box::new(Ok(v1::LoadBalancer { managed_elsewhere, ..ready() })));
        let patch = Case::moved().failed(Reason::WouldDisrupt, &seen).patch.unwrap();
        assert_eq!(patch["status"]["ready"], !managed_elsewhere);
    }
}

#[test]
fn the_users_own_service_is_never_deleted() {
    let deletes = |case: Case, name| {
        case.annotated("infralb.io/existing-service", name).ask(decide::deletion).is_some()
    };
    assert!(!deletes(Case::new(), "prod-lb"));
    assert!(deletes(Case::new(), "mine") && deletes(Case::placed(), "prod-lb"));
}

#[test]
fn only_an_object_that_was_deleted_with_its_finalizer_on_loses_its_service_unasked() {
    let moved = Case::running().annotated("clusterctl.cluster.x-k8s.io/delete-for-move", "");
    let cases = [Case::running(), Case::running().deleted(), moved, Case::new()];
    let skipped = cases.map(|case| case.ask(|subject| decide::skipped_finalizer(subject.object)));
    assert_eq!(skipped, [true, false, false, false]);
}
