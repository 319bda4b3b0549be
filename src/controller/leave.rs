//! The two ways out: deletion, and the hand-back to upstream's controller.

use std::time::Duration;

use serde_json::json;

use super::{
    decide::Pass,
    status::{self, Seen},
};
use crate::{
    api::v1,
    capi::{
        FINALIZER, InfraCluster, MANAGED_BY, PLACEMENT, Placement, SERVING, Subject, is_paused,
        options::{ABANDON, DELETE_NAMESPACE, EXISTING_SERVICE, HAND_BACK, is_on},
    },
    model::text::quote,
    reconcile::{Action, Next, Outcome, Step, retry_after},
    report::{Event, Report, ReportReason, Status},
};

/// Whether Kubernetes deleted an object in spite of the finalizer, which it does when a deletion
/// races with the write that adds the first one (kubernetes/kubernetes#77988). `last` is from the
/// watch's own notice of the deletion: an object that is merely missing may have moved.
pub fn skipped_finalizer(last: &InfraCluster) -> bool {
    last.meta.has_finalizer(FINALIZER) && !last.meta.is_deleting() && !is_paused(&last.meta, None)
}

fn delete(
    subject: Subject,
    placement: &Placement,
    unanswered: bool,
) -> v1::DeleteLoadBalancerRequest {
    v1::DeleteLoadBalancerRequest {
        r#ref: Some(subject.target(placement)),
        infra_id: placement.infra.clone(),
        settle_token: if unanswered { placement.create_token.clone() } else { String::new() },
        ..Default::default()
    }
}

/// The Delete for a deleted object. `None` where it has no Service of its own.
pub fn deletion(subject: Subject, unanswered: bool) -> Option<v1::DeleteLoadBalancerRequest> {
    let meta = &subject.object.meta;
    let users = meta.annotation(EXISTING_SERVICE).map(str::trim);
    let recorded = subject.recorded().filter(|recorded| !recorded.existing);
    let placement = recorded
        .or_else(|| subject.usual().filter(|usual| Some(usual.service.as_str()) != users))?;
    Some(v1::DeleteLoadBalancerRequest {
        delete_empty_namespace: is_on(meta, DELETE_NAMESPACE),
        adopt_if: if subject.object.is_managed() { subject.take_over() } else { None },
        ..delete(subject, &placement, unanswered)
    })
}

/// Deletes a Service that was never in use. Returns how long that is not final yet.
pub fn discard(pass: &Pass, placement: &Placement) -> Step<Option<Duration>> {
    let reply = pass.replies.delete(delete(pass.subject, placement, pass.memory.unanswered))?;
    Ok(retry_after(reply.retry_after))
}

