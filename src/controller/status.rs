//! What an object shows: reply → patches and Events.

use std::time::Duration;

use serde_json::{Value, json};

use super::decide::Pass;
use crate::{
    capi::{AVAILABLE, FINALIZER, PLACEMENT, Placement, Subject},
    reconcile::{Action, Next, Outcome, Reason, Report, Status, Step},
};

/// Whether this pass has seen the object's Service.
#[derive(Clone, Copy, PartialEq)]
pub enum Seen {
    No,
    Yes,
    /// Another pass follows, so the Event need not delay other clusters' readiness.
    JustPublished,
}

/// Has `placement` recorded, and its address published where the object has no endpoint.
/// `superseded` are finalizers that no longer guard anything.
pub fn place(subject: Subject, placement: &Placement, superseded: &[&str]) -> Step<()> {
    let object = subject.object;
    let finalizers = if placement.existing {
        object.meta.finalizers_with(None, &[FINALIZER])
    } else {
        object.meta.finalizers_with(Some(FINALIZER), superseded)
    };
    let to_publish = if object.endpoint().is_none() { placement.published.as_ref() } else { None };
    if subject.recorded().as_ref() == Some(placement)
        && finalizers == object.meta.finalizers
        && to_publish.is_none()
    {
        return Ok(());
    }
    let mut patch = json!({"metadata": {"finalizers": finalizers, "annotations": {PLACEMENT: placement.stored()}}});
    if let Some(address) = to_publish {
        patch["spec"] = json!({"controlPlaneEndpoint": address.endpoint});
    }
    Action::Patch(patch).first()
}

/// Puts `report` on the object and into an Event, unless it may yet pass by itself.
pub fn show(pass: &mut Pass, report: &Report, seen: Seen) -> Outcome {
    let subject = pass.subject;
    let object = subject.object;
    // `clusterctl move` drops the status, but the placement remembers.
    let was_published =
        || subject.recorded().is_some_and(|placement| placement.published.is_some());
    let ready = object.status.ready
        || (object.endpoint().is_some() && (seen != Seen::No || was_published()));
    let grace =
        if ready && !object.meta.is_deleting() { pass.outage_grace } else { Duration::ZERO };
    if let Some(delay) = pass.memory.delay(report, grace)
        && ready == object.status.ready
    {
        return Next::After(delay).into();
    }
    // In a dry run and after a hand-back the status is upstream's.
    let is_ours = object.is_managed() || object.meta.is_deleting();
    let mut outcome = Outcome::default();
    if is_ours {
        outcome.status = status(subject, report, ready);
    }
    if seen == Seen::JustPublished {
        pass.memory.announce_later();
    } else {
        outcome.events.extend(pass.memory.announce(report, is_ours && is_shown(subject, report)));
    }
    outcome
}

fn is_shown(Subject { adapter, object }: Subject, report: &Report) -> bool {
    if !adapter.has_conditions {
        return object.status.ready && report.status == Status::True;
    }
    object
        .status
        .conditions
        .iter()
        .any(|condition| condition.kind == AVAILABLE && report.is_shown_by(condition))
}

/// `None` when the status already says it. Fields that some CRD releases prune are not compared.
fn status(Subject { adapter, object }: Subject, report: &Report, ready: bool) -> Option<Value> {
    let becomes_ready = ready && !object.status.ready;
    if !adapter.has_conditions {
        return becomes_ready.then(|| json!({"status": {"ready": true}}));
    }
    let readiness = if ready {
        Report::fine(Reason::Available, "The control plane has its endpoint.")
    } else {
        Report { status: Status::False, ..report.clone() }
    };
    let mut conditions = object.status.conditions.to_vec();
    let mut changed = readiness.set(&mut conditions, "Ready", object.meta.generation);
    changed |= report.set(&mut conditions, AVAILABLE, object.meta.generation);
    let status =
        json!({"ready": ready, "initialization": {"provisioned": ready}, "conditions": conditions});
    (changed || becomes_ready).then(|| json!({"status": status}))
}
