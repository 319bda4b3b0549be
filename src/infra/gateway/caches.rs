//! The watches on routes and Gateways, which all load balancers of an infra cluster share.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;

use super::{
    objects::{GATEWAY, Gateway, LISTENER_SET, ListenerSet, ROUTE_VERSIONS, Route, SERVICE},
    routes::{HostClaim, Routes, Served, is_canonical},
};
use crate::{
    k8s::{Api, Cache, Failure, Key, Kind, Reach, Record, Scoped, Signals, Source},
    model::{GatewayRef, Place, RouteKind, Version},
};

pub struct Caches {
    api: Api,
    /// By version, as in [`ROUTE_VERSIONS`]. Of each kind, only the first that is served runs.
    routes: [Scoped<Route>; 4],
    gateways: Scoped<Gateway>,
    sets: Scoped<ListenerSet>,
    /// The Leases that each Service has already acquired: by their names, its UID at the time.
    pub leases: Mutex<HashMap<Place, BTreeMap<String, String>>>,
}

/// `Ok(None)` where there is no such Gateway.
pub type SeenGateway = Result<Option<Arc<Gateway>>, Failure>;

/// `None` where it is missing or cannot be read.
pub fn seen(gateway: &SeenGateway) -> Option<&Gateway> {
    gateway.as_ref().ok()?.as_deref()
}

impl Caches {
    /// Starts no watch yet.
    pub fn new(api: &Api, signals: &Signals) -> Self {
        let sources: [fn(&str) -> Source; 4] = [
            |namespace| Source::new(ROUTE_VERSIONS[0], namespace),
            |namespace| Source::new(ROUTE_VERSIONS[1], namespace),
            |namespace| Source::new(ROUTE_VERSIONS[2], namespace),
            |namespace| Source::new(ROUTE_VERSIONS[3], namespace),
        ];
        Self {
            api: api.clone(),
            leases: Mutex::default(),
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
            sets: Scoped::new(
                api,
                Reach::Namespace,
                |namespace| Source::new(LISTENER_SET, namespace),
                signals,
                |old: Option<&ListenerSet>, new| {
                    old.is_none_or(|old| old.spec != new.spec || old.status != new.status)
                        .then(Key::default)
                },
            ),
        }
    }

    pub fn sweep(&self) {
        self.routes.iter().for_each(Scoped::sweep);
        self.gateways.sweep();
        self.sets.sweep();
    }

    pub async fn gateway(&self, gateway: &GatewayRef, oldest: Version) -> SeenGateway {
        let GatewayRef { namespace, name } = gateway;
        let cache = match self.gateways.cache(namespace).await {
            Err(failure) if failure.is_unserved() => return Ok(None),
            cache => cache?,
        };
        let found = if cache.version().0 >= oldest.gateway {
            cache.get(&Key::new(namespace, name))
        } else {
            self.api.get(&GATEWAY.one(namespace, name)).await?
        };
        match found {
            Some(found) if found.allows_sets() => self.with_sets(found).await.map(Some),
            found => Ok(found),
        }
    }

    async fn with_sets(&self, gateway: Arc<Gateway>) -> Result<Arc<Gateway>, Failure> {
        match self.sets.widest(&gateway.metadata.namespace).await {
            Ok(cache) => {
                let sets =
                    cache.select(&Key::default(), None, usize::MAX, |set| gateway.has_set(set));
                Ok(Arc::new(Gateway { sets, ..Gateway::clone(&gateway) }))
            }
            Err(failure) if failure.is_forbidden() || failure.is_unserved() => Ok(gateway),
            Err(failure) => Err(failure),
        }
    }

    /// Fails as unserved, with the kind, where the infra cluster lacks one that `claim` needs.
    pub async fn routes(
        &self,
        claim: &HostClaim,
        mut oldest: Version,
    ) -> Result<Routes, (RouteKind, Failure)> {
        let namespace = &claim.place.namespace;
        let mut routes = Routes::default();
        for kind in claim.binding.kinds() {
            let failed = |failure| (kind, failure);
            let (version, cache) = match self.live(kind, namespace) {
                Some(live) => live,
                None => self.start(kind, namespace).await.map_err(failed)?,
            };
            let mut as_of = cache.version().0;
            let (mut own, others) = select(&cache, claim);
            let newest = own.iter().map(|route| route.version().0).max().unwrap_or_default();
            if as_of.max(newest) < *oldest.routes(kind) {
                own = self.list_in(version, claim).await.map_err(failed)?;
                as_of = *oldest.routes(kind);
            }
            routes.served.insert(kind, Served { version, as_of });
            routes.own.extend(own);
            routes.others.extend(others);
        }
        Ok(routes)
    }

