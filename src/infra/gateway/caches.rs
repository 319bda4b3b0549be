//! The watches on routes and Gateways, which all load balancers of an infra cluster share.

use std::sync::Arc;

use super::{
    objects::{GATEWAY, Gateway, ROUTE_VERSIONS, Route, SERVICE},
    routes::HostClaim,
};
use crate::{
    k8s::{Api, Cache, Failure, Key, Kind, Reach, Record, Scoped, Signals, Source},
    model::{GatewayRef, Place, Version},
};

pub struct Caches {
    api: Api,
    /// By version, as in [`ROUTE_VERSIONS`]. Only the first that is served runs.
    routes: [Scoped<Route>; 3],
    gateways: Scoped<Gateway>,
}

/// The routes that bear on one load balancer.
pub(super) struct Routes {
    /// The version that is served.
    pub kind: Kind,
    pub own: Vec<Arc<Route>>,
    /// Others' routes that have its host, or the name of one of its routes.
    pub others: Vec<Arc<Route>>,
    /// A `resourceVersion` at which a missing route was missing.
    pub as_of: u64,
}

/// `Ok(None)` where there is no such Gateway.
pub(super) type SeenGateway = Result<Option<Arc<Gateway>>, Failure>;

impl Caches {
    /// Starts no watch yet.
    pub fn new(api: &Api, signals: &Signals) -> Self {
        let sources: [fn(&str) -> Source; 3] = [
            |namespace| Source::new(ROUTE_VERSIONS[0], namespace),
            |namespace| Source::new(ROUTE_VERSIONS[1], namespace),
            |namespace| Source::new(ROUTE_VERSIONS[2], namespace),
        ];
        Self {
            api: api.clone(),
            routes: sources
                .map(|source| Scoped::new(api, Reach::Namespace, source, signals, woken_by)),
            gateways: Scoped::new(
                api,
                Reach::Namespace,
                |namespace| Source::new(GATEWAY, namespace),
                signals,
                |old: Option<&Gateway>, new| {
                    old.is_none_or(|old| old.spec != new.spec || old.status != new.status)
                        .then(Key::default)
                },
            ),
        }
    }

    pub fn sweep(&self) {
        self.routes.iter().for_each(Scoped::sweep);
        self.gateways.sweep();
    }

    pub(super) async fn gateway(&self, gateway: &GatewayRef, oldest: Version) -> SeenGateway {
        let GatewayRef { namespace, name } = gateway;
        let cache = match self.gateways.cache(namespace).await {
            Err(failure) if failure.is_unserved() => return Ok(None),
            cache => cache?,
        };
        if cache.version().0 >= oldest.gateway {
            return Ok(cache.get(&Key::new(namespace, name)));
        }
        self.api.get(&GATEWAY.one(namespace, name)).await
    }

    /// Fails as unserved where the infra cluster has no `TLSRoute`.
    pub(super) async fn routes(
        &self,
        claim: &HostClaim,
        oldest: Version,
    ) -> Result<Routes, Failure> {
        let namespace = &claim.place.namespace;
        let (kind, cache) = match self.live(namespace) {
            Some(live) => live,
            None => self.start(namespace).await?,
        };
        let mut routes = select(kind, &cache, claim);
        let newest = routes.own.iter().map(|route| route.version().0).max().unwrap_or_default();
        if routes.as_of.max(newest) < oldest.routes {
            routes.own = self.list_own(kind, claim).await?;
            routes.as_of = oldest.routes;
        }
        Ok(routes)
    }

    /// Starts no watch and makes no request.
    pub(super) fn cached_routes(&self, claim: &HostClaim) -> Option<Routes> {
        self.live(&claim.place.namespace).map(|(kind, cache)| select(kind, &cache, claim))
    }

    /// The same for a Service that is gone, of which only the place and the owner are known.
    pub(super) fn cached_of(&self, place: &Place, owner: &str) -> Option<(Kind, Vec<Arc<Route>>)> {
        let (kind, cache) = self.live(&place.namespace)?;
        let is_own = |route: &Route| route.is_marked(&place.service, owner);
        Some((kind, cache.select(&Key::scope(&place.namespace), None, usize::MAX, is_own)))
    }

    pub(super) async fn list_own(
        &self,
        kind: Kind,
        claim: &HostClaim,
    ) -> Result<Vec<Arc<Route>>, Failure> {
        let place = &claim.place;
        let source =
            Source::new(kind, &place.namespace).labels(format!("{SERVICE}={}", place.service));
        let mut routes: Vec<Arc<Route>> = self.api.list(&source).await?;
        routes.retain(|route| claim.owns(route));
        Ok(routes)
    }

    /// Lets the next read see what a request returned.
    pub(super) fn remember(&self, route: &Arc<Route>) {
        for caches in &self.routes {
            caches.each(&route.metadata.namespace, |cache| cache.wrote(route));
        }
    }

    pub(super) fn forget(&self, route: &Route) {
        for caches in &self.routes {
            caches.each(&route.metadata.namespace, |cache| cache.deleted(route));
        }
    }

    fn live(&self, namespace: &str) -> Option<(Kind, Arc<Cache<Route>>)> {
        let mut versions = ROUTE_VERSIONS.into_iter().zip(&self.routes);
        versions.find_map(|(kind, caches)| Some((kind, caches.live(namespace)?)))
    }

    /// Watches the whole cluster if it may, since a route in any namespace can hold a name.
    async fn start(&self, namespace: &str) -> Result<(Kind, Arc<Cache<Route>>), Failure> {
        let mut unserved = Failure::Foreign(404);
        for (kind, caches) in ROUTE_VERSIONS.into_iter().zip(&self.routes) {
            let mut cache = caches.cache("").await;
            if cache.as_ref().is_err_and(Failure::is_forbidden) {
                cache = caches.cache(namespace).await;
            }
            match cache {
                Err(failure) if failure.is_unserved() => unserved = failure,
                cache => return Ok((kind, cache?)),
            }
        }
        Err(unserved)
    }
}

fn select(kind: Kind, cache: &Cache<Route>, claim: &HostClaim) -> Routes {
    let as_of = cache.version().0;
    let related = cache.select(&Key::default(), None, usize::MAX, |route| claim.concerns(route));
    let (own, others) = related.into_iter().partition(|route| claim.owns(route));
    Routes { kind, own, others, as_of }
}

/// A route of infralb's concerns its Service. Any other can take or free anyone's name.
fn woken_by(old: Option<&Route>, new: &Route) -> Option<Key> {
    match new.service() {
        Some(service) => Some(Key::new(&new.metadata.namespace, service)),
        None => {
            old.is_none_or(|old| old.spec != new.spec || old.service().is_some()).then(Key::default)
        }
    }
}
