//! An object whose Service is infralb's, and the dry run of a take-over.

use super::{
    decide,
    pass::{Outcome, Pass},
    patches,
    serving::Seen,
};
use crate::{
    api::{retry_after, status::CallError, v1},
    capi::{
        FINALIZER, Intent, MANAGED_BY,
        options::{HAND_BACK, is_on},
    },
    model::FindingReason,
    reconcile::{Error, MAX_CALLS, Next},
    report::{Event, Report, ReportReason, describe_changes},
};

pub async fn manage(pass: &mut Pass<'_>, intent: &Intent<'_>) -> Result<Outcome, Error> {
    for _ in 0..MAX_CALLS {
        let request = intent.ensure(pass.subject().placement());
        let (reply, balancer) = pass.caller.ensure(request).await?;
        let next = Next::OnChange.within(retry_after(reply.retry_after));
        if reply.outcome() != v1::EnsureOutcome::Deferred {
            let is_in_use = intent.subject.object.endpoint().is_some();
            pass.handle.record(Event::of_write(&reply, &balancer, is_in_use)).await;
            return publish(pass, balancer, next).await;
        }
        pass.handle.patch(patches::reserve(pass.subject(), &balancer.placement)).await?;
        if next != Next::OnChange {
            return Ok(Outcome::Wait(next));
        }
    }
    Err(Error::Unsettled)
}

async fn publish(
    pass: &mut Pass<'_>,
    balancer: v1::LoadBalancer,
    next: Next,
) -> Result<Outcome, Error> {
    let report = Report::of_balancer(&balancer);
    if balancer.state() == v1::State::Deleting {
        return Ok(Outcome::show(report));
    }
    pass.track_address(&balancer).await;
    let before = pass.handle.object.clone();
    let grace = pass.memory.reporter.address_grace(&balancer, pass.now);
    if grace.is_some() && before.endpoint().is_none() && before.meta.has_finalizer(FINALIZER) {
        return Ok(Outcome::Wait(next.within(grace)));
    }
    let is_new =
        pass.subject().placement() != balancer.placement && balancer.published_address.is_some();
    pass.handle.patch(patches::publish(pass.subject(), &balancer)).await?;
    // With an endpoint set by the user the object is ready now. The conditions wait for the address.
    if grace.is_some() && before.endpoint().is_some() && balancer.published_address.is_none() {
        pass.handle.patch_status(patches::ready(pass.subject())).await?;
        return Ok(Outcome::Wait(next.within(grace)));
    }
    if !is_on(&before.meta, HAND_BACK) && pass.memory.handed_back.take().is_some() {
        let message = format!(
            "{MANAGED_BY} came back after the hand-back. If that was not meant, remove it where it is set, such as in Git."
        );
        pass.handle.record([Event::warning(ReportReason::HandBackBlocked, &message)]).await;
    }
    let seen = if is_new && !before.status.ready { Seen::JustPublished } else { Seen::Service };
    Ok(Outcome::Show {
        report: decide::with_blocked_hand_back(pass.subject(), pass.memory, report),
        seen: seen(Box::new(balancer)),
        // The next Ensure, with the new placement, stores the published address on the Service.
        next: if is_new { next.with_deferred_writes() } else { next },
    })
}

pub async fn dry_run(pass: &mut Pass<'_>, intent: &Intent<'_>) -> Result<Outcome, Error> {
    let message = if let Some(name) = &intent.options.existing_service {
        format!("A take-over would write no Service, and would follow the existing Service {name}.")
    } else {
        let request = v1::EnsureLoadBalancerRequest { dry_run: true, ..intent.ensure("") };
        let (reply, balancer) = (pass.caller.ensure(request).await).map_err(|error| CallError {
            message: format!("A take-over would fail: {error}"),
            ..error
        })?;
        forecast(&reply, &balancer)
    };
    Ok(Outcome::show(Report::fine(ReportReason::DryRun, &message)))
}

fn forecast(reply: &v1::EnsureLoadBalancerResponse, balancer: &v1::LoadBalancer) -> String {
    let service = balancer.title();
    if reply.outcome() == v1::EnsureOutcome::Created {
        return format!("A take-over would find no {service}, and would create it.");
    }
    let message = format!(
        "A take-over would keep the {service} and its addresses{}.",
        describe_changes(reply)
    );
    match balancer.finding(FindingReason::PolicyDeferred) {
        Some(deferred) => format!("{message} {}", deferred.message),
        None => message,
    }
}
