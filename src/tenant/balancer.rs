//! Decides what is due for one Service in a tenant.

use std::time::Duration;

use serde_json::json;
use tokio::time::Instant;

use super::{
    Rules,
    mapping::{self, Tenant, infra_name},
    objects::{Ingress, Service, UPSTREAM_FINALIZER},
    privacy,
};
use crate::{
    api::v1,
    capi::FINALIZER,
    model::{self, AddressKind, FindingReason, ServiceType},
    reconcile::{
        Action, Event, Memory, Next, Outcome, Reason, Replies, Report, Status, Step, hash,
        retry_after,
    },
};

const CONDITION: &str = "infralb.io/LoadBalancerAvailable";
/// How long an address gets to come back, or to move as its tenant has asked.
const ADDRESS_PATIENCE: Duration = Duration::from_secs(10);

/// What is known around a Service.
pub struct Surroundings<'a> {
    pub tenant: &'a Tenant,
    pub rules: &'a Rules,
    pub infra_id: String,
    /// With Local policy, the nodes that have a ready pod of it.
    pub ready_nodes: Vec<String>,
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
    /// For the session: the infra cluster's ID from the last reply.
    pub infra_id: Option<String>,
    /// For the session: an Event for the operator, on the KubevirtCluster.
    pub escalation: Option<Box<Event>>,
}

impl State {
    pub fn new(address: Option<String>) -> Self {
        Self { address, ..Self::default() }
    }
}

/// All that one decision is made from.
pub struct Pass<'a> {
    pub service: &'a Service,
    pub around: &'a Surroundings<'a>,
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
        let Surroundings { tenant, rules, .. } = self.around;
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
        match step.map_err(|action| *action) {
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

    fn asked(&self) -> u64 {
        let Service { meta, spec, .. } = self.service;
        let annotations: Vec<_> =
            meta.annotations.iter().filter(|(key, _)| self.around.rules.passes(key)).collect();
        let protocol = spec.ports.first().map(|port| port.protocol);
        hash(&(annotations, &spec.load_balancer_ip, &spec.ip_families, protocol))
    }

    fn serve(&mut self) -> Step<Outcome> {
        let Pass { service, around, replies, .. } = *self;
        if let Some(why) = mapping::unsupported(service) {
            return Ok(self.show(&Report::broken(Reason::Unsupported, &why), None, None));
        }
        if !around.is_admitted {
            let count = around.rules.max_services;
            let why = format!(
                "This cluster has its {count} load balancers. Delete one, or ask the platform's operator for more."
            );
            return Ok(self.show(&Report::broken(Reason::TooManyServices, &why), None, None));
        }
        let finalizers = service.meta.finalizers_with(Some(FINALIZER), &[UPSTREAM_FINALIZER]);
        if finalizers != service.meta.finalizers {
            return Action::Patch(json!({"metadata": {"finalizers": finalizers}})).first();
        }
        let mut request = around.tenant.ensure(around.rules, service, &around.ready_nodes);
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

        let mut outcome = match self.follow_address(reply, &balancer) {
            Err(outcome) => outcome,
            Ok(delay) => self.show_balancer(balancer).within(delay),
        };
        let held_back = around.rules.held_back(service);
        if std::mem::replace(&mut self.state.held_back, held_back.as_ref().map(hash))
            != self.state.held_back
        {
            outcome.events.extend(held_back.map(|words| Event::warning(Reason::HeldBack, &words)));
        }
        Ok(outcome.within(retry_after(reply.retry_after)))
    }

    /// Keeps [`State::address`]. Gives the time to the next pass, or an outcome that shows nothing yet.
    fn follow_address(
        &mut self,
        reply: &v1::EnsureLoadBalancerResponse,
        balancer: &v1::LoadBalancer,
    ) -> Result<Option<Duration>, Outcome> {
        let now = self.memory.now;
        let left = |since: Instant| (since + ADDRESS_PATIENCE).checked_duration_since(now);
        let give_up = |message: &str| Outcome {
            events: vec![Event::warning(Reason::AddressChanged, message)],
            ..Next::After(Duration::ZERO).into()
        };
        if let Some(lost) = self.state.address.clone()
            && balancer.has_finding(FindingReason::AddressChanged)
        {
            let is_hopeless = balancer.has_finding(FindingReason::AddressUnavailable);
            if let Some(left) = left(self.memory.lost.as_ref().map_or(now, |(_, since)| *since))
                && !is_hopeless
            {
                return Err(Next::After(left).into());
            }
            let is_refused = [FindingReason::ProviderError, FindingReason::AddressPoolExhausted]
                .into_iter()
                .any(|reason| balancer.has_finding(reason));
            if is_hopeless || is_refused || balancer.state() == v1::State::Ready {
                self.state.address = None;
                self.memory.lost = None;
                return Err(give_up(&format!(
                    "The load balancer has lost the address {lost}, and cannot have it back. It takes another."
                )));
            }
        }
        if self.state.address.is_some() {
            return Ok(None);
        }
        let shown = &self.service.status.load_balancer.ingress;
        if reply.outcome() == v1::EnsureOutcome::Created && !shown.is_empty() {
            return Err(give_up(
                "The load balancer was gone and was made again, so its address may change.",
            ));
        }
        if let Some(left) = self.state.moving.and_then(left) {
            return Ok(Some(left));
        }
        // Another pass stores it on the infra Service.
        self.state.address = mapping::ingress_hosts(balancer).next();
        Ok(self.state.address.as_ref().map(|_| Duration::ZERO))
    }

    fn show_balancer(&mut self, balancer: v1::LoadBalancer) -> Outcome {
        let Pass { service, around, .. } = *self;
        if let Some(left) = self.memory.patience(&balancer)
            && service.status.load_balancer.ingress.is_empty()
        {
            return Next::After(left).into();
        }
        let ingress = Some(mapping::ingress(&balancer));
        let report = privacy::of_balancer(balancer, &service.spec.load_balancer_ip);
        if report.status != Status::True {
            self.show(&report, ingress, None)
        } else if mapping::is_local(service) && around.ready_nodes.is_empty() {
            let why = "The load balancer has its address, but no node has a ready pod of this Service. Start one.";
            self.show(&Report::broken(Reason::NoBackends, why), ingress, None)
        } else if !mapping::is_local(service) && around.lacks_workers {
            let why = "The load balancer has its address, but this cluster has no worker node to send to. Add one, or use externalTrafficPolicy: Local.";
            self.show(&Report::broken(Reason::NoWorkers, why), ingress, Some(why))
        } else {
            self.show(&report, ingress, None)
        }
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
                Reason::FinalizerPending,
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

    /// `ingress` is `None` where it is not known, and then stays. `detail` is for the operator.
    fn show(
        &mut self,
        report: &Report,
        mut ingress: Option<Vec<Ingress>>,
        detail: Option<&str>,
    ) -> Outcome {
        let service = self.service;
        let shown = &service.status.load_balancer.ingress;
        ingress.take_if(|ingress| {
            ingress == shown || service.spec.service_type != ServiceType::LoadBalancer
        });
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
            self.state.escalation = detail.map(|detail| {
                let name = model::text::quote(&service.meta.key().to_string());
                Box::new(
                    event.clone().with_message(&format!("The tenant's Service {name}: {detail}")),
                )
            });
            outcome.events.push(event);
        }
        outcome
    }
}

#[cfg(test)]
mod tests;
