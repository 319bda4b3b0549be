//! The gateway's part of Ensure and Delete: the reads and writes around the decisions.

use std::{sync::Arc, time::Duration};

use serde_json::json;
use tokio::time::Instant;

use super::{
    lease,
    names::{self, REQUEUE_AFTER},
};
use crate::{
    infra::{
        Session,
        access::{
            cluster::{Cluster, key},
            contest::Write,
        },
        calls::namespace,
        gateway::{
            caches::{SeenGateway, seen},
            findings,
            host::{Naming, in_use},
            listeners::Origin,
            objects::{GROUP, Listener, Route},
            routes::{HostClaim, RouteWrite, Routes, deletions},
            web,
        },
        objects::service::{GATEWAY, Service},
    },
    k8s::{Key, Mode, Record},
    model::{
        Binding, Ensure, GatewayRef, Owner, Phase, Place, Reason, Result, RouteKind, ServiceType,
        Version, hash,
    },
};

/// What [`write_routes`] did.
#[derive(Default)]
pub struct Synced {
    pub changed: Vec<String>,
    /// The Service, if it was written too.
    pub service: Option<Arc<Service>>,
    pub retry_after: Option<Duration>,
}

/// The request with its binding. Nothing has been written if this refuses it.
pub async fn prepare(
    session: &Session,
    request: &Ensure,
    place: &Place,
    current: Option<&Service>,
) -> Result<Ensure> {
    let owner = &request.target.owner;
    let current = current.filter(|service| service.is_owned_by(owner));
    let mut prepared = request.clone();
    let Some(gateway) = &request.spec.gateway else {
        let stored = current.and_then(Service::binding);
        prepared.binding = stored.map(|stored| Binding { phase: Phase::Leaving, ..stored });
        return Ok(prepared);
    };
    let cluster = &session.cluster;
    let oldest = request.view.not_older_than;
    let is_web = !request.spec.gateway_hostnames.is_empty();
    let found = read_gateway(cluster, gateway, place, oldest, is_web).await?;
    let stored = current.and_then(Service::binding);
    let selects = |listener: &Listener| listener.allowed_routes.namespaces.from == "Selector";
    let mut labels = None;
    if stored.as_ref().is_none_or(|stored| stored.host.is_none())
        && seen(&found).is_some_and(|gateway| gateway.spec.listeners.iter().any(selects))
    {
        labels = namespace::labels(session, &place.namespace, owner).await?;
    }
    let origin = Origin { namespace: &place.namespace, labels: labels.as_ref() };
    let policy = session.registry.policy();
    let naming =
        Naming { request, place, gateway, seen: &found, origin, current, policy: policy.of(owner) };
    let mut binding = if is_web {
        web::binding(&naming)?
    } else {
        Binding { gateway: gateway.clone(), host: naming.host()?, phase: Phase::Behind, web: None }
    };

    prepared.spec.service_type = Some(ServiceType::ClusterIP);
    // Most Ensures are repeats, and reading the routes means a search of them all.
    if stored.as_ref() == Some(&binding) {
        return Ok(Ensure { binding: stored, ..prepared });
    }

    let ports: Vec<_> = request.spec.ports.iter().map(|port| port.number).collect();
    let uid = current.map_or("", |service| &service.meta.uid);
    let claim = HostClaim::new(place.clone(), owner.to_string(), uid, binding.clone(), &ports);
    let routes = read_routes(cluster, &claim, oldest).await?;
    names::check(session, &naming, &claim, &routes).await?;
    if let Some(web) = &binding.web {
        web::require_listeners(&naming, web)?;
    }
    // With `ADDRESS_POLICY_PREFER` the request has given the address up, and the Service still has it.
    let has_address =
        |service: &Service| service.published().is_some() || !service.ingress.is_empty();
    // Use the type and the stored phase, not the ingress, which can be missing briefly.
    if let Some(service) = current
        && (in_use(request).is_some() || (is_web && has_address(service)))
        && service.spec.service_type != ServiceType::ClusterIP
        && stored.is_none_or(|stored| stored.phase != Phase::Behind)
        && !findings::works(&HostClaim::of(service, binding.clone()), &found, &routes)
    {
        binding.phase = Phase::Entering;
    }
    prepared.binding = Some(binding);
    Ok(prepared)
}

