//! The gateway's part of Ensure and Delete: the reads and writes around the decisions.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
    time::Duration,
};

use serde_json::json;
use tokio::time::Instant;

use super::{
    caches::Routes,
    findings,
    host::{Naming, in_use},
    objects::{GROUP, ROUTE_VERSIONS, Route},
    routes::{HostClaim, RouteWrite, deletions},
};
use crate::{
    infra::{
        Session,
        cluster::{Cluster, key},
        contest::Write,
        service::{GATEWAY, OWNER, Service},
    },
    k8s::{Key, Kind, Mode, Record},
    model::{
        Binding, Ensure, Error, Owner, Phase, Place, Reason, Result, ServiceType, Version,
        Violation,
    },
};

/// For a caller without a stream, while an Ensure has more to do later.
const LOOK_AGAIN: Duration = Duration::from_secs(10);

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
    let seen = match cluster.gateways().gateway(gateway, oldest).await {
        Err(failure) if !failure.is_forbidden() => {
            return Err(cluster.attempt("`list` and `watch`", "gateways", place).failed(&failure));
        }
        seen => seen,
    };
    let policy = session.registry.policy();
    let naming = Naming { request, place, gateway, seen: &seen, current, policy: policy.of(owner) };
    let host = naming.host()?;
    let is_new = host != naming.stored_on_this_gateway();
    let mut binding = Binding { gateway: gateway.clone(), host, phase: Phase::Behind };

    let ports: Vec<_> = request.spec.ports.iter().map(|port| port.number).collect();
    let uid = current.map_or("", |service| &service.meta.uid);
    let claim = HostClaim::new(place.clone(), owner.to_string(), uid, binding.clone(), &ports);
    let routes = read_routes(cluster, &claim, oldest).await?;
    if is_new && let Some(holder) = claim.holder(&routes) {
        return Err(name_taken(session, &claim, holder));
    }
    if let Some(service) = current
        && in_use(request).is_some()
        && (service.spec.service_type == ServiceType::NodePort || !service.ingress.is_empty())
    {
        let claim = HostClaim::of(service, binding.clone());
        if !findings::obstacles(&claim, &seen, &routes).is_empty() {
            binding.phase = Phase::Entering;
        }
    }
    prepared.spec.service_type = Some(ServiceType::ClusterIP);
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
    let is_in_use = in_use(request).is_some();
    let awaits_ingress =
        service.spec.service_type == ServiceType::LoadBalancer && service.ingress.is_empty();
    if binding.phase == Phase::Leaving && !(is_in_use && awaits_ingress) {
        return leave(cluster, &request.target.owner, service, mode).await;
    }
    let mut synced = Synced::default();
    if binding.phase != Phase::Behind || binding.host.is_none() {
        synced.retry_after = Some(LOOK_AGAIN);
    }
    let claim = if binding.phase == Phase::Behind {
        // In a dry run the Service is as it was.
        let ports: Vec<_> = request.spec.ports.iter().map(|port| port.number).collect();
        let owner = request.target.owner.to_string();
        HostClaim::new(service.place(), owner, &service.meta.uid, binding, &ports)
    } else {
        HostClaim::of(service, binding)
    };
    let routes = read_routes(cluster, &claim, request.view.not_older_than).await?;
    let steps = claim.steps(&routes);
    if let Some(duplicate) = claim.duplicate(&routes) {
        let yields = claim.is_second(&routes) && !is_in_use;
        if yields {
            take(cluster, &claim.place, routes.kind, deletions(&routes.own), mode).await?;
        }
        if yields || steps.iter().any(|step| !matches!(step, RouteWrite::Delete(_))) {
            return Err(name_taken(session, &claim, duplicate));
        }
    }
    if steps.is_empty() {
        return Ok(synced);
    }
    let names: Vec<_> = steps.iter().map(RouteWrite::name).collect();
    let fields = BuildHasherDefault::<DefaultHasher>::default().hash_one((
        &service.meta.uid,
        service.version(),
        names,
    ));
    let write = Write { request: 0, fields };
    let contest = contest_key(&claim.place);
    if mode == Mode::Store
        && let Some(backoff) = cluster.contests.lock().backoff(&contest, write, Instant::now())
    {
        return Ok(Synced { retry_after: Some(backoff), ..synced });
    }
    synced.changed = take(cluster, &claim.place, routes.kind, steps, mode).await?;
    if mode == Mode::Store {
        cluster.contests.lock().wrote(contest, write, Instant::now());
    }
    Ok(synced)
}

