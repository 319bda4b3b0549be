//! Get and List.

use std::sync::Arc;

use crate::{
    infra::{
        Session, backends,
        cluster::{self, Read},
        describe,
        observed::{POD, Pod, SERVICE_NAME, Slice},
        service::Service,
    },
    k8s::{Failure, Key, Kind, Record, Source},
    model::{Get, List, LoadBalancer, Page, Reason, Result, Version, selector_text},
};

pub async fn get(session: &Session, request: &Get) -> Result<LoadBalancer> {
    let target = &request.target;
    let mut found = session
        .locate(target, Read::NotOlderThan(request.not_older_than.service), |_| true)
        .await?;
    // Another replica may have made it a moment ago. With `allow_absent` a missing Service is the
    // usual case, and a caller's first look must rather not show one that was just deleted.
    let is_surprise = match (&found.service, request.allow_absent) {
        (None, allow_absent) => !allow_absent,
        (Some(_), allow_absent) => allow_absent && request.not_older_than == Version::default(),
    };
    if is_surprise {
        found = Box::pin(session.locate(target, Read::Fresh, |_| true)).await?;
    }
    let place = &found.place;
    let Some(service) = &found.service else {
        session
            .cluster
            .require_same(request.infra_id.as_ref(), place)
            .await
            .map_err(|error| error.at(place))?;
        if request.allow_absent {
            return Ok(describe::absent(target, place, found.as_of));
        }
        let message = format!(
            "{place} does not exist on the infra cluster. Check the name, the namespace and the Secret, or ensure it first."
        );
        return Err(Reason::ServiceNotFound.error(message).at(place));
    };
    let matched = match (&request.published, &request.endpoint_in_use) {
        (None, Some(endpoint)) => Box::pin(session.match_endpoint(service, endpoint)).await,
        _ => None,
    };
    let published = request.published.as_ref().or(matched.as_ref());
    let mut balancer = session.describe(service, published, request.not_older_than).await;
    balancer.secret.clone_from(&target.secret);
    balancer.infra_id = Some(session.infra_id(request.infra_id.as_ref()).await);
    if request.explain {
        Box::pin(explain(session, service, &mut balancer)).await;
    }
    Ok(balancer)
}

async fn explain(session: &Session, service: &Service, balancer: &mut LoadBalancer) {
    let source = Source::new(Kind::SLICE, &service.meta.namespace)
        .labels(format!("{SERVICE_NAME}={}", service.meta.name));
    match session.cluster.api.list::<Slice>(&source).await {
        Ok(slices) => {
            let count = balancer.backends.insert(backends::count(&slices));
            if count.ready == 0 {
                let pods = find_pods(session, service).await;
                balancer.findings.extend(backends::diagnose(service, &slices, &pods));
            }
        }
        Err(failure) => {
            let what = format!("the backends of {}", service.place());
            balancer.findings.push(backends::cannot_see(&what, "endpointslices", &failure));
        }
    }
}

/// The pods that the selector matches: in the Service's namespace, else wherever the caller may look.
async fn find_pods(session: &Session, service: &Service) -> Result<Vec<Pod>, Failure> {
    if service.spec.selector.is_empty() {
        return Ok(Vec::new());
    }
    let list = async |namespace: &str| {
        let source = Source::new(POD, namespace).labels(selector_text(&service.spec.selector));
        session.cluster.api.list::<Pod>(&source).await
    };
    let here = list(&service.meta.namespace).await?;
    if !here.is_empty() {
        return Ok(here);
    }
    let mut elsewhere = list("").await;
    // The default namespace is where VMs go unless their template says otherwise.
    if elsewhere.as_ref().is_err_and(Failure::is_forbidden) {
        elsewhere = list(&session.default_namespace).await;
    }
    match elsewhere {
        Err(failure) if failure.is_forbidden() => Ok(Vec::new()),
        pods => {
            Ok(pods?.into_iter().filter(|pod| session.reaches(&pod.metadata.namespace)).collect())
        }
    }
}

pub async fn list(session: &Session, request: &List) -> Result<Page> {
    if let Some(namespace) = &request.namespace {
        session.may_reach(namespace)?;
    }
    let mut services =
        page(session, request, request.namespace.as_deref().unwrap_or_default()).await;
    if request.namespace.is_none() && services.as_ref().is_err_and(Failure::is_forbidden) {
        services = page(session, request, &session.default_namespace).await;
    }
    let mut services = services.map_err(|failure| {
        session.cluster.attempt("`list`", "services", &"Listing Services").failed(&failure)
    })?;
    let more = services.len() > request.page_size;
    services.truncate(request.page_size);
    let mut balancers = Vec::with_capacity(services.len());
    for service in services {
        let balancer = session.describe(&service, None, Version::default()).await;
        balancers.push(LoadBalancer { secret: request.secret.clone(), ..balancer });
    }
    Ok(Page { balancers, more })
}

/// A page, and at least one Service more if there is another page.
async fn page(
    session: &Session,
    request: &List,
    namespace: &str,
) -> Result<Vec<Arc<Service>>, Failure> {
    let after = request.after.as_ref().map(cluster::key);
    let keep = |service: &Service| {
        service.owner().is_some_and(|owner| request.owner.matches(&owner))
            && session.reaches(&service.meta.namespace)
    };
    match session.cluster.services.cache(namespace).await {
        Ok(cache) => {
            Ok(cache.select(&Key::scope(namespace), after.as_ref(), request.page_size + 1, keep))
        }
        // The credentials may still have `list` without `watch`.
        Err(failure) if failure.is_forbidden() && failure.to_string().contains("cannot watch") => {
            let mut services: Vec<Arc<Service>> =
                session.cluster.api.list(&Source::new(Kind::SERVICE, namespace)).await?;
            services.retain(|service| keep(service) && Some(service.key()) > after);
            services.sort_by_cached_key(|service| service.key());
            Ok(services)
        }
        Err(failure) => Err(failure),
    }
}
