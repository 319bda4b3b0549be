//! Keeps each hostname on a Gateway to one load balancer, and different owners' wildcards apart.
//!
//! A `lease` decides between two that want the same name. Names that only overlap have no Lease in common, so
//! each claimant writes its Service first and then reads the others': the later of two always sees the earlier.

use std::time::Duration;

use serde_json::json;

use super::lease::{Held, Name};
use crate::{
    infra::{
        Session,
        gateway::{
            caches::seen,
            host::Naming,
            objects::Route,
            routes::{HostClaim, Routes},
            web,
        },
        objects::service::{GATEWAY, OWNER, Service},
    },
    k8s::{Meta, Record},
    model::{Binding, Ensure, Error, Owner, Reason, Result, name::covers},
};

/// The requeue delay for a caller without a stream, while an Ensure has work left.
pub const REQUEUE_AFTER: Duration = Duration::from_secs(10);

/// Refuses a new name that the owner may not have, or that another has. Writes nothing. A later policy,
/// listener or competing route does not revoke a name in use.
pub async fn check(
    session: &Session,
    naming: &Naming<'_>,
    claim: &HostClaim,
    routes: &Routes,
) -> Result<()> {
    let HostClaim { place, binding, .. } = claim;
    let owner = &naming.request.target.owner;
    let stored = naming.current.and_then(Service::binding);
    let is_new =
        |host: &&String| stored.as_ref().is_none_or(|old| !old.has_name(&binding.gateway, host));
    let new: Vec<_> = binding.names().iter().filter(is_new).collect();
    if new.is_empty() {
        return Ok(());
    }
    let rivals = session.name_rivals(place, binding, 0).await?;
    for host in new {
        let by_route = claim.holder(host, routes, seen(naming.seen));
        let by_service = rivals.iter().find(|(service, theirs)| {
            theirs.names().contains(host) || overlaps(owner, host, service, theirs)
        });
        // In the owner's own domain a Lease without a Service is the owner's, so reading it can wait.
        let is_own = binding.web.is_some() && web::is_own(naming, host);
        if is_own && by_route.is_none() && by_service.is_none() {
            continue;
        }
        let held = Name { cluster: &session.cluster, place, owner, binding, host }.lookup().await?;
        if matches!(held, Held::ByUs) {
            continue;
        }
        match &binding.web {
            Some(names) => web::admit(naming, names, host)?,
            None => naming.admit(host)?,
        }
        match (held, by_route, by_service) {
            (Held::ByAnother(lease), ..) => return Err(leased(session, claim, host, &lease)),
            (_, Some(route), _) => return Err(routed(session, claim, host, route)),
            (_, _, Some((service, _))) => return Err(bound(session, claim, host, service)),
            _ => {}
        }
    }
    Ok(())
}

/// Whether `service` is another owner's, and has a name that is under `host` or a wildcard over it.
fn overlaps(owner: &Owner, host: &str, service: &Service, theirs: &Binding) -> bool {
    let overlaps = |name: &String| name != host && (covers(name, host) || covers(host, name));
    !service.is_owned_by(owner) && theirs.names().iter().any(overlaps)
}

/// Claims the names that `service` has stored. It takes one that overlaps another owner's off the Service again,
/// or the two would block each other.
pub async fn acquire(
    session: &Session,
    request: &Ensure,
    service: &Service,
    claim: &HostClaim,
    routes: &Routes,
) -> Result<()> {
    let HostClaim { place, binding, .. } = claim;
    let (cluster, owner) = (&*session.cluster, &request.target.owner);
    let is_new = |host: &String| {
        !routes.own.iter().any(|route| {
            let mut parents = route.spec.parent_refs.iter();
            route.spec.hostnames.contains(host)
                && parents.any(|parent| route.gateway_of(parent) == binding.gateway)
        })
    };
    let mut rivals = Vec::new();
    if binding.names().iter().any(is_new) {
        rivals = session.name_rivals(place, binding, service.version().0).await?;
    }
    for host in binding.names() {
        let name = Name { cluster, place, owner, binding, host };
        let rival = rivals.iter().find(|(other, theirs)| overlaps(owner, host, other, theirs));
        if let Some((other, _)) = rival.filter(|_| is_new(host))
            && !matches!(name.lookup().await?, Held::ByUs)
        {
            let rest = json!(binding.clone().without(host)).to_string();
            cluster.annotate(service, json!({GATEWAY: rest})).await?;
            return Err(bound(session, claim, host, other));
        }
        let is_likely_free = binding.web.is_some() && is_new(host);
        if let Some(lease) =
            name.acquire(&service.meta.uid, !request.is_plain(), is_likely_free).await?
        {
            return Err(leased(session, claim, host, &lease));
        }
    }
    Ok(())
}

/// Names an object in a message, unless the caller may not know of it.
pub fn title(session: &Session, kind: impl std::fmt::Display, meta: &Meta) -> String {
    let owner = meta.annotation(OWNER).and_then(Owner::parse);
    let is_neighbours = session
        .borrower
        .as_ref()
        .zip(owner)
        .is_some_and(|(borrower, owner)| *owner.namespace != **borrower);
    if is_neighbours || !session.reaches(&meta.namespace) {
        return format!("another owner's {kind}");
    }
    format!("the {kind} {}", meta.key())
}

pub fn routed(session: &Session, claim: &HostClaim, host: &str, route: &Route) -> Error {
    let holder = format!("{} has the name {host}", title(session, route.kind, &route.metadata));
    let error = name_taken(claim, host, &holder, "delete that route");
    // No stream reports the deletion of a user's route, so requeue.
    let retry_after = error.retry_after.or(route.service().is_none().then_some(REQUEUE_AFTER));
    Error { retry_after, ..error }
}

fn leased(session: &Session, claim: &HostClaim, host: &str, lease: &Meta) -> Error {
    let holder = format!(
        "another load balancer, by {}, has the name {host}",
        title(session, "Lease", lease)
    );
    name_taken(
        claim,
        host,
        &holder,
        "delete that load balancer, or its Lease if it is gone for good",
    )
}

fn bound(session: &Session, claim: &HostClaim, host: &str, service: &Service) -> Error {
    let holder = title(session, "Service", &service.meta);
    let holder = format!("{holder} has the name {host}, or one that overlaps it");
    let error = name_taken(claim, host, &holder, "delete that load balancer");
    // That Service may be about to lose a race, and to give the name up.
    let is_same =
        service.binding().is_some_and(|theirs| theirs.has_name(&claim.binding.gateway, host));
    Error { retry_after: error.retry_after.or((!is_same).then_some(REQUEUE_AFTER)), ..error }
}

/// A control plane does not wait for another load balancer's hostname. A web name is waited for, since it
/// moves between a tenant's Services, and its violation names it without the holder.
fn name_taken(claim: &HostClaim, host: &str, holder: &str, remedy: &str) -> Error {
    let refusal = |choose: &str| {
        Reason::NameTaken.error(format!(
            "{holder}, and a second route would break it, so {} gets none. Choose another name{choose}, or {remedy}.",
            claim.place
        ))
    };
    if claim.binding.web.is_none() {
        return refusal(" with advertise-host").about("spec.advertise_host", holder);
    }
    let error = refusal("").about(&format!("{}[{host}]", web::FIELD), "is taken");
    Error { retry_after: Some(REQUEUE_AFTER), ..error }
}
