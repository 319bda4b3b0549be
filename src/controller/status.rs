//! What an object shows: report → status and Events.

use std::time::Duration;

use serde_json::{Value, json};

use super::{
    memory::Memory,
    serving::{self, Facts, Seen, is_shown},
};
use crate::{
    capi::{AVAILABLE, FINALIZER, SERVING, Subject},
    reconcile::StatusUpdate,
    report::{Event, Report, ReportReason, Status},
};

pub const PAUSED: &str = "Paused";

/// The status patch and Events for `report`. A transient error is held back for `outage_grace`.
pub fn update(
    facts: Facts,
    memory: &mut Memory,
    report: &Report,
    outage_grace: Duration,
) -> StatusUpdate {
    let Facts { subject, seen, now, .. } = facts;
    let object = subject.object;
    // `clusterctl move` drops the status, so readiness is recovered from the placement's address.
    let is_provisioned = match seen {
        Seen::Nothing | Seen::Unchanged(_) => {
            facts.balancer().is_some_and(|balancer| subject.published(balancer).is_some())
        }
        Seen::Service(_) | Seen::JustPublished(_) => true,
    };
    let ready = object.status.ready || (object.endpoint().is_some() && is_provisioned);
    let grace = if ready && !object.meta.is_deleting() { outage_grace } else { Duration::ZERO };
    if let Some(delay) = memory.reporter.delay(report, grace, now)
        && ready == object.status.ready
    {
        return StatusUpdate::after(delay);
    }
    // In a dry run and after a hand-back the status is upstream's.
    if !object.is_managed() && !object.meta.is_deleting() {
        let events = Vec::from_iter(memory.reporter.announce(report, false, now));
        return StatusUpdate { events, ..StatusUpdate::default() };
    }
    let (serving, mut update) = serving::follow(facts, &mut memory.serving, report);
    update.patch = status(subject, report, serving.as_ref(), ready);
    if let Seen::JustPublished(_) = seen {
        memory.reporter.announce_later(now);
    } else {
        let is_shown = is_shown(subject, AVAILABLE, report);
        update.events.splice(0..0, memory.reporter.announce(report, is_shown, now));
    }
    let first = if object.meta.is_deleting() { "Deleting" } else { AVAILABLE };
    memory.shown = [(first, report.clone())]
        .into_iter()
        .chain(serving.map(|serving| (SERVING, serving)))
        .collect();
    update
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
    // `clusterctl describe` shows only `Ready`, so its message includes any current problem.
    let mut message = "The control plane has its endpoint.".to_owned();
    if let Some(cause) =
        [report].into_iter().chain(serving).find(|cause| cause.status != Status::True)
    {
        message = format!(
            "The control plane has its endpoint, but {}: {}",
            cause.event.reason, cause.event.message
        );
    }
    // `Ready` can be False during deletion, since CAPK deletes a machine's VM without checking it.
    let readiness = if object.meta.is_deleting() {
        deleting(&report.event.message)
    } else if ready {
        Report::fine(ReportReason::Available, &message)
    } else {
        Report { status: Status::False, ..report.clone() }
    };
    let mut conditions = object.status.conditions.to_vec();
    let mut changed = becomes_ready;
    let running = pause_report(false);
    for (kind, report) in [
        ("Ready", Some(&readiness)),
        (AVAILABLE, Some(report)),
        (SERVING, serving),
        (PAUSED, Some(&running)),
    ] {
        changed |=
            report.is_some_and(|report| report.set(&mut conditions, kind, object.meta.generation));
    }
    let status =
        json!({"ready": ready, "initialization": {"provisioned": ready}, "conditions": conditions});
    changed.then(|| json!({"status": status}))
}

fn deleting(message: &str) -> Report {
    Report { status: Status::False, event: Event::normal(ReportReason::Deleting, message) }
}

fn pause_report(is_paused: bool) -> Report {
    if is_paused {
        Report::fine(
            ReportReason::Paused,
            "Edits and a deletion wait until the cluster is unpaused.",
        )
    } else {
        Report {
            status: Status::False,
            event: Event::normal(ReportReason::NotPaused, "It is not paused."),
        }
    }
}

/// The patch for the start or the end of a pause. The first `False` comes with the other conditions.
pub fn pause(Subject { adapter, object }: Subject, is_paused: bool) -> Option<Value> {
    let mut held = object.status.conditions.iter();
    let was_paused = held.any(|held| held.kind == PAUSED && held.status == "True");
    let is_ours = object.is_managed() && (was_paused || object.meta.has_finalizer(FINALIZER));
    if !adapter.has_conditions || !is_ours || is_paused == was_paused {
        return None;
    }
    let mut conditions = object.status.conditions.to_vec();
    pause_report(is_paused).set(&mut conditions, PAUSED, object.meta.generation);
    Some(json!({"status": {"conditions": conditions}}))
}

/// The final conditions of a deleted object that other finalizers keep after its load balancer is gone.
pub fn after_deletion(Subject { adapter, object }: Subject) -> Option<Value> {
    let is_others =
        |held: &String| ![FINALIZER, adapter.upstream_finalizer].contains(&held.as_str());
    if !adapter.has_conditions
        || !object.is_managed()
        || !object.meta.finalizers.iter().any(is_others)
    {
        return None;
    }
    let report = deleting("The load balancer has been removed.");
    let mut conditions = object.status.conditions.to_vec();
    let changed = ["Ready", AVAILABLE, SERVING]
        .map(|kind| report.set(&mut conditions, kind, object.meta.generation));
    changed.contains(&true).then(|| json!({"status": {"conditions": conditions}}))
}
