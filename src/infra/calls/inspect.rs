//! Looks at what is behind a Service: from the caches for `backends`, and afresh for `explain`.

use std::sync::Arc;

use crate::{
    infra::{
        Session, backends,
        cluster::slices_source,
        observed::{POD, Pod, Slice, cluster_key},
        service::Service,
    },
    k8s::{Failure, Key, Record, Source},
    model::{LoadBalancer, selector_text},
};

/// Adds the backends to `balancer`, at no request while the watches are up to date.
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
        && let Some(key) = cluster_key(&service.spec.selector)
    {
        pods = Box::pin(cached_pods(session, service, &key)).await;
    }
    balancer.findings.push(backends::diagnose(service, &slices, &pods));
}

/// Adds the backends to `balancer`, with the pods' own state.
pub async fn afresh(session: &Session, service: &Service, balancer: &mut LoadBalancer) {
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

/// Returns the slices if they were read and have no ready backend.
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
    let mut elsewhere = list("").await;
    if elsewhere.as_ref().is_err_and(Failure::is_forbidden) {
        elsewhere = list(&session.default_namespace).await;
    }
    match elsewhere {
        Err(failure) if failure.is_forbidden() => Ok(Vec::new()),
        pods => Ok(pods?.into_iter().filter(|pod| belongs(session, service, pod)).collect()),
    }
}

/// A pod in another namespace that has a Service of this name is that Service's.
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
