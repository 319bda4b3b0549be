//! Resolves a call's Secret to an infra cluster, and keeps one client for each set of credentials.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use tokio::sync::OnceCell;

use super::{
    cluster::{ApiServer, Cluster},
    failure::Attempt,
};
use crate::{
    infra::{
        Policy,
        objects::observed::Object,
        ownership::management::{Claim, ClusterId},
    },
    k8s::{
        Api, Key, Kind, ResourceVersion, Secret, Secrets,
        kubeconfig::{Credentials, Fingerprint},
    },
    model::{Reason, Result, SecretRef, State, Target, name},
    telemetry::metrics::METRICS,
};

/// The values of the metric label `owner_kind`. Callers choose their kinds freely, so any other is reported
/// as `other` to bound the label's cardinality.
const OWNER_KINDS: [&str; 4] = ["KubevirtCluster", "VirtinkCluster", "TenantServices", OTHER_KIND];
const OTHER_KIND: &str = "other";

pub struct Settings {
    /// The namespaces whose Secrets every owner may use.
    pub shared_namespaces: Vec<String>,
    pub max_clusters: usize,
    pub max_calls_per_cluster: usize,
    /// How long a task waits for a load balancer's first address.
    pub idle_timeout: Duration,
    /// Whether a read starts the upkeep of EndpointSlices. A command that only reads must not.
    pub follows_reads: bool,
}

pub struct ClusterRegistry {
    pub settings: Settings,
    policy: RwLock<Arc<Policy>>,
    pub secrets: Secrets,
    /// The server's own cluster, which is also the management cluster.
    own: Arc<Cluster>,
    identity: OnceCell<Arc<ClusterId>>,
    by_secret: RwLock<HashMap<Key, CachedSecret>>,
    /// Secrets with the same credentials share a client and its watches.
    clusters: RwLock<HashMap<Fingerprint, Weak<Cluster>>>,
    /// By [`Api::endpoint_hash`].
    api_servers: Mutex<HashMap<String, Arc<ApiServer>>>,
    /// The load balancers that have an upkeep task.
    pub followed: Mutex<HashMap<Target, Following>>,
}

/// The result of loading a Secret at one `resourceVersion`.
struct CachedSecret {
    version: ResourceVersion,
    access: Result<Destination>,
    used: AtomicBool,
}

#[derive(PartialEq)]
pub enum Following {
    /// A call has requested upkeep since the task's last reconcile, so the task must not exit.
    Requested,
    Seen,
}

/// The infra cluster and default namespace from a kubeconfig Secret.
#[derive(Clone)]
pub struct Destination {
    pub cluster: Arc<Cluster>,
    pub default_namespace: Arc<str>,
}

impl ClusterRegistry {
    pub fn new(api: &Api, settings: Settings, policy: Policy) -> Arc<Self> {
        let own =
            Arc::new(Cluster::new(api.clone(), Arc::default(), settings.max_calls_per_cluster));
        Arc::new(Self {
            settings,
            policy: RwLock::new(Arc::new(policy)),
            secrets: Secrets::new(api),
            own,
            identity: OnceCell::new(),
            by_secret: RwLock::default(),
            clusters: RwLock::default(),
            api_servers: Mutex::default(),
            followed: Mutex::default(),
        })
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.read().clone()
    }

    /// Also wakes every stream, since its findings and allowed namespaces depend on the policy.
    pub fn set_policy(&self, policy: Policy) {
        *self.policy.write() = Arc::new(policy);
        for cluster in self.all() {
            cluster.signals.wake(&Key::default());
        }
    }

    /// `borrower` is the owner's namespace, unless `secret` is in it.
    pub async fn destination(
        &self,
        borrower: Option<&str>,
        secret: Option<&SecretRef>,
    ) -> Result<Destination> {
        let Some(secret) = secret else {
            return Ok(Destination {
                cluster: self.own.clone(),
                default_namespace: borrower.unwrap_or_default().into(),
            });
        };
        if let Some(borrower) = borrower
            && !self.settings.shared_namespaces.contains(&secret.namespace)
        {
            return Err(Reason::SecretNotAllowed.error(format!(
                "{secret} is not in the owner's namespace, {borrower}. Copy it there, or start the server with --shared-secret-namespace {}.",
                secret.namespace
            )));
        }
        self.access(secret).await
    }

    pub async fn identity(&self) -> Result<Arc<ClusterId>> {
        self.identity.get_or_try_init(|| Box::pin(self.identify())).await.cloned()
    }

    /// The management cluster's ID. Credentials that are confined to namespaces know only its CA.
    async fn identify(&self) -> Result<Arc<ClusterId>> {
        let api = &self.own.api;
        let uid = match api.get::<Object>(&Kind::NAMESPACE.one("", "kube-system")).await {
            Ok(namespace) => namespace.map(|namespace| name::short_hash(namespace.metadata.uid)),
            Err(failure) if failure.is_forbidden() => None,
            Err(failure) => {
                let object = &"Namespace kube-system";
                let cluster = "the management cluster";
                return Err(Attempt {
                    api,
                    cluster,
                    verbs: "`get`",
                    resource: "namespaces",
                    object,
                }
                .failed(&failure));
            }
        };
        Ok(Arc::new(ClusterId { uid, ca: api.authority_hash().into() }))
    }

    async fn access(&self, secret: &SecretRef) -> Result<Destination> {
        let key = Key::new(&secret.namespace, &secret.name);
        let cached = self.by_secret.read().get(&key).map(|entry| {
            entry.used.store(true, Relaxed);
            (entry.version, entry.access.clone())
        });
        match cached {
            Some((version, access)) if self.secrets.is_current(secret, version).await => access,
            _ => Box::pin(self.read_access(key, secret)).await,
        }
    }

