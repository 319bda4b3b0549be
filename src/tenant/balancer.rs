//! The decisions about one Service in a tenant: which action to take, and what to request.

pub mod status;

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    Rules,
    backends::{self, Backends},
    contest::Contest,
    mapping::{self, Tenant},
    objects::{Service, UPSTREAM_FINALIZER},
};
use crate::{
    api::status::CallError,
    capi::FINALIZER,
    k8s::Condition,
    model::{Reason, text::quote},
    reconcile::Reporter,
    report::{Event, Report, ReportReason},
};

pub const CONDITION: &str = "infralb.io/LoadBalancerAvailable";
/// How long a Service stays on its selector after the infra cluster has refused its EndpointSlices.
const SLICE_RETRY: Duration = Duration::from_mins(5);

/// The inputs to the decisions about a Service, other than the Service itself.
pub struct Facts<'a> {
    pub tenant: &'a Tenant,
    pub rules: &'a Rules,
    pub backends: Backends,
    pub lacks_workers: bool,
    /// Whether it is within `--max-services`.
    pub is_admitted: bool,
    /// See [`super::held_back::refusal`]. `None` if the load balancer already has an address.
    pub held_back: Option<String>,
    pub outage_grace: Duration,
    pub now: Instant,
}

/// What the controller remembers of a Service. None of it has to survive a restart.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub reporter: Reporter,
    held_back: Option<u64>,
    contest: Option<Contest>,
    no_backends_since: Option<Instant>,
    /// When the infra cluster last rejected EndpointSlices that a selector can replace.
    slices_refused: Option<Instant>,
    /// For the metrics: the reason of the last report.
    pub reason: String,
    /// Events for the operator, on the KubevirtCluster.
    pub escalations: Vec<Event>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Due {
    Serve,
    /// No longer served, but still of type LoadBalancer: a changed flag or option must not delete it.
    Keep,
    Delete,
    Nothing,
}

pub fn due(tenant: &Tenant, rules: &Rules, service: &Service) -> Due {
    let meta = &service.meta;
    let is_upstreams =
        meta.has_finalizer(UPSTREAM_FINALIZER) && rules.has_class(service) && !tenant.is_closed;
    if rules.serves(service) && (!tenant.is_closed || meta.has_finalizer(FINALIZER)) {
        Due::Serve
    } else if service.wants_load_balancer() {
        Due::Keep
    } else if meta.has_finalizer(FINALIZER) || is_upstreams {
        Due::Delete
    } else {
        Due::Nothing
    }
}

/// Why `service` gets no load balancer.
pub fn refusal(facts: &Facts, service: &Service) -> Option<Report> {
    if let Some(why) = mapping::unsupported(facts.tenant, facts.rules, service) {
        return Some(Report::broken(ReportReason::Unsupported, &why));
    }
    if let Some(why) = &facts.held_back {
        return Some(Report::broken(ReportReason::HeldBack, why));
    }
    if facts.tenant.is_closed && !facts.is_admitted {
        let why = "The platform makes no new load balancers for this cluster. Ask its operator.";
        return Some(Report::broken(ReportReason::NotServed, why));
    }
    let count = facts.rules.max_services;
    let why = format!(
        "This cluster has its {count} load balancers. Delete one, or ask the platform's operator for more."
    );
    (!facts.is_admitted).then(|| Report::broken(ReportReason::TooManyServices, &why))
}

/// Whether a plain selector would work too, at the cost of sending traffic to unfit VMs.
fn slices_are_optional(facts: &Facts, service: &Service) -> bool {
    facts.backends.needs_slices() && facts.tenant.interface.is_none() && !mapping::is_local(service)
}

impl Memory {
    /// The backends to ask for.
    pub fn backends<'a>(&self, facts: &'a Facts, service: &Service) -> &'a Backends {
        let is_refused = self.slices_refused.is_some_and(|at| facts.now < at + SLICE_RETRY);
        if is_refused && slices_are_optional(facts, service) {
            &backends::SELECTOR
        } else {
            &facts.backends
        }
    }

    /// Whether the selector is to be tried after `error`. If so, `backends` gives it from now on.
    pub fn fall_back(&mut self, facts: &Facts, service: &Service, error: &CallError) -> bool {
        use Reason::{InfraForbidden, InfraRejected, QuotaExceeded, WouldDisrupt};
        let falls_back = slices_are_optional(facts, service)
            && self.backends(facts, service).needs_slices()
            && [InfraForbidden, InfraRejected, QuotaExceeded, WouldDisrupt]
                .into_iter()
                .any(|reason| error.is(reason));
        if falls_back && self.slices_refused.replace(facts.now).is_none() {
            let message = format!("Traffic still goes to every worker VM, fit or not: {error}");
            self.escalate(service, Event::of_error(error).with_message(&message));
        }
        falls_back
    }

    /// Queues `event` for the KubevirtCluster, where the operator sees it.
    pub fn escalate(&mut self, service: &Service, event: Event) {
        let name = quote(&service.meta.key().to_string());
        let message = format!("The tenant's Service {name}: {}", event.message);
        self.escalations.push(event.with_message(&message));
    }
}

pub fn add_finalizer(service: &Service) -> Option<Value> {
    // Removes upstream's finalizer only once. If it returns, a load balancer in the tenant, such as
    // k3s's, has added it.
    let finalizers = service.meta.finalizers_with(Some(FINALIZER), &[UPSTREAM_FINALIZER]);
    (!service.meta.has_finalizer(FINALIZER))
        .then(|| json!({"metadata": {"finalizers": finalizers}}))
}

pub fn remove_finalizers(service: &Service) -> Value {
    json!({"metadata": {"finalizers": service.meta.finalizers_with(None, &[FINALIZER, UPSTREAM_FINALIZER])}})
}

/// cloud-provider-kubevirt's finalizer takes the place of infralb's in one write, so that a deletion
/// cannot pass both.
pub fn hand_back_finalizer(service: &Service) -> Value {
    json!({"metadata": {"finalizers": service.meta.finalizers_with(Some(UPSTREAM_FINALIZER), &[FINALIZER])}})
}

fn other_conditions(service: &Service) -> Vec<&Condition> {
    service.status.conditions.iter().filter(|condition| condition.kind != CONDITION).collect()
}

/// Keeps the ingress.
pub fn drop_condition(service: &Service) -> Option<Value> {
    let others = other_conditions(service);
    (others.len() < service.status.conditions.len())
        .then(|| json!({"status": {"conditions": others}}))
}

/// For a Service that stays, without its load balancer.
pub fn clear_status(service @ Service { meta, status, .. }: &Service) -> Option<Value> {
    let others = other_conditions(service);
    let shows_it =
        others.len() < status.conditions.len() || !status.load_balancer.ingress.is_empty();
    (shows_it && !meta.is_deleting())
        .then(|| json!({"status": {"conditions": others, "loadBalancer": {"ingress": null}}}))
}

#[cfg(test)]
mod tests;
