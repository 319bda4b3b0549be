//! Decides what is due for one Service in a tenant.

mod address;
mod status;

use std::time::Duration;

use serde_json::json;
use tokio::time::Instant;

use super::{
    Rules,
    backends::{self, Backends},
    contest::Contest,
    held_back,
    mapping::{self, Tenant, infra_name},
    objects::{Service, UPSTREAM_FINALIZER},
    privacy,
};
use crate::{
    api::{status::CallError, v1},
    capi::FINALIZER,
    model::{self, AddressKind},
    reconcile::{Action, Memory, Next, Outcome, Replies, Step, hash, retry_after},
    report::{Event, Report, ReportReason},
};

const CONDITION: &str = "infralb.io/LoadBalancerAvailable";
/// How long a Service stays on its selector after the infra cluster has refused its EndpointSlices.
const SLICE_RETRY: Duration = Duration::from_mins(5);

/// What is known around a Service.
pub struct TenantFacts<'a> {
    pub tenant: &'a Tenant,
    pub rules: &'a Rules,
    pub infra_id: String,
    pub backends: Backends,
    pub lacks_workers: bool,
    /// Whether it is within `--max-services`.
    pub is_admitted: bool,
    pub outage_grace: Duration,
}

/// What the controller remembers of a Service.
#[derive(Clone, Debug, Default)]
pub struct State {
    /// The ingress host that the tenant has been given. It is never read from the tenant's status,
    /// where a tenant could name any address.
    pub address: Option<String>,
    /// A hash of what the tenant asked of its address when that was last granted.
    asked: Option<u64>,
    /// Since when the address has been free to move.
    moving: Option<Instant>,
    held_back: Option<u64>,
    contest: Option<Contest>,
    unbacked_since: Option<Instant>,
    /// Whether the server could read the load balancer's EndpointSlices. The first release does not say.
    sees_slices: bool,
    /// When the infra cluster last refused EndpointSlices that a selector can stand in for.
    slices_refused: Option<Instant>,
    /// For the session: the reason of the last report.
    pub reason: String,
    /// For the session: the infra cluster's ID from the last reply.
    pub infra_id: Option<String>,
    /// For the session: Events for the operator, on the KubevirtCluster.
    pub escalations: Vec<Event>,
}

impl State {
    /// For a load balancer that was there before the session.
    pub fn of(balancer: &v1::LoadBalancer) -> Self {
        let published = balancer.published_address.as_ref().and_then(v1::Address::to_model);
        let address = published
            .map(|address| address.endpoint.host)
            .or_else(|| mapping::ingress_hosts(balancer).next());
        Self { address, sees_slices: balancer.backends.is_some(), ..Self::default() }
    }
}

/// All that one decision is made from.
pub struct Pass<'a> {
    pub service: &'a Service,
    pub around: &'a TenantFacts<'a>,
    pub replies: &'a Replies,
    pub memory: &'a mut Memory,
    pub state: &'a mut State,
}

/// Whether the load balancer of `service` is to be made and kept up to date.
pub fn is_served(tenant: &Tenant, rules: &Rules, service: &Service) -> bool {
    rules.serves(service) && !tenant.only_retires
}

