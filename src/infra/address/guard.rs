//! Says whether a change would make a load balancer implementation take an ingress away.

use super::{
    pools::{self, AddressPool},
    selection::{self, Allocator, SELECTORS, Selects},
    sharing::{self, Partners},
    undo,
};
use crate::{
    infra::objects::service::Service,
    model::{
        AddressKind, Ensure, IpFamily, IpFamilyPolicy, Labels, ServiceType,
        annotations::{is_default, may_disrupt},
        same_host,
        text::{quote, some_of},
    },
};

/// The ingress hosts of one Service that must stay.
pub struct Guard<'a> {
    pub service: &'a Service,
    pub hosts: Vec<&'a str>,
    /// `None` if the pools were not listed, or RBAC forbids it.
    pub pools: Option<&'a [AddressPool]>,
    /// The Services with the same sharing key. `None` if they were not listed.
    pub partners: Option<&'a Partners>,
    /// The annotations that the caller knows to be harmless.
    pub allowed: &'a [String],
}

impl<'a> Guard<'a> {
    /// Guards every ingress of `service`, without data on pools or sharing partners.
    pub fn all(service: &'a Service) -> Self {
        Self {
            service,
            hosts: service.ingress_hosts().collect(),
            pools: None,
            partners: None,
            allowed: &[],
        }
    }

    /// Guards what the caller's clients depend on.
    pub fn for_caller(request: &'a Ensure, service: &'a Service) -> Self {
        let mut guard = Self { allowed: &request.spec.allowed_edits, ..Self::all(service) };
        let adopts = !service.is_owned_by(&request.target.owner);
        match (&request.published, &request.endpoint_in_use) {
            (Some(published), _) if published.kind == AddressKind::Ingress => {
                if !adopts || !service.has_ingress(&published.endpoint) {
                    guard.hosts = vec![&published.endpoint.host];
                }
            }
            _ if adopts => {}
            // The gateway takes over the name that clients use.
            _ if request.spec.gateway.is_some() => guard.hosts.clear(),
            // A DNS name can resolve to any ingress, so all stay guarded.
            (Some(published), _) if published.kind.is_name() => {}
            (None, Some(_)) => {}
            _ => guard.hosts.clear(),
        }
        if let Some(behind) = &request.behind_name
            && request.spec.gateway.is_none()
            && !service.has_ingress(&behind.endpoint)
        {
            guard.hosts = vec![&behind.endpoint.host];
        }
        // Moving to the address that clients already use is safe.
        if let (Some(endpoint), Some(ip)) =
            (&request.endpoint_in_use, request.spec.load_balancer_ip)
            && endpoint.has_host(&ip.to_string())
            && !service.has_ingress(endpoint)
        {
            guard.hosts.clear();
        }
        guard
    }

    /// Why updating the Service to `next` would lose one of the guarded hosts.
    pub fn address_loss(&self, next: &Service) -> Option<String> {
        if self.hosts.is_empty() {
            return None;
        }
        if next.spec.service_type != ServiceType::LoadBalancer {
            return Some("its type would not be LoadBalancer".into());
        }
        self.by_families(next)
            .or_else(|| self.by_load_balancer_ip(next))
            .or_else(|| self.by_annotations(next))
            .or_else(|| self.by_sharing(next))
            .or_else(|| self.by_unknown_annotations(next))
            .or_else(|| self.by_labels(next))
            .or_else(|| undo::repeats_undone(self.service, next))
    }

    fn by_families(&self, next: &Service) -> Option<String> {
        let before = &self.service.spec;
        let after = &next.spec;
        let mut families = self.hosts.iter().filter_map(|host| IpFamily::of(host));
        let dropped = families.find(|family| {
            before.ip_families.contains(family) && !after.ip_families.contains(family)
        });
        if let Some(family) = dropped {
            return Some(format!("it would not have the family {family}"));
        }
        let require = Some(IpFamilyPolicy::RequireDualStack);
        if after.ip_family_policy == require
            && before.ip_family_policy != require
            && !has_both_families(self.service)
        {
            return Some("RequireDualStack gives up an address that is alone, where PreferDualStack keeps it".into());
        }
        let asks_for_one = after.load_balancer_ip.is_some()
            || selection::address_request(next).is_some_and(|(_, list)| !list.contains(','));
        if after.is_dual_stack()
            && asks_for_one
            && !before.is_dual_stack()
            && Allocator::of(self.service).is_some()
        {
            return Some("it would have two families and ask for an address of only one".into());
        }
        None
    }

    fn by_load_balancer_ip(&self, next: &Service) -> Option<String> {
        if selection::asks_twice(next) && !selection::asks_twice(self.service) {
            return Some(
                "it would ask for an address both by annotation and by loadBalancerIP".into(),
            );
        }
        let ip = next.spec.load_balancer_ip.as_ref()?;
        let changed = self.service.spec.load_balancer_ip.as_ref() != Some(ip);
        (changed && !self.is_kept_by(&[ip], next)).then(|| format!("it would ask for {ip}"))
    }

    fn by_annotations(&self, next: &Service) -> Option<String> {
        for row in SELECTORS {
            let before = row.on(self.service);
            let after = row.on(next);
            if before.map(|(_, value)| value) == after.map(|(_, value)| value) {
                continue;
            }
            let harmless = match (row.selects, after) {
                (Selects::Pool | Selects::Addresses, None) | (Selects::SharingRules, _) => true,
                (Selects::Pool, Some((_, pool))) => self.is_in_pool(pool),
                (Selects::Addresses | Selects::AddressesWhileSet, Some((_, list))) => {
                    self.is_kept_by(&list.split(',').map(str::trim).collect::<Vec<_>>(), next)
                }
                (Selects::Sharing, _) => before.is_none(),
                (Selects::AddressesWhileSet | Selects::LoadBalancer, _) => false,
            };
            match (after, before) {
                _ if harmless => {}
                (Some((key, value)), _) => {
                    return Some(format!("the annotation {key} would be {}", quote(value)));
                }
                (None, before) => {
                    return before.map(|(key, _)| format!("it would lose the annotation {key}"));
                }
            }
        }
        None
    }