    /// The load balancer's own routes. Starts no watch and makes no request.
    pub fn cached_routes(&self, claim: &HostClaim) -> Option<Vec<Arc<Route>>> {
        let mut own = Vec::new();
        for kind in claim.binding.kinds() {
            let (_, cache) = self.live(kind, &claim.place.namespace)?;
            let scope = Key::scope(&claim.place.namespace);
            own.extend(cache.select(&scope, None, usize::MAX, |route| claim.owns(route)));
        }
        Some(own)
    }

    /// Like [`Self::cached_routes`], for a deleted Service of which only the place and owner are known.
    pub fn cached_of(&self, place: &Place, owner: &str) -> Vec<Arc<Route>> {
        let scope = Key::scope(&place.namespace);
        let is_own = |route: &Route| route.is_marked(&place.service, owner);
        let caches =
            [RouteKind::Http, RouteKind::Tls].map(|kind| self.live(kind, &place.namespace));
        let caches = caches.into_iter().flatten();
        caches.flat_map(|(_, cache)| cache.select(&scope, None, usize::MAX, is_own)).collect()
    }

    /// The load balancer's own routes of one kind, from the API server. None where that is not served.
    pub async fn list_own(
        &self,
        kind: RouteKind,
        claim: &HostClaim,
    ) -> Result<Vec<Arc<Route>>, Failure> {
        for (version, _) in self.versions(kind) {
            match self.list_in(version, claim).await {
                Err(failure) if failure.is_unserved() => {}
                listed => return listed,
            }
        }
        Ok(Vec::new())
    }

    async fn list_in(&self, version: Kind, claim: &HostClaim) -> Result<Vec<Arc<Route>>, Failure> {
        let Place { namespace, service } = &claim.place;
        let source = Source::new(version, namespace).labels(format!("{SERVICE}={service}"));
        let mut routes: Vec<Arc<Route>> = self.api.list(&source).await?;
        // Also get the routes by name, since one that was replaced by hand may lack the label.
        for wanted in claim.wanted.iter().filter(|wanted| wanted.kind.plural() == version.plural) {
            if wanted.find(&routes).is_none() {
                routes.extend(self.api.get(&version.one(namespace, &wanted.name)).await?);
            }
        }
        routes.retain(|route| claim.owns(route));
        Ok(routes)
    }

    /// Writes an API response through to the caches, so that the next read sees it.
    pub fn remember(&self, route: &Arc<Route>) {
        for (_, caches) in self.versions(route.kind) {
            caches.each(&route.metadata.namespace, |cache| cache.wrote(route));
        }
    }

    pub fn forget(&self, route: &Route) {
        for (_, caches) in self.versions(route.kind) {
            caches.each(&route.metadata.namespace, |cache| cache.deleted(route));
        }
    }

    fn versions(&self, kind: RouteKind) -> impl Iterator<Item = (Kind, &Scoped<Route>)> {
        let versions = ROUTE_VERSIONS.into_iter().zip(&self.routes);
        versions.filter(move |(version, _)| version.plural == kind.plural())
    }

    fn live(&self, kind: RouteKind, namespace: &str) -> Option<(Kind, Arc<Cache<Route>>)> {
        self.versions(kind).find_map(|(version, caches)| Some((version, caches.live(namespace)?)))
    }

    /// Watches the whole cluster if it may, since a route in any namespace can hold a name.
    async fn start(
        &self,
        kind: RouteKind,
        namespace: &str,
    ) -> Result<(Kind, Arc<Cache<Route>>), Failure> {
        let mut unserved = Failure::Foreign(404);
        for (version, caches) in self.versions(kind) {
            match caches.widest(namespace).await {
                Err(failure) if failure.is_unserved() => unserved = failure,
                cache => return Ok((version, cache?)),
            }
        }
        Err(unserved)
    }
}

/// The load balancer's own routes, and the others that concern it.
fn select(cache: &Cache<Route>, claim: &HostClaim) -> (Vec<Arc<Route>>, Vec<Arc<Route>>) {
    let related = cache.select(&Key::default(), None, usize::MAX, |route| claim.concerns(route));
    related.into_iter().partition(|route| claim.owns(route))
}

/// A route in infralb's own form wakes only its Service. Any other can affect any hostname, so it wakes
/// all.
#[expect(clippy::unnecessary_wraps, reason = "a cache asks for this signature")]
fn woken_by(old: Option<&Route>, new: &Route) -> Option<Key> {
    match (new.service(), old) {
        (Some(service), _) if is_canonical(new) && old.is_none_or(is_canonical) => {
            Some(Key::new(&new.metadata.namespace, service))
        }
        _ => Some(Key::default()),
    }
}
