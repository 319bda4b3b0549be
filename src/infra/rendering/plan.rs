//! Decides what an Ensure writes: desired + observed → action.

use std::{
    collections::BTreeSet,
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    ownership,
    render::{Keys, Patch, difference, inherit, render},
};
use crate::{
    infra::{
        address::{
            guard::Guard,
            pools::AddressPool,
            published,
            recovery::{self, Holder, Loss},
            selection::{self, Allocator},
            sharing::{self, Partners},
            undo,
        },
        objects::service::{GATEWAY, MetaKey, OWNER, RECOVERY, Service, VM_BACKENDS},
    },
    model::{
        Address, Endpoint, Ensure, Error, IpFamily, IpFamilyPolicy, Phase, Place, Reason, Result,
        ServiceType, Spec,
    },
};

/// What a plan may need to know beside the Service.
#[derive(Default)]
pub struct Facts {
    /// `None` unless [`needs_pools`], and the credentials may list them.
    pub pools: Option<Vec<AddressPool>>,
    /// Who has the published address, where it is lost.
    pub holder: Option<Holder>,
    /// `None` unless the Service has a sharing key, or is to have one.
    pub partners: Option<Partners>,
    pub now: Timestamp,
}

/// The manifests of a new Service. If the infra cluster refuses `desired`, `plain` is tried, which
/// asks for no particular address, node port or family.
#[derive(Debug)]
pub struct Creation {
    pub desired: Value,
    pub plain: Option<Value>,
}

#[derive(Debug, Default)]
pub struct Update {
    /// The Service as it will be, and the patch for that. `None` keeps it as it is.
    pub write: Option<(Box<Service>, Patch)>,
    /// Set where the request is refused, and the write is only for a lost address.
    pub refusal: Option<Error>,
    pub retry_after: Option<Duration>,
}

/// `inherited` is what other writers had set on the deleted Service that this one replaces.
pub fn create(
    request: &Ensure,
    place: &Place,
    inherited: &Spec,
    partners: Option<&Partners>,
) -> Result<Creation> {
    let ip = (request.kept_ingress().filter(|_| request.spec.gateway.is_none()))
        .map(|published| &published.endpoint.host)
        .filter(|host| IpFamily::of(host).is_some());
    let mut keys = Keys::of_caller(&request.spec);
    for key in MetaKey::all(&request.imposed.labels, &request.imposed.annotations) {
        // The policy must not move a recreated Service to a pool that lacks its address.
        if ip.is_none() || !locates_address(&key) {
            impose(&mut keys, request, &key);
        }
    }
    let mut plain = render(request, &keys, None, &[]);
    inherit(&mut plain, inherited);
    if let Some(ip) = ip {
        recovery::ask_for(&mut plain, ip, &request.spec);
    }
    let mut desired = plain.clone();
    if request.spec.ip_family_policy == Some(IpFamilyPolicy::PreferDualStack) {
        plain.spec.ip_families.clear();
    }
    if let Some(address) = &request.published {
        published::ask_again(&mut desired, address);
    }
    if desired.spec.service_type != ServiceType::ClusterIP
        && request.imposed.node_ports != Some(false)
    {
        for (port, asked) in desired.spec.ports.iter_mut().zip(&request.spec.ports) {
            port.node_port = port.node_port.or(asked.preferred_node);
        }
    }
    keeps_published(request, place, None, &desired)?;
    desired.meta.namespace.clone_from(&place.namespace);
    keeps_traffic_together(None, &desired, partners)?;
    let manifest = |service: &Service| {
        let Service { meta, spec, .. } = service;
        let metadata =
            json!({"name": place.service, "labels": meta.labels, "annotations": meta.annotations});
        let mut manifest =
            json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec});
        manifest["spec"]["clusterIP"] = json!(spec.cluster_ips.first());
        manifest
    };
    Ok(Creation {
        desired: manifest(&desired),
        plain: (plain.spec != desired.spec).then(|| manifest(&plain)),
    })
}

