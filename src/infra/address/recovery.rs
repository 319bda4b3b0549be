//! Requests a lost published ingress IP again: observations → the next step.
//!
//! A Service with no address requests it at once. One that was assigned another address (the substitute)
//! requests it only if no other Service is seen to hold it, and falls back to the substitute if refused.
//! The current step is stored in an annotation, so any replica can continue.

use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    guard::has_both_families,
    pools::AddressPool,
    selection::{self, Allocator, SELECTORS},
};
use crate::{
    infra::objects::service::{APPLIED, RECOVERY, Service},
    model::{
        Address, AddressKind, AddressPolicy, Endpoint, Finding, FindingReason, IpFamily,
        IpFamilyPolicy, Place, ServiceType, Spec, name::short_hash, text,
    },
};

/// How long an implementation gets to assign the requested address after removing the substitute.
const ASSIGN_TIMEOUT: SignedDuration = SignedDuration::from_secs(3);
/// How long the other Services in an address swap get to release theirs.
const SWAP_TIMEOUT: SignedDuration = SignedDuration::from_secs(30);
/// Longer chains of Services that hold each other's addresses are not followed.
const MAX_SWAP_CHAIN: usize = 1_000;

/// Another Service that has the address.
#[derive(Clone, Debug, PartialEq)]
pub struct Holder {
    /// `None` where the caller may not know it.
    pub place: Option<Place>,
    /// Whether it has lost its own address to this Service, directly or through others.
    pub swapped: bool,
    /// Where it has the same sharing key: why the two cannot share.
    pub conflict: Option<&'static str>,
}

/// Its JSON is a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Recovery {
    #[serde(flatten)]
    step: RecoveryStep,
    since: Timestamp,
    /// Whether a holder was seen. A change updates the annotation, which makes MetalLB resync the Service.
    held: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "camelCase")]
enum RecoveryStep {
    /// The Service requests the published address.
    Asking { substitute: Option<String> },
    /// The request was refused, so the Service requests the substitute again.
    FallingBack { substitute: String },
    /// No retry until a holder releases the address, or the `selection` hash changes.
    Refused { selection: String },
    /// Asking cannot work, for this reason.
    Blocked { why: String },
}

/// The published ingress, if `service` should have it and does not.
pub fn lost<'a>(service: &Service, published: Option<&'a Address>) -> Option<&'a Endpoint> {
    let published = published?;
    let is_lost = published.kind == AddressKind::Ingress
        && service.spec.service_type == ServiceType::LoadBalancer
        && !service.has_ingress(&published.endpoint);
    is_lost.then_some(&published.endpoint)
}

/// When the present step of a recovery began.
pub fn since(service: &Service) -> Option<Timestamp> {
    service.stored(RECOVERY).map(|record: Recovery| record.since)
}

/// The Service that has `address`, which `service` has lost, and whether the two are swapped.
pub fn find_holder<'a>(
    service: &Service,
    address: &Endpoint,
    holder_of: impl Fn(&Endpoint) -> Option<&'a Service>,
) -> Option<(&'a Service, bool)> {
    let holder = holder_of(address)?;
    let wanted_by = |other: &Service| {
        lost(other, other.kept_ingress(other.published().as_ref()).as_ref()).cloned()
    };
    let chain = std::iter::successors(wanted_by(holder), |wanted| wanted_by(holder_of(wanted)?));
    // Once this Service has let go of its substitute, the chain ends in that free address.
    let given_up = match service.stored(RECOVERY) {
        Some(Recovery { step: RecoveryStep::Asking { substitute }, .. }) => substitute,
        _ => None,
    };
    let swapped = chain.take(MAX_SWAP_CHAIN).any(|wanted| {
        service.has_ingress(&wanted) || given_up.as_ref().is_some_and(|ip| wanted.has_host(ip))
    });
    Some((holder, swapped))
}

/// A Service that has lost `address`, and what is known around it.
pub struct Loss<'a> {
    pub service: &'a Service,
    pub address: &'a Endpoint,
    pub spec: &'a Spec,
    pub holder: Option<&'a Holder>,
    pub pools: Option<&'a [AddressPool]>,
    pub now: Timestamp,
}

