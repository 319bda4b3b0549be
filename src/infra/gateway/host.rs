//! Chooses the one name that a control plane has on its gateway, and says whether its owner may have it.

use super::{
    caches::{SeenGateway, seen},
    listeners::{Attachment, Origin, attachment},
    objects::{Listener, Reference},
};
use crate::{
    infra::{
        address::selection::SELECTORS,
        objects::service::{ADVERTISE_HOST, Service},
        policy::OwnerPolicy,
    },
    model::{
        Endpoint, Ensure, Error, GatewayRef, IpFamily, Place, Reason, Result, RouteKind,
        name::normalize_host, text::quote,
    },
};

/// The inputs for choosing a load balancer's hostname on `gateway`.
pub struct Naming<'a> {
    pub request: &'a Ensure,
    pub place: &'a Place,
    pub gateway: &'a GatewayRef,
    pub seen: &'a SeenGateway,
    pub origin: Origin<'a>,
    /// The Service, if it is this owner's.
    pub current: Option<&'a Service>,
    pub policy: OwnerPolicy<'a>,
}

/// What the caller's clients connect to.
pub fn in_use(request: &Ensure) -> Option<&Endpoint> {
    let published = request.published.as_ref().map(|published| &published.endpoint);
    published.or(request.endpoint_in_use.as_ref())
}

/// `None` unless `host` is too long for DNS. `remedy` says how to shorten it.
pub fn too_long(host: &str, remedy: &str) -> Option<Error> {
    (host.len() > 253 || host.split('.').any(|label| label.len() > 63)).then(|| {
        Reason::InvalidField.error(format!(
            "{} is too long for a DNS name, which has 63 characters between dots and 253 in all. {remedy}",
            quote(host)
        ))
    })
}

impl Naming<'_> {
    /// The hostname. `None` while no wildcard listener gives a domain suffix.
    pub fn host(&self) -> Result<Option<String>> {
        if self.current.and_then(Service::binding).is_some_and(|stored| stored.web.is_some()) {
            return Err(Reason::ImmutableField.error(format!(
                "{} was not changed, because it has gateway_hostnames and the request has none. Send them again, or take it off the gateway first.",
                self.place
            )));
        }
        self.refuse_address_annotations()?;
        let host = self.choose();
        self.keeps_endpoint(host.as_deref())?;
        let remedy = "Choose a shorter one with advertise-host.";
        host.as_ref().and_then(|host| too_long(host, remedy)).map_or(Ok(host), Err)
    }

    fn stored_on_this_gateway(&self) -> Option<String> {
        self.current?.binding().filter(|stored| stored.gateway == *self.gateway)?.host
    }

    pub(super) fn refuse_address_annotations(&self) -> Result<()> {
        let mut keys =
            SELECTORS.iter().filter(|row| row.names_addresses()).flat_map(|row| row.keys);
        match keys.find(|key| self.request.spec.annotations.contains_key(key)) {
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
            return Some(normalize_host(chosen));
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
        // Fall back to a listener on another port, or one that rejects the route: the route's status then
        // explains the problem.
        let front = spec.ports.first()?.number;
        let hosts = self
            .listeners()
            .iter()
            .filter_map(|listener| Some((format!("{start}{}", listener.suffix()?), listener.port)));
        let is_attached = |host: &str| {
            let attached = seen(self.seen).map(|gateway| {
                attachment(
                    gateway,
                    &Reference::default(),
                    self.origin,
                    host,
                    (front, RouteKind::Tls),
                )
            });
            matches!(attached, Some(Attachment::On(_) | Attachment::Shadowed(..)))
        };
        match hosts.min_by_key(|(host, port)| (!is_attached(host), *port != front)) {
            Some((host, _)) => Some(host),
            None => self.current?.binding()?.host,
        }
    }

    pub(super) fn listeners(&self) -> &[Listener] {
        seen(self.seen).map_or(&[], |gateway| &gateway.spec.listeners)
    }

    /// A gateway routes by name, so the endpoint in use must be the route's hostname.
    pub(super) fn keeps_endpoint(&self, host: Option<&str>) -> Result<()> {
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

    /// Requires the owner's namespace as the label just before the listener's suffix, so that no two
    /// namespaces can claim one hostname. The policy can allow other hostnames.
    pub fn admit(&self, host: &str) -> Result<()> {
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
            // The listener's suffix is unknown, so only the second label is a safe position for the
            // namespace.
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
