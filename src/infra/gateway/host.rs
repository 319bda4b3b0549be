//! Chooses the name that a load balancer has on its gateway, and says whether its owner may have it.

use super::{caches::SeenGateway, objects::Listener};
use crate::{
    infra::{
        policy::OwnerPolicy,
        provider::selection::SELECTORS,
        service::{ADVERTISE_HOST, Service},
    },
    model::{Endpoint, Ensure, GatewayRef, IpFamily, Place, Reason, Result, text::quote},
};

/// A request for a place behind `gateway`, and what is known around it.
pub struct Naming<'a> {
    pub request: &'a Ensure,
    pub place: &'a Place,
    pub gateway: &'a GatewayRef,
    pub seen: &'a SeenGateway,
    /// The Service, if it is this owner's.
    pub current: Option<&'a Service>,
    pub policy: OwnerPolicy<'a>,
}

/// What the caller's clients connect to.
pub fn in_use(request: &Ensure) -> Option<&Endpoint> {
    let published = request.published.as_ref().map(|published| &published.endpoint);
    published.or(request.endpoint_in_use.as_ref())
}

/// As a route has to spell it.
fn normal(host: &str) -> String {
    host.trim_end_matches('.').to_ascii_lowercase()
}

impl Naming<'_> {
    /// `None` while nothing shows how the name has to end.
    pub fn host(&self) -> Result<Option<String>> {
        self.refuse_address_annotations()?;
        let host = self.choose();
        self.keeps_endpoint(host.as_deref())?;
        let Some(host) = host else { return Ok(None) };
        if host.len() > 253 || host.split('.').any(|label| label.len() > 63) {
            return Err(Reason::InvalidField.error(format!(
                "{} is too long for a DNS name, which has 63 characters between dots and 253 in all. Choose a shorter one with advertise-host.",
                quote(&host)
            )));
        }
        // A new policy or listener takes no name away.
        if self.stored_on_this_gateway().as_ref() != Some(&host) {
            self.admit(&host)?;
        }
        Ok(Some(host))
    }

    pub fn stored_on_this_gateway(&self) -> Option<String> {
        self.current?.binding().filter(|stored| stored.gateway == *self.gateway)?.host
    }

    fn refuse_address_annotations(&self) -> Result<()> {
        let mut keys =
            SELECTORS.iter().filter(|row| row.names_addresses()).flat_map(|row| row.keys);
        match keys.find(|key| self.request.spec.annotations.contains_key(**key)) {
            Some(key) => Err(Reason::InvalidField.error(format!(
                "the annotation {key} asks for an IP, and a load balancer behind a gateway has none of its own. Remove it, or the gateway."
            ))),
            None => Ok(()),
        }
    }

    fn choose(&self) -> Option<String> {
        let Ensure { spec, target, .. } = self.request;
        let name_in_use =
            in_use(self.request).filter(|endpoint| IpFamily::of(&endpoint.host).is_none());
        if let Some(chosen) =
            spec.advertise_host.as_ref().or(name_in_use.map(|endpoint| &endpoint.host))
        {
            return Some(normal(chosen));
        }
        let prefix = spec.gateway_host_prefix.as_ref().unwrap_or(&target.name);
        let start = format!("{prefix}.{}", target.owner.namespace);
        let was_chosen =
            self.current.is_some_and(|service| service.meta.annotation(ADVERTISE_HOST).is_some());
        if let Some(stored) = self.stored_on_this_gateway()
            && stored.starts_with(&format!("{start}."))
            && !was_chosen
        {
            return Some(stored);
        }
        // Another port's listener will do: the gateway then says which one is missing.
        let front = spec.ports.first()?.number;
        let wildcards = self.listeners().iter().filter(|listener| listener.suffix().is_some());
        match wildcards.min_by_key(|listener| listener.port != front).and_then(Listener::suffix) {
            Some(suffix) => Some(format!("{start}{suffix}")),
            None => self.current?.binding()?.host,
        }
    }

    fn listeners(&self) -> &[Listener] {
        match self.seen {
            Ok(Some(gateway)) => &gateway.spec.listeners,
            _ => &[],
        }
    }

    /// A gateway picks the route by the name that the client asks for, so no other endpoint works.
    fn keeps_endpoint(&self, host: Option<&str>) -> Result<()> {
        let Some(endpoint) = in_use(self.request) else { return Ok(()) };
        let is_services_own =
            self.request.published.as_ref().is_some_and(|published| !published.kind.is_name());
        let why = if is_services_own || IpFamily::of(&endpoint.host).is_some() {
            "a gateway routes by a name of its own, so only a load balancer whose endpoint is such a name can move behind one".into()
        } else if let Some(other) = host.filter(|host| !endpoint.has_host(host)) {
            format!("its name on the gateway would be {other}")
        } else if !self.request.spec.ports.iter().any(|port| port.number == endpoint.port) {
            "it would not have that port".into()
        } else {
            return Ok(());
        };
        Err(Reason::WouldDisrupt.error(format!(
            "{} was not changed, because it would not answer on {endpoint} behind the Gateway {}: {why}. Undo that edit.",
            self.place, self.gateway
        )))
    }

    /// The owner's namespace has to stand where no other namespace's names have it.
    fn admit(&self, host: &str) -> Result<()> {
        let owner = &self.request.target.owner;
        let namespace = &owner.namespace;
        if self.policy.allows_hostname(host) {
            return Ok(());
        }
        let suffixes = || self.listeners().iter().filter_map(Listener::suffix);
        // A gateway gives a name to the listener with the longest match.
        let matching =
            suffixes().filter(|suffix| host.ends_with(suffix)).max_by_key(|suffix| suffix.len());
        let allowed = match matching.or(suffixes().next()) {
            Some(suffix) if host.ends_with(&format!(".{namespace}{suffix}")) => return Ok(()),
            Some(suffix) => format!("Use one that ends in .{namespace}{suffix}"),
            None if matches!(self.seen, Ok(Some(_))) => {
                "Give the Gateway a passthrough listener with a wildcard hostname".into()
            }
            // Where the listener's part begins is unknown, so only this place is safe.
            None if host.split('.').nth(1) == Some(namespace) => return Ok(()),
            None => format!(
                "That Gateway is missing or cannot be read, so use a name of the form NAME.{namespace}.DOMAIN"
            ),
        };
        Err(Reason::PolicyDenied.error(format!(
            "{owner} may not have the name {host} on the Gateway {}, since it could be another's. {allowed}, or ask the operator to add it to `hostnames` in this owner's rule.",
            self.gateway
        )))
    }
}
