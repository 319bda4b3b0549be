//! Get and List.

use std::sync::Arc;

use super::inspect;
use crate::{
    infra::{
        Session,
        cluster::{self, Read},
        describe,
        observed::CLUSTER_NAME,
        service::Service,
    },
    k8s::{Failure, Key, Kind, Record, Source},
    model::{Get, List, LoadBalancer, Page, Reason, Result, Version},
};

pub async fn get(session: &Session, request: &Get) -> Result<LoadBalancer> {
    let target = &request.target;
    let mut found = session
        .locate(target, Read::NotOlderThan(request.view.not_older_than.service), |_| true)
        .await?;
    // Another replica may have made it a moment ago. With `allow_absent` a missing Service is the
    // usual case, and a caller's first look must rather not show one that was just deleted.
    let is_surprise = match (&found.service, request.allow_absent) {
        (None, allow_absent) => !allow_absent,
        (Some(_), allow_absent) => {
            allow_absent && request.view.not_older_than == Version::default()
        }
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
    let mut balancer = session.describe(service, published, request.view.not_older_than).await;
    balancer.secret.clone_from(&target.secret);
    balancer.infra_id = Some(session.infra_id(request.infra_id.as_ref()).await);
    if request.explain {
        Box::pin(inspect::afresh(session, service, &mut balancer)).await;
    } else if request.view.backends {
        inspect::from_caches(session, service, request.view.not_older_than.slices, &mut balancer)
            .await;
    }
    Ok(balancer)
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
        let mut balancer = session.describe(&service, None, Version::default()).await;
        balancer.secret.clone_from(&request.secret);
        let labels =
            service.meta.labels.iter().filter(|(key, _)| key.starts_with("cluster.x-k8s.io/"));
        balancer.cluster_labels = labels.map(|(key, value)| (key.clone(), value.clone())).collect();
        if request.backends {
            inspect::from_caches(session, &service, 0, &mut balancer).await;
        }
        balancers.push(balancer);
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
        let is_asked_for = match service.owner() {
            Some(owner) => request.owner.matches(&owner),
            None => request.unowned && service.meta.label(CLUSTER_NAME).is_some(),
        };
        is_asked_for && session.reaches(&service.meta.namespace)
    };
    match session.cluster.services.cache(namespace).await {
        Ok(cache) => {
            Ok(cache.select(&Key::scope(namespace), after.as_ref(), request.page_size + 1, keep))
        }
        // The credentials may still have `list` without `watch`.
        Err(failure) if failure.is_forbidden() && failure.to_string().contains("cannot watch") => {
            let mut services: Vec<Arc<Service>> = session
                .cluster
                .api
                .list_decodable(&Source::new(Kind::SERVICE, namespace), |_| false)
                .await?;
            services.retain(|service| keep(service) && Some(service.key()) > after);
            services.sort_by_cached_key(|service| service.key());
            Ok(services)
        }
        Err(failure) => Err(failure),
    }
}
