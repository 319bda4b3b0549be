//! An object whose Service is infralb's, and the dry run of a take-over.

use std::time::Duration;

use super::{
    decide::Pass,
    leave,
    status::{self, Seen},
};
use crate::{
    api::{status::CallError, v1},
    capi::{
        Intent, MANAGED_BY, Placement,
        options::{HAND_BACK, is_on},
    },
    model::FindingReason,
    reconcile::{Action, Next, Outcome, Step, retry_after},
    report::{Event, Report, ReportReason, describe_changes},
};

pub fn manage(pass: &mut Pass, intent: &Intent) -> Step<Outcome> {
    let subject = pass.subject;
    if let Some(Placement { existing: true, published: Some(_), namespace, service, .. }) =
        &intent.options.placement
    {
        let message = format!(
            "The endpoint is that of the Service {namespace}/{service}. Put infralb.io/existing-service back."
        );
        return pass.refuse(ReportReason::WouldDisrupt, &message);
    }
    let mut placement = locate(pass, intent)?;
    if let Some(token) = pass.replies.create_token() {
        placement.create_token = token.into();
    }
    // The finalizer, the place and the token are on record before anything exists that could leak.
    if pass.replies.ensure.is_none() || pass.replies.create_token().is_some() {
        status::place(subject, &placement, &[])?;
    }
    let (reply, balancer) = pass.replies.ensure(|| intent.ensure(&placement))?;
    let report = Report::of_balancer(&balancer);
    if balancer.state() == v1::State::Deleting {
        return status::show(pass, &report, Seen::Nothing);
    }
    pass.state.has_service = true;
    let patience = pass.memory.patience(&balancer);
    if let Some(left) = patience
        && subject.object.endpoint().is_none()
    {
        return Ok(Next::After(left).into());
    }

    placement.service.clone_from(&balancer.service_name);
    placement.published = placement.published.or_else(|| subject.published(&balancer));
    if !balancer.infra_id.is_empty() {
        placement.infra.clone_from(&balancer.infra_id);
    }
    if !pass.memory.unanswered {
        placement.create_token.clear();
    }
    status::place(subject, &placement, &[subject.adapter.upstream_finalizer])?;
    // An endpoint of the user's own need not wait for the address, but the report still does.
    if let Some(left) = patience
        && placement.published.is_none()
    {
        status::set_ready(subject)?;
        return Ok(Next::After(left).into());
    }

    // Another pass stores the published address on the Service, after others have had their turn.
    let just_published = placement.published.is_some()
        && !subject.object.status.ready
        && balancer.published_address.is_none();
    let mut outcome = if just_published {
        status::show(pass, &report, Seen::JustPublished(&balancer))?.within(Some(Duration::ZERO))
    } else {
        let report = leave::with_blocked_hand_back(pass, report);
        status::show(pass, &report, Seen::Service(&balancer))?
    };
    if !is_on(&subject.object.meta, HAND_BACK) && pass.state.handed_back.take().is_some() {
        let message = format!(
            "{MANAGED_BY} came back after the hand-back. If that was not meant, remove it where it is set, such as in Git."
        );
        outcome.events.push(Event::warning(ReportReason::HandBackBlocked, &message));
    }
    Ok(outcome.within(retry_after(reply.retry_after)))
}

/// The recorded place once a Service of this object's is there. Until then, edits can move it.
fn locate(pass: &Pass, intent: &Intent) -> Step<Placement> {
    let subject = pass.subject;
    let was_ready = subject.object.status.ready && subject.take_over().is_none();
    let is_own = |found: &v1::LoadBalancer| found.owner() == Some(&subject.owner());
    let recorded = intent.options.placement.clone().filter(|recorded| !recorded.existing);
    if let Some(recorded) = &recorded
        && (recorded.published.is_some()
            || !recorded.infra.is_empty()
            || pass.state.has_service
            || was_ready)
    {
        return Ok(recorded.clone());
    }
    let mut placement = subject.usual().unwrap_or_default();
    let (mut found, token) = pass.replies.get(subject.get(&placement))?;
    found.namespace().clone_into(&mut placement.namespace);
    if let Some(recorded) = recorded {
        if recorded.is_at(&placement) || is_own(&pass.replies.get(subject.get(&recorded))?.0) {
            return Ok(recorded);
        }
        // A create that is still on its way to the old place must not be left behind there.
        if pass.memory.unanswered && leave::discard(pass, &recorded)?.is_some() {
            return Ok(recorded);
        }
    }
    // The object was replaced and has lost its placement, and its template may name another namespace.
    if was_ready && found.state() == v1::State::Absent {
        let request = v1::ListLoadBalancersRequest {
            owner: Some(subject.owner()),
            kubeconfig_secret: subject.object.secret(),
            ..Default::default()
        };
        if let Some(own) = pass.replies.list(request)?.first() {
            found = own.clone();
            placement =
                Placement::new(own.r#ref.clone().unwrap_or_default().name, own.namespace().into());
        }
    }
    if found.state() == v1::State::Absent {
        placement.create_token = token.into();
    } else if is_own(&found)
        || (found.owner().is_none()
            && subject.take_over().is_some()
            && subject.object.endpoint().is_some())
    {
        // Known before the first Ensure, so that not even that one can drop it.
        placement.published = subject.published(&found);
        placement.service = found.service_name;
        placement.infra = found.infra_id;
    }
    Ok(placement)
}

pub fn dry_run(pass: &mut Pass, intent: &Intent) -> Step<Outcome> {
    let message = match &intent.options.existing_service {
        Some(name) => format!(
            "A take-over would write no Service, and would follow the existing Service {name}."
        ),
        None => foresee(pass, intent).map_err(|action| match *action {
            Action::Fail(error) => Action::Fail(CallError {
                message: format!("A take-over would fail: {error}"),
                ..error
            }),
            action => action,
        })?,
    };
    status::show(pass, &Report::fine(ReportReason::DryRun, &message), Seen::Nothing)
}

fn foresee(pass: &Pass, intent: &Intent) -> Step<String> {
    let placement = locate(pass, intent)?;
    let (reply, balancer) = pass
        .replies
        .ensure(|| v1::EnsureLoadBalancerRequest { dry_run: true, ..intent.ensure(&placement) })?;
    let service = format!("Service {}/{}", placement.namespace, balancer.service_name);
    if reply.outcome() == v1::EnsureOutcome::Created {
        return Ok(format!("A take-over would find no {service}, and would create it."));
    }
    let mut message = format!(
        "A take-over would keep the {service} and its addresses{}.",
        describe_changes(reply)
    );
    if let Some(deferred) = balancer
        .findings
        .iter()
        .find(|finding| finding.reason.parse() == Ok(FindingReason::PolicyDeferred))
    {
        message = format!("{message} {}", deferred.message);
    }
    Ok(message)
}
