//! Turns `gateway_hostnames` into full names and route kinds, and says whether the owner may have them.
//!
//! A refusal that is about a field names nothing of the infra cluster, so a tenant may read it.

use std::time::Duration;

use super::{
    caches::seen,
    host::{Naming, in_use, too_long},
    listeners::{Attachment, attachment},
    objects::{Gateway, Listener, Reference},
};
use crate::{
    infra::{address::address_policy::is_own_edit, objects::service::Service},
    model::{
        Binding, Error, Phase, Reason, Result, Web,
        name::{DNS_LABEL, concrete, covers, normalize_host, service_name},
    },
};

pub const FIELD: &str = "spec.gateway_hostnames";
/// No stream follows a load balancer that was never made, so the caller asks again after this long.
const RETRY: Option<Duration> = Some(Duration::from_secs(10));

/// The binding that the request asks for. Its names have yet to pass [`admit`] and [`require_listeners`].
pub fn binding(naming: &Naming) -> Result<Binding> {
    naming.refuse_address_annotations()?;
    let web = match (seen(naming.seen), stored(naming)) {
        (Some(gateway), stored) => resolve(naming, gateway, stored.as_deref())?,
        // The routes stay as they are until the Gateway is back.
        (None, Some(stored)) => *stored,
        (None, None) => {
            let message = format!(
                "{} gets no names, because the Gateway {} does not exist on the infra cluster. Create it, or correct its namespace and name.",
                naming.place, naming.gateway
            );
            return Err(Error { retry_after: RETRY, ..Reason::InfraRejected.error(message) });
        }
    };
    let names = &web.hostnames;
    keeps_names(naming, names)?;
    let host = (in_use(naming.request).map(|endpoint| normalize_host(&endpoint.host)))
        .filter(|host| names.iter().any(|name| covers(name, host)))
        .or_else(|| {
            names.iter().min_by_key(|name| name.starts_with('*')).map(|name| concrete(name))
        });
    naming.keeps_endpoint(host.as_deref())?;
    Ok(Binding {
        gateway: naming.gateway.clone(),
        host,
        phase: Phase::Behind,
        web: Some(web.into()),
    })
}

/// Another Gateway or domain must not rename a load balancer whose user has changed nothing.
fn keeps_names(naming: &Naming, names: &[String]) -> Result<()> {
    let running = (naming.current)
        .filter(|service| !naming.request.spec.publishes() && !is_own_edit(naming.request, service))
        .and_then(|service| service.binding()?.web);
    let mut running = running.iter().flat_map(|web| &web.hostnames);
    let Some(lost) = running.find(|name| !names.contains(name)) else { return Ok(()) };
    let message = format!(
        "nothing was changed, because the gateway now has another domain, and {lost} would stop working. To take the new domain, edit the list of names. Or ask the operator to undo that change."
    );
    Err(Reason::WouldDisrupt.error(message).about(FIELD, "would lose a name"))
}

fn stored(naming: &Naming) -> Option<Box<Web>> {
    naming.current?.binding().filter(|stored| stored.gateway == *naming.gateway)?.web
}

fn resolve(naming: &Naming, gateway: &Gateway, stored: Option<&Web>) -> Result<Web> {
    let spec = &naming.request.spec;
    // A port whose listener has gone keeps its routes.
    let kind_of = |port: u16| {
        let mut listeners = naming.listeners().iter().filter(|listener| listener.port == port);
        let earlier = stored.and_then(|stored| stored.ports.get(&port).copied());
        listeners.find_map(Listener::route_kind).or(earlier).unwrap_or_default()
    };
    let mut web = Web {
        domain: None,
        hostnames: Vec::new(),
        ports: spec.ports.iter().map(|port| (port.number, kind_of(port.number))).collect(),
        kinds: naming.current.and_then(Service::binding).iter().flat_map(Binding::kinds).collect(),
    };
    web.kinds.extend(web.ports.values());
    web.domain = domain(naming, gateway, &web, stored);
    for entry in &spec.gateway_hostnames {
        let name = match &web.domain {
            _ if entry.contains('.') => entry.clone(),
            Some(domain) => format!("{entry}.{domain}"),
            None => {
                let message = format!(
                    "the name {entry} has no domain to be under, because the gateway has no HTTP or TLS passthrough listener with a wildcard hostname. Give a full name, or ask the operator for such a listener."
                );
                let error = Reason::InvalidField.error(message).about(FIELD, "needs a domain");
                return Err(Error { retry_after: RETRY, ..error });
            }
        };
        if let Some(error) = too_long(&name, "Choose a shorter one.") {
            return Err(error.about(FIELD, "is too long"));
        }
        if !web.hostnames.contains(&name) {
            web.hostnames.push(name);
        }
    }
    Ok(web)
}

