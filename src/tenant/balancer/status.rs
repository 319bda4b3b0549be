//! What a tenant's Service shows: reply → status and Events.

use std::time::Duration;

use serde_json::json;

use super::{CONDITION, Facts, Memory};
use crate::{
    api::{retry_after, status::CallError, v1},
    model::{FindingReason, hash},
    reconcile::StatusUpdate,
    report::{Event, Report, ReportReason, Status},
    tenant::{
        backends::BackendScope,
        contest::{self, StatusWrite},
        held_back, mapping,
        objects::{Ingress, Service},
        privacy, web,
    },
};

/// The backends of a new or edited Service come a moment later, which is not worth a warning.
const BACKEND_GRACE: Duration = Duration::from_secs(2);
/// How long the status keeps an address that the load balancer is trying to get back.
const LOSS_GRACE: Duration = Duration::from_secs(10);

/// A report for the tenant, and what the operator is told with it.
struct Problem {
    report: Report,
    detail: Option<String>,
}

/// The Event for an Ensure that has cost the tenant its address.
pub fn address_change(
    service: &Service,
    reply: &v1::EnsureLoadBalancerResponse,
    balancer: &v1::LoadBalancer,
) -> Option<Event> {
    let is_forgotten = reply.outcome() == v1::EnsureOutcome::Created
        && balancer.published_address.is_none()
        && balancer.gateway_hostnames.is_empty()
        && !service.status.load_balancer.ingress.is_empty();
    let message = match reply.forfeited_address.as_ref().and_then(v1::Address::to_model) {
        Some(lost) => format!(
            "The load balancer has lost the address {}, and cannot have it back. It takes another.",
            lost.endpoint.host
        ),
        None if is_forgotten => {
            "The load balancer was gone and was made again, so its address may change.".into()
        }
        None => return None,
    };
    Some(Event::warning(ReportReason::AddressChanged, &message))
}

/// Works out a Service's status, and notes in `memory` what that says.
pub struct Presenter<'a> {
    pub service: &'a Service,
    pub facts: &'a Facts<'a>,
    pub memory: &'a mut Memory,
}