pub fn update(request: &Ensure, place: &Place, current: &Service, facts: &Facts) -> Result<Update> {
    let adopts = !current.is_owned_by(&request.target.owner);
    if current.meta.is_deleting() && (!adopts || current.meta.annotation(OWNER).is_none()) {
        return Ok(Update::default());
    }
    if adopts {
        ownership::may_adopt(request, place, current)?;
    }
    let pools = facts.pools.as_deref();
    let guard =
        Guard { pools, partners: facts.partners.as_ref(), ..Guard::for_caller(request, current) };
    let lost = lost(request, current);

    // Validate the caller's changes alone first, leaving the policy's keys as they are on the Service.
    let keys = with_policy_as_it_is(request, current, lost.is_some());
    let asked = render(request, &keys, Some(current), &guard.hosts);
    keeps_published(request, place, Some(current), &asked)?;
    keeps_primary_family(place, current, &asked)?;
    keeps_traffic_together(Some(current), &asked, facts.partners.as_ref())?;
    let mut update = Update::default();
    let mut next = match guard.address_loss(&asked) {
        None => with_harmless_policy(request, keys, &guard, lost.is_some()).unwrap_or(asked),
        Some(why) if adopts => return Err(would_disrupt(place, &guard.hosts.join(" or "), &why)),
        Some(why) => {
            update.refusal = Some(match lost {
                Some(address) => Reason::WouldDisrupt.error(format!(
                    "{place} has lost the published address {address}. The edit was not made, because it would keep that from coming back: {why}. Undo that edit."
                )),
                None => would_disrupt(place, &guard.hosts.join(" or "), &why),
            });
            let mut next = current.clone();
            next.meta.annotations.remove(RECOVERY);
            next
        }
    };
    // The rest of the edit waits until the gateway has accepted the routes.
    if request.binding.as_ref().is_some_and(|binding| binding.phase == Phase::Entering) {
        next = current.clone();
        next.store(GATEWAY, request.binding.as_ref());
        // The old way still has to follow the VMs.
        if let Some(backends) = current.vm_backends().and(request.spec.vm_backends.as_ref()) {
            next.store(VM_BACKENDS, Some(backends));
        }
    }
    if let Some(address) = lost {
        next = undo::undone(current, facts.now).unwrap_or(next);
        let holder = facts.holder.as_ref();
        let running = update.refusal.is_some().then(|| without_edit(&request.spec, current));
        let spec = running.as_ref().unwrap_or(&request.spec);
        let loss = Loss { service: current, address, spec, holder, pools, now: facts.now };
        update.retry_after = loss.recover(&mut next);
    } else if request.kept_ingress().is_some_and(|kept| current.has_ingress(&kept.endpoint)) {
        undo::record(current, &mut next, facts.now);
    }
    update.write = difference(current, &next).map(|patch| (Box::new(next), patch));
    Ok(update)
}

/// `spec` with only those requests for an address that `current` has. A refused edit must not steer a recovery.
fn without_edit(spec: &Spec, current: &Service) -> Spec {
    let mut running = Spec { ip_family_policy: current.spec.ip_family_policy, ..spec.clone() };
    running.load_balancer_ip.take_if(|ip| current.spec.load_balancer_ip != Some(ip.to_string()));
    running.annotations.retain(|key, _| current.meta.annotations.contains_key(key));
    running
}

/// Validates a recreation as an update to `ran`, so that deleting a Service does not bypass a refusal.
pub fn check_remake(request: &Ensure, place: &Place, ran: &Service, facts: &Facts) -> Result<()> {
    let update = update(request, place, ran, facts)?;
    let held = &ran.spec.load_balancer_class;
    match update.write {
        Some((next, _)) if next.spec.service_type == ServiceType::LoadBalancer && !ran.ingress.is_empty() && next.spec.load_balancer_class != *held => {
            Err(Reason::ImmutableField.error(format!(
                "{place} cannot have another class and keep its address. Undo the edit, or delete the load balancer and make it again."
            )))
        }
        _ => update.refusal.map_or(Ok(()), Err),
    }
}

/// The published ingress that is to be recovered.
pub fn lost<'a>(request: &'a Ensure, current: &Service) -> Option<&'a Endpoint> {
    // A delayed Ensure can carry an earlier Service's address. So replacing a working published address
    // takes two calls: this one only stores the new address.
    let stored = current.published();
    if stored.is_some_and(|stored: Address| current.has_ingress(&stored.endpoint)) {
        return None;
    }
    let is_routed = request.binding.as_ref().is_some_and(|binding| binding.phase == Phase::Behind);
    recovery::lost(current, request.kept_ingress().filter(|_| !is_routed))
}

/// Whether the plan depends on the address pools, and whose those are.
pub fn needs_pools(request: &Ensure, current: &Service) -> Option<Allocator> {
    let wanted = || request.spec.labels.iter().chain(&request.imposed.labels);
    let relabels = wanted().any(|(key, value)| current.meta.labels.get(key) != Some(value))
        || current.applied().labels.iter().any(|key| !wanted().any(|(wanted, _)| wanted == key));
    if relabels || lost(request, current).is_some() { Allocator::of(current) } else { None }
}

/// Identifies what a request asks for, within this process.
pub fn request_hash(request: &Ensure) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(request.desired())
}

/// The keys that the policy sets now, or has set before.
fn policy_keys(request: &Ensure, current: &Service) -> BTreeSet<MetaKey> {
    let mut keys = current.applied().policy;
    keys.extend(MetaKey::all(&request.imposed.labels, &request.imposed.annotations));
    keys
}

fn locates_address(key: &MetaKey) -> bool {
    matches!(key, MetaKey::Annotation(key) if selection::locates_address(key))
}

