//! Says whether a gateway carries a load balancer's traffic, or why not: observations → findings.

use super::{
    caches::{Routes, SeenGateway},
    objects::{Condition, Gateway},
    routes::{HostClaim, Wanted},
};
use crate::{
    infra::describe::cannot_inspect,
    model::{Finding, FindingReason, Severity, Stage, text::relay},
};

/// What keeps the routes from being accepted, the likeliest cause first. Empty once they all are.
pub fn obstacles(claim: &HostClaim, gateway: &SeenGateway, routes: &Routes) -> Vec<Finding> {
    let name = &claim.binding.gateway;
    if matches!(gateway, Ok(None)) {
        return vec![FindingReason::GatewayNotFound.finding(
            format!("The Gateway {name}, which {} is to be behind, does not exist on the infra cluster.", claim.place),
            "Create it, or correct its namespace and name.",
        )];
    }
    let Some(host) = &claim.binding.host else { return vec![nameless(claim, gateway)] };
    let gateway = gateway.as_ref().ok().and_then(Option::as_deref);
    let mut findings = Vec::new();
    for wanted in &claim.wanted {
        let finding = obstacle(claim, host, wanted, gateway, routes);
        // A Gateway that is down is one cause, however many ports there are.
        findings.extend(finding.filter(|finding| !findings.contains(finding)));
    }
    findings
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
        Ok(Some(gateway)) if gateway.spec.listeners.iter().any(|listener| listener.suffix().is_some()) => {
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
    host: &str,
    Wanted { name, port }: &Wanted,
    gateway: Option<&Gateway>,
    routes: &Routes,
) -> Option<Finding> {
    let reference = &claim.binding.gateway;
    let title = format!("TLSRoute {}/{name}", claim.place.namespace);
    let route = routes.own.iter().find(|route| route.metadata.name == *name);
    let Some(route) = route.filter(|route| claim.is_carried_by(route, *port)) else {
        return Some(route_missing(format!(
            "The {title}, for {host}:{port}, is missing or has been edited."
        )));
    };
    if let Some(finding) = gateway.and_then(|gateway| terminates(claim, gateway, host, *port)) {
        return Some(finding);
    }
    let verdict = route.verdict(reference);
    if verdict.is_some_and(|verdict| verdict.status == "True") {
        return None;
    }
    if let Some(verdict) = verdict.filter(|verdict| verdict.status == "False") {
        let remedy = match verdict.reason.as_str() {
            "NotAllowedByListeners" => format!(
                "Let the listener for port {port} admit TLSRoutes from the namespace {}, with its allowedRoutes.",
                claim.place.namespace
            ),
            "NoMatchingListenerHostname" => {
                format!(
                    "Give the listener for port {port} a hostname that covers {host}, or choose another name."
                )
            }
            "NoMatchingParent" => {
                format!(
                    "Add a listener for port {port} to the Gateway, with protocol TLS and tls.mode Passthrough."
                )
            }
            _ => "Correct what the gateway names. Its controller's log can say more.".into(),
        };
        let message = format!(
            "The Gateway {reference} refuses the {title}, for {host}:{port}, with {}.",
            words(verdict)
        );
        // A listener that is broken also refuses its routes, for a reason that misleads.
        let broken = gateway.and_then(|gateway| broken_listener(claim, gateway, host, *port));
        return broken.or(Some(FindingReason::RouteNotAccepted.finding(message, remedy)));
    }
    if let Some(gateway) = gateway
        && let Some(finding) =
            broken_listener(claim, gateway, host, *port).or(broken(claim, gateway))
    {
        return Some(finding);
    }
    let silence = FindingReason::NoProviderResponse.finding(
        format!("Nothing has accepted or refused the routes of {} to the Gateway {reference}.", claim.place),
        "Check that the Gateway exists, and that its controller runs, supports TLSRoute and watches that namespace.",
    );
    Some(Finding { stage: Stage::Route, ..silence })
}

/// What is wrong with a gateway that has accepted the routes all the same.
pub fn warnings(claim: &HostClaim, gateway: &SeenGateway) -> Option<Finding> {
    let gateway = gateway.as_ref().ok()?.as_deref()?;
    let host = claim.binding.host.as_ref()?;
    let mut wanted = claim.wanted.iter();
    let own = wanted.find_map(|wanted| broken_listener(claim, gateway, host, wanted.port));
    // The Gateway's own conditions can be about a listener that this load balancer does not use.
    own.or(broken(claim, gateway).map(|finding| Finding { severity: Severity::Warning, ..finding }))
}

/// A gateway can accept a route on a listener that ends TLS, and client certificates then fail.
fn terminates(claim: &HostClaim, gateway: &Gateway, host: &str, port: u16) -> Option<Finding> {
    let listeners = gateway.spec.listeners.iter();
    let serving = listeners.filter(|listener| listener.port == port && listener.serves(host));
    let listener =
        serving.max_by_key(|listener| (listener.hostname == host, listener.hostname.len()))?;
    (!listener.is_passthrough()).then(|| {
        FindingReason::GatewayNotReady.finding(
            format!(
                "The listener {} of the Gateway {}, for port {port}, does not pass TLS through.",
                relay(&listener.name),
                claim.binding.gateway
            ),
            "Give it protocol TLS and tls.mode Passthrough, or use another port.",
        )
    })
}

fn broken_listener(claim: &HostClaim, gateway: &Gateway, host: &str, port: u16) -> Option<Finding> {
    let mut listeners = gateway.spec.listeners.iter();
    let listener = listeners.find(|listener| listener.port == port && listener.serves(host))?;
    let status = gateway.status.listeners.iter().find(|status| status.name == listener.name)?;
    let condition = unmet(&status.conditions)?;
    Some(FindingReason::GatewayNotReady.finding(
        format!("The listener {} of the Gateway {}, for port {port}, is not ready: {}.", relay(&listener.name), claim.binding.gateway, words(condition)),
        "Correct what it names. Some gateways, such as Traefik, need the port in their own configuration too.",
    ))
}

fn broken(claim: &HostClaim, gateway: &Gateway) -> Option<Finding> {
    let condition = unmet(&gateway.status.conditions)?;
    Some(FindingReason::GatewayNotReady.finding(
        format!("The Gateway {} is not ready: {}.", claim.binding.gateway, words(condition)),
        "Check its gatewayClassName, and that the controller of that class runs.",
    ))
}

fn unmet(conditions: &[Condition]) -> Option<&Condition> {
    conditions.iter().find(|condition| {
        ["Accepted", "Programmed"].contains(&condition.kind.as_str()) && condition.status != "True"
    })
}

fn words(Condition { reason, message, .. }: &Condition) -> String {
    if message.is_empty() { relay(reason) } else { relay(&format!("{reason} ({message})")) }
}
