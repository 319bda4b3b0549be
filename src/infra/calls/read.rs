//! Get and List.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;

use super::{
    inspect,
    locate::{Located, locate},
    upkeep,
};
use crate::{
    infra::{
        Session,
        access::cluster::{self, Read},
        diagnosis::describe,
        objects::{observed::CLUSTER_NAME, service::Service},
        ownership::{
            management::{self, Claim},
            placement::Placement,
        },
    },
    k8s::{Failure, Key, Kind, Record, Source, cluster_wide_or},
    model::{Get, List, LoadBalancer, Owner, OwnerFilter, Page, Reason, Result, Version},
};

pub async fn get(session: &Session, request: &Get) -> Result<LoadBalancer> {
    let in_use = request.endpoint_in_use.as_ref();
    let text = request.placement.as_deref();
    let sent = Placement::read(text.unwrap_or_default(), &request.target.owner, None)?;
    let (asked, placement) = if sent.existing == request.existing_service {
        (request.target.clone(), sent.clone())
    } else if sent.existing && sent.published.is_some() {
        // Clients still use the user's own Service, so that is the one to read.
        (sent.renamed(&request.target), sent.clone())
    } else {
        sent.require_same_mode(request.existing_service)?;
        (request.target.clone(), Placement::default())
    };
    let find = |read| locate(session, &asked, placement.clone(), in_use, read, |_| true);
    let mut located = find(Read::NotOlderThan(request.view.not_older_than.service)).await?;
    // Confirm an unexpected cache result with the API server. Without `allow_absent`, another replica may
    // just have created the Service. With it, a caller's first read must not show a just-deleted one.
    let needs_fresh_read = match (&located.found.service, request.allow_absent) {
        (None, allow_absent) => !allow_absent,
        (Some(_), allow_absent) => {
            allow_absent && request.view.not_older_than == Version::default()
        }
    };
    if needs_fresh_read {
        located = Box::pin(find(Read::Fresh)).await?;
    }
    let Located { target, found, placement } = &located;
    let place = &found.place;
    let service = match found.service.clone() {
        Some(service) => Some(upkeep::on_read(session, target, service).await),
        None => None,
    };
    let published = match in_use {
        Some(endpoint) => {
            session.match_endpoint(service.as_deref(), placement.published.as_ref(), endpoint).await
        }
        None => placement.published.clone(),
    };
    let mut balancer = if let Some(service) = &service {
        session.describe(service, published.as_ref(), request.view.not_older_than).await
    } else {
        session
            .cluster
            .require_same(placement.infra.as_ref(), place)
            .await
            .map_err(|error| error.at(place))?;
        if !request.allow_absent {
            let message = format!(
                "{place} does not exist on the infra cluster. Check the name, the namespace and the Secret, or ensure it first."
            );
            return Err(Reason::ServiceNotFound.error(message).at(place));
        }
        LoadBalancer { published, ..describe::absent(target, place, found.as_of) }
    };
    balancer.secret.clone_from(&target.secret);
    balancer.infra_id = Some(session.infra_id(None).await);
    if let Some(text) = text {
        let next = Box::pin(next_placement(session, request, &located, &mut balancer)).await;
        balancer.placement = if next == sent { text.into() } else { next.write() };
    }
    match &service {
        Some(service) if request.explain => {
            Box::pin(inspect::from_api_server(session, service, &mut balancer)).await;
            Box::pin(inspect::compare_with_vms(session, service, &mut balancer)).await;
        }
        Some(service) if request.view.backends => {
            inspect::from_caches(
                session,
                service,
                request.view.not_older_than.slices,
                &mut balancer,
            )
            .await;
        }
        _ => {}
    }
    Ok(balancer)
}

/// The caller's placement, updated from this read. It grants nothing new: only an Ensure publishes a
/// managed Service's address, or takes a Service over from another management cluster.
async fn next_placement(
    session: &Session,
    request: &Get,
    located: &Located,
    balancer: &mut LoadBalancer,
) -> Placement {
    let mut next = located.placement.clone();
    next.set_location(&located.target, &located.found.place);
    if request.existing_service || next.existing {
        if request.endpoint_in_use.is_none() && next.published.is_none() {
            balancer.published = balancer.endpoint().cloned();
        }
        next.existing = true;
        next.published.clone_from(&balancer.published);
        return next;
    }
    let here = &*session.management;
    let held = located.owned().and_then(|service| Claim::of(&service.meta));
    let is_ours = management::check(held.as_ref(), here, next.claim.as_ref()).is_ok();
    if next.claim.is_none() {
        next.claim =
            Some(management::take(held.as_ref().filter(|_| is_ours), here, None, Timestamp::now()));
    }
    if let Some(service) = located.owned().filter(|_| is_ours) {
        balancer.managed_elsewhere = false;
        next.infra = Some(session.infra_id(next.infra.as_ref()).await);
        if next.has_run() {
            next.remember(service);
        }
    }
    next
}

/// The Services of `owner` in one infra namespace.
pub async fn of_owner(
    session: &Session,
    owner: &Owner,
    namespace: &str,
) -> Result<Vec<Arc<Service>>> {
    let Owner { kind, namespace: owners, name } = owner.clone();
    let request = List {
        owner: OwnerFilter { kind: Some(kind), namespace: Some(owners), name: Some(name) },
        namespace: None,
        secret: None,
        backends: false,
        unowned: false,
        page_size: usize::MAX,
        after: None,
    };
    page(session, &request, namespace).await.map_err(|failure| {
        session.cluster.attempt("`list`", "services", &"Listing Services").failed(&failure)
    })
}

pub async fn list(session: &Session, request: &List) -> Result<Page> {
    if let Some(namespace) = &request.namespace {
        session.may_reach(namespace)?;
    }
    let services = match &request.namespace {
        Some(namespace) => page(session, request, namespace).await,
        None => {
            cluster_wide_or(&session.default_namespace, |scope| page(session, request, scope)).await
        }
    };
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
            inspect::compare_with_vms(session, &service, &mut balancer).await;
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
        Ok(cache) => Ok(cache.select(
            &Key::scope(namespace),
            after.as_ref(),
            request.page_size.saturating_add(1),
            keep,
        )),
        // The credentials may still have `list` without `watch`.
        Err(failure) if failure.is_watch_forbidden() => {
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
