//! The gateway's part of a load balancer's state: the reads around the findings.

use tokio::time::Instant;

use super::{
    caches::Routes,
    findings,
    objects::Route,
    routes::HostClaim,
    sync::{INSTALL, contest_key, title, unserved},
};
use crate::{
    infra::{Session, cluster::Cluster, describe::cannot_inspect, service::Service},
    k8s::{Failure, Record},
    model::{
        Binding, Finding, FindingReason, LoadBalancer, Phase, Severity, Stage, State, Version,
    },
};

/// Adds to `balancer`, which describes `service` alone, what its gateway says.
pub async fn describe(
    session: &Session,
    service: &Service,
    binding: Binding,
    oldest: Version,
    balancer: &mut LoadBalancer,
) {
    if balancer.state == State::Deleting || binding.phase == Phase::Leaving {
        return;
    }
    let claim = HostClaim::of(service, binding);
    let caches = session.cluster.gateways();
    let gateway = caches.gateway(&claim.binding.gateway, oldest).await;
    if let Ok(Some(gateway)) = &gateway {
        balancer.version.gateway = gateway.version().0;
    }
    let mut is_ready = false;
    let mut findings = match caches.routes(&claim, oldest).await {
        Ok(routes) => {
            balancer.version.routes = version(&claim, &routes);
            let mut findings = findings::obstacles(&claim, &gateway, &routes);
            is_ready = findings.is_empty() && !claim.is_second(&routes);
            if findings.is_empty() {
                findings.extend(findings::warnings(&claim, &gateway));
            }
            findings.splice(
                0..0,
                claim.duplicate(&routes).map(|route| duplicated(session, &claim, route)),
            );
            findings
        }
        Err(failure) => vec![unreadable(&claim, &failure)],
    };
    if session
        .cluster
        .contests
        .lock()
        .standing(&contest_key(&claim.place), 0, Instant::now())
        .is_some()
    {
        findings.insert(0, FindingReason::Contested.finding(
            format!("Another writer keeps undoing infralb's changes to the routes of {}, so infralb is backing off.", claim.place),
            "Stop the other writer, or make the two agree.",
        ));
    }
    if claim.binding.phase == Phase::Entering {
        // Traffic still takes the old way.
        for finding in &mut findings {
            finding.severity = Severity::Warning;
        }
    } else if !is_ready {
        balancer.state = State::Pending;
    }
    balancer.findings.splice(0..0, findings);
}

/// For metrics: it starts no watch and makes no request.
pub fn describe_cached(cluster: &Cluster, service: &Service, balancer: &mut LoadBalancer) {
    let Some(binding) = service.binding().filter(|binding| binding.phase == Phase::Behind) else {
        return;
    };
    let claim = HostClaim::of(service, binding);
    let routes = cluster.gateways_in_use().and_then(|caches| caches.cached_routes(&claim));
    let unread = Err(Failure::Unreachable(String::new()));
    if balancer.state == State::Ready
        && routes.is_some_and(|routes| !findings::obstacles(&claim, &unread, &routes).is_empty())
    {
        balancer.state = State::Pending;
    }
}

/// It moves only with this load balancer's own routes, unless one is missing.
fn version(claim: &HostClaim, routes: &Routes) -> u64 {
    let newest = routes.own.iter().map(|route| route.version().0).max().unwrap_or_default();
    if routes.own.len() < claim.wanted.len() { newest.max(routes.as_of) } else { newest }
}

fn duplicated(session: &Session, claim: &HostClaim, route: &Route) -> Finding {
    let host = claim.binding.host.as_deref().unwrap_or_default();
    let finding = FindingReason::Contested.finding(
        format!(
            "The name {host} of {} is also that of {}, which can take its traffic.",
            claim.place,
            title(session, route)
        ),
        "Delete that route, or give it another name.",
    );
    Finding { severity: Severity::Error, stage: Stage::Route, ..finding }
}

fn unreadable(claim: &HostClaim, failure: &Failure) -> Finding {
    if failure.is_unserved() {
        return FindingReason::GatewayNotFound.finding(unserved(claim), INSTALL);
    }
    let what = format!("whether the routes of {} are accepted", claim.place);
    Finding { stage: Stage::Route, ..cannot_inspect(&what, "tlsroutes", failure) }
}
