//! What an object shows: reply → patches and Events.

use std::time::Duration;

use serde_json::{Value, json};

use super::{decide::Pass, serving};
use crate::{
    api::v1,
    capi::{AVAILABLE, FINALIZER, PLACEMENT, Placement, SERVING, Subject},
    reconcile::{Action, Next, Outcome, Step},
    report::{Report, ReportReason, Status},
};

/// What this pass has seen of the object's Service.
#[derive(Clone, Copy)]
pub enum Seen<'a> {
    Nothing,
    Service(&'a v1::LoadBalancer),
    /// Another pass follows, so the Event need not delay other clusters' readiness.
    JustPublished(&'a v1::LoadBalancer),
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

/// Has the object ready, ahead of its conditions.
pub fn set_ready(Subject { adapter, object }: Subject) -> Step<()> {
    if object.status.ready {
        return Ok(());
    }
    let mut patch = json!({"status": {"ready": true}});
    if adapter.has_conditions {
        patch["status"]["initialization"] = json!({"provisioned": true});
    }
    Action::PatchStatus(patch).first()
}

/// Puts `report` on the object and into an Event, unless it may yet pass by itself.
pub fn show(pass: &mut Pass, report: &Report, seen: Seen) -> Step<Outcome> {
    let subject = pass.subject;
    let object = subject.object;
    // `clusterctl move` drops the status, but the placement remembers.
    let was_published =
        || subject.recorded().is_some_and(|placement| placement.published.is_some());
    let ready = object.status.ready
        || (object.endpoint().is_some() && (!matches!(seen, Seen::Nothing) || was_published()));
    let grace =
        if ready && !object.meta.is_deleting() { pass.outage_grace } else { Duration::ZERO };
    if let Some(delay) = pass.memory.delay(report, grace)
        && ready == object.status.ready
    {
        return Ok(Next::After(delay).into());
    }
    // In a dry run and after a hand-back the status is upstream's.
    if !object.is_managed() && !object.meta.is_deleting() {
        return Ok(Outcome {
            events: Vec::from_iter(pass.memory.announce(report, false)),
            ..Outcome::default()
        });
    }
    let (serving, mut outcome) = serving::follow(pass, report, seen)?;
    outcome.status = status(subject, report, serving.as_ref(), ready);
    if let Seen::JustPublished(_) = seen {
        pass.memory.announce_later();
    } else {
        let is_shown = is_shown(subject, AVAILABLE, report);
        outcome.events.splice(0..0, pass.memory.announce(report, is_shown));
    }
    let first = if object.meta.is_deleting() { "Deleting" } else { AVAILABLE };
    pass.state.shown = [(first, report.clone())]
        .into_iter()
        .chain(serving.map(|serving| (SERVING, serving)))
        .collect();
    Ok(outcome)
}

/// An object without conditions is taken to show whatever is fine.
pub fn is_shown(Subject { adapter, object }: Subject, kind: &str, report: &Report) -> bool {
    if !adapter.has_conditions {
        return object.status.ready && !report.event.is_warning;
    }
    object
        .status
        .conditions
        .iter()
        .any(|condition| condition.kind == kind && report.is_shown_by(condition))
}

/// `None` when the status already says it. Fields that some CRD releases prune are not compared.
fn status(
    Subject { adapter, object }: Subject,
    report: &Report,
    serving: Option<&Report>,
    ready: bool,
) -> Option<Value> {
    let becomes_ready = ready && !object.status.ready;
    if !adapter.has_conditions {
        return becomes_ready.then(|| json!({"status": {"ready": true}}));
    }
    // `clusterctl describe` shows only this condition, so its message has the standing cause.
    let mut message = "The control plane has its endpoint.".to_owned();
    if let Some(cause) =
        [report].into_iter().chain(serving).find(|cause| cause.status != Status::True)
    {
        message = format!(
            "The control plane has its endpoint, but {}: {}",
            cause.event.reason, cause.event.message
        );
    }
    let readiness = if ready {
        Report::fine(ReportReason::Available, &message)
    } else {
        Report { status: Status::False, ..report.clone() }
    };
    let mut conditions = object.status.conditions.to_vec();
    let mut changed = becomes_ready;
    for (kind, report) in
        [("Ready", Some(&readiness)), (AVAILABLE, Some(report)), (SERVING, serving)]
    {
        changed |=
            report.is_some_and(|report| report.set(&mut conditions, kind, object.meta.generation));
    }
    let status =
        json!({"ready": ready, "initialization": {"provisioned": ready}, "conditions": conditions});
    changed.then(|| json!({"status": status}))
}
