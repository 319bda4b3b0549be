//! An object whose Service is the user's own, and is never written.

use super::{
    decide,
    pass::{Outcome, Pass},
    patches,
    serving::Seen,
};
use crate::{
    api::{retry_after, v1},
    capi::{FINALIZER, options::EXISTING_SERVICE},
    reconcile::{Error, Next},
    report::{Report, ReportReason},
};

/// Publishes the endpoint of the Service that `existing-service` names.
pub async fn follow(pass: &mut Pass<'_>) -> Result<Outcome, Error> {
    // First deletes the Service that infralb made, unless it is already in use.
    if pass.handle.object.meta.has_finalizer(FINALIZER) {
        let ours = pass.get().await?;
        if ours.published_address.is_some() || pass.handle.object.status.ready {
            let message =
                format!("The cluster runs on the {}. Remove {EXISTING_SERVICE}.", ours.title());
            return Ok(Outcome::refuse(ReportReason::WouldDisrupt, &message));
        }
        let reply = pass.caller.delete(pass.subject().delete()).await?;
        if reply.outcome() == v1::DeleteOutcome::Deleting {
            return Ok(match retry_after(reply.retry_after) {
                Some(delay) => Outcome::Wait(Next::After(delay)),
                None => Outcome::show(Report::of_deletion(&reply.findings)),
            });
        }
        pass.handle.patch(patches::clear_placement(pass.subject())).await?;
    }

    let balancer = pass.get().await?;
    let named = format!("The {}, which {EXISTING_SERVICE} names,", balancer.title());
    if decide::has_foreign_owner(pass.subject(), &balancer) {
        let message = format!("{named} belongs to an owner in another namespace. Name another.");
        return Ok(Outcome::refuse(ReportReason::NameTaken, &message));
    }
    if balancer.state() == v1::State::Absent {
        let message =
            format!("{named} does not exist on the infra cluster. Create it, or correct the name.");
        return Ok(Outcome::refuse(ReportReason::ServiceNotFound, &message));
    }
    pass.handle.patch(patches::publish(pass.subject(), &balancer)).await?;
    pass.track_address(&balancer).await;
    if let Some(left) = pass.memory.reporter.address_grace(&balancer, pass.now)
        && pass.handle.object.endpoint().is_none()
    {
        return Ok(Outcome::Wait(Next::After(left)));
    }
    let report =
        decide::with_blocked_hand_back(pass.subject(), pass.memory, Report::of_balancer(&balancer));
    Ok(Outcome::Show { report, seen: Seen::Service(Box::new(balancer)), next: Next::OnChange })
}
