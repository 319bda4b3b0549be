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
    guard::Guard,
    ownership,
    pools::AddressPool,
    provider::selection::{self, Allocator},
    published,
    recovery::{self, Holder, Loss},
    render::{Keys, Patch, difference, render},
    service::{GATEWAY, MetaKey, OWNER, RECOVERY, Service},
    undo,
};
use crate::model::{
    Address, AddressKind, Endpoint, Ensure, Error, IpFamily, IpFamilyPolicy, Phase, Place, Reason,
    Result, ServiceType,
};

/// What a plan may need to know beside the Service.
#[derive(Default)]
pub struct Facts {
    /// `None` unless [`needs_pools`], and the credentials may list them.
    pub pools: Option<Vec<AddressPool>>,
    /// Who has the published address, where it is lost.
    pub holder: Option<Holder>,
    pub now: Timestamp,
}

/// The manifests of a new Service. If the infra cluster refuses `wished`, `plain` is tried, which
/// asks for no particular address, node port or family.
#[derive(Debug)]
pub struct Creation {
    pub wished: Value,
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

pub fn create(request: &Ensure, place: &Place) -> Result<Creation> {
    let ingress =
        request.published.as_ref().filter(|published| published.kind == AddressKind::Ingress);
    let ip = ingress
        .map(|published| &published.endpoint.host)
        .filter(|host| IpFamily::of(host).is_some());
    let mut keys = Keys::of_caller(&request.spec);
    for key in MetaKey::all(&request.imposed.labels, &request.imposed.annotations) {
        // A Service that is made again must not be sent to another pool than its address's.
        if ip.is_none() || !locates_address(&key) {
            impose(&mut keys, request, &key);
        }
    }
    let mut plain = render(request, &keys, None, &[]);
    if let Some(ip) = ip {
        recovery::ask_for(&mut plain, ip, &request.spec);
    }
    let mut wished = plain.clone();
    if request.spec.ip_family_policy == Some(IpFamilyPolicy::PreferDualStack) {
        plain.spec.ip_families.clear();
    }
    if let Some(address) = &request.published {
        published::ask_again(&mut wished, address);
    }
    if wished.spec.service_type != ServiceType::ClusterIP
        && request.imposed.node_ports != Some(false)
    {
        for (port, asked) in wished.spec.ports.iter_mut().zip(&request.spec.ports) {
            port.node_port = port.node_port.or(asked.preferred_node);
        }
    }
    keeps_published(request, place, None, &wished)?;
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
        wished: manifest(&wished),
        plain: (plain.spec != wished.spec).then(|| manifest(&plain)),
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
    let guard = Guard::for_caller(request, current, pools);
    let lost = lost(request, current);

    // The caller's part is judged alone, with the policy's part as it is on the Service now.
    let keys = with_policy_as_it_is(request, current, lost.is_some());
    let asked = render(request, &keys, Some(current), &guard.hosts);
    keeps_published(request, place, Some(current), &asked)?;
    keeps_primary_family(place, current, &asked)?;
    let mut update = Update::default();
    let mut next = match guard.harm(&asked) {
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
    }
    if let Some(address) = lost {
        next = undo::undone(current, facts.now).unwrap_or(next);
        let holder = facts.holder.as_ref();
        let loss =
            Loss { service: current, address, spec: &request.spec, holder, pools, now: facts.now };
        update.retry_after = loss.recover(&mut next);
    } else if request
        .published
        .as_ref()
        .is_some_and(|published| current.has_ingress(&published.endpoint))
    {
        undo::record(current, &mut next, facts.now);
    }
    update.write = difference(current, &next).map(|patch| (Box::new(next), patch));
    Ok(update)
}

/// The published ingress that is to be recovered.
pub fn lost<'a>(request: &'a Ensure, current: &Service) -> Option<&'a Endpoint> {
    // An Ensure that the network held up can carry the address of an earlier Service. Giving up a
    // working published address therefore takes two calls: this one only stores the new one.
    let stored = current.published();
    if stored.is_some_and(|stored: Address| current.has_ingress(&stored.endpoint)) {
        return None;
    }
    recovery::lost(current, request.published.as_ref())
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

/// The caller's keys, but for those of the policy, which stay as they are. While the address is
/// lost, the policy has no say in where it comes from.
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

/// The Service with each part of the policy that takes no address away. `None` if there is none.
fn with_harmless_policy(
    request: &Ensure,
    mut keys: Keys,
    callers: &Guard,
    is_lost: bool,
) -> Option<Service> {
    let current = callers.service;
    // The policy spares every address, also one that the caller has not published.
    let guard = Guard::all(current, callers.pools);
    let mut next = None;
    for key in policy_keys(request, current) {
        if is_lost && locates_address(&key) {
            continue;
        }
        let mut tried = keys.clone();
        impose(&mut tried, request, &key);
        // Only this key is judged, since the caller may be giving an address up on purpose.
        let mut alone = current.clone();
        key.set(
            &mut alone.meta.labels,
            &mut alone.meta.annotations,
            key.get(&tried.labels, &tried.annotations),
        );
        let rendered = render(request, &tried, Some(current), &callers.hosts);
        if guard.harm(&alone).is_none() && callers.harm(&rendered).is_none() {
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
    // A gateway's name has been held to the endpoint already.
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