/// The stored domain while a wildcard listener covers it. Otherwise that of the first listener which
/// leaves the fewest ports unserved.
fn domain(naming: &Naming, gateway: &Gateway, web: &Web, stored: Option<&Web>) -> Option<String> {
    let start = domain_start(naming);
    let is_kept = |domain: &String| {
        domain.starts_with(&format!("{start}."))
            && suffixes(naming).any(|suffix| domain.ends_with(suffix))
    };
    let unserved = |domain: &String| {
        let name = format!("*.{domain}");
        let attached = web.ports.iter().map(|(&port, &kind)| {
            attachment(gateway, &Reference::default(), naming.origin, &name, (port, kind))
        });
        // A listener without a hostname takes any name, so it says nothing about the domain.
        let is_served = |attached: &Attachment| matches!(attached, Attachment::On(listener) if listener.web_suffix().is_some());
        attached.filter(|attached| !is_served(attached)).count()
    };
    let domains = suffixes(naming).map(|suffix| format!("{start}{suffix}"));
    let domains = domains.filter(|domain| is_own(naming, &format!("*.{domain}")));
    stored
        .and_then(|stored| stored.domain.clone())
        .filter(is_kept)
        .or_else(|| domains.min_by_key(unserved))
}

fn suffixes<'a>(naming: &'a Naming) -> impl Iterator<Item = &'a str> {
    naming.listeners().iter().filter_map(Listener::web_suffix)
}

/// `PREFIX.NAMESPACE`. A prefix with dots becomes one label, or `shop.prod` would lie in `prod`'s domain.
fn domain_start(naming: &Naming) -> String {
    let owner = &naming.request.target.owner;
    let prefix = naming.request.spec.gateway_host_prefix.as_ref().unwrap_or(&owner.name);
    let label = if (DNS_LABEL.holds)(prefix) { prefix.clone() } else { service_name(prefix) };
    format!("{label}.{}", owner.namespace)
}

/// Whether `name` is under the owner's domain on the listener with the longest match, which gets its traffic.
pub fn is_own(naming: &Naming, name: &str) -> bool {
    let matching = suffixes(naming).filter(|suffix| name.ends_with(suffix));
    (matching.max_by_key(|suffix| suffix.len()))
        .is_some_and(|suffix| name.ends_with(&format!(".{}{suffix}", domain_start(naming))))
}

/// The answer does not depend on who has `name`, so it tells nothing about other owners.
pub fn admit(naming: &Naming, web: &Web, name: &str) -> Result<()> {
    if is_own(naming, name) || naming.policy.allows_hostname(name) {
        return Ok(());
    }
    let remedy = match &web.domain {
        Some(domain) => format!("Use one that ends in .{domain}, or ask"),
        None => "Ask".into(),
    };
    let message = format!(
        "the name {name} is not in this owner's domain. {remedy} the operator to add it to `hostnames` in this owner's rule."
    );
    Err(Reason::PolicyDenied.error(message).about(FIELD, "is denied by the policy"))
}

/// Refuses a new name or port that no listener would carry. Those that run are only reported.
pub fn require_listeners(naming: &Naming, web: &Web) -> Result<()> {
    let Some(gateway) = seen(naming.seen) else { return Ok(()) };
    let stored = stored(naming);
    let runs = |name: &String, port: u16| {
        stored
            .as_ref()
            .is_some_and(|web| web.hostnames.contains(name) && web.ports.contains_key(&port))
    };
    for (&port, &kind) in &web.ports {
        for name in web.hostnames.iter().filter(|name| !runs(name, port)) {
            let why =
                match attachment(gateway, &Reference::default(), naming.origin, name, (port, kind))
                {
                    // The route's status says whether its namespace is allowed.
                    Attachment::On(_) | Attachment::NotAllowed(_) => continue,
                    Attachment::Terminated(_) => "ends TLS itself on that port",
                    Attachment::Shadowed(..) => "gives that name to another listener",
                    Attachment::NoListener | Attachment::Elsewhere => {
                        "has no HTTP or TLS passthrough listener for that port and name"
                    }
                };
            let message = format!(
                "port {port} of {name} cannot go through the gateway, which {why}. Leave the port out, or ask the operator for a listener."
            );
            let error = Reason::InvalidField
                .error(message)
                .about("spec.ports", "has a port without a listener");
            return Err(Error { retry_after: RETRY, ..error });
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests;
