//! `infralb controller`: maps each InfraCluster to calls, and the replies to its endpoint and status.
//!
//! This file, `orphans` and `extras` have all of its I/O. `decide` picks what is due for an object,
//! `manage`, `existing` and `leave` decide each case, and `status` and `serving` say what it shows.

mod decide;
mod existing;
mod extras;
mod leave;
mod manage;
mod orphans;
mod serving;
mod status;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::Notify;

use self::decide::{Pass, State};
use crate::{
    capi::{ADAPTERS, Adapter, InfraCluster, Subject, is_paused},
    k8s::{Key, Observer, Record, Subscription},
    reconcile::{
        Action, Catalog, Changes, Clusters, Context, Error, Limiter, Memory, Next, Objects,
        Progress, Replies, Shell, Tally, Tasks, Worker, changes, retry_after, while_leading,
    },
    report::Report,
    telemetry::metrics::METRICS,
};

/// Enough to keep two API servers busy.
const PARALLEL_PASSES: usize = 32;

/// The objects of [`leave::skipped_finalizer`], until their Services are gone.
type Unfinalized = Arc<Mutex<HashMap<Key, Arc<InfraCluster>>>>;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Settings {
    /// With a KubevirtCluster, delete what CAPK's *-kccm templates have made for it, as CAPK does
    #[arg(long, env = "INFRALB_DELETE_EXTRA_RESOURCES", value_parser = clap::builder::BoolishValueParser::new())]
    delete_extra_resources: bool,
}

/// What the workers of one kind share.
struct Controller {
    adapter: &'static Adapter,
    context: Context,
    settings: Settings,
    clusters: Arc<Clusters>,
    objects: Objects<InfraCluster>,
    unfinalized: Unfinalized,
}

struct Dispatcher(Changes, Unfinalized);

impl Observer<InfraCluster> for Dispatcher {
    fn changed(&self, old: Option<&InfraCluster>, new: Option<&InfraCluster>) {
        self.0.changed(old, new);
    }

    fn deleted(&self, last: &Arc<InfraCluster>) {
        if leave::skipped_finalizer(last) {
            self.1.lock().insert(last.key(), last.clone());
        }
    }
}

pub async fn run(context: Context, settings: Settings) {
    let catalog = Catalog::new(&context);
    let clusters = Arc::new(Clusters::start(&catalog));
    let limiter = Limiter::new(PARALLEL_PASSES, Progress::default());
    let controllers = ADAPTERS.map(|adapter| {
        let (observer, changed) = changes();
        let unfinalized = Unfinalized::default();
        let store = catalog.store(&[adapter.kind], Dispatcher(observer, unfinalized.clone()));
        let objects =
            Objects { api: context.api.clone(), kind: adapter.kind, store, is_tenants: false };
        (
            Arc::new(Controller {
                adapter,
                context: context.clone(),
                settings,
                clusters: clusters.clone(),
                objects,
                unfinalized,
            }),
            changed,
        )
    });
    let counted = controllers.each_ref().map(|(controller, _)| controller.clone());
    let kinds = controllers.map(async |(controller, mut changed)| {
        let tasks = Tasks::new(limiter.clone(), context.resync);
        while let Some(key) = changed.recv().await {
            tasks.wake(key, |key, wakeup| ClusterWorker {
                controller: controller.clone(),
                key: key.clone(),
                wakeup: wakeup.clone(),
                cluster_changes: None,
                uid: None,
                shell: Shell::new(&context.client),
                state: State::default(),
                tallies: Vec::new(),
            });
        }
    });
    let stores =
        counted.each_ref().map(|controller| (controller.adapter, &controller.objects.store));
    tokio::join!(
        futures::future::join_all(kinds),
        while_leading(orphans::count(&context, &stores))
    );
}