/// The binding goes last, so that no route is forgotten.
async fn leave(cluster: &Cluster, owner: &Owner, service: &Service, mode: Mode) -> Result<Synced> {
    let place = service.place();
    let changed = delete_routes(cluster, &place, owner, Some(service), mode).await?;
    if mode == Mode::DryRun {
        return Ok(Synced { changed, ..Synced::default() });
    }
    let path = Kind::SERVICE.one(&place.namespace, &place.service);
    let patch = json!({"metadata": {"annotations": {GATEWAY: null}}});
    let written = cluster.api.patch(&path, &service.meta, patch, mode).await;
    let written = written
        .map_err(|failure| cluster.attempt("`patch`", "services", &place).failed(&failure))?;
    Ok(Synced { changed, service: Some(cluster.remember(written.object)), retry_after: None })
}

/// Deletes the owner's routes for the Service at `place`, and returns their paths. Those of a
/// Service that is gone already are Kubernetes' to collect, and are only helped along if seen.
pub async fn delete_routes(
    cluster: &Cluster,
    place: &Place,
    owner: &Owner,
    service: Option<&Service>,
    mode: Mode,
) -> Result<Vec<String>> {
    let Some(service) = service else {
        let Some(caches) = cluster.gateways_in_use() else { return Ok(Vec::new()) };
        let Some((kind, left)) = caches.cached_of(place, &owner.to_string()) else {
            return Ok(Vec::new());
        };
        return take(cluster, place, kind, deletions(&left), mode).await;
    };
    let Some(binding) = service.binding() else { return Ok(Vec::new()) };
    let claim = HostClaim::of(service, binding);
    for kind in ROUTE_VERSIONS {
        match cluster.gateways().list_own(kind, &claim).await {
            Ok(own) => return take(cluster, place, kind, deletions(&own), mode).await,
            Err(failure) if failure.is_unserved() => {}
            Err(failure) => {
                return Err(cluster.attempt("`list`", kind.plural, place).failed(&failure));
            }
        }
    }
    Ok(Vec::new())
}

async fn read_routes(cluster: &Cluster, claim: &HostClaim, oldest: Version) -> Result<Routes> {
    cluster.gateways().routes(claim, oldest).await.map_err(|failure| {
        if failure.is_unserved() {
            Reason::InfraRejected.error(format!("{} {INSTALL}", unserved(claim)))
        } else {
            cluster.attempt("`list` and `watch`", "tlsroutes", &claim.place).failed(&failure)
        }
    })
}

pub const INSTALL: &str = "Install Gateway API there, version 1.5 or later or its experimental channel, and a gateway that supports TLSRoute.";

pub fn unserved(claim: &HostClaim) -> String {
    format!(
        "{} cannot be behind the Gateway {}, because the infra cluster does not serve tlsroutes.{GROUP}.",
        claim.place, claim.binding.gateway
    )
}

/// Returns a path for each route that it wrote.
async fn take(
    cluster: &Cluster,
    place: &Place,
    kind: Kind,
    steps: Vec<RouteWrite>,
    mode: Mode,
) -> Result<Vec<String>> {
    let api = &cluster.api;
    let caches = cluster.gateways();
    let Place { namespace, service } = place;
    let mut changed = Vec::new();
    for step in steps {
        let route = step.name();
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
                    "wrote the TLSRoute"
                );
            }
            Ok(_) => {}
            Err(failure) => {
                // The next attempt has to see what this one lost to.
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

/// Names `route`, unless it is out of the caller's sight.
pub fn title(session: &Session, route: &Route) -> String {
    let meta = &route.metadata;
    let owner = meta.annotation(OWNER).and_then(Owner::parse);
    let is_neighbours = session
        .borrower
        .as_ref()
        .zip(owner)
        .is_some_and(|(borrower, owner)| *owner.namespace != **borrower);
    if is_neighbours || !session.reaches(&meta.namespace) {
        return "another owner's TLSRoute".into();
    }
    format!("the TLSRoute {}", meta.key())
}

fn name_taken(session: &Session, claim: &HostClaim, holder: &Route) -> Error {
    let host = claim.binding.host.as_deref().unwrap_or_default();
    let problem = format!("{} has the name {host}", title(session, holder));
    let message = format!(
        "{problem}, and a second route would break it, so {} gets none. Choose another name with advertise-host, or delete that route.",
        claim.place
    );
    Error {
        violations: vec![Violation { field: "spec.advertise_host".into(), problem }],
        // No stream announces that the name has become free.
        retry_after: Some(LOOK_AGAIN),
        ..Reason::NameTaken.error(message)
    }
}
