//! One infra cluster under one set of credentials: a client, and the watches that all its calls share.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, Semaphore};

use super::{
    describe::{self, Surroundings},
    failure::Attempt,
    observed::{Event, Node, SERVICE_NAME, Slice, VMI, Vmi},
    service::Service,
};
use crate::{
    k8s::{Api, Failure, Key, Kind, Reach, Record, Scoped, Signals, Source},
    model::{Address, LoadBalancer, Place, Result},
    telemetry::metrics::METRICS,
};

pub struct Cluster {
    pub api: Api,
    /// Keyed by Service.
    pub signals: Signals,
    /// Keyed by Service too, but woken by VMIs and EndpointSlices, which streams do not show.
    pub backend_signals: Signals,
    pub services: Scoped<Service>,
    pub events: Scoped<Event>,
    pub nodes: Scoped<Node>,
    pub vmis: Scoped<Vmi>,
    pub slices: Scoped<Slice>,
    /// This cluster's share of the calls in flight.
    pub calls: Arc<Semaphore>,
    /// The Services whose EndpointSlices a task is keeping.
    pub kept: Mutex<HashSet<Key>>,
    writers: Mutex<HashMap<Key, Weak<tokio::sync::Mutex<()>>>>,
}

pub fn key(place: &Place) -> Key {
    Key::new(&place.namespace, &place.service)
}

impl Cluster {
    pub fn new(api: Api, max_calls: usize) -> Self {
        let (signals, backends) = (Signals::default(), Signals::default());
        Self {
            services: Scoped::new(
                &api,
                Reach::Widest,
                |namespace| Source::new(Kind::SERVICE, namespace),
                &signals,
                |old, new| {
                    time_address(old, new);
                    Some(new.key())
                },
            ),
            events: Scoped::new(
                &api,
                Reach::Widest,
                |namespace| {
                    Source::new(Kind::EVENT, namespace).fields("involvedObject.kind=Service")
                },
                &signals,
                |_, event| Some(event.service()),
            ),
            nodes: Scoped::new(
                &api,
                Reach::Widest,
                |_| Source::new(Kind::NODE, ""),
                &signals,
                |old: Option<&Node>, new| {
                    old.is_none_or(|old| old.status != new.status).then(Key::default)
                },
            ),
            vmis: Scoped::new(
                &api,
                Reach::Namespace,
                |namespace| Source::new(VMI, namespace),
                &backends,
                |_, vmi: &Vmi| Some(Key::scope(&vmi.metadata.namespace)),
            ),
            slices: Scoped::new(
                &api,
                Reach::Namespace,
                |namespace| Source::new(Kind::SLICE, namespace).labels(SERVICE_NAME),
                &backends,
                |_, slice| Some(slice.service()),
            ),
            api,
            signals,
            backend_signals: backends,
            calls: Arc::new(Semaphore::new(max_calls)),
            kept: Mutex::default(),
            writers: Mutex::default(),
        }
    }

    pub fn attempt<'a>(
        &'a self,
        verbs: &'static str,
        resource: &'static str,
        object: &'a (dyn std::fmt::Display + Sync),
    ) -> Attempt<'a> {
        Attempt { api: &self.api, cluster: "the infra cluster", verbs, resource, object }
    }

    /// From the watch where the credentials allow one, else from the API server.
    pub async fn service(&self, place: &Place) -> Result<Option<Arc<Service>>> {
        match self.services.cache(&place.namespace).await {
            Ok(cache) => Ok(cache.get(&key(place))),
            Err(failure) if failure.is_forbidden() => self.read_service(place).await,
            Err(failure) => {
                Err(self.attempt("`list` and `watch`", "services", place).failed(&failure))
            }
        }
    }

    /// From the API server, for when a watch that lags could mislead.
    pub async fn read_service(&self, place: &Place) -> Result<Option<Arc<Service>>> {
        let service = self.api.get(&Kind::SERVICE.one(&place.namespace, &place.service)).await;
        Ok(service
            .map_err(|failure| self.attempt("`get`", "services", place).failed(&failure))?
            .map(|service| self.remember(service)))
    }

    /// Lets the next read see what a request returned.
    pub fn remember(&self, service: Service) -> Arc<Service> {
        let service = Arc::new(service);
        self.services.each(&service.meta.namespace, |cache| cache.wrote(&service));
        service
    }

    pub async fn describe(&self, service: &Service, published: Option<&Address>) -> LoadBalancer {
        let stored = published.is_none().then(|| service.published()).flatten();
        let published = published.or(stored.as_ref());
        let mut seen = Surroundings { events: Ok(Vec::new()), nodes: Ok(Vec::new()) };
        if describe::needs_events(service) {
            seen.events = self
                .events
                .cache(&service.meta.namespace)
                .await
                .map(|cache| cache.under(&service.key()));
        }
        if describe::needs_nodes(service, published) {
            seen.nodes = self.nodes.cache("").await.map(|cache| cache.under(&Key::default()));
        }
        describe::describe(service, &seen, published)
    }

    /// As [`Self::describe`], for metrics: it starts no watch.
    pub fn describe_cached(&self, service: &Service) -> LoadBalancer {
        let nodes = self
            .nodes
            .live("")
            .filter(|_| describe::needs_nodes(service, None))
            .map(|cache| cache.under(&Key::default()));
        let seen = Surroundings {
            events: Ok(Vec::new()),
            nodes: nodes.ok_or(Failure::Unreachable(String::new())),
        };
        describe::describe(service, &seen, None)
    }

    /// Orders this replica's writes to one Service, so that a Delete never overtakes an Ensure.
    pub async fn lock(&self, place: &Place) -> OwnedMutexGuard<()> {
        let lock = {
            let mut writers = self.writers.lock();
            writers.retain(|_, lock| lock.strong_count() > 0);
            let slot = writers.entry(key(place)).or_default();
            let lock = slot.upgrade().unwrap_or_default();
            *slot = Arc::downgrade(&lock);
            lock
        };
        lock.lock_owned().await
    }

    pub fn sweep(&self) {
        self.services.sweep();
        self.events.sweep();
        self.nodes.sweep();
        self.vmis.sweep();
        self.slices.sweep();
    }
}

fn time_address(old: Option<&Service>, new: &Service) {
    let arrived = old.is_some_and(|old| old.meta.uid == new.meta.uid && old.ingress.is_empty())
        && !new.ingress.is_empty();
    if let Some(created) = new.meta.creation_timestamp.filter(|_| arrived && new.owner().is_some())
    {
        METRICS
            .time_to_address
            .observe(Timestamp::now().duration_since(created).as_secs_f64().max(0.0));
    }
}
