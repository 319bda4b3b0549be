//! When the condition `EndpointServing` changes, and when that is worth an Event.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use super::{
    decide::Pass,
    existing::is_neighbours,
    status::{Seen, is_shown},
};
use crate::{
    api::v1,
    capi::{self, SERVING, ServingCondition},
    reconcile::{Action, Outcome, Step},
    report::{Report, Status},
};

/// This many changes in a row are written at once. Each further one waits twice as long.
const PROMPT_CHANGES: u32 = 5;
const LONGEST_PAUSE: Duration = Duration::from_mins(1);
/// Changes that are further apart than this are not in a row.
const CALM: Duration = Duration::from_mins(5);

/// What the condition said last. A VirtinkCluster has no place for it but this.
#[derive(Clone, Debug)]
pub struct Last {
    report: Report,
    at: Instant,
    changes: u32,
    has_served: bool,
}

/// The condition to write, with an outcome that has its Event and the time of the next pass.
/// `available` is the report on the address. `None` leaves the condition as it is.
pub fn follow(pass: &mut Pass, available: &Report, seen: Seen) -> Step<(Option<Report>, Outcome)> {
    let mut outcome = Outcome::default();
    let Some(report) = judge(pass, available, seen)? else { return Ok((None, outcome)) };
    let now = pass.memory.now;
    let mut next = Last { at: now, changes: 0, has_served: report.status == Status::True, report };
    let is_shown = is_shown(pass.subject, SERVING, &next.report);
    match pass.state.serving.as_deref() {
        Some(last) if last.report == next.report => return Ok((Some(next.report), outcome)),
        Some(last) => {
            let pause = last
                .changes
                .checked_sub(PROMPT_CHANGES)
                .map(|beyond| LONGEST_PAUSE.min(Duration::from_secs(2 << beyond.min(8))));
            // Only the backends flap by themselves. A change of the address is written anyway.
            if let Some(left) =
                pause.and_then(|pause| (last.at + pause).checked_duration_since(now))
                && available.status == Status::True
            {
                return Ok((Some(last.report.clone()), outcome.within(Some(left))));
            }
            next.changes = if now - last.at < CALM { last.changes + 1 } else { 0 };
            next.has_served |= last.has_served;
        }
        None => {}
    }
    let is_new = pass.state.serving.is_some() || !is_shown;
    let is_worth_it = next.report.event.is_warning || next.report.status == Status::True;
    if is_new && is_worth_it && available.status == Status::True {
        outcome.events.push(next.report.event.clone());
    }
    let report = next.report.clone();
    pass.state.serving = Some(Box::new(next));
    Ok((Some(report), outcome))
}

fn judge(pass: &Pass, available: &Report, seen: Seen) -> Step<Option<Report>> {
    let subject = pass.subject;
    // The condition proves a take-over, so it is not written before that has happened.
    if subject.object.meta.is_deleting()
        || (subject.take_over().is_some() && matches!(seen, Seen::Nothing))
    {
        return Ok(None);
    }
    let placed =
        subject.recorded().filter(|placed| placed.published.is_some() || !placed.infra.is_empty());
    match (seen, placed) {
        (Seen::Service(balancer) | Seen::JustPublished(balancer), _) => {
            Ok(Some(of_balancer(pass, balancer)))
        }
        // A refused edit leaves the load balancer as it was, so it is looked at all the same.
        (Seen::Nothing, Some(placed)) if available.status != Status::Unknown => {
            match pass.replies.get(subject.get(&placed)).map_err(|action| *action) {
                Ok((balancer, _))
                    if (placed.existing && !is_neighbours(subject, &balancer))
                        || balancer.owner() == Some(&subject.owner()) =>
                {
                    Ok(Some(of_balancer(pass, &balancer)))
                }
                Ok(_) => Ok(Some(available.clone())),
                Err(Action::Fail(error)) => {
                    Ok(Some(Report { status: Status::Unknown, ..Report::of_error(&error) }))
                }
                Err(action) => action.first(),
            }
        }
        (Seen::Nothing, _) => Ok(Some(available.clone())),
    }
}

fn of_balancer(pass: &Pass, balancer: &v1::LoadBalancer) -> Report {
    let ServingCondition { mut report, is_usual_at_first } =
        capi::serving(pass.subject, pass.cluster, balancer);
    report.event.is_warning =
        report.status == Status::False && !(is_usual_at_first && is_coming_up(pass));
    report
}

fn is_coming_up(pass: &Pass) -> bool {
    let has_served = pass.state.serving.as_ref().is_some_and(|last| last.has_served);
    !has_served && capi::is_coming_up(pass.subject, pass.cluster, Timestamp::now())
}