    fn by_sharing(&self, next: &Service) -> Option<String> {
        let partners = self.partners.iter().flat_map(|partners| &partners.seen);
        let mut sharers = partners.filter(|other| {
            other
                .ingress_hosts()
                .any(|theirs| self.hosts.iter().any(|host| same_host(host, theirs)))
                && sharing::conflict(self.service, other).is_none()
        });
        if let Some(why) = sharers.find_map(|other| sharing::conflict(next, other)) {
            return Some(format!(
                "it could no longer share that address with the other Service that has it, since {why}"
            ));
        }
        let is_unsure =
            self.holds_hosts() && self.partners.is_none_or(|partners| !partners.are_all);
        let why = sharing::narrowing(self.service, next).filter(|_| is_unsure)?;
        Some(format!(
            "{why}, and a Service that the infra credentials cannot list may share that address"
        ))
    }

    /// No list of address-changing annotations is complete, so a change to any load balancer annotation is
    /// refused unless it is known to be safe.
    fn by_unknown_annotations(&self, next: &Service) -> Option<String> {
        let value = |service: &Service, key: &str| {
            service.meta.annotation(key).filter(|value| !is_default(key, value)).map(String::from)
        };
        let keys = self.service.meta.annotations.keys().chain(next.meta.annotations.keys());
        let changed =
            keys.filter(|key| self.service.meta.annotation(key) != next.meta.annotation(key));
        let mut doubtful: Vec<_> = changed
            .filter(|key| value(self.service, key) != value(next, key) && may_disrupt(key))
            .filter(|key| {
                !self.allowed.contains(key)
                    && !SELECTORS.iter().any(|row| row.keys.contains(&key.as_str()))
            })
            .collect();
        doubtful.sort();
        doubtful.dedup();
        (!doubtful.is_empty()).then(|| {
            format!(
                "a load balancer implementation reads the annotation {}, and a change to it is not known to be harmless (if you know that it is, list the key in infralb.io/allow-edits, in --allow-edits or in spec.allowed_edits)",
                some_of(&doubtful)
            )
        })
    }

    fn by_labels(&self, next: &Service) -> Option<String> {
        let allocator = Allocator::of(self.service)?;
        let Some(pools) = self.pools else {
            let mut labels = self.service.meta.labels.iter();
            let (key, _) = labels.find(|(key, value)| next.meta.labels.get(key) != Some(value))?;
            return Some(format!(
                "its address pool may need the label {key}, which infralb can rule out only with `list` on `{}`",
                pools::resource(allocator)
            ));
        };
        let mut own = pools.iter().filter(|pool| self.hosts.iter().any(|host| pool.contains(host)));
        let pool = own.find(|pool| pool.admits(self.service) && !pool.admits(next))?;
        let labels = [&self.service.meta.labels, &next.meta.labels];
        let mut changed: Vec<_> = labels.into_iter().flat_map(Labels::keys).cloned().collect();
        changed.retain(|key| labels[0].get(key) != labels[1].get(key));
        changed.sort();
        changed.dedup();
        Some(format!(
            "with the change to {}, its labels would no longer match the address pool {}",
            some_of(&changed),
            quote(&pool.metadata.name)
        ))
    }

    fn is_in_pool(&self, name: &str) -> bool {
        let allocated = selection::allocated_pool(self.service);
        // A recreated Service carries its previous pool annotation until the implementation assigns an
        // address.
        if self.holds_hosts()
            || (allocated.is_some() && self.service.ingress.is_empty() && self.pools.is_none())
        {
            return allocated == Some(name);
        }
        // The address is lost already, and naming its pool can be what brings it back.
        self.pools.is_none_or(|pools| {
            let mut named = pools.iter().filter(|pool| pool.metadata.name == name);
            named.any(|pool| self.hosts.iter().all(|host| pool.contains(host)))
        })
    }

    /// Whether asking for exactly the IPs in `asked` keeps the hosts.
    fn is_kept_by(&self, asked: &[&str], next: &Service) -> bool {
        let is_asked = |host: &str| asked.iter().any(|ip| same_host(ip, host));
        if !self.hosts.iter().all(|host| is_asked(host)) {
            return false;
        }
        // If the request differs from the assigned addresses, the implementation reallocates, which can
        // fail.
        let is_held = |ip: &&str| self.service.ingress_hosts().any(|host| same_host(ip, host));
        let asks_per_family = next.spec.is_dual_stack() && Allocator::of(self.service).is_some();
        let families = if asks_per_family { next.spec.ip_families.len() } else { 1 };
        !self.holds_hosts() || (asked.iter().all(is_held) && asked.len() >= families)
    }

    fn holds_hosts(&self) -> bool {
        self.hosts.iter().all(|host| self.service.ingress_hosts().any(|held| same_host(held, host)))
    }
}

pub fn has_both_families(service: &Service) -> bool {
    [IpFamily::IPv4, IpFamily::IPv6]
        .into_iter()
        .all(|family| service.ingress_hosts().any(|host| IpFamily::of(host) == Some(family)))
}
