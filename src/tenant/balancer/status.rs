//! What a tenant's Service shows: reply → status and Events.

use std::time::Duration;

use serde_json::json;

use super::{CONDITION, Pass};
use crate::{
    api::v1,
    model::{FindingReason, text::quote},
    reconcile::{Next, Outcome, hash},
    report::{Event, Report, ReportReason, Status},
    tenant::{
        backends::BackendScope,
        contest::{self, StatusWrite},
        mapping,
        objects::Ingress,
        privacy,
    },
};

/// The backends of a new or edited Service come a moment later, which is not worth a warning.
const BACKEND_PATIENCE: Duration = Duration::from_secs(2);

/// A report for the tenant, and what the operator is told with it.
struct Problem {
    report: Report,
    detail: Option<String>,
}

impl Pass<'_> {
    pub(super) fn show_balancer(&mut self, balancer: v1::LoadBalancer) -> Outcome {
        let service = self.service;
        let now = self.memory.now;
        let shown = &service.status.load_balancer.ingress;
        if let Some(left) = self.memory.patience(&balancer)
            && shown.is_empty()
        {
            return Next::After(left).into();
        }
        let wanted = mapping::ingress(&balancer);
        let is_shown = mapping::shows(shown, &wanted);
        let writer = service.other_writer.as_deref();
        let verdict = contest::judge(&mut self.state.contest, hash(&wanted), is_shown, writer, now);
        let ingress = (!is_shown).then_some(wanted);
        match verdict {
            StatusWrite::Free => {}
            StatusWrite::Wait(delay) => return Next::After(delay).into(),
            StatusWrite::Contested { report, writes_ingress, delay } => {
                let ingress = if writes_ingress { ingress } else { None };
                return self
                    .show(&report, ingress, Some(&report.event.message))
                    .within(Some(delay));
            }
        }

        let unbacked = self.lack_of_backends(&balancer);
        let detail = privacy::for_operator(&balancer);
        let report = privacy::of_balancer(balancer, &service.spec.load_balancer_ip);
        let (Some(problem), Status::True) = (unbacked, report.status) else {
            self.state.unbacked_since = None;
            return self.show(&report, ingress, detail.as_deref());
        };
        let since = *self.state.unbacked_since.get_or_insert(now);
        match (since + BACKEND_PATIENCE).checked_duration_since(now) {
            None => self.show(&problem.report, ingress, problem.detail.as_deref()),
            Some(left) if is_shown => Next::After(left).into(),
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
        let uses_control_plane =
            self.backends().scope == BackendScope::WholeCluster && finding.is_none();
        let problem = |reason, why: &str, detail| {
            let message = format!("The load balancer has its address, but {why}");
            Some(Problem { report: Report::broken(reason, &message), detail })
        };
        match &self.around.backends.scope {
            BackendScope::Hosts { ready, .. } if ready.is_empty() => problem(
                ReportReason::NoBackends,
                "no node has a ready pod of this Service. Start one.",
                None,
            ),
            BackendScope::Workers | BackendScope::WholeCluster
                if self.around.lacks_workers && !uses_control_plane =>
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
    pub(super) fn show(
        &mut self,
        report: &Report,
        ingress: Option<Vec<Ingress>>,
        detail: Option<&str>,
    ) -> Outcome {
        let service = self.service;
        let shown = &service.status.load_balancer.ingress;
        self.state.reason.clone_from(&report.event.reason);
        let grace = if shown.is_empty() { Duration::ZERO } else { self.around.outage_grace };
        if let Some(delay) = self.memory.delay(report, grace)
            && ingress.is_none()
        {
            return Next::After(delay).into();
        }
        let mut outcome = Outcome::default();
        let mut conditions = service.status.conditions.clone();
        let changed = report.set(&mut conditions, CONDITION, service.meta.generation);
        if let Some(ingress) = ingress {
            outcome.status = Some(
                json!({"status": {"conditions": conditions, "loadBalancer": {"ingress": ingress}}}),
            );
        } else if changed {
            outcome.status = Some(json!({"status": {"conditions": conditions}}));
        }
        if let Some(event) = self.memory.announce(report, !changed) {
            if let Some(detail) = detail {
                self.escalate(event.clone().with_message(detail));
            }
            outcome.events.push(event);
        }
        outcome
    }

    /// Has `event` put on the KubevirtCluster.
    pub(super) fn escalate(&mut self, event: Event) {
        let name = quote(&self.service.meta.key().to_string());
        let message = format!("The tenant's Service {name}: {}", event.message);
        self.state.escalations.push(event.with_message(&message));
    }
}
