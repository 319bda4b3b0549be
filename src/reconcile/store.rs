//! Caches that restart by themselves, of kinds that may be installed later.

use std::{pin::pin, sync::Arc};

use futures::future::{Either, select};
use tokio::{
    sync::{
        Notify, OnceCell,
        mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    },
    time::sleep,
};
use tokio_util::task::AbortOnDropHandle;

use super::{Context, health::Blocker};
use crate::{
    backoff::Backoff,
    k8s::{Api, Cache, Key, Kind, Observer, Record, Signals, Source, Stamp},
};

const CRD: Kind =
    Kind::new("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions");

/// Lists and watches objects until it is dropped.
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
    pub fn start(
        api: &Api,
        source: Source,
        observer: impl Observer<T> + Send + Sync + 'static,
    ) -> Self {
        Self::follow(api, vec![source], None, observer)
    }

    /// `crd` is set for a kind of the management cluster that the controller cannot work without.
    fn follow(
        api: &Api,
        versions: Vec<Source>,
        crd: Option<(Catalog, Kind)>,
        observer: impl Observer<T> + Send + Sync + 'static,
    ) -> Self {
        let api = api.clone();
        let cache = Arc::new(Cache::new());
        let followed = cache.clone();
        let task = tokio::spawn(async move {
            let mut backoff = Backoff::default();
            let mut logged = String::new();
            let mut blocker = None;
            loop {
                for source in &versions {
                    let failure = match select(
                        pin!(followed.follow(&api, source, &observer)),
                        pin!(followed.live()),
                    )
                    .await
                    {
                        Either::Left((failure, _)) => failure,
                        Either::Right(((), following)) => {
                            blocker.take();
                            logged.clear();
                            backoff = Backoff::default();
                            following.await
                        }
                    };
                    if failure.is_unserved() && crd.is_some() {
                        blocker.take();
                        continue;
                    }
                    if std::mem::replace(&mut logged, failure.to_string()) != logged {
                        tracing::warn!(server = api.server(), ?source, %failure, "cannot watch; trying again");
                    }
                    if let Some((_, kind)) = &crd {
                        blocker.replace(Blocker::new(format!(
                            "cannot list and watch {}: {failure}",
                            kind.plural
                        )));
                    }
                    break;
                }
                match &crd {
                    Some((catalog, kind)) if catalog.lacks(*kind).await => {
                        blocker.take();
                        tracing::info!("waiting for the CRD {} to be installed", kind.qualified());
                        catalog.wait_for_crd(*kind).await;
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
    context: Context,
    /// `None` where CRDs may not be watched.
    crds: Arc<OnceCell<Option<Store<Stamp>>>>,
    signals: Signals,
}

impl Catalog {
    pub fn new(context: &Context) -> Self {
        Self { context: context.clone(), crds: Arc::default(), signals: Signals::default() }
    }

    /// Follows the first of `versions` that is served.
    pub fn store<T: Record>(
        &self,
        versions: &[Kind],
        observer: impl Observer<T> + Send + Sync + 'static,
    ) -> Store<T> {
        let namespace = self.context.namespace.as_deref().unwrap_or_default();
        let sources = versions.iter().map(|kind| Source::new(*kind, namespace)).collect();
        let crd = versions.first().map(|kind| (self.clone(), *kind));
        Store::follow(&self.context.api, sources, crd, observer)
    }

    /// False also where CRDs may not be watched; the store then retries instead.
    pub async fn lacks(&self, kind: Kind) -> bool {
        let start = async || {
            let source = Source::new(CRD, "").only_metadata();
            let one = source.clone().fields(format!("metadata.name={}", kind.qualified()));
            if self
                .context
                .api
                .list::<Stamp>(&one)
                .await
                .is_err_and(|failure| failure.is_forbidden())
            {
                return None;
            }
            let signals = self.signals.clone();
            let wake = move |_: Option<&Stamp>, new: Option<&Stamp>| {
                if let Some(crd) = new {
                    signals.wake(&crd.key());
                }
            };
            Some(Store::start(&self.context.api, source, wake))
        };
        let Some(crds) = self.crds.get_or_init(start).await else { return false };
        crds.started().await.is_ok() && crds.get(&Key::new("", &kind.qualified())).is_none()
    }

    async fn wait_for_crd(&self, kind: Kind) {
        let wakeup = Arc::new(Notify::new());
        let _subscription = self.signals.subscribe(Key::new("", &kind.qualified()), &wakeup);
        while self.lacks(kind).await {
            wakeup.notified().await;
        }
    }
}

/// An observer that sends the key of each object that another process changed.
pub struct Changes(UnboundedSender<Key>);

pub fn changes() -> (Changes, UnboundedReceiver<Key>) {
    let (sender, receiver) = unbounded_channel();
    (Changes(sender), receiver)
}

impl<T: Record> Observer<T> for Changes {
    fn changed(&self, old: Option<&T>, new: Option<&T>) {
        // A write of this process is in the store before the watch brings it.
        if old.map(T::version) != new.map(T::version)
            && let Some(object) = new.or(old)
        {
            self.0.send(object.key()).ok();
        }
    }
}