/// Gives `key` the policy's value, or the caller's where the policy no longer has one.
fn impose(keys: &mut Keys, request: &Ensure, key: &MetaKey) {
    let imposed = key.get(&request.imposed.labels, &request.imposed.annotations);
    keys.set(key, imposed.or(key.get(&request.spec.labels, &request.spec.annotations)));
    if imposed.is_some() {
        keys.policy.insert(key.clone());
    } else {
        keys.policy.remove(key);
    }
}

/// The caller's keys, with the policy's keys left at their current values. While the address is lost, the
/// policy's pool and address annotations are ignored.
fn with_policy_as_it_is(request: &Ensure, current: &Service, is_lost: bool) -> Keys {
    let applied = current.applied();
    let mut keys = Keys::of_caller(&request.spec);
    for key in policy_keys(request, current) {
        if is_lost && locates_address(&key) {
            continue;
        }
        let is_ours = match &key {
            MetaKey::Label(key) => applied.labels.contains(key),
            MetaKey::Annotation(key) => applied.annotations.contains(key),
        };
        keys.set(
            &key,
            if is_ours { key.get(&current.meta.labels, &current.meta.annotations) } else { None },
        );
        if applied.policy.contains(&key) {
            keys.policy.insert(key);
        }
    }
    keys
}

/// The Service with each policy key applied that loses no address. `None` if no key qualifies.
fn with_harmless_policy(
    request: &Ensure,
    mut keys: Keys,
    callers: &Guard,
    is_lost: bool,
) -> Option<Service> {
    let current = callers.service;
    // The policy must keep every address, including unpublished ones.
    let guard = Guard { hosts: current.ingress_hosts().collect(), ..*callers };
    let mut next = None;
    for key in policy_keys(request, current) {
        if is_lost && locates_address(&key) {
            continue;
        }
        let mut tried = keys.clone();
        impose(&mut tried, request, &key);
        // Check this key in isolation, since the caller may be releasing an address on purpose.
        let mut alone = current.clone();
        key.set(
            &mut alone.meta.labels,
            &mut alone.meta.annotations,
            key.get(&tried.labels, &tried.annotations),
        );
        let rendered = render(request, &tried, Some(current), &callers.hosts);
        if guard.address_loss(&alone).is_none() && callers.address_loss(&rendered).is_none() {
            keys = tried;
            next = Some(rendered);
        }
    }
    next
}

fn keeps_published(
    request: &Ensure,
    place: &Place,
    before: Option<&Service>,
    after: &Service,
) -> Result<()> {
    // `gateway::host` has already checked the hostname against the endpoint.
    if request.spec.gateway.is_some() {
        return Ok(());
    }
    let own_endpoint = request.endpoint_in_use.as_ref().zip(before);
    let own_endpoint =
        own_endpoint.and_then(|(endpoint, before)| published::behind(endpoint, before));
    let Some(address) = request.published.as_ref().or(own_endpoint.as_ref()) else { return Ok(()) };
    match published::disruption(before, after, address) {
        Some(why) => {
            Err(would_disrupt(place, &format!("the published address {}", address.endpoint), why))
        }
        None => Ok(()),
    }
}

/// Refuses to share an address between Local-policy Services with different backends, which MetalLB cannot
/// detect without selectors. The error names no other Service.
fn keeps_traffic_together(
    current: Option<&Service>,
    next: &Service,
    partners: Option<&Partners>,
) -> Result<()> {
    let is_new = |other: &Service| {
        sharing::splits_traffic(next, other)
            && !current.is_some_and(|current| sharing::splits_traffic(current, other))
    };
    if !partners.iter().flat_map(|partners| &partners.seen).any(|other| is_new(other)) {
        return Ok(());
    }
    let message = "another Service has this sharing key and other backends. With the external traffic policy Local, one node takes the traffic for both, and the backends of one would get none. Use the policy Cluster for both, the same selector, or another key.";
    let error = Reason::InvalidField
        .error(message)
        .about("spec.annotations", "has another Service's sharing key");
    // No stream reports the other Service's deletion, so requeue.
    Err(Error { retry_after: Some(Duration::from_secs(10)), ..error })
}

fn keeps_primary_family(place: &Place, current: &Service, next: &Service) -> Result<()> {
    match (current.spec.ip_families.first(), next.spec.ip_families.first()) {
        (Some(held), Some(asked)) if held != asked => Err(Reason::ImmutableField.error(format!(
            "{place} has {held} as its first address family, which Kubernetes cannot change to {asked}. Put {held} first, or delete the load balancer and make it again."
        ))),
        _ => Ok(()),
    }
}

fn would_disrupt(place: &Place, address: &str, why: &str) -> Error {
    Reason::WouldDisrupt.error(format!(
        "{place} was not changed, because it would stop answering on {address}: {why}. Undo that edit."
    ))
}

#[cfg(test)]
mod tests;
