//! Says whether a change would make a load balancer implementation take an ingress away.

use super::{
    pools::{self, AddressPool},
    provider::selection::{self, Allocator, SELECTORS, Selects},
    service::Service,
    undo,
};
use crate::model::{
    AddressKind, Ensure, IpFamily, IpFamilyPolicy, ServiceType, same_host,
    text::{quote, some_of},
};

/// The ingress hosts of one Service that must stay.
pub struct Guard<'a> {
    pub service: &'a Service,
    pub hosts: Vec<&'a str>,
    /// `None` where they were not read, or may not be.
    pub pools: Option<&'a [AddressPool]>,
}

impl<'a> Guard<'a> {
    /// Guards every ingress that `service` has.
    pub fn all(service: &'a Service, pools: Option<&'a [AddressPool]>) -> Self {
        Self { service, hosts: service.ingress_hosts().collect(), pools }
    }

    /// Guards what the caller's clients depend on.
    pub fn for_caller(
        request: &'a Ensure,
        service: &'a Service,
        pools: Option<&'a [AddressPool]>,
    ) -> Self {
        let mut guard = Self::all(service, pools);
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
            // A name can point to any of them.
            (Some(published), _) if published.kind.is_name() => {}
            (None, Some(_)) => {}
            _ => guard.hosts.clear(),
        }
        // Moving to the very address that clients use harms none of them.
        if let (Some(endpoint), Some(ip)) =
            (&request.endpoint_in_use, request.spec.load_balancer_ip)
            && endpoint.has_host(&ip.to_string())
            && !service.has_ingress(endpoint)
        {
            guard.hosts.clear();
        }
        guard
    }

    /// Why writing the Service as `next` would cost it one of the hosts.
    pub fn harm(&self, next: &Service) -> Option<String> {
        if self.hosts.is_empty() {
            return None;
        }
        if next.spec.service_type != ServiceType::LoadBalancer {
            return Some("its type would not be LoadBalancer".into());
        }
        self.by_families(next)
            .or_else(|| self.by_load_balancer_ip(next))
            .or_else(|| self.by_annotations(next))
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
                (Selects::Pool | Selects::Addresses, None) => true,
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

    fn by_labels(&self, next: &Service) -> Option<String> {
        let allocator = Allocator::of(self.service)?;
        let Some(pools) = self.pools else {
            let mut labels = self.service.meta.labels.iter();
            let (key, _) = labels.find(|(key, value)| next.meta.labels.get(*key) != Some(value))?;
            return Some(format!(
                "its address pool may need the label {key}, which infralb can rule out only with `list` on `{}`",
                pools::resource(allocator)
            ));
        };
        let mut own = pools.iter().filter(|pool| self.hosts.iter().any(|host| pool.contains(host)));
        let pool = own.find(|pool| pool.admits(self.service) && !pool.admits(next))?;
        let labels = [&self.service.meta.labels, &next.meta.labels];
        let mut changed: Vec<_> =
            labels.into_iter().flat_map(|labels| labels.keys()).cloned().collect();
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
        if self.holds_hosts() {
            return selection::allocated_pool(self.service) == Some(name);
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
        // A request that differs from what is held starts over, and can end with nothing.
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