impl Loss<'_> {
    /// Writes the next step into `next`, and returns the requeue delay.
    pub fn recover(&self, next: &mut Service) -> Option<Duration> {
        // No implementation can be asked for a hostname.
        IpFamily::of(&self.address.host)?;
        let earlier: Option<Recovery> = self.service.stored(RECOVERY);
        let held = self.holder.is_some();
        let step = self.step(earlier.as_ref(), next);
        match &step {
            Some(RecoveryStep::Asking { .. }) => ask_for(next, &self.address.host, self.spec),
            Some(RecoveryStep::FallingBack { substitute }) => ask_for(next, substitute, self.spec),
            _ => stop_asking(next, self.spec),
        }
        let pause = match step {
            Some(
                RecoveryStep::Asking { substitute: Some(_) } | RecoveryStep::FallingBack { .. },
            ) if self.service.ingress.is_empty() => 1,
            _ => 5,
        };
        let record = match (step, earlier) {
            (Some(step), Some(earlier)) if (&step, held) == (&earlier.step, earlier.held) => {
                Some(earlier)
            }
            // Store no record, which saves a second write to a recreated Service.
            (Some(RecoveryStep::Asking { substitute: None }), None)
                if !held && self.spec.address_policy == AddressPolicy::Keep =>
            {
                None
            }
            (step, _) => step.map(|step| Recovery { step, since: self.now, held }),
        };
        next.store(RECOVERY, record.as_ref());
        Some(Duration::from_secs(pause))
    }

    /// The next step. `None` means waiting for the holder to release the address.
    fn step(&self, earlier: Option<&Recovery>, next: &Service) -> Option<RecoveryStep> {
        if let Some(why) = self.obstacle(next) {
            return Some(RecoveryStep::Blocked { why });
        }
        let refused = RecoveryStep::Refused { selection: selection_hash(next) };
        let has_address = !self.service.ingress.is_empty();
        let swapped = self.holder.is_some_and(|holder| holder.swapped);
        if let Some(Recovery { step, since, held }) = earlier {
            let waited = self.now.duration_since(*since);
            let released = *held && self.holder.is_none();
            match step {
                RecoveryStep::Asking { substitute: Some(substitute) } if !has_address => {
                    let timeout = if swapped { SWAP_TIMEOUT } else { ASSIGN_TIMEOUT };
                    if released || waited < timeout {
                        return Some(step.clone());
                    }
                    return Some(RecoveryStep::FallingBack { substitute: substitute.clone() });
                }
                RecoveryStep::FallingBack { .. } if !has_address && waited < ASSIGN_TIMEOUT => {
                    return Some(step.clone());
                }
                RecoveryStep::FallingBack { .. } => return Some(refused),
                RecoveryStep::Refused { .. } if *step == refused && !released => {
                    return Some(refused);
                }
                _ => {}
            }
        }
        if has_address && self.holder.is_some() && !swapped {
            return None;
        }
        let family = IpFamily::of(&self.address.host);
        let substitute = self.service.ingress_hosts().find(|host| IpFamily::of(host) == family);
        Some(RecoveryStep::Asking { substitute: substitute.map(Into::into) })
    }

    /// Why a request for the address would be refused, or would overrule the caller.
    fn obstacle(&self, next: &Service) -> Option<String> {
        let ip = &self.address.host;
        if let Some(asked) =
            self.spec.load_balancer_ip.filter(|asked| !self.address.has_host(&asked.to_string()))
        {
            return Some(format!("its spec asks for {asked}"));
        }
        if let Some((key, list)) = foreign_request(next, self.spec)
            && !list.split(',').any(|asked| self.address.has_host(asked.trim()))
        {
            return Some(format!("its annotation {key} asks for other addresses"));
        }
        let Some(pool) = self.pools?.iter().find(|pool| pool.contains(ip)) else {
            return Some("no address pool has it".into());
        };
        let name = &pool.metadata.name;
        match selection::pool_request(next) {
            Some((key, asked)) if asked != name => Some(format!(
                "it is in the pool {}, and the annotation {key} names another",
                text::quote(name)
            )),
            _ if !pool.admits(next) => {
                Some(format!("the Service's labels do not match its pool, {}", text::quote(name)))
            }
            _ => None,
        }
    }
}

/// An annotation that asks for addresses, unless [`ask_for`] put it there.
fn foreign_request<'a>(service: &'a Service, spec: &Spec) -> Option<(&'static str, &'a str)> {
    selection::address_request(service).filter(|(key, _)| !is_own_request(service, spec, key))
}

