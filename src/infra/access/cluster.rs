//! One infra cluster under one set of credentials: a client, and the watches that all its calls share.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock, Weak},
};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{OnceCell, OwnedMutexGuard, Semaphore};

use super::{contest::Contests, counts::Counts, failure::Attempt};
use crate::{
    infra::{
        diagnosis::describe::{self, Observations},
        gateway,
        objects::{
            observed::{
                CLUSTER_NAME, Event, Node, POD, Pod, SERVICE_NAME, Slice, VMI, Vmi, cluster_key,
            },
            service::Service,
        },
    },
    k8s::{Api, Failure, Key, Kind, Mode, Reach, Record, Scoped, Signals, Source},
    limiter::Limiter,
    model::{
        Address, InfraId, LoadBalancer, Place, Reason, Result, State, Version, name::short_hash,
    },
    telemetry::metrics::METRICS,
};

/// What all credentials for one API server share.
pub struct ApiServer {
    /// The hash of the UID of the Service `default/kubernetes`, where the credentials may list it.
    cluster_uid: OnceCell<Option<String>>,
    /// For the first read of each load balancer in a stream, which starts its caches. After a
    /// restart, a controller asks for all of them at once.
    pub first_reads: Limiter,
}

impl Default for ApiServer {
    fn default() -> Self {
        Self { cluster_uid: OnceCell::new(), first_reads: Limiter::for_tasks(32, Arc::default()) }
    }
}

/// How fresh a read must be.
#[derive(Clone, Copy)]
pub enum Read {
    /// From the cache, unless that is older than this `resourceVersion`.
    NotOlderThan(u64),
    /// From the API server.
    Fresh,
}

/// The result of looking up one Service by namespace and name.
pub struct Found {
    pub place: Place,
    pub service: Option<Arc<Service>>,
    /// A `resourceVersion` at which this result was current.
    pub as_of: u64,
}

pub struct Cluster {
    pub api: Api,
    pub api_server: Arc<ApiServer>,
    /// Keyed by Service.
    pub signals: Signals,
    /// Keyed by Service too, but woken by VMIs and EndpointSlices, which only some streams show.
    pub backend_signals: Signals,
    pub services: Scoped<Service>,
    pub events: Scoped<Event>,
    pub nodes: Scoped<Node>,
    pub vmis: Scoped<Vmi>,
    pub slices: Scoped<Slice>,
    /// The metadata of VMs' pods, watched only while a Service has no backend.
    pub pods: Scoped<Pod>,
    /// Keyed by [`cluster_key`].
    pub pod_signals: Signals,
    /// This cluster's share of the calls in flight.
    pub calls: Arc<Semaphore>,
    pub contests: Mutex<Contests>,
    pub counts: Mutex<Counts>,
    gateways: OnceLock<Box<gateway::Caches>>,
    writers: Mutex<HashMap<Key, Weak<tokio::sync::Mutex<()>>>>,
}

pub fn key(place: &Place) -> Key {
    Key::new(&place.namespace, &place.service)
}

