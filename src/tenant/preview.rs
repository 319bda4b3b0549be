//! What the tenant controller would do with the Services that it does not serve yet, for `check`.

use std::sync::Arc;

use super::{
    Rules,
    backends::{self, Backends},
    held_back,
    mapping::{self, Tenant},
    objects::{Machine, Service, UPSTREAM_FINALIZER},
    placement,
};
use crate::{
    api::v1,
    capi::{
        FINALIZER, InfraCluster, TenantPlacement,
        options::{TENANT_SERVICES, is_on},
    },
    model::text::some_of,
    report::{Event, ReportReason},
};

pub struct Preview<'a> {
    pub service: &'a Service,
    rules: &'a Rules,
    /// The dry run of its first Ensure, or why there would be none.
    pub request: Result<v1::EnsureLoadBalancerRequest, Event>,
}

/// Without `tenant-services`, only the Services that cloud-provider-kubevirt holds are of interest.
/// `machines` are the cluster's KubevirtMachines.
pub fn of_tenant<'a>(
    object: &InfraCluster,
    cluster: &str,
    machines: &[Arc<Machine>],
    services: &'a [Service],
    rules: &'a Rules,
) -> Vec<Preview<'a>> {
    let mut place = TenantPlacement::of(&object.meta);
    if place.namespace.is_empty() {
        let first = placement::of_machines(object, machines).into_iter().next();
        place = first.unwrap_or_else(|| placement::guess(object));
    }
    let tenant = Tenant::new(object, cluster, &place);
    let (ours, mut others): (Vec<_>, Vec<_>) = services
        .iter()
        .filter(|service| rules.serves(service))
        .partition(|service| service.meta.has_finalizer(FINALIZER));
    let is_open = is_on(&object.meta, TENANT_SERVICES);
    others.retain(|service| is_open || service.meta.has_finalizer(UPSTREAM_FINALIZER));
    let room = rules.max_services.saturating_sub(ours.len());
    let is_crowded = others.len() > room;

    let request = |service: &Service| {
        if let Some(why) = mapping::unsupported(&tenant, rules, service) {
            return Err(Event::warning(ReportReason::Unsupported, &why));
        }
        if is_crowded {
            let why = format!(
                "Only {room} more Services fit into --max-services, and this may not be one. Raise it."
            );
            return Err(Event::warning(ReportReason::TooManyServices, &why));
        }
        let hosts = Backends::of_hosts(&[], &[], &[]);
        let backends = if mapping::is_local(service) { &hosts } else { &backends::SELECTOR };
        Ok(v1::EnsureLoadBalancerRequest {
            dry_run: true,
            backends: false,
            placement: Some(String::new()),
            owner_placement: Some(place.placement.clone()),
            ..tenant.ensure(rules, service, backends)
        })
    };
    others
        .into_iter()
        .map(|service| Preview { service, rules, request: request(service) })
        .collect()
}

impl Preview<'_> {
    /// Why it would get no load balancer, given the reply to the dry run.
    pub fn held_back(&self, reply: &v1::EnsureLoadBalancerResponse) -> Option<String> {
        let state = reply.load_balancer.as_ref().map(v1::LoadBalancer::state);
        held_back::refusal(self.rules, self.service).filter(|_| state != Some(v1::State::Ready))
    }

    /// What its users would notice, as reasons and messages.
    pub fn notes(&self, reply: &v1::EnsureLoadBalancerResponse) -> Vec<(&'static str, String)> {
        let held_back = held_back::message(self.rules, self.service, &reply.unmanaged_fields);
        let restricts =
            reply.changed_fields.iter().any(|field| field == "spec.loadBalancerSourceRanges");
        let ranges = restricts.then(|| {
            format!(
                "Its source ranges would begin to apply, so only {} could connect.",
                some_of(&mapping::source_ranges(self.service))
            )
        });
        [("HELD_BACK", held_back), ("SOURCE_RANGES", ranges)]
            .into_iter()
            .filter_map(|(reason, message)| Some((reason, message?)))
            .collect()
    }
}
