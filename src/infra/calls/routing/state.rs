//! The gateway's part of a load balancer's state: the reads around the findings.

use tokio::time::Instant;

use super::{
    names::title,
    sync::{contest_key, unserved},
};
use crate::{
    infra::{
        Session,
        diagnosis::describe::cannot_inspect,
        gateway::{
            caches::seen,
            findings,
            objects::Route,
            routes::{HostClaim, Routes},
        },
        objects::service::Service,
    },
    k8s::{Failure, Record},
    model::{
        Binding, Finding, FindingReason, LoadBalancer, Phase, RouteKind, Severity, Stage, State,
        Version,
    },
};

/// Adds the status of the Gateway and the routes to `balancer`, which so far describes only `service`.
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
            for &kind in routes.served.keys() {
                *balancer.version.routes(kind) = version(&claim, &routes, kind);
            }
            let mut findings = findings::obstacles(&claim, &gateway, &routes);
            is_ready = findings.is_empty();
            let duplicate = claim.wanted.iter().find_map(|wanted| {
                let route = claim.duplicate(wanted, &routes, seen(&gateway))?;
                Some(duplicated(session, &claim, &wanted.host, route))
            });
            findings.splice(0..0, duplicate);
            findings
        }
        Err((kind, failure)) => vec![unreadable(&claim, kind, &failure)],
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
        // Traffic still uses the Service's own address, so these are only warnings.
        for finding in &mut findings {
            finding.severity = Severity::Warning;
        }
    } else if !is_ready {
        balancer.state = State::Pending;
    } else if let Some(gateway) = seen(&gateway).filter(|_| claim.binding.web.is_some()) {
        balancer.ingresses = gateway.ingress().into();
    }
    balancer.findings.splice(0..0, findings);
}

/// The newest `resourceVersion` of this load balancer's routes of `kind`, or the cache's if one is missing.
fn version(claim: &HostClaim, routes: &Routes, kind: RouteKind) -> u64 {
    let own = || routes.own.iter().filter(|route| route.kind == kind);
    let newest = own().map(|route| route.version().0).max().unwrap_or_default();
    let wanted = claim.wanted.iter().filter(|wanted| wanted.kind == kind).count();
    if own().count() < wanted { newest.max(routes.served[&kind].as_of) } else { newest }
}

fn duplicated(session: &Session, claim: &HostClaim, host: &str, route: &Route) -> Finding {
    let finding = FindingReason::Contested.finding(
        format!(
            "The name {host} of {} is also that of {}, which can take its traffic.",
            claim.place,
            title(session, route.kind, &route.metadata)
        ),
        "Delete that route, or give it another name.",
    );
    Finding { severity: Severity::Error, stage: Stage::Route, ..finding }
}

fn unreadable(claim: &HostClaim, kind: RouteKind, failure: &Failure) -> Finding {
    if failure.is_unserved() {
        let (message, remedy) = unserved(claim, kind);
        return FindingReason::GatewayNotFound.finding(message, remedy);
    }
    let what = format!("whether the routes of {} are accepted", claim.place);
    Finding { stage: Stage::Route, ..cannot_inspect(&what, kind.plural(), failure) }
}
