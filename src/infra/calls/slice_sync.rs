//! Keeps the EndpointSlices of a Service whose backends are VMs.
//!
//! An Ensure brings them up to date, and leaves a task that follows the VMIs from then on. The task
//! looks its credentials up each time, so it outlives outages and new tokens.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
    time::Duration,
};

use serde::de::IgnoredAny;
use serde_json::json;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::{
    ATTEMPTS,
    watch::{subscribe, subscribe_to_backends},
};
use crate::{
    infra::{
        Session, backends,
        cluster::{Cluster, Read, slices_source},
        contest::{Write, slices_key},
        namespace::Object,
        observed::{Slice, VMI, Vmi},
        registry::Following,
        service::{RETIRING_SLICES, Service},
        slices::{SliceWrite, is_ours, loses_backends, steps},
    },
    k8s::{Cache, Failure, Key, Kind, Mode, Record},
    model::{Reason, Result, Target},
};

const ENDPOINTS: Kind = Kind::new("v1", "Endpoints", "endpoints");
const RETRY: Duration = Duration::from_secs(2);
/// How long a task waits for a Secret that was deleted to come back.
const SECRET_PATIENCE: Duration = Duration::from_hours(1);

pub async fn start(session: &Session, target: &Target, service: &Service) -> Result<()> {
    let target = Target { namespace: Some(service.meta.namespace.clone()), ..target.clone() };
    if session.registry.followed.lock().insert(target.clone(), Following::Asked).is_none() {
        tokio::spawn(follow(session.clone(), target));
    }
    sync(&session.cluster, service).await.map(drop)
}

/// Fails if the slices of `next` could not be made, or would be empty. Its selector must not be removed then.
pub async fn require_writable(session: &Session, next: &Service) -> Result<()> {
    let cluster = &session.cluster;
    let slices = slice_cache(cluster, next).await?.under(&next.key());
    let vmis = vmis(cluster, next).await?;
    if loses_backends(next, &vmis, &slices) {
        return Err(Reason::WouldDisrupt.error(format!(
            "{} was not changed, because it would lose its backends: no running VMI that it selects has an address on {}. Check the interface's name, and that the guest agent reports its address.",
            next.place(),
            backends::network(&next.vm_backends().unwrap_or_default())
        )));
    }
    for step in steps(next, &vmis, &slices) {
        if let SliceWrite::Create(manifest) = step {
            let path = Kind::SLICE.all(&next.meta.namespace);
            let created = cluster.api.create::<IgnoredAny>(&path, &manifest, Mode::DryRun).await;
            created.map_err(|failure| {
                cluster.attempt("`create`", "endpointslices", &next.place()).failed(&failure)
            })?;
        }
    }
    Ok(())
}

/// Ends when the Service no longer has slices of infralb's, or this owner.
async fn follow(mut session: Session, target: Target) {
    let registry = session.registry.clone();
    let wakeup = Arc::new(Notify::new());
    let mut last_success = Instant::now();
    let mut failing = false;
    loop {
        registry.followed.lock().insert(target.clone(), Following::Looked);
        let opened = registry.open(Some(&target.owner.namespace), target.secret.as_ref()).await;
        let credentials = match opened {
            Ok(opened) => {
                session = opened;
                Ok(())
            }
            // While the management cluster is away, the last credentials are the best there are.
            Err(error) if matches!(error.reason, Reason::InfraUnreachable | Reason::Overloaded) => {
                Ok(())
            }
            Err(error) => Err(error),
        };
        let mut subscriptions = Vec::new();
        let round = async {
            credentials?;
            let place = session.place(&target)?;
            subscriptions = subscribe(&session, &target, &place, &wakeup);
            subscriptions.extend(subscribe_to_backends(&session, &target, &place, &wakeup));
            let found = session.locate(&target, Read::NotOlderThan(0), |_| false).await?;
            match found.service {
                Some(service) if service.is_owned_by(&target.owner) && service.has_own_slices() => {
                    sync(&session.cluster, &service).await.map(Some)
                }
                _ => Ok(None),
            }
        };
        let pause = match round.await {
            Ok(Some(backoff)) => {
                last_success = Instant::now();
                failing = false;
                backoff
            }
            Err(error)
                if error.reason != Reason::SecretNotFound
                    || last_success.elapsed() < SECRET_PATIENCE =>
            {
                if !std::mem::replace(&mut failing, true) {
                    tracing::warn!(%error, "cannot keep the EndpointSlices; trying again");
                }
                Some(RETRY)
            }
            Ok(None) | Err(_) => {
                let mut followed = registry.followed.lock();
                if followed.get(&target) != Some(&Following::Asked) {
                    followed.remove(&target);
                    return;
                }
                continue;
            }
        };
        match pause {
            Some(pause) => drop(timeout(pause, wakeup.notified()).await),
            None => wakeup.notified().await,
        }
    }
}