struct ClusterWorker {
    controller: Arc<Controller>,
    key: Key,
    wakeup: Arc<Notify>,
    cluster_changes: Option<Subscription>,
    /// Of the object that `shell` and `state` remember.
    uid: Option<Box<str>>,
    shell: Shell,
    state: State,
    tallies: Vec<Tally>,
}

impl Worker for ClusterWorker {
    fn kind(&self) -> &'static str {
        self.controller.adapter.kind.name
    }

    async fn changed(&mut self) {
        self.shell.changed().await;
    }

    async fn reconcile(&mut self) -> Result<Next, Error> {
        let Controller { adapter, context, settings, clusters, objects, .. } =
            &*self.controller.clone();
        if let Some(next) = self.finish_unfinalized().await? {
            return Ok(next);
        }
        let Some(object) = objects.get(&self.key).await? else { return Ok(self.state.linger()) };
        if self.uid.as_deref() != Some(&object.meta.uid) {
            self.uid = Some(object.meta.uid.as_str().into());
            self.state = State::default();
            self.shell.memory = Memory::default();
            let recorded = Subject { adapter, object: &object }.recorded();
            self.shell.memory.unanswered =
                recorded.is_some_and(|recorded| !recorded.create_token.is_empty());
        }
        self.cluster_changes = clusters.subscribe(&object.meta, &self.wakeup);
        let cluster = clusters.owner_of(&object.meta).await?;
        if is_paused(&object.meta, cluster.as_deref()) {
            self.shell.rest();
            tracing::debug!(object = %self.key, version = %object.version(), "reconciled");
            return Ok(Next::OnChange);
        }
        let subject = Subject { adapter, object: &object };
        if settings.delete_extra_resources && !self.state.deleted_extras && extras::are_due(subject)
        {
            Box::pin(extras::delete(&context.api, subject)).await?;
            self.state.deleted_extras = true;
        }
        let reconciled = self.shell.reconcile(
            objects,
            object,
            &mut self.state,
            |object, replies, memory, state| {
                let subject = Subject { adapter, object };
                Pass {
                    subject,
                    cluster: cluster.as_deref(),
                    replies,
                    memory,
                    state,
                    outage_grace: context.outage_grace,
                }
                .decide()
            },
        );
        let next = reconciled.await?;
        let shown = std::mem::take(&mut self.state.shown);
        if !shown.is_empty() || next == Next::Forget {
            self.tallies = shown
                .into_iter()
                .map(|(condition, report)| tally(adapter, condition, report))
                .collect();
        }
        Ok(if next == Next::Forget { self.state.linger() } else { next })
    }
}

fn tally(adapter: &Adapter, condition: &str, report: Report) -> Tally {
    let labels = [
        ("kind", adapter.kind.name.into()),
        ("condition", condition.into()),
        ("status", report.status.to_string()),
        ("reason", report.event.reason),
    ];
    Tally::new(&METRICS.infra_clusters, &labels)
}

impl ClusterWorker {
    /// Deletes the Service of an object that is gone. `None` once there is no such Service.
    async fn finish_unfinalized(&mut self) -> Result<Option<Next>, Error> {
        let Controller { adapter, unfinalized, .. } = &*self.controller.clone();
        let Some(object) = unfinalized.lock().get(&self.key).cloned() else { return Ok(None) };
        let mut replies = Replies::default();
        while let Some(request) =
            leave::deletion(Subject { adapter, object: &object }, self.shell.memory.unanswered)
        {
            match replies.delete(request).map_err(|action| *action) {
                Ok(reply) => match retry_after(reply.retry_after) {
                    Some(delay) => return Ok(Some(Next::After(delay))),
                    None => break,
                },
                // There is no object left to show it on, and a successor must not wait for ever.
                Err(Action::Fail(error)) if !error.is_outage() => {
                    tracing::warn!(object = %self.key, %error, "the object is gone, and its Service may be left behind");
                    break;
                }
                Err(call) => self.shell.call(call, &mut replies).await?,
            }
        }
        unfinalized.lock().remove(&self.key);
        Ok(None)
    }
}
