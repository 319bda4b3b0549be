//! Caches that restart by themselves, of kinds that may be installed later.

use std::sync::Arc;

use tokio::{
    sync::{
        Notify,
        mpsc::{UnboundedReceiver, unbounded_channel},
    },
    time::sleep,
};
use tokio_util::task::AbortOnDropHandle;

use super::Backoff;
use crate::k8s::{Api, Cache, Key, Kind, Record, Signals, Source, Stamp};

const CRD: Kind =
    Kind::new("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions");

/// Follows objects until it is dropped.
pub struct Store<T> {
    cache: Arc<Cache<T>>,
    _task: AbortOnDropHandle<()>,
}

impl<T> std::ops::Deref for Store<T> {
    type Target = Cache<T>;

    fn deref(&self) -> &Cache<T> {
        &self.cache
    }
}

impl<T: Record> Store<T> {
    /// `observer` gets the earlier and the new state of each object that changes.
    pub fn start(
        api: &Api,
        source: Source,
        observer: impl Fn(Option<&T>, Option<&T>) + Send + Sync + 'static,
    ) -> Self {
        Self::follow(api, vec![source], None, observer)
    }

    fn follow(
        api: &Api,
        versions: Vec<Source>,
        installed: Option<(Catalog, Key)>,
        observer: impl Fn(Option<&T>, Option<&T>) + Send + Sync + 'static,
    ) -> Self {
        let (api, cache) = (api.clone(), Arc::new(Cache::new()));
        let followed = cache.clone();
        let task = tokio::spawn(async move {
            let mut backoff = Backoff::default();
            let mut logged = String::new();
            loop {
                for source in &versions {
                    let failure = followed.follow(&api, source, &observer).await;
                    if followed.was_live() {
                        backoff = Backoff::default();
                        logged.clear();
                    }
                    if failure.is_unserved() && installed.is_some() {
                        continue;
                    }
                    if std::mem::replace(&mut logged, failure.to_string()) != logged {
                        tracing::warn!(server = api.server(), ?source, %failure, "cannot watch; trying again");
                    }
                    break;
                }
                match &installed {
                    Some((catalog, crd)) if catalog.lacks(crd).await => {
                        tracing::info!("waiting for the CRD {crd} to be installed");
                        catalog.gains(crd).await;
                        backoff = Backoff::default();
                    }
                    _ => sleep(backoff.next()).await,
                }
            }
        });
        Self { cache, _task: AbortOnDropHandle::new(task) }
    }
}

/// Knows which CRDs are installed, so that nothing polls for a missing one.
#[derive(Clone)]
pub struct Catalog {
    api: Api,
    crds: Arc<tokio::sync::OnceCell<Store<Stamp>>>,
    signals: Signals,
}

impl Catalog {
    pub fn new(api: &Api) -> Self {
        Self { api: api.clone(), crds: Arc::default(), signals: Signals::default() }
    }

    /// Follows the first of `versions` that is served.
    pub fn store<T: Record>(
        &self,
        versions: &[Kind],
        namespace: &str,
        observer: impl Fn(Option<&T>, Option<&T>) + Send + Sync + 'static,
    ) -> Store<T> {
        let sources = versions.iter().map(|kind| Source::new(*kind, namespace)).collect();
        let crd = versions.first().map(|kind| (self.clone(), Key::new("", &kind.qualified())));
        Store::follow(&self.api, sources, crd, observer)
    }

    /// False also where CRDs may not be watched; the store then retries instead.
    pub(super) async fn lacks(&self, crd: &Key) -> bool {
        let start = async || {
            let signals = self.signals.clone();
            Store::start(
                &self.api,
                Source::new(CRD, "").only_metadata(),
                move |_, new: Option<&Stamp>| {
                    new.inspect(|crd| signals.wake(&crd.key()));
                },
            )
        };
        let crds = self.crds.get_or_init(start).await;
        crds.started().await.is_ok() && crds.get(crd).is_none()
    }

    async fn gains(&self, crd: &Key) {
        let wakeup = Arc::new(Notify::new());
        let _subscription = self.signals.subscribe(crd.clone(), &wakeup);
        while self.lacks(crd).await {
            wakeup.notified().await;
        }
    }
}

/// An observer that sends the key of each object that another process changed.
pub fn changes<T: Record>()
-> (impl Fn(Option<&T>, Option<&T>) + Send + Sync + 'static, UnboundedReceiver<Key>) {
    let (sender, receiver) = unbounded_channel();
    let observer = move |old: Option<&T>, new: Option<&T>| {
        // A write of this process is in the store before the watch brings it.
        let own_write = old.zip(new).is_some_and(|(old, new)| old.version() == new.version());
        if let Some(object) = new.or(old).filter(|_| !own_write) {
            sender.send(object.key()).ok();
        }
    };
    (observer, receiver)
}