impl Presenter<'_> {
    pub fn show_reply(
        &mut self,
        reply: &v1::EnsureLoadBalancerResponse,
        balancer: v1::LoadBalancer,
    ) -> StatusUpdate {
        let mut update = self.show_balancer(balancer);
        let held_back = held_back::message(self.facts.rules, self.service, &reply.unmanaged_fields);
        if std::mem::replace(&mut self.memory.held_back, held_back.as_ref().map(hash))
            != self.memory.held_back
        {
            update
                .events
                .extend(held_back.map(|words| Event::warning(ReportReason::HeldBack, &words)));
        }
        update.within(retry_after(reply.retry_after))
    }

    pub fn show_error(&mut self, error: &CallError) -> StatusUpdate {
        let report = privacy::of_error(error, web::is_asked(self.service));
        let update = self.show(&report, None, Some(&error.message));
        StatusUpdate { next: update.next.after_error(error), ..update }
    }

    fn show_balancer(&mut self, balancer: v1::LoadBalancer) -> StatusUpdate {
        let service = self.service;
        let now = self.facts.now;
        if let Some(since) = self.memory.reporter.lost_since()
            && let Some(left) = (since + LOSS_GRACE).checked_duration_since(now)
        {
            return StatusUpdate::after(left);
        }
        let shown = &service.status.load_balancer.ingress;
        if let Some(left) = self.memory.reporter.address_grace(&balancer, now)
            && shown.is_empty()
        {
            return StatusUpdate::after(left);
        }
        let wanted = mapping::ingress(&balancer, shown);
        let is_shown = mapping::shows(shown, &wanted);
        let writer = service.other_writer.as_deref();
        let verdict = contest::detect_conflict(
            &mut self.memory.contest,
            hash(&wanted),
            is_shown,
            writer,
            now,
        );
        let ingress = (!is_shown).then_some(wanted);
        match verdict {
            StatusWrite::Free => {}
            StatusWrite::Wait(delay) => return StatusUpdate::after(delay),
            StatusWrite::Contested { report, writes_ingress, delay } => {
                let ingress = if writes_ingress { ingress } else { None };
                return self
                    .show(&report, ingress, Some(&report.event.message))
                    .within(Some(delay));
            }
        }

        let backend_problem = self.lack_of_backends(&balancer);
        let detail = privacy::for_operator(&balancer);
        let report = privacy::of_balancer(balancer, &service.spec.load_balancer_ip);
        let (Some(problem), Status::True) = (backend_problem, report.status) else {
            self.memory.no_backends_since = None;
            return self.show(&report, ingress, detail.as_deref());
        };
        let since = *self.memory.no_backends_since.get_or_insert(now);
        match (since + BACKEND_GRACE).checked_duration_since(now) {
            None => self.show(&problem.report, ingress, problem.detail.as_deref()),
            Some(left) if is_shown => StatusUpdate::after(left),
            Some(left) => {
                let message = "The load balancer has its address, and waits for its backends.";
                let event = Event::normal(ReportReason::Pending, message);
                self.show(&Report { status: Status::False, event }, ingress, None)
                    .within(Some(left))
            }
        }
    }

    fn lack_of_backends(&self, balancer: &v1::LoadBalancer) -> Option<Problem> {
        let finding = balancer.findings.iter().find(|finding| {
            finding.stage() == v1::Stage::Backends
                && finding.reason.parse() != Ok(FindingReason::CannotInspect)
        });
        let uses_control_plane = self.memory.backends(self.facts, self.service).scope
            == BackendScope::WholeCluster
            && finding.is_none();
        let problem = |reason, why: &str, detail| {
            let message = format!("The load balancer has its address, but {why}");
            Some(Problem { report: Report::broken(reason, &message), detail })
        };
        match &self.facts.backends.scope {
            BackendScope::Hosts { ready, .. } if ready.is_empty() => problem(
                ReportReason::NoBackends,
                "no node has a ready pod of this Service. Start one.",
                None,
            ),
            BackendScope::Workers | BackendScope::WholeCluster
                if self.facts.lacks_workers && !uses_control_plane =>
            {
                let why = "this cluster has no worker node to send to. Add one, or use externalTrafficPolicy: Local.";
                problem(ReportReason::NoWorkers, why, Some(why.into()))
            }
            _ => {
                let why = &format!(
                    "no VM behind it is ready. The platform's operator finds {}.",
                    privacy::CAUSE
                );
                let finding = finding?;
                problem(
                    ReportReason::NoBackends,
                    why,
                    Some(format!("{} {}", finding.message, finding.remedy)),
                )
            }
        }
    }

    /// `ingress` is `None` where it is to stay as it is. `detail` is for the operator.
    pub fn show(
        &mut self,
        report: &Report,
        ingress: Option<Vec<Ingress>>,
        detail: Option<&str>,
    ) -> StatusUpdate {
        let service = self.service;
        let shown = &service.status.load_balancer.ingress;
        self.memory.reason.clone_from(&report.event.reason);
        let grace = if shown.is_empty() { Duration::ZERO } else { self.facts.outage_grace };
        if let Some(delay) = self.memory.reporter.delay(report, grace, self.facts.now)
            && ingress.is_none()
        {
            return StatusUpdate::after(delay);
        }
        let mut update = StatusUpdate::default();
        let mut conditions = service.status.conditions.clone();
        let changed = report.set(&mut conditions, CONDITION, service.meta.generation);
        let becomes_ready = shown.is_empty() && ingress.is_some() && report.status == Status::True;
        if let Some(ingress) = ingress {
            update.patch = Some(
                json!({"status": {"conditions": conditions, "loadBalancer": {"ingress": ingress}}}),
            );
        } else if changed {
            update.patch = Some(json!({"status": {"conditions": conditions}}));
        }
        if becomes_ready && detail.is_none() {
            self.memory.reporter.announce_later(self.facts.now);
            update.next = update.next.with_deferred_writes();
        } else if let Some(event) = self.memory.reporter.announce(report, !changed, self.facts.now)
        {
            if let Some(detail) = detail {
                self.memory.escalate(service, event.clone().with_message(detail));
            }
            update.events.push(event);
        }
        update
    }
}