    async fn read_access(&self, key: Key, name: &SecretRef) -> Result<Destination> {
        let attempt = Attempt {
            api: &self.own.api,
            cluster: "the management cluster",
            verbs: "`get`",
            resource: "secrets",
            object: name,
        };
        // The watch lets later calls use the cache. If it cannot start, each call reads the Secret again.
        let (read, _) = tokio::join!(self.secrets.read(name), self.secrets.watch(name));
        let Some(secret) = read.map_err(|failure| attempt.failed(&failure))? else {
            let is_terminating = self.secrets.goes_with_namespace(name).await;
            let attempt = Attempt { resource: "namespaces", ..attempt };
            return self.without_secret(
                &key,
                name,
                is_terminating.map_err(|failure| attempt.failed(&failure))?,
            );
        };
        let is_rotation = self.by_secret.read().get(&key).is_some_and(|entry| entry.access.is_ok());
        let max_clusters = if is_rotation { usize::MAX } else { self.settings.max_clusters };
        let access = self.connect(&secret, name, max_clusters).await;
        if access.as_ref().err().is_none_or(|error| error.reason != Reason::Overloaded) {
            let entry = CachedSecret {
                version: secret.metadata.resource_version,
                access: access.clone(),
                used: AtomicBool::new(true),
            };
            self.by_secret.write().insert(key, entry);
        }
        access
    }

    /// Deleting a namespace deletes its Secrets along with its Clusters, whose Services still need cleaning
    /// up. So cached credentials outlive their Secret, but only while its namespace is terminating.
    fn without_secret(
        &self,
        key: &Key,
        name: &SecretRef,
        is_terminating: bool,
    ) -> Result<Destination> {
        if !is_terminating {
            self.by_secret.write().remove(key);
            return Err(Reason::SecretNotFound.error(format!(
                "{name} does not exist in the management cluster. Create it, with the infra cluster's kubeconfig under the key `kubeconfig`."
            )));
        }
        match self.by_secret.read().get(key) {
            Some(last) => last.access.clone(),
            None => Err(Reason::SecretNotFound.error(format!(
                "{name} went with its namespace, and this server has no copy. Unless another replica has one, delete the Service on the infra cluster by hand, and then give up on it here."
            ))),
        }
    }

    async fn connect(
        &self,
        secret: &Secret,
        name: &SecretRef,
        max_clusters: usize,
    ) -> Result<Destination> {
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
        let access =
            |cluster| Destination { cluster, default_namespace: namespace.as_str().into() };
        if let Some(cluster) =
            self.clusters.read().get(&credentials.fingerprint).and_then(Weak::upgrade)
        {
            return Ok(access(cluster));
        }
        let api = credentials.client().await?.with_refresh(self.own.api.refresh());
        let mut clusters = self.clusters.write();
        clusters.retain(|_, cluster| cluster.strong_count() > 0);
        if let Some(cluster) = clusters.get(&credentials.fingerprint).and_then(Weak::upgrade) {
            return Ok(access(cluster));
        }
        if clusters.len() >= max_clusters {
            return Err(Reason::Overloaded.error(format!(
                "{name} cannot be used now: the server has clients for {} sets of credentials, which is its limit. Try again when one has gone idle, or raise --max-clusters.",
                clusters.len()
            )));
        }
        let api_server =
            self.api_servers.lock().entry(api.endpoint_hash().into()).or_default().clone();
        let cluster = Arc::new(Cluster::new(api, api_server, self.settings.max_calls_per_cluster));
        clusters.insert(credentials.fingerprint, Arc::downgrade(&cluster));
        Ok(access(cluster))
    }

    /// Drops the clients and watches that nothing has used since the last sweep.
    pub fn sweep(&self) {
        self.by_secret
            .write()
            .retain(|key, entry| entry.used.swap(false, Relaxed) || self.secrets.is_awaited(key));
        self.secrets.sweep();
        self.api_servers.lock().retain(|_, api_server| Arc::strong_count(api_server) > 1);
        for cluster in self.all() {
            cluster.sweep();
        }
    }

    /// Counts the cached Services into the gauges, before a scrape.
    pub fn measure(&self) {
        let clusters = self.all();
        let mut counts = HashMap::<(&str, State), i64>::new();
        // Two sets of credentials can see one Service.
        let mut counted = HashSet::new();
        for cluster in &clusters {
            let caches = cluster.services.all_live();
            for service in caches.iter().flat_map(|cache| cache.under(&Key::default())) {
                if let Some(owner) = service.owner()
                    && Claim::of(&service.meta)
                        .zip(self.identity.get())
                        .is_none_or(|(claim, here)| claim.is_at(here))
                    && counted.insert(service.meta.uid.clone())
                {
                    let kind = OWNER_KINDS.into_iter().find(|kind| *kind == owner.kind);
                    let state = cluster.describe_cached(&service).state;
                    *counts.entry((kind.unwrap_or(OTHER_KIND), state)).or_default() += 1;
                }
            }
        }
        for state in [State::Pending, State::Ready, State::Deleting] {
            let mut total = 0;
            for kind in OWNER_KINDS {
                let count = counts.get(&(kind, state)).copied().unwrap_or_default();
                let labels = [("owner_kind", kind), ("state", state.into())];
                METRICS.load_balancers_by_owner.get_or_create(&labels).set(count);
                total += count;
            }
            METRICS.load_balancers.get_or_create(&[("state", state.into())]).set(total);
        }
        METRICS.cached_clusters.set((clusters.len() - 1).try_into().unwrap_or(i64::MAX));
    }

    fn all(&self) -> Vec<Arc<Cluster>> {
        self.clusters.read().values().filter_map(Weak::upgrade).chain([self.own.clone()]).collect()
    }
}
