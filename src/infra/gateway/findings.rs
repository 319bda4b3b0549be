//! Says whether a gateway carries a load balancer's traffic, or why not: observations → findings.

use super::{
    caches::{Caches, SeenGateway, seen},
    listeners::{Attachment, attachment},
    objects::{Condition, Gateway, Listener, Reference},
    routes::{HostClaim, Routes, Wanted},
};
use crate::{
    infra::{diagnosis::describe::cannot_inspect, objects::service::Service},
    k8s::Failure,
    model::{Finding, FindingReason, Phase, RouteKind, Severity, Stage, text::relay},
};

/// With many names, one cause would otherwise be reported for each.
const MAX_OBSTACLES: usize = 10;

/// What keeps the routes from carrying traffic, the likeliest cause first. Empty once they all do.
pub fn obstacles(claim: &HostClaim, gateway: &SeenGateway, routes: &Routes) -> Vec<Finding> {
    let name = &claim.binding.gateway;
    if matches!(gateway, Ok(None)) {
        return vec![FindingReason::GatewayNotFound.finding(
            format!("The Gateway {name}, which {} is to be behind, does not exist on the infra cluster.", claim.place),
            "Create it, or correct its namespace and name.",
        )];
    }
    if claim.binding.host.is_none() {
        return vec![nameless(claim, gateway)];
    }
    let gateway = seen(gateway);
    let mut findings = Vec::new();
    for finding in claim.wanted.iter().filter_map(|wanted| obstacle(claim, wanted, gateway, routes))
    {
        // A Gateway that is down is one cause, however many ports there are.
        if !findings.contains(&finding) {
            findings.push(finding);
        }
    }
    findings.sort_by_key(|finding| finding.reason == FindingReason::NoProviderResponse);
    findings.truncate(MAX_OBSTACLES);
    let lacks_address = gateway.is_some_and(|gateway| gateway.ingress().is_empty());
    if findings.is_empty() && claim.binding.web.is_some() && lacks_address {
        findings.push(FindingReason::GatewayNotReady.finding(
            format!("The Gateway {name} has no address in its status."),
            "Have its controller report one. Traefik needs its option statusaddress for that.",
        ));
    }
    findings
}

/// Whether the routes of `service` are known not to work. It starts no watch and makes no request.
pub fn has_cached_obstacle(caches: &Caches, service: &Service) -> bool {
    let Some(binding) = service.binding().filter(|binding| binding.phase == Phase::Behind) else {
        return false;
    };
    let claim = HostClaim::of(service, binding);
    let unread = Err(Failure::Unreachable(String::new()));
    let routes = caches.cached_routes(&claim).map(|own| Routes { own, ..Routes::default() });
    routes.is_some_and(|routes| !obstacles(&claim, &unread, &routes).is_empty())
}

fn nameless(claim: &HostClaim, gateway: &SeenGateway) -> Finding {
    let name = &claim.binding.gateway;
    match gateway {
        Err(failure) => {
            let what = format!("the name of {} on the Gateway {name}", claim.place);
            let finding = cannot_inspect(&what, "gateways", failure);
            let remedy = format!("{} Or give the name with advertise-host.", finding.remedy);
            Finding { remedy, stage: Stage::Route, ..finding }
        }
        Ok(Some(gateway)) if claim.binding.web.is_some() || gateway.spec.listeners.iter().any(|listener| listener.suffix().is_some()) => {
            route_missing(format!("{} has no routes on the Gateway {name} yet.", claim.place))
        }
        Ok(_) => FindingReason::GatewayNotReady.finding(
            format!("The Gateway {name} has no TLS listener in mode Passthrough with a wildcard hostname, so {} gets no name.", claim.place),
            "Add one, with a hostname such as *.k8s.example.net.",
        ),
    }
}

fn route_missing(message: String) -> Finding {
    FindingReason::RouteMissing.finding(
        message,
        "Ensure the load balancer again, as the controller does by itself. If that fails, its error has the cause.",
    )
}