/// Returns how long it backs off, if another writer keeps undoing its work.
async fn sync(cluster: &Cluster, service: &Service) -> Result<Option<Duration>> {
    let cache = slice_cache(cluster, service).await?;
    let is_retiring = service.vm_backends().is_none();
    if !is_retiring
        && steps(service, &vmis(cluster, service).await?, &cache.under(&service.key())).is_empty()
    {
        return Ok(None);
    }
    // An Ensure may have changed the backends while this waited for the lock.
    let _lock = cluster.lock(&service.place()).await;
    let found = cluster.find(service.place(), Read::NotOlderThan(service.version().0)).await?;
    let Some(service) = found
        .service
        .filter(|now| now.meta.uid == service.meta.uid && now.owner() == service.owner())
    else {
        return Ok(None);
    };
    let vmis = vmis(cluster, &service).await?;
    let mut slices = cache.under(&service.key());
    for attempt in 1..=ATTEMPTS {
        let steps = steps(&service, &vmis, &slices);
        let Some(first) = steps.first() else { break };
        let (key, write) = as_write(&service, first);
        if let Some(backoff) = cluster.contests.lock().backoff(&key, write, Instant::now()) {
            return Ok(Some(backoff));
        }
        slices = match take_all(cluster, &service, steps).await {
            Ok(()) => {
                cluster.contests.lock().wrote(key, write, Instant::now());
                cache.under(&service.key())
            }
            Err(error) if error.reason == Reason::Conflict && attempt < ATTEMPTS => {
                read_slices(cluster, &service).await?
            }
            Err(error) => return Err(error),
        };
    }
    if service.meta.annotation(RETIRING_SLICES).is_some()
        && !slices.iter().any(|slice| is_ours(slice))
    {
        let path = Kind::SERVICE.one(&service.meta.namespace, &service.meta.name);
        let patch = json!({"metadata": {"annotations": {RETIRING_SLICES: null}}});
        let written = cluster.api.patch(&path, &service.meta, patch, Mode::Store).await;
        let written = written.map_err(|failure| {
            cluster.attempt("`patch`", "services", &service.place()).failed(&failure)
        })?;
        cluster.remember(written.object);
    }
    Ok(None)
}

/// How a step is counted towards a fight.
fn as_write(service: &Service, step: &SliceWrite) -> (Key, Write) {
    let (verb, body) = match step {
        SliceWrite::Create(manifest) => ("create", Some(manifest)),
        SliceWrite::Patch(_, patch) => ("patch", Some(patch)),
        SliceWrite::Delete(_) => ("delete", None),
    };
    let fields = BuildHasherDefault::<DefaultHasher>::default().hash_one((
        &service.meta.uid,
        service.version(),
        body,
    ));
    (slices_key(service, verb), Write { request: 0, fields })
}

async fn vmis(cluster: &Cluster, service: &Service) -> Result<Vec<Arc<Vmi>>> {
    if service.vm_backends().is_none() {
        return Ok(Vec::new());
    }
    let place = service.place();
    match cluster.vmis.cache(&place.namespace).await {
        Ok(cache) => Ok(cache.under(&Key::scope(&place.namespace))),
        Err(failure) if failure.is_unserved() => Err(Reason::InfraRejected.error(format!(
            "{place} has VMs as backends, but the infra cluster does not serve {}. Install KubeVirt there.",
            VMI.qualified()
        ))),
        Err(failure) => Err(cluster.attempt("`list` and `watch`", VMI.plural, &place).failed(&failure)),
    }
}

async fn slice_cache(cluster: &Cluster, service: &Service) -> Result<Arc<Cache<Slice>>> {
    let cache = cluster.slices.cache(&service.meta.namespace).await;
    cache.map_err(|failure| {
        cluster.attempt("`list` and `watch`", "endpointslices", &service.place()).failed(&failure)
    })
}

async fn read_slices(cluster: &Cluster, service: &Service) -> Result<Vec<Arc<Slice>>> {
    let slices = cluster.api.list(&slices_source(service)).await;
    slices.map_err(|failure| {
        cluster.attempt("`list`", "endpointslices", &service.place()).failed(&failure)
    })
}

async fn take_all(cluster: &Cluster, service: &Service, steps: Vec<SliceWrite>) -> Result<()> {
    let place = service.place();
    let api = &cluster.api;
    let namespace = &place.namespace;
    let failed =
        |verb, resource, failure: Failure| cluster.attempt(verb, resource, &place).failed(&failure);
    for step in steps {
        let slice: Arc<Slice> = match step {
            SliceWrite::Create(manifest) => {
                let created = api.create(&Kind::SLICE.all(namespace), &manifest, Mode::Store).await;
                created.map_err(|failure| failed("`create`", "endpointslices", failure))?.object
            }
            SliceWrite::Patch(slice, patch) => {
                let path = Kind::SLICE.one(namespace, &slice.metadata.name);
                let patched = api.patch(&path, &slice.metadata, patch, Mode::Store).await;
                patched.map_err(|failure| failed("`patch`", "endpointslices", failure))?.object
            }
            SliceWrite::Delete(slice) => {
                // Kubernetes would mirror the Endpoints from the time of the selector into a new slice.
                if service.vm_backends().is_some() {
                    let deleted = delete_endpoints(cluster, service).await;
                    deleted
                        .map_err(|failure| failed("`get` and `delete`", "endpoints", failure))?;
                }
                let path = Kind::SLICE.one(namespace, &slice.metadata.name);
                let deleted = api.delete(&path, &slice.metadata, Mode::Store).await;
                deleted.map_err(|failure| failed("`delete`", "endpointslices", failure))?;
                cluster.slices.each(namespace, |cache| cache.deleted(&slice));
                continue;
            }
        };
        let backends = slice.endpoints.len();
        tracing::info!(
            namespace,
            service = place.service,
            slice = slice.metadata.name,
            backends,
            "wrote the EndpointSlice"
        );
        cluster.slices.each(namespace, |cache| cache.wrote(&slice));
    }
    Ok(())
}

async fn delete_endpoints(cluster: &Cluster, service: &Service) -> Result<(), Failure> {
    let path = ENDPOINTS.one(&service.meta.namespace, &service.meta.name);
    match cluster.api.get::<Object>(&path).await? {
        Some(endpoints) => cluster.api.delete(&path, &endpoints.metadata, Mode::Store).await,
        None => Ok(()),
    }
}