fn is_own_request(service: &Service, spec: &Spec, key: &str) -> bool {
    !spec.annotations.contains_key(key)
        && service.applied().annotations.iter().any(|applied| applied == key)
}

/// Makes `service` ask for `ip`, unless the caller or someone else already says what it asks for.
pub fn ask_for(service: &mut Service, ip: &str, spec: &Spec) {
    if spec.load_balancer_ip.is_some() || foreign_request(service, spec).is_some() {
        return;
    }
    stop_asking(service, spec);
    let mut applied = service.applied();
    let family = IpFamily::of(ip);
    let other = service
        .ingress_hosts()
        .find(|host| IpFamily::of(host).is_some_and(|other| Some(other) != family));
    let dual = service.spec.is_dual_stack();
    match (Allocator::of(service), other) {
        (Some(allocator), Some(other)) if dual => {
            let list = format!("{ip},{other}");
            service.meta.annotations.insert(allocator.addresses_key().into(), list);
            applied.annotations.push(allocator.addresses_key().into());
        }
        // `RequireDualStack` needs a pair: wait for any pair, and then request one that includes `ip`.
        _ if spec.ip_family_policy == Some(IpFamilyPolicy::RequireDualStack)
            && !has_both_families(service) =>
        {
            return;
        }
        _ => {
            // MetalLB refuses one requested IP for two families. The second follows once it is back.
            let is_primary =
                service.spec.ip_families.first().is_none_or(|first| Some(*first) == family);
            if dual && is_primary && !has_both_families(service) {
                service.spec.make_single_stack();
            }
            service.spec.load_balancer_ip = Some(ip.into());
            applied.fields.insert("loadBalancerIP".into());
        }
    }
    service.store(APPLIED, Some(&applied));
}

/// Removes the request that [`ask_for`] wrote.
fn stop_asking(service: &mut Service, spec: &Spec) {
    let mut applied = service.applied();
    if spec.load_balancer_ip.is_none() && applied.fields.remove("loadBalancerIP") {
        service.spec.load_balancer_ip = None;
    }
    if let Some((key, _)) = selection::address_request(service)
        && is_own_request(service, spec, key)
    {
        service.meta.annotations.remove(key);
        applied.annotations.retain(|applied| applied != key);
    }
    service.store(APPLIED, Some(&applied));
}

/// A hash of the labels and annotations that select an address. When it changes, a retry may succeed.
fn selection_hash(service: &Service) -> String {
    let rows = SELECTORS.iter().filter(|row| !row.names_addresses());
    let annotations: Vec<_> = rows.filter_map(|row| row.on(service)).collect();
    short_hash(serde_json::json!([annotations, service.meta.labels]).to_string())
}

/// Why the lost `address` cannot be recovered, if that is known.
pub fn unavailable(
    service: &Service,
    address: &Endpoint,
    holder: Option<&Holder>,
) -> Option<Finding> {
    let step = service.stored(RECOVERY).map(|record: Recovery| record.step);
    let refused =
        matches!(step, Some(RecoveryStep::FallingBack { .. } | RecoveryStep::Refused { .. }));
    let (why, remedy) = match (holder, step) {
        (Some(Holder { conflict: Some(why), .. }), _) => (
            format!("it cannot share it with the other Service that has it, since {why}"),
            "Make the two agree again; infralb then asks again.".to_owned(),
        ),
        (Some(holder), _) if !holder.swapped || refused => {
            let name = holder.place.as_ref().map_or("another Service".into(), Place::to_string);
            (format!("{name} has it"), "Delete that Service, or give it another address; infralb then asks again.".to_owned())
        }
        (_, Some(RecoveryStep::Blocked { why })) => (text::relay(&why), "Correct that; infralb then asks again.".into()),
        _ if refused => (
            "the load balancer implementation refused it, perhaps because a Service that the infra credentials cannot see has it".into(),
            format!("Free the address, and then remove the annotation {RECOVERY} from the Service to have infralb ask again."),
        ),
        _ => return None,
    };
    let message = format!("{} cannot have {} back, because {why}.", service.place(), address.host);
    Some(FindingReason::AddressUnavailable.finding(message, remedy))
}