impl Cluster {
    pub fn new(api: Api, api_server: Arc<ApiServer>, max_calls: usize) -> Self {
        let signals = Signals::default();
        let backends = Signals::default();
        let pod_signals = Signals::default();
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
                    old.is_none_or(|old| {
                        old.status != new.status || old.metadata.labels != new.metadata.labels
                    })
                    .then(Key::default)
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
                Reach::Widest,
                |namespace| Source::new(Kind::SLICE, namespace).labels(SERVICE_NAME),
                &backends,
                |_, slice| Some(slice.service()),
            ),
            pods: Scoped::new(
                &api,
                Reach::Namespace,
                |namespace| Source::new(POD, namespace).labels(CLUSTER_NAME).only_metadata(),
                &pod_signals,
                |_, pod: &Pod| cluster_key(&pod.metadata.labels),
            ),
            pod_signals,
            api,
            signals,
            backend_signals: backends,
            calls: Arc::new(Semaphore::new(max_calls)),
            contests: Mutex::default(),
            counts: Mutex::default(),
            gateways: OnceLock::new(),
            api_server,
            writers: Mutex::default(),
        }
    }

    pub fn gateways(&self) -> &gateway::Caches {
        self.gateways.get_or_init(|| Box::new(gateway::Caches::new(&self.api, &self.signals)))
    }

    /// `None` unless a load balancer here has used a gateway.
    pub fn gateways_in_use(&self) -> Option<&gateway::Caches> {
        self.gateways.get().map(Box::as_ref)
    }

    pub fn attempt<'a>(
        &'a self,
        verbs: &'static str,
        resource: &'static str,
        object: &'a (dyn std::fmt::Display + Sync),
    ) -> Attempt<'a> {
        Attempt { api: &self.api, cluster: "the infra cluster", verbs, resource, object }
    }

    pub async fn find(&self, place: Place, read: Read) -> Result<Found> {
        let mut as_of = 0;
        if let Read::NotOlderThan(oldest) = read {
            as_of = oldest;
            match self.services.cache(&place.namespace).await {
                Ok(cache) => {
                    let reached = cache.version();
                    let service = cache.get(&key(&place));
                    let version = service.as_ref().map_or(reached, |service| service.version()).0;
                    let is_whole = !cache.is_undecodable(&key(&place))
                        && !service.as_ref().is_some_and(|service| service.is_abridged);
                    if version >= oldest && is_whole {
                        return Ok(Found { place, service, as_of: version });
                    }
                }
                Err(failure) if failure.is_forbidden() => {}
                Err(failure) => {
                    return Err(self
                        .attempt("`list` and `watch`", "services", &place)
                        .failed(&failure));
                }
            }
        }
        let service = Box::pin(self.read_service(&place)).await?;
        // Report a version above the cached copy's, so that a later read does not accept a stale copy.
        let cached = self.services.live(&place.namespace).and_then(|cache| cache.get(&key(&place)));
        as_of = as_of.max(cached.map_or(0, |cached| cached.version().0 + 1));
        Ok(Found { place, service, as_of })
    }

    /// From the API server, for when a watch that lags could mislead.
    pub async fn read_service(&self, place: &Place) -> Result<Option<Arc<Service>>> {
        let service = self.api.get(&Kind::SERVICE.one(&place.namespace, &place.service)).await;
        Ok(service
            .map_err(|failure| self.attempt("`get`", "services", place).failed(&failure))?
            .map(|service| self.remember(service)))
    }

    /// Patches infralb's annotations; null removes one. Fails with a conflict if `service` is stale.
    pub async fn annotate(&self, service: &Service, annotations: Value) -> Result<Arc<Service>> {
        self.patch(service, json!({"metadata": {"annotations": annotations}}), Mode::Store).await
    }

    /// Fails with a conflict if `service` is stale. A dry run returns what the Service would be.
    pub async fn patch(&self, service: &Service, patch: Value, mode: Mode) -> Result<Arc<Service>> {
        let path = Kind::SERVICE.one(&service.meta.namespace, &service.meta.name);
        match self.api.patch(&path, &service.meta, patch, mode).await {
            Ok(written) if mode == Mode::Store => Ok(self.remember(written.object)),
            Ok(written) => Ok(Arc::new(written.object)),
            Err(failure) => {
                Err(self.attempt("`patch`", "services", &service.place()).failed(&failure))
            }
        }
    }

    /// Writes an API response through to the caches, so that the next read sees it.
    pub fn remember(&self, service: Service) -> Arc<Service> {
        let service = Arc::new(service);
        self.services.each(&service.meta.namespace, |cache| cache.wrote(&service));
        service
    }

    /// The Events and Nodes needed to diagnose `service`.
    pub async fn observations(
        &self,
        service: &Service,
        published: Option<&Address>,
        oldest: Version,
    ) -> Observations {
        let mut seen = Observations::default();
        if describe::needs_events(service) {
            let about =
                || format!("involvedObject.kind=Service,involvedObject.name={}", service.meta.name);
            let source = || Source::new(Kind::EVENT, &service.meta.namespace).fields(about());
            seen.events = self
                .under(&self.events, &service.meta.namespace, &service.key(), oldest.events, source)
                .await;
        }
        if describe::needs_nodes(service, published) {
            let source = || Source::new(Kind::NODE, "");
            seen.nodes = self.under(&self.nodes, "", &Key::default(), oldest.nodes, source).await;
        }
        seen
    }

    /// The EndpointSlices of `service`.
    pub async fn slices_of(
        &self,
        service: &Service,
        oldest: u64,
    ) -> Result<Vec<Arc<Slice>>, Failure> {
        self.under(&self.slices, &service.meta.namespace, &service.key(), oldest, || {
            slices_source(service)
        })
        .await
    }

    /// The objects under `prefix`: from the cache if it has come as far as `oldest`, else from `source`.
    async fn under<T: Record>(
        &self,
        caches: &Scoped<T>,
        namespace: &str,
        prefix: &Key,
        oldest: u64,
        source: impl FnOnce() -> Source,
    ) -> Result<Vec<Arc<T>>, Failure> {
        let cache = caches.cache(namespace).await?;
        if cache.version().0 >= oldest {
            return Ok(cache.under(prefix));
        }
        Box::pin(self.api.list(&source())).await
    }

    /// For metrics: it starts no watch and makes no request.
    pub fn describe_cached(&self, service: &Service) -> LoadBalancer {
        let mut seen = Observations::default();
        if describe::needs_nodes(service, None) {
            let nodes = self.nodes.live("").map(|cache| cache.under(&Key::default()));
            seen.nodes = nodes.ok_or(Failure::Unreachable(String::new()));
        }
        let mut balancer = describe::describe(service, &seen, None);
        let is_blocked = |caches| gateway::findings::has_cached_obstacle(caches, service);
        if balancer.state == State::Ready && self.gateways_in_use().is_some_and(is_blocked) {
            balancer.state = State::Pending;
        }
        balancer
    }

    /// This cluster's ID. Returns `known` while it matches the endpoint, so the caller has nothing new to
    /// store.
    pub async fn id(&self, known: Option<&InfraId>) -> Result<InfraId, Failure> {
        let endpoint = self.api.endpoint_hash();
        if let Some(known) = known.filter(|known| known.has(endpoint)) {
            return Ok(known.clone());
        }
        let cluster_uid = self
            .api_server
            .cluster_uid
            .get_or_try_init(|| Box::pin(self.read_cluster_uid()))
            .await?;
        Ok(InfraId(match cluster_uid {
            Some(cluster_uid) => [endpoint, cluster_uid].join(".").into(),
            None => endpoint.into(),
        }))
    }

    async fn read_cluster_uid(&self) -> Result<Option<String>, Failure> {
        let source = Source::new(Kind::SERVICE, "default").fields("metadata.name=kubernetes");
        match self.api.list::<Service>(&source).await {
            Err(failure) if failure.is_forbidden() => Ok(None),
            services => Ok(services?.first().map(|service| short_hash(&service.meta.uid))),
        }
    }

    /// Fails if the object `missing` was created on another infra cluster, whose ID is `made_on`.
    pub async fn require_same(
        &self,
        made_on: Option<&InfraId>,
        missing: &(dyn std::fmt::Display + Sync),
    ) -> Result<()> {
        let Some(made_on) = made_on else { return Ok(()) };
        let id = self.id(Some(made_on)).await;
        let id =
            id.map_err(|failure| self.attempt("`list`", "services", missing).failed(&failure))?;
        if id.is_same_cluster(made_on) {
            return Ok(());
        }
        Err(Reason::InfraChanged.error(format!(
            "{missing} was made on another infra cluster than the one at {}, which the credentials name now, so nothing was made or deleted. Put the earlier cluster's kubeconfig back. If that cluster is gone, or is this one under a new address, remove the stored placement.",
            self.api.server()
        )))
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
        self.pods.sweep();
        if let Some(gateways) = self.gateways_in_use() {
            gateways.sweep();
        }
    }
}

pub fn slices_source(service: &Service) -> Source {
    Source::new(Kind::SLICE, &service.meta.namespace)
        .labels(format!("{SERVICE_NAME}={}", service.meta.name))
}

fn time_address(old: Option<&Service>, new: &Service) {
    let arrived = old.is_some_and(|old| old.meta.uid == new.meta.uid && old.ingress.is_empty())
        && !new.ingress.is_empty();
    if arrived
        && new.owner().is_some()
        && let Some(created) = new.meta.creation_timestamp
    {
        METRICS
            .time_to_address
            .observe(Timestamp::now().duration_since(created).as_secs_f64().max(0.0));
    }
}