pub fn finalize(pass: &mut Pass) -> Step<Outcome> {
    let subject = pass.subject;
    let Some(request) = deletion(subject, pass.memory.unanswered) else {
        return release_object(subject, None);
    };
    // Under new credentials, a Service that has gone is then not mistaken for one on another cluster.
    if let Some(mut placement) = subject.recorded().filter(|recorded| !recorded.infra.is_empty()) {
        let (found, _) = pass.replies.get(subject.get(&placement))?;
        if found.owner() == Some(&subject.owner())
            && !found.infra_id.is_empty()
            && found.infra_id != placement.infra
        {
            placement.infra = found.infra_id;
            return Action::Patch(
                json!({"metadata": {"annotations": {PLACEMENT: placement.stored()}}}),
            )
            .first();
        }
    }
    let read = v1::GetEndpointRequest { r#ref: request.r#ref.clone(), ..Default::default() };
    let was_upstreams = request.adopt_if.is_some();
    let reply = pass.replies.delete(request)?;
    let findings = Event::of_findings(&reply.findings);
    // Upstream would have deleted a Service of that name, whatever it selects.
    if reply.outcome() == v1::DeleteOutcome::NotOwned
        && was_upstreams
        && let Ok((left, _)) = pass.replies.get(read)
        && left.owner().is_none()
    {
        let message = format!(
            "The {} stays on the infra cluster, because infralb could not take it over. Delete it if nothing else uses it.",
            left.place()
        );
        return release_object(subject, Some(Event::warning(ReportReason::Abandoned, &message)));
    }
    if reply.outcome() != v1::DeleteOutcome::Deleting {
        return release_object(subject, findings);
    }
    if let Some(delay) = retry_after(reply.retry_after) {
        return Ok(Next::After(delay).into());
    }
    let event = findings
        .unwrap_or_else(|| Event::warning(ReportReason::FinalizerPending, "The Service is going."));
    held_up(pass, Report { status: Status::False, event })
}

/// Says what holds a deletion, or lets it go on if the user has given up on the Service.
pub fn held_up(pass: &mut Pass, report: Report) -> Step<Outcome> {
    let subject = pass.subject;
    let cause = &report.event.message;
    if is_on(&subject.object.meta, ABANDON) {
        let Placement { namespace, service, .. } = subject.placement().unwrap_or_default();
        let message = format!(
            "The Service {namespace}/{service} may be left behind on the infra cluster: {cause}"
        );
        return release_object(subject, Some(Event::warning(ReportReason::Abandoned, &message)));
    }
    let message =
        format!("Deletion waits: {cause} To give up on the Service, set {ABANDON}: \"true\".");
    status::show(
        pass,
        &Report { event: report.event.with_message(&message), ..report },
        Seen::Nothing,
    )
}

fn release_object(Subject { adapter, object }: Subject, event: Option<Event>) -> Step<Outcome> {
    // With `managed-by` set, upstream would never remove its own.
    let done: &[&str] =
        if object.is_managed() { &[FINALIZER, adapter.upstream_finalizer] } else { &[FINALIZER] };
    Action::Release(
        json!({"metadata": {"finalizers": object.meta.finalizers_with(None, done)}}),
        event,
    )
    .first()
}

/// For an object that has lost `managed-by`, or has `hand-back`.
pub fn hand_back(pass: &mut Pass) -> Step<Outcome> {
    let subject = pass.subject;
    let Subject { adapter, object } = subject;
    if let Some(placement) = subject.recorded() {
        let Some(mut usual) = subject.usual() else { return Ok(Next::OnChange.into()) };
        pass.replies.get(subject.get(&usual))?.0.namespace().clone_into(&mut usual.namespace);
        if let Some(why) = subject.hand_back_obstacle(&placement, &usual) {
            let undo = if object.is_managed() {
                format!("remove {HAND_BACK}")
            } else {
                format!("set {MANAGED_BY} to infralb again")
            };
            let message = format!(
                "The cluster was not handed back to upstream's controller, because {why}. Put that right, or {undo}."
            );
            return pass.refuse(ReportReason::WouldDisrupt, &message);
        }
        let release = v1::DeleteLoadBalancerRequest {
            keep_service: true,
            ..delete(subject, &placement, pass.memory.unanswered)
        };
        if let Some(delay) = retry_after(pass.replies.delete(release)?.retry_after) {
            return Ok(Next::After(delay).into());
        }
    }
    if object.status.conditions.iter().any(|condition| condition.kind == SERVING) {
        let others: Vec<_> =
            object.status.conditions.iter().filter(|condition| condition.kind != SERVING).collect();
        return Action::PatchStatus(json!({"status": {"conditions": others}})).first();
    }
    // One write, so that upstream never sees the object without its finalizer. Under another
    // manager, upstream would never remove that.
    let is_upstreams = object.is_managed() || object.meta.annotation(MANAGED_BY).is_none();
    let finalizers = object
        .meta
        .finalizers_with(is_upstreams.then_some(adapter.upstream_finalizer), &[FINALIZER]);
    let mut patch = json!({"metadata": {"finalizers": finalizers, "annotations": {PLACEMENT: null, HAND_BACK: null}}});
    if object.is_managed() {
        patch["metadata"]["annotations"][MANAGED_BY] = json!(null);
        pass.state.handed_back = Some(pass.memory.now);
    }
    let event = Event::normal(
        ReportReason::HandedBack,
        "The cluster and its Service are with upstream's controller again.",
    );
    Action::Release(patch, Some(event)).first()
}

/// Who would undo a hand-back by `hand-back`, by putting `managed-by` back.
pub fn hand_back_blocker(pass: &Pass) -> Option<String> {
    match &pass.subject.object.applier {
        Some(applier) => Some(format!("the field manager {} applies", quote(applier))),
        None => pass.state.handed_back.map(|_| "another program has put back".into()),
    }
}

/// `report`, or what blocks a hand-back if the load balancer works.
pub fn with_blocked_hand_back(pass: &Pass, report: Report) -> Report {
    match hand_back_blocker(pass) {
        Some(who)
            if is_on(&pass.subject.object.meta, HAND_BACK) && report.status == Status::True =>
        {
            let message = format!(
                "The cluster stays with infralb, because {who} {MANAGED_BY}. To hand it back, remove that annotation where it is set, such as in the ClusterClass's template or in Git, and remove {HAND_BACK}."
            );
            Report { event: Event::warning(ReportReason::HandBackBlocked, &message), ..report }
        }
        _ => report,
    }
}