/// Makes the routes of `service` match `request`, which is from [`prepare`].
pub async fn write_routes(
    session: &Session,
    request: &Ensure,
    service: &Service,
) -> Result<Synced> {
    let Some(binding) = request.binding.clone() else { return Ok(Synced::default()) };
    let cluster = &session.cluster;
    let mode = Mode::of(request.dry_run);
    let is_in_use = in_use(request).is_some() || binding.web.is_some();
    let awaits_ingress =
        service.spec.service_type == ServiceType::LoadBalancer && service.ingress.is_empty();
    if binding.phase == Phase::Leaving && !(is_in_use && awaits_ingress) {
        return leave(cluster, &request.target.owner, service, mode).await;
    }
    let oldest = request.view.not_older_than;
    let gateway = read_gateway(cluster, &binding.gateway, &service.place(), oldest, false).await?;
    let mut synced = Synced::default();
    if binding.phase != Phase::Behind || binding.host.is_none() {
        synced.retry_after = Some(REQUEUE_AFTER);
    }
    let claim = if binding.phase == Phase::Behind {
        // In a dry run the Service is as it was.
        let ports: Vec<_> = request.spec.ports.iter().map(|port| port.number).collect();
        let owner = request.target.owner.to_string();
        HostClaim::new(service.place(), owner, &service.meta.uid, binding, &ports)
    } else {
        HostClaim::of(service, binding)
    };
    let routes = read_routes(cluster, &claim, oldest).await?;
    if mode == Mode::Store {
        names::acquire(session, request, service, &claim, &routes).await?;
    }
    let steps = claim.steps(&routes, findings::works(&claim, &gateway, &routes));
    for wanted in &claim.wanted {
        let writes_it = |step: &RouteWrite| {
            step.name() == wanted.name && !matches!(step, RouteWrite::Delete(_))
        };
        if let Some(duplicate) = claim.duplicate(wanted, &routes, seen(&gateway))
            && steps.iter().any(writes_it)
        {
            return Err(names::routed(session, &claim, &wanted.host, duplicate));
        }
    }
    if steps.is_empty() {
        return Ok(synced);
    }
    let names: Vec<_> = steps.iter().map(RouteWrite::name).collect();
    let fields = hash(&(&service.meta.uid, service.version(), names));
    let write = Write { request: 0, fields };
    let contest = contest_key(&claim.place);
    if mode == Mode::Store
        && let Some(backoff) = cluster.contests.lock().backoff(&contest, write, Instant::now())
    {
        return Ok(Synced { retry_after: Some(backoff), ..synced });
    }
    synced.changed = apply_writes(cluster, &claim.place, steps, mode).await?;
    if mode == Mode::Store {
        cluster.contests.lock().wrote(contest, write, Instant::now());
    }
    Ok(synced)
}

/// Deletes the routes and then the binding annotation, so that a failure leaves no route orphaned.
async fn leave(cluster: &Cluster, owner: &Owner, service: &Service, mode: Mode) -> Result<Synced> {
    let place = service.place();
    let changed = delete_routes(cluster, &place, owner, Some(service), None, mode).await?;
    if mode == Mode::DryRun {
        return Ok(Synced { changed, ..Synced::default() });
    }
    let written = cluster.annotate(service, json!({GATEWAY: null})).await?;
    Ok(Synced { changed, service: Some(written), retry_after: None })
}

/// Deletes the owner's routes for the Service at `place`, gives up their names, and returns their
/// paths. `remembered` is the binding that a placement has for a Service that is gone.
pub async fn delete_routes(
    cluster: &Cluster,
    place: &Place,
    owner: &Owner,
    service: Option<&Service>,
    remembered: Option<Binding>,
    mode: Mode,
) -> Result<Vec<String>> {
    let deleted = delete_only_routes(cluster, place, owner, service, mode).await?;
    if let Some(binding) =
        service.and_then(Service::binding).or(remembered).filter(|_| mode == Mode::Store)
    {
        Box::pin(lease::release(cluster, place, owner, &binding, None)).await?;
    }
    Ok(deleted)
}