impl Pass<'_> {
    pub fn decide(mut self) -> Step<Outcome> {
        let TenantFacts { tenant, rules, .. } = self.around;
        let meta = &self.service.meta;
        let is_upstreams = meta.has_finalizer(UPSTREAM_FINALIZER)
            && rules.has_class(self.service)
            && !tenant.only_retires;
        let step = if is_served(tenant, rules, self.service) {
            self.serve()
        } else if self.service.wants_load_balancer() {
            // Changed flags or options are no reason to delete what a tenant still uses.
            Ok(Next::OnChange.into())
        } else if meta.has_finalizer(FINALIZER) || is_upstreams {
            self.retire()
        } else {
            Ok(Next::Forget.into())
        };
        // They name the infra Service, so the tenant does not get them.
        for event in std::mem::take(&mut self.memory.written) {
            if event.is_warning {
                self.escalate(event);
            }
        }
        match step.map_err(|action| *action) {
            Err(Action::Fail(error)) if self.falls_back(&error) => {
                if self.state.slices_refused.replace(self.memory.now).is_none() {
                    let message =
                        format!("Traffic still goes to every worker VM, fit or not: {error}");
                    self.escalate(Event::of_error(&error).with_message(&message));
                }
                Ok(Next::After(Duration::ZERO).into())
            }
            // The load balancer is gone, and the policy does not let it ask for its address again.
            Err(Action::Fail(error))
                if error.is(model::Reason::PolicyDenied)
                    && error.fields == ["published_address"]
                    && self.state.address.is_some() =>
            {
                self.state.address = None;
                Ok(Next::After(Duration::ZERO).into())
            }
            Err(Action::Fail(error)) => {
                let asked = self.asked();
                if error.is(model::Reason::WouldDisrupt)
                    && *self.state.asked.get_or_insert(asked) != asked
                    && self.state.address.is_some()
                {
                    // The tenant itself has asked for this since, so its address may move.
                    self.state.address = None;
                    self.state.moving = Some(self.memory.now);
                    return Ok(Next::After(Duration::ZERO).into());
                }
                Ok(self
                    .show(&privacy::of_error(&error), None, Some(&error.message))
                    .after_error(&error))
            }
            step => step.map_err(Box::new),
        }
    }

    /// Whether a plain selector would do, though it could not spare the VMs that are unfit.
    fn slices_are_optional(&self) -> bool {
        self.around.backends.needs_slices()
            && self.around.tenant.interface.is_none()
            && !mapping::is_local(self.service)
    }

    /// The backends to ask for.
    fn backends(&self) -> &Backends {
        let is_refused =
            self.state.slices_refused.is_some_and(|at| self.memory.now < at + SLICE_RETRY);
        if self.slices_are_optional() && (is_refused || !self.state.sees_slices) {
            &backends::SELECTOR
        } else {
            &self.around.backends
        }
    }

    /// Whether the selector is to be tried after `error`.
    fn falls_back(&self, error: &CallError) -> bool {
        use model::Reason::{InfraForbidden, InfraRejected, QuotaExceeded, WouldDisrupt};
        self.slices_are_optional()
            && self.backends().needs_slices()
            && [InfraForbidden, InfraRejected, QuotaExceeded, WouldDisrupt]
                .into_iter()
                .any(|reason| error.is(reason))
    }

    fn asked(&self) -> u64 {
        let Service { meta, spec, .. } = self.service;
        let annotations: Vec<_> =
            meta.annotations.iter().filter(|(key, _)| self.around.rules.passes(key)).collect();
        let protocol = spec.ports.first().map(|port| port.protocol);
        hash(&(annotations, &spec.load_balancer_ip, &spec.ip_families, protocol))
    }

    fn serve(&mut self) -> Step<Outcome> {
        let Pass { service, around, replies, .. } = *self;
        if let Some(why) = mapping::unsupported(around.rules, service) {
            return Ok(self.show(&Report::broken(ReportReason::Unsupported, &why), None, None));
        }
        if !around.is_admitted {
            let count = around.rules.max_services;
            let why = format!(
                "This cluster has its {count} load balancers. Delete one, or ask the platform's operator for more."
            );
            return Ok(self.show(&Report::broken(ReportReason::TooManyServices, &why), None, None));
        }
        // If upstream's comes back, it is that of a load balancer in the tenant, such as k3s's.
        if !service.meta.has_finalizer(FINALIZER) {
            let finalizers = service.meta.finalizers_with(Some(FINALIZER), &[UPSTREAM_FINALIZER]);
            return Action::Patch(json!({"metadata": {"finalizers": finalizers}})).first();
        }
        let mut request = around.tenant.ensure(around.rules, service, self.backends());
        request.infra_id.clone_from(&around.infra_id);
        request.create_token = replies.create_token().unwrap_or_default().into();
        request.published_address =
            self.state.address.clone().zip(service.spec.ports.first()).map(|(host, port)| {
                v1::Address {
                    kind: AddressKind::Ingress.into(),
                    endpoint: Some(v1::Endpoint { host, port: port.port }),
                }
            });
        let (reply, balancer) = replies.ensure(|| request)?;
        self.state.asked = Some(self.asked());
        self.state.infra_id =
            Some(balancer.infra_id.clone()).filter(|id| !id.is_empty() && *id != around.infra_id);

        let had_slices = self.backends().needs_slices();
        self.state.sees_slices = balancer.backends.is_some();
        let gains_slices = self.backends().needs_slices() && !had_slices;

        let mut outcome = match self.follow_address(reply, &balancer) {
            Err(outcome) => outcome,
            Ok(delay) => self.show_balancer(balancer).within(delay),
        };
        let held_back = held_back::message(around.rules, service, &reply.unmanaged_fields);
        if std::mem::replace(&mut self.state.held_back, held_back.as_ref().map(hash))
            != self.state.held_back
        {
            outcome
                .events
                .extend(held_back.map(|words| Event::warning(ReportReason::HeldBack, &words)));
        }
        Ok(outcome
            .within(retry_after(reply.retry_after))
            .within(gains_slices.then_some(Duration::ZERO)))
    }

    fn retire(&mut self) -> Step<Outcome> {
        let Pass { service, around, replies, .. } = *self;
        let request = v1::DeleteLoadBalancerRequest {
            r#ref: Some(around.tenant.target(infra_name(service))),
            adopt_if: Some(around.tenant.marks(service)),
            infra_id: around.infra_id.clone(),
            ..Default::default()
        };
        if replies.delete(request)?.outcome() == v1::DeleteOutcome::Deleting {
            let report = Report::broken(
                ReportReason::FinalizerPending,
                "The platform is removing the load balancer.",
            );
            return Ok(self.show(&report, None, None));
        }
        let status = &service.status;
        let others: Vec<_> =
            status.conditions.iter().filter(|condition| condition.kind != CONDITION).collect();
        let shows_it =
            others.len() < status.conditions.len() || !status.load_balancer.ingress.is_empty();
        if shows_it && !service.meta.is_deleting() {
            return Action::PatchStatus(
                json!({"status": {"conditions": others, "loadBalancer": {"ingress": null}}}),
            )
            .first();
        }
        let finalizers = service.meta.finalizers_with(None, &[FINALIZER, UPSTREAM_FINALIZER]);
        Action::Release(json!({"metadata": {"finalizers": finalizers}}), None).first()
    }
}

#[cfg(test)]
mod tests;
