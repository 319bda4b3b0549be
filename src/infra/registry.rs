//! Finds the infra cluster that a call means, and what the caller may reach there.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::RwLock;
use tokio::sync::OwnedSemaphorePermit;

use super::{Policy, cluster::Cluster, failure::Attempt};
use crate::{
    k8s::{
        Api, Key, ResourceVersion, Secret, Secrets,
        kubeconfig::{Credentials, Fingerprint},
    },
    model::{Place, Reason, Result, SecretRef, State, Target, name, text},
    telemetry::metrics::METRICS,
};

pub struct Settings {
    pub policy: Policy,
    /// The namespaces whose Secrets every owner may use.
    pub shared_namespaces: Vec<String>,
    pub max_clusters: usize,
    pub max_calls_per_cluster: usize,
}

pub struct ClusterRegistry {
    pub(super) settings: Settings,
    pub(super) secrets: Secrets,
    /// The server's own cluster, which is also the management cluster.
    own: Arc<Cluster>,
    known: RwLock<HashMap<Key, Known>>,
    /// Secrets with the same credentials share a client and its watches.
    clusters: RwLock<HashMap<Fingerprint, Weak<Cluster>>>,
}

/// What a Secret gave when it was last read.
struct Known {
    version: ResourceVersion,
    route: Result<Route>,
    used: AtomicBool,
}

#[derive(Clone)]
struct Route {
    cluster: Arc<Cluster>,
    default_namespace: Arc<str>,
}

/// One caller's access to one infra cluster.
#[derive(Clone)]
pub struct Session {
    pub(super) registry: Arc<ClusterRegistry>,
    pub(super) cluster: Arc<Cluster>,
    pub(super) default_namespace: Arc<str>,
    /// The owner's namespace, if the credentials are not that namespace's own.
    pub(super) borrower: Option<Arc<str>>,
}

impl ClusterRegistry {
    pub fn new(api: &Api, settings: Settings) -> Arc<Self> {
        let own = Arc::new(Cluster::new(api.clone(), settings.max_calls_per_cluster));
        Arc::new(Self {
            settings,
            secrets: Secrets::new(api),
            own,
            known: RwLock::default(),
            clusters: RwLock::default(),
        })
    }

    /// `owner_namespace` is the owner's namespace; `None` stands for a caller that may list in all of them.
    pub async fn open(
        self: &Arc<Self>,
        owner_namespace: Option<&str>,
        secret: Option<&SecretRef>,
    ) -> Result<Session> {
        let borrower = owner_namespace.filter(|owner_namespace| {
            secret.is_none_or(|secret| secret.namespace != *owner_namespace)
        });
        let Route { cluster, default_namespace } = match secret {
            None => Route {
                cluster: self.own.clone(),
                default_namespace: owner_namespace.unwrap_or_default().into(),
            },
            Some(secret) => {
                if let Some(owner_namespace) = borrower
                    .filter(|_| !self.settings.shared_namespaces.contains(&secret.namespace))
                {
                    return Err(Reason::SecretNotAllowed.error(format!(
                        "{secret} is not in the owner's namespace, {owner_namespace}. Copy it there, or start the server with --shared-secret-namespace {}.",
                        secret.namespace
                    )));
                }
                self.route(secret).await?
            }
        };
        Ok(Session {
            registry: self.clone(),
            cluster,
            default_namespace,
            borrower: borrower.map(Into::into),
        })
    }

    async fn route(&self, secret: &SecretRef) -> Result<Route> {
        let key = Key::new(&secret.namespace, &secret.name);
        let cached = self.known.read().get(&key).map(|known| {
            known.used.store(true, Relaxed);
            (known.version, known.route.clone())
        });
        match cached {
            Some((version, route)) if self.secrets.is_current(secret, version).await => route,
            _ => Box::pin(self.read_route(key, secret)).await,
        }
    }

    async fn read_route(&self, key: Key, name: &SecretRef) -> Result<Route> {
        let attempt = Attempt {
            api: &self.own.api,
            cluster: "the management cluster",
            verbs: "`get`",
            resource: "secrets",
            object: name,
        };
        // The watch spares later calls this read. Without one, each of them reads again.
        let (read, _) = tokio::join!(self.secrets.read(name), self.secrets.watch(name));
        let Some(secret) = read.map_err(|failure| attempt.failed(&failure))? else {
            self.known.write().remove(&key);
            return Err(Reason::SecretNotFound.error(format!(
                "{name} does not exist in the management cluster. Create it, with the infra cluster's kubeconfig under the key `kubeconfig`."
            )));
        };
        // A rotation never counts against the limit.
        let replaces = self.known.read().get(&key).is_some_and(|known| known.route.is_ok());
        let route = self.connect(&secret, name, replaces).await;
        if route.as_ref().err().is_none_or(|error| error.reason != Reason::Overloaded) {
            let known = Known {
                version: secret.metadata.resource_version,
                route: route.clone(),
                used: AtomicBool::new(true),
            };
            self.known.write().insert(key, known);
        }
        route
    }