/// If the Service is gone, deletes only routes found in the cache; garbage collection removes the rest.
async fn delete_only_routes(
    cluster: &Cluster,
    place: &Place,
    owner: &Owner,
    service: Option<&Service>,
    mode: Mode,
) -> Result<Vec<String>> {
    let Some(service) = service else {
        let Some(caches) = cluster.gateways_in_use() else { return Ok(Vec::new()) };
        let left = caches.cached_of(place, &owner.to_string());
        return apply_writes(cluster, place, deletions(&left), mode).await;
    };
    let Some(binding) = service.binding() else { return Ok(Vec::new()) };
    let claim = HostClaim::of(service, binding);
    let mut own = Vec::new();
    for kind in claim.binding.kinds() {
        let listed = cluster.gateways().list_own(kind, &claim).await;
        own.extend(
            listed.map_err(|failure| {
                cluster.attempt("`list`", kind.plural(), place).failed(&failure)
            })?,
        );
    }
    apply_writes(cluster, place, deletions(&own), mode).await
}

/// A forbidden read is an error only if the Gateway `is_needed`: a control plane works without access to it.
async fn read_gateway(
    cluster: &Cluster,
    gateway: &GatewayRef,
    place: &Place,
    oldest: Version,
    is_needed: bool,
) -> Result<SeenGateway> {
    match cluster.gateways().gateway(gateway, oldest).await {
        Err(failure) if is_needed || !failure.is_forbidden() => {
            Err(cluster.attempt("`list` and `watch`", "gateways", place).failed(&failure))
        }
        seen => Ok(seen),
    }
}

async fn read_routes(cluster: &Cluster, claim: &HostClaim, oldest: Version) -> Result<Routes> {
    cluster.gateways().routes(claim, oldest).await.map_err(|(kind, failure)| {
        if failure.is_unserved() {
            let (message, remedy) = unserved(claim, kind);
            Reason::InfraRejected.error(format!("{message} {remedy}"))
        } else {
            cluster.attempt("`list` and `watch`", kind.plural(), &claim.place).failed(&failure)
        }
    })
}

/// The message and the remedy for an infra cluster without `kind`.
pub fn unserved(claim: &HostClaim, kind: RouteKind) -> (String, String) {
    let HostClaim { place, binding: Binding { gateway, .. }, .. } = claim;
    (
        format!(
            "{place} cannot be behind the Gateway {gateway}, because the infra cluster does not serve {}.{GROUP}.",
            kind.plural()
        ),
        format!(
            "Install Gateway API there, version 1.5 or later or its experimental channel, and a gateway that supports {kind}."
        ),
    )
}

/// Returns a path for each route that it wrote.
async fn apply_writes(
    cluster: &Cluster,
    place: &Place,
    steps: Vec<RouteWrite>,
    mode: Mode,
) -> Result<Vec<String>> {
    let api = &cluster.api;
    let caches = cluster.gateways();
    let Place { namespace, service } = place;
    let mut changed = Vec::new();
    for step in steps {
        let (route, kind) = (step.name(), step.version());
        let path = kind.one(namespace, route);
        let (verb, written) = match &step {
            RouteWrite::Create { manifest, .. } => {
                let created = api.create(&kind.all(namespace), manifest, mode).await;
                ("`create`", created.map(|created| Some(created.object)))
            }
            RouteWrite::Patch(old, patch) => {
                let patched = api.patch(&path, &old.metadata, patch.clone(), mode).await;
                ("`patch`", patched.map(|patched| Some(patched.object)))
            }
            RouteWrite::Delete(old) => match api.delete(&path, &old.metadata, mode).await {
                Err(failure) if !failure.is_not_found() => ("`delete`", Err(failure)),
                _ => ("`delete`", Ok(None)),
            },
        };
        let record = |now: Option<Arc<Route>>| match (now, &step) {
            (Some(now), _) => caches.remember(&now),
            (None, RouteWrite::Patch(old, _) | RouteWrite::Delete(old)) => caches.forget(old),
            (None, RouteWrite::Create { .. }) => {}
        };
        match written {
            Ok(now) if mode == Mode::Store => {
                record(now);
                tracing::info!(
                    namespace,
                    service,
                    route,
                    verb = verb.trim_matches('`'),
                    "wrote the {}",
                    kind.name
                );
            }
            Ok(_) => {}
            Err(failure) => {
                // Refresh the cache, so that the retry sees the conflicting change.
                if (failure.is_conflict() || failure.is_not_found())
                    && let Ok(now) = api.get(&path).await
                {
                    record(now);
                }
                return Err(cluster.attempt(verb, kind.plural, place).failed(&failure));
            }
        }
        changed.push(format!("routes[{route}]"));
    }
    Ok(changed)
}

pub fn contest_key(place: &Place) -> Key {
    key(place).child("routes")
}
