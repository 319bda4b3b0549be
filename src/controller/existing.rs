//! An object whose Service is the user's own, and is never written.

use super::{
    decide::Pass,
    leave,
    status::{self, Seen},
};
use crate::{
    api::v1,
    capi::{Intent, Placement, Subject},
    reconcile::{Next, Outcome, Step},
    report::{Report, ReportReason},
};

/// Whether `balancer` is another namespace's, and reached with credentials that are not the object's
/// own. The server shows that only to a caller who may see that namespace, which a controller may.
pub fn is_neighbours(subject: Subject, balancer: &v1::LoadBalancer) -> bool {
    let namespace = &subject.object.meta.namespace;
    let is_own =
        |secret: v1::SecretRef| secret.namespace.is_empty() || secret.namespace == *namespace;
    !subject.object.secret().is_some_and(is_own)
        && balancer.owner().is_some_and(|owner| owner.namespace != *namespace)
}

/// Publishes the endpoint of the Service `name`.
pub fn publish(pass: &mut Pass, intent: &Intent, name: &str) -> Step<Outcome> {
    let subject = pass.subject;
    let mut placement = Placement {
        existing: true,
        ..Placement::new(name.into(), subject.usual().unwrap_or_default().namespace)
    };
    match &intent.options.placement {
        Some(ours)
            if !ours.existing && (ours.published.is_some() || subject.object.status.ready) =>
        {
            let message = format!(
                "The cluster runs on the Service {}/{}. Remove infralb.io/existing-service.",
                ours.namespace, ours.service
            );
            return pass.refuse(ReportReason::WouldDisrupt, &message);
        }
        Some(ours) if !ours.existing => {
            if let Some(delay) = leave::discard(pass, ours)? {
                return Ok(Next::After(delay).into());
            }
        }
        Some(recorded) if recorded.published.is_some() => {
            placement.namespace.clone_from(&recorded.namespace);
            placement.published.clone_from(&recorded.published);
        }
        _ => {}
    }
    let (balancer, _) = pass.replies.get(subject.get(&placement))?;
    balancer.namespace().clone_into(&mut placement.namespace);
    if is_neighbours(subject, &balancer) {
        let message = format!(
            "The Service {}/{name}, which infralb.io/existing-service names, belongs to an owner in another namespace. Name another.",
            placement.namespace
        );
        return pass.refuse(ReportReason::NameTaken, &message);
    }
    if balancer.state() == v1::State::Absent {
        let message = format!(
            "The Service {}/{name}, which infralb.io/existing-service names, does not exist on the infra cluster. Create it, or correct the name.",
            placement.namespace
        );
        return pass.refuse(ReportReason::ServiceNotFound, &message);
    }
    placement.published = placement.published.or_else(|| subject.published(&balancer));
    status::place(subject, &placement, &[])?;
    if let Some(left) = pass.memory.patience(&balancer)
        && subject.object.endpoint().is_none()
    {
        return Ok(Next::After(left).into());
    }
    let report = leave::with_blocked_hand_back(pass, Report::of_balancer(&balancer));
    status::show(pass, &report, Seen::Service(&balancer))
}
