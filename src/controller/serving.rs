//! When the condition `EndpointServing` changes, and when that is worth an Event.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use super::{decide::has_foreign_owner, memory::LastServing};
use crate::{
    api::{status::CallError, v1},
    backoff,
    capi::{self, Cluster, FINALIZER, SERVING, ServingCondition, Subject},
    reconcile::StatusUpdate,
    report::{Report, Status},
};

/// This many consecutive changes are written at once. Later ones back off exponentially.
const UNTHROTTLED_CHANGES: u32 = 5;
const LONGEST_PAUSE: Duration = Duration::from_mins(1);
/// A pause this long between two changes resets their count.
const FLAP_WINDOW: Duration = Duration::from_mins(5);

/// What a pass has seen of the object's Service.
pub enum Seen {
    Nothing,
    /// The reply to a read after a refusal.
    Unchanged(Box<Result<v1::LoadBalancer, CallError>>),
    Service(Box<v1::LoadBalancer>),
    /// The address was just published. The Event is left to the next pass, so that writing it does
    /// not delay other clusters' readiness.
    JustPublished(Box<v1::LoadBalancer>),
}

/// What the conditions are made from.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub subject: Subject<'a>,
    pub cluster: Option<&'a Cluster>,
    pub seen: &'a Seen,
    pub now: Instant,
}

impl<'a> Facts<'a> {
    /// The object's load balancer, if it was seen.
    pub fn balancer(self) -> Option<&'a v1::LoadBalancer> {
        let subject = self.subject;
        let is_users = |found| {
            !subject.object.meta.has_finalizer(FINALIZER) && !has_foreign_owner(subject, found)
        };
        match self.seen {
            Seen::Nothing => None,
            Seen::Unchanged(read) => {
                (**read).as_ref().ok().filter(|found| subject.owns(found) || is_users(found))
            }
            Seen::Service(balancer) | Seen::JustPublished(balancer) => Some(balancer),
        }
    }
}

/// Whether a load balancer may still be running, although `available` reports a rejected request.
pub fn may_be_running(subject: Subject, available: &Report) -> bool {
    subject.object.is_managed()
        && !subject.object.meta.is_deleting()
        && !subject.placement().is_empty()
        && available.status != Status::Unknown
}

/// The condition to write, with an update that has its Event and the time of the next pass.
/// `available` is the report on the address. `None` leaves the condition as it is.
pub fn follow(
    facts: Facts,
    last: &mut Option<Box<LastServing>>,
    available: &Report,
) -> (Option<Report>, StatusUpdate) {
    let mut update = StatusUpdate::default();
    let has_served = last.as_ref().is_some_and(|last| last.has_served);
    let Some(report) = serving_report(facts, available, has_served) else { return (None, update) };
    let now = facts.now;
    let mut changes = 0;
    if let Some(last) = last {
        if last.report == report {
            return (Some(report), update);
        }
        let pause = last
            .changes
            .checked_sub(UNTHROTTLED_CHANGES)
            .map(|beyond| backoff::doubled(Duration::from_secs(2), beyond, LONGEST_PAUSE));
        // Throttles only flapping backends. An address problem causes a status write anyway.
        if let Some(left) = pause.and_then(|pause| (last.at + pause).checked_duration_since(now))
            && available.status == Status::True
        {
            return (Some(last.report.clone()), StatusUpdate::after(left));
        }
        if now - last.at < FLAP_WINDOW {
            changes = last.changes + 1;
        }
    }
    let is_new = last.is_some() || !is_shown(facts.subject, SERVING, &report);
    let needs_event = report.event.is_warning || report.status == Status::True;
    if is_new && needs_event && available.status == Status::True {
        update.events.push(report.event.clone());
    }
    let has_served = has_served || report.status == Status::True;
    *last = Some(Box::new(LastServing { report: report.clone(), at: now, changes, has_served }));
    (Some(report), update)
}

fn serving_report(facts: Facts, available: &Report, has_served: bool) -> Option<Report> {
    let Facts { subject, cluster, seen, .. } = facts;
    let has_succeeded = matches!(seen, Seen::Service(_) | Seen::JustPublished(_));
    // The condition signals that infralb has taken over, so it is not written before that.
    if subject.object.meta.is_deleting() || (subject.take_over().is_some() && !has_succeeded) {
        return None;
    }
    if let Seen::Unchanged(read) = seen
        && let Err(error) = &**read
        && subject.object.endpoint().is_some()
    {
        return Some(Report { status: Status::Unknown, ..Report::of_error(error) });
    }
    let Some(balancer) = facts.balancer() else { return Some(available.clone()) };
    let ServingCondition { mut report, is_expected_at_startup } =
        capi::serving(subject, cluster, balancer);
    let is_coming_up = !has_served && capi::is_coming_up(subject, cluster, Timestamp::now());
    report.event.is_warning =
        report.status == Status::False && !(is_expected_at_startup && is_coming_up);
    Some(report)
}

/// Whether the status already shows `report`. For a kind without conditions, `ready` counts as
/// showing any report that is not a warning.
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