fn obstacle(
    claim: &HostClaim,
    wanted: &Wanted,
    gateway: Option<&Gateway>,
    routes: &Routes,
) -> Option<Finding> {
    let reference = &claim.binding.gateway;
    let Wanted { name, host, port, kind } = wanted;
    let title = format!("{kind} {}/{name}", claim.place.namespace);
    let protocol = match kind {
        RouteKind::Http => "protocol HTTP",
        RouteKind::Tls => "protocol TLS and tls.mode Passthrough",
    };
    let route = wanted.find(&routes.own).filter(|route| claim.is_carried_by(route, wanted));
    let Some(route) = route else {
        return Some(route_missing(format!(
            "The {title}, for {host}:{port}, is missing or has been edited."
        )));
    };
    let namespace = claim.place.namespace.as_str();
    let attached = gateway.map(|gateway| {
        attachment(gateway, &Reference::default(), namespace.into(), host, (*port, *kind))
    });
    let broken_listener = match (gateway, &attached) {
        (_, Some(Attachment::Terminated(listener))) => return Some(terminates(claim, listener)),
        (_, Some(Attachment::Shadowed(namespace, set))) => {
            let finding = FindingReason::Contested.finding(
                format!("The ListenerSet {namespace}/{set} has a listener for {host}:{port} on the Gateway {reference}, which takes the traffic of {}.", claim.place),
                "Remove that listener, or narrow the Gateway's allowedListeners.",
            );
            return Some(Finding { severity: Severity::Error, stage: Stage::Route, ..finding });
        }
        (Some(gateway), Some(Attachment::On(listener))) => {
            broken_listener(claim, gateway, listener)
        }
        _ => None,
    };
    let broken = || gateway.and_then(|gateway| broken(claim, gateway));
    let verdict = route.accepted_condition(reference);
    // A route's status can be from before the Gateway was edited, or made again.
    if verdict.is_some_and(|verdict| verdict.status == "True") {
        let remedy = format!(
            "Give it a listener for port {port}, with {protocol}, whose hostname covers {host} and whose allowedRoutes admit the namespace {namespace}."
        );
        let message = format!(
            "The Gateway {reference} no longer has a listener that takes the {title}, for {host}:{port}."
        );
        return match attached {
            None | Some(Attachment::On(_)) => broken_listener.or_else(broken),
            Some(_) => Some(FindingReason::GatewayNotReady.finding(message, remedy)),
        };
    }
    if let Some(verdict) = verdict.filter(|verdict| verdict.status == "False") {
        let remedy = match verdict.reason.as_str() {
            "NotAllowedByListeners" => format!(
                "Let the listener for port {port} admit {kind}s from the namespace {}, with its allowedRoutes.",
                claim.place.namespace
            ),
            "NoMatchingListenerHostname" => {
                format!(
                    "Give the listener for port {port} a hostname that covers {host}, or choose another name."
                )
            }
            "NoMatchingParent" => {
                format!("Add a listener for port {port} to the Gateway, with {protocol}.")
            }
            _ => "Correct what the gateway names. Its controller's log can say more.".into(),
        };
        let message = format!(
            "The Gateway {reference} refuses the {title}, for {host}:{port}, with {}.",
            condition_text(verdict)
        );
        // A broken listener also rejects its routes, with a misleading reason, so report the listener
        // instead.
        return broken_listener.or(Some(FindingReason::RouteNotAccepted.finding(message, remedy)));
    }
    if let Some(finding) = broken_listener.or_else(broken) {
        return Some(finding);
    }
    let silence = FindingReason::NoProviderResponse.finding(
        format!("Nothing has accepted or refused the routes of {} to the Gateway {reference}.", claim.place),
        format!("Check that the Gateway exists, and that its controller runs, supports {kind} and watches that namespace."),
    );
    Some(Finding { stage: Stage::Route, ..silence })
}

/// Whether a migration can drop the old address: no obstacles, and the Gateway's `observedGeneration` is
/// current.
pub fn works(claim: &HostClaim, gateway: &SeenGateway, routes: &Routes) -> bool {
    let is_current = |gateway: &Gateway| {
        let mut observed =
            gateway.status.conditions.iter().filter_map(|condition| condition.observed_generation);
        observed.all(|seen| Some(seen) >= gateway.metadata.generation)
    };
    obstacles(claim, gateway, routes).is_empty() && seen(gateway).is_none_or(is_current)
}

/// A gateway can accept a route on a listener that terminates TLS, which breaks client certificates.
fn terminates(claim: &HostClaim, listener: &Listener) -> Finding {
    FindingReason::GatewayNotReady.finding(
        format!(
            "The listener {} of the Gateway {}, for port {}, does not pass TLS through.",
            relay(&listener.name),
            claim.binding.gateway,
            listener.port
        ),
        "Give it protocol TLS and tls.mode Passthrough, or use another port.",
    )
}

fn broken_listener(claim: &HostClaim, gateway: &Gateway, listener: &Listener) -> Option<Finding> {
    let port = listener.port;
    let status = gateway.status.listeners.iter().find(|status| status.name == listener.name)?;
    let condition = unmet(&status.conditions)?;
    Some(FindingReason::GatewayNotReady.finding(
        format!("The listener {} of the Gateway {}, for port {port}, is not ready: {}.", relay(&listener.name), claim.binding.gateway, condition_text(condition)),
        "Correct what it names. Some gateways, such as Traefik, need the port in their own configuration too.",
    ))
}

fn broken(claim: &HostClaim, gateway: &Gateway) -> Option<Finding> {
    let conditions = &gateway.status.conditions;
    // `ListenersNotValid` can refer to an unrelated listener. This load balancer's is checked separately.
    let blames_listeners =
        conditions.iter().any(|condition| condition.reason == "ListenersNotValid")
            && conditions.iter().all(|condition| !condition.reason.starts_with("Address"));
    let why = match unmet(conditions) {
        _ if blames_listeners => return None,
        Some(condition) => condition_text(condition),
        None if conditions.iter().any(|condition| condition.kind == "Programmed") => return None,
        None => "no controller has programmed it".into(),
    };
    Some(FindingReason::GatewayNotReady.finding(
        format!("The Gateway {} is not ready: {why}.", claim.binding.gateway),
        "Check its gatewayClassName and its address, and that the controller of that class runs.",
    ))
}

fn unmet(conditions: &[Condition]) -> Option<&Condition> {
    conditions.iter().find(|condition| {
        (["Accepted", "Programmed"].contains(&condition.kind.as_str())
            && condition.status != "True")
            || (condition.kind == "Conflicted" && condition.status == "True")
    })
}

fn condition_text(Condition { reason, message, .. }: &Condition) -> String {
    if message.is_empty() { relay(reason) } else { relay(&format!("{reason} ({message})")) }
}
