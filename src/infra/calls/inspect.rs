//! Reads a Service's backends: from the caches for `backends`, and from the API server for `explain`.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;

use super::slice_sync;
use crate::{
    infra::{
        Session,
        access::cluster::slices_source,
        backends::{self, slices},
        objects::{
            observed::{POD, Pod, Slice, cluster_key},
            service::Service,
        },
    },
    k8s::{Failure, Key, Record, Source, cluster_wide_or},
    model::{Finding, FindingReason, LoadBalancer, Stage, selector_text},
};

/// Adds the backends to `balancer`. Makes no request while the caches are up to date.
pub async fn from_caches(
    session: &Session,
    service: &Service,
    oldest: u64,
    balancer: &mut LoadBalancer,
) {
    let slices = session.cluster.slices_of(service, oldest).await;
    let Some(slices) = count(service, slices, balancer) else { return };
    let mut pods = Vec::new();
    if balancer.backends.is_some_and(|count| count.total == 0)
        && !backends::are_yet_to_come(service, Timestamp::now())
        && let Some(key) = cluster_key(&service.spec.selector)
    {
        pods = Box::pin(cached_pods(session, service, &key)).await;
    }
    balancer.findings.push(backends::diagnose(service, &slices, &pods));
}

/// Adds the backends to `balancer`, with the pods' own state.
pub async fn from_api_server(session: &Session, service: &Service, balancer: &mut LoadBalancer) {
    let slices = session.cluster.api.list(&slices_source(service)).await;
    let Some(slices) = count(service, slices, balancer) else { return };
    let pods = listed_pods(session, service).await;
    balancer.findings.push(backends::diagnose(
        service,
        &slices,
        pods.as_deref().unwrap_or_default(),
    ));
    if let Err(failure) = pods {
        balancer.findings.push(backends::cannot_see(
            &format!("which pods match {}", service.place()),
            "pods",
            &failure,
        ));
    }
}

/// Reports EndpointSlices that do not match their VMs, as when no server follows the Service.
pub async fn compare_with_vms(session: &Session, service: &Service, balancer: &mut LoadBalancer) {
    if service.vm_backends().is_none() || service.meta.is_deleting() || balancer.backends.is_none()
    {
        return;
    }
    let cluster = &session.cluster;
    let place = service.place();
    let (vmis, slices) =
        (slice_sync::vmis(cluster, service).await, cluster.slices_of(service, 0).await);
    let finding = match (vmis, slices) {
        (Ok(vmis), Ok(slices)) if slices::are_current(service, &vmis, &slices) => return,
        (Ok(_), Ok(_)) => FindingReason::BackendsStale.finding(
            format!("The EndpointSlices of {place} do not match its VMs, so traffic can go to the wrong address."),
            "A server keeps them up from the first call about this load balancer. If this lasts, check that the server and the caller run, or ensure it again.",
        ),
        (Err(error), _) => Finding {
            stage: Stage::Backends,
            ..FindingReason::CannotInspect.finding(
                format!("Cannot tell whether the EndpointSlices of {place} match its VMs: {}", error.message),
                "Correct that.",
            )
        },
        (_, Err(failure)) => backends::cannot_see(&format!("the backends of {place}"), "endpointslices", &failure),
    };
    let first = balancer.findings.iter().position(|found| found.stage == Stage::Backends);
    balancer.findings.insert(first.unwrap_or(balancer.findings.len()), finding);
}

/// Sets the backend count on `balancer`. Returns the slices if they were read and have no ready backend.
fn count(
    service: &Service,
    slices: Result<Vec<Arc<Slice>>, Failure>,
    balancer: &mut LoadBalancer,
) -> Option<Vec<Arc<Slice>>> {
    match slices {
        Ok(slices) => {
            balancer.version.slices =
                slices.iter().map(|slice| slice.version().0).max().unwrap_or_default();
            (balancer.backends.insert(backends::count(&slices)).ready == 0).then_some(slices)
        }
        Err(failure) => {
            let what = format!("the backends of {}", service.place());
            balancer.findings.push(backends::cannot_see(&what, "endpointslices", &failure));
            None
        }
    }
}

/// Credentials that may not watch pods lose only the hint that the VMs are somewhere else.
async fn cached_pods(session: &Session, service: &Service, key: &Key) -> Vec<Arc<Pod>> {
    let cluster = &session.cluster;
    let cache = match cluster.pods.cache("").await {
        // The default namespace is where VMs go unless their template says otherwise.
        Err(_) if *session.default_namespace != service.meta.namespace => {
            cluster.pods.cache(&session.default_namespace).await
        }
        cache => cache,
    };
    let mut pods = cache.map(|cache| cache.under(key)).unwrap_or_default();
    pods.retain(|pod| belongs(session, service, pod));
    pods
}

/// The pods that the selector matches: in the Service's namespace, else wherever the caller may look.
async fn listed_pods(session: &Session, service: &Service) -> Result<Vec<Arc<Pod>>, Failure> {
    if service.spec.selector.is_empty() {
        return Ok(Vec::new());
    }
    let list = async |namespace: &str| {
        let source = Source::new(POD, namespace).labels(selector_text(&service.spec.selector));
        session.cluster.api.list::<Arc<Pod>>(&source).await
    };
    let here = list(&service.meta.namespace).await?;
    if !here.is_empty() {
        return Ok(here);
    }
    match cluster_wide_or(&session.default_namespace, list).await {
        Err(failure) if failure.is_forbidden() => Ok(Vec::new()),
        pods => Ok(pods?.into_iter().filter(|pod| belongs(session, service, pod)).collect()),
    }
}

/// Whether `pod` is meant for `service`. One in another namespace is not, if a Service there has this name.
fn belongs(session: &Session, service: &Service, pod: &Pod) -> bool {
    let namespace = &pod.metadata.namespace;
    let has_own_service = || {
        let services = session.cluster.services.live(namespace);
        services.is_some_and(|services| {
            services.get(&Key::new(namespace, &service.meta.name)).is_some()
        })
    };
    backends::is_meant_for(service, pod)
        && (*namespace == service.meta.namespace
            || (session.reaches(namespace) && !has_own_service()))
}