    async fn connect(&self, secret: &Secret, name: &SecretRef, replaces: bool) -> Result<Route> {
        let credentials = Credentials::read(secret, "kubeconfig")?;
        let named = secret.get("namespace").map(|bytes| {
            String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}').trim().to_owned()
        });
        let namespace = named
            .filter(|named| !named.is_empty())
            .or(credentials.namespace.clone())
            .unwrap_or_else(|| "default".into());
        if !(name::DNS_LABEL.holds)(&namespace) {
            return Err(Reason::KubeconfigInvalid.error(format!(
                "the default namespace in {name} is not a namespace's name. Make its key `namespace`, or its context's namespace, {}.",
                name::DNS_LABEL.expected
            )));
        }
        let route = |cluster| Route { cluster, default_namespace: namespace.as_str().into() };
        if let Some(cluster) =
            self.clusters.read().get(&credentials.fingerprint).and_then(Weak::upgrade)
        {
            return Ok(route(cluster));
        }
        let api = credentials.client().await?;
        let mut clusters = self.clusters.write();
        clusters.retain(|_, cluster| cluster.strong_count() > 0);
        if let Some(cluster) = clusters.get(&credentials.fingerprint).and_then(Weak::upgrade) {
            return Ok(route(cluster));
        }
        if clusters.len() >= self.settings.max_clusters && !replaces {
            return Err(Reason::Overloaded.error(format!(
                "{name} cannot be used now: the server has clients for {} sets of credentials, which is its limit. Try again when one has gone idle, or raise --max-clusters.",
                clusters.len()
            )));
        }
        let cluster = Arc::new(Cluster::new(api, self.settings.max_calls_per_cluster));
        clusters.insert(credentials.fingerprint, Arc::downgrade(&cluster));
        Ok(route(cluster))
    }

    /// Drops the clients and watches that nothing has used since the last sweep.
    pub fn sweep(&self) {
        self.known
            .write()
            .retain(|key, known| known.used.swap(false, Relaxed) || self.secrets.is_awaited(key));
        self.secrets.sweep();
        self.all().iter().for_each(|cluster| cluster.sweep());
    }

    /// Sets the gauges that are counted rather than kept.
    pub fn measure(&self) {
        let clusters = self.all();
        let mut counts = [State::Pending, State::Ready, State::Deleting].map(|state| (state, 0));
        // Two sets of credentials can see one Service.
        let mut counted = HashSet::new();
        for cluster in &clusters {
            for service in
                cluster.services.all_live().iter().flat_map(|cache| cache.under(&Key::default()))
            {
                if service.owner().is_some() && counted.insert(service.meta.uid.clone()) {
                    let state = cluster.describe_cached(&service).state;
                    counts
                        .iter_mut()
                        .filter(|(counts, _)| *counts == state)
                        .for_each(|(_, count)| *count += 1);
                }
            }
        }
        for (state, count) in counts {
            METRICS.load_balancers.get_or_create(&[("state", state.into())]).set(count);
        }
        METRICS.clusters.set((clusters.len() - 1).try_into().unwrap_or(i64::MAX));
    }

    fn all(&self) -> Vec<Arc<Cluster>> {
        self.clusters.read().values().filter_map(Weak::upgrade).chain([self.own.clone()]).collect()
    }
}

impl Session {
    /// Whether others' load balancers may be within reach of these credentials.
    pub fn is_borrowed(&self) -> bool {
        self.borrower.is_some()
    }

    /// Takes one of the cluster's places for calls in flight, so that a slow one cannot fill the server.
    pub fn admit(&self) -> Result<OwnedSemaphorePermit> {
        self.cluster.calls.clone().try_acquire_owned().map_err(|_| {
            Reason::Overloaded.error(format!(
                "{} calls are already waiting on the infra cluster at {}, which is its share of --max-calls. Try again shortly.",
                self.registry.settings.max_calls_per_cluster,
                self.cluster.api.server()
            ))
        })
    }

    pub(super) fn place(&self, target: &Target) -> Result<Place> {
        let namespace = target.namespace.as_deref().unwrap_or(&self.default_namespace);
        self.may_reach(namespace)?;
        Ok(Place { namespace: namespace.to_owned(), service: name::service_name(&target.name) })
    }

    pub(super) fn reaches(&self, namespace: &str) -> bool {
        self.borrower.as_ref().is_none_or(|owner_namespace| {
            namespace == &*self.default_namespace
                || self.registry.settings.policy.lends(namespace, owner_namespace)
        })
    }

    pub(super) fn may_reach(&self, namespace: &str) -> Result<()> {
        if self.reaches(namespace) {
            return Ok(());
        }
        Err(Reason::PolicyDenied.error(format!(
            "the infra namespace {} is out of reach: borrowed credentials reach only {}. Use that one, use a Secret in the owner's namespace, or add it to borrowedNamespaces in the server's policy.",
            text::quote(namespace),
            text::quote(&self.default_namespace)
        )))
    }
}
