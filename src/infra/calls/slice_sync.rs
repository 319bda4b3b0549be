//! Keeps the EndpointSlices of a Service whose backends are VMs.
//!
//! An Ensure brings them up to date, and `upkeep` follows the VMIs from then on.

use std::{sync::Arc, time::Duration};

use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::Instant;

use super::ATTEMPTS;
use crate::{
    infra::{
        Session,
        access::{
            cluster::{Cluster, Read, slices_source},
            contest::{Write, slices_key},
        },
        backends::{
            self,
            slices::{SliceWrite, is_ours, loses_backends, steps},
        },
        objects::{
            observed::{Object, Slice, VMI, Vmi},
            service::{RETIRING_SLICES, Service},
        },
        ownership::management::MANAGEMENT,
    },
    k8s::{Cache, Failure, Key, Kind, Mode, Record},
    model::{Place, Reason, Result, hash},
};

const ENDPOINTS: Kind = Kind::new("v1", "Endpoints", "endpoints");

/// Fails if the credentials cannot watch the VMIs and EndpointSlices in `place`. Checked before a
/// selectorless Service is created.
pub async fn require_readable(cluster: &Cluster, place: &Place) -> Result<()> {
    let mut service = Service::default();
    service.meta.namespace.clone_from(&place.namespace);
    service.meta.name.clone_from(&place.service);
    slice_cache(cluster, &service).await?;
    vmis(cluster, &service).await.map(drop)
}

/// Fails if the slices of `next` could not be created, or would be empty. Checked before its selector is
/// removed.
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

/// Syncs the EndpointSlices. Returns the backoff if another writer keeps reverting them.
pub async fn sync(cluster: &Cluster, service: &Service) -> Result<Option<Duration>> {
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
        .filter(|now| now.meta.annotation(MANAGEMENT) == service.meta.annotation(MANAGEMENT))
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
        slices = match apply_writes(cluster, &service, steps).await {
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
        cluster.annotate(&service, json!({RETIRING_SLICES: null})).await?;
    }
    Ok(None)
}

/// The key and hash under which `step` is tracked, to detect another writer reverting it.
fn as_write(service: &Service, step: &SliceWrite) -> (Key, Write) {
    let (verb, body) = match step {
        SliceWrite::Create(manifest) => ("create", Some(manifest)),
        SliceWrite::Patch(_, patch) => ("patch", Some(patch)),
        SliceWrite::Delete(_) => ("delete", None),
    };
    let fields = hash(&(&service.meta.uid, service.version(), body));
    (slices_key(service, verb), Write { request: 0, fields })
}

pub async fn vmis(cluster: &Cluster, service: &Service) -> Result<Vec<Arc<Vmi>>> {
    if service.vm_backends().is_none() {
        return Ok(Vec::new());
    }
    vmis_in(cluster, &service.meta.namespace, &service.place()).await
}

/// `subject` is what needs them, for an error.
pub async fn vmis_in(
    cluster: &Cluster,
    namespace: &str,
    subject: &(dyn std::fmt::Display + Sync),
) -> Result<Vec<Arc<Vmi>>> {
    match cluster.vmis.cache(namespace).await {
        Ok(cache) => Ok(cache.under(&Key::scope(namespace))),
        Err(failure) if failure.is_unserved() => Err(Reason::InfraRejected.error(format!(
            "{subject}: the infra cluster does not serve {}. Install KubeVirt there.",
            VMI.qualified()
        ))),
        Err(failure) => {
            Err(cluster.attempt("`list` and `watch`", VMI.plural, subject).failed(&failure))
        }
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

async fn apply_writes(cluster: &Cluster, service: &Service, steps: Vec<SliceWrite>) -> Result<()> {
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
                // Otherwise Kubernetes would mirror the Endpoints left over from the selector into a new
                // slice.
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
