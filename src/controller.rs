//! `infralb controller`: maps each InfraCluster to calls, and the replies to its endpoint and status.
//!
//! `decide` picks the action for an object. `manage`, `existing` and `leave` each carry out one
//! case from top to bottom: they build a request, call, and patch, through a `pass`. The pure
//! `patches`, `status` and `serving` say what is written.

mod decide;
mod existing;
mod extras;
mod leave;
mod manage;
mod memory;
mod orphans;
mod pass;
mod patches;
mod serving;
mod status;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use self::{
    decide::Due,
    memory::Memory,
    pass::{Outcome, Pass},
};
use crate::{
    api::{client::Client, retry_after},
    capi::{ADAPTERS, Adapter, InfraCluster, Subject, is_paused},
    k8s::{Key, Observer, Record, Subscription},
    reconcile::{
        Caller, Catalog, Changes, Clusters, Context, Error, Handle, Next, Objects, Queues, Tally,
        Tasks, Worker, Writer, changes, while_leading,
    },
    report::{Report, ReportReason},
    telemetry::metrics::METRICS,
};

/// The name of the Lease.
pub const NAME: &str = "infralb-controller";

/// Enough to keep two API servers busy.
const PARALLEL_PASSES: usize = 32;

/// Objects that were deleted despite the finalizer ([`decide::skipped_finalizer`]), kept until
/// their Services are deleted.
type Unfinalized = Arc<Mutex<HashMap<Key, Arc<InfraCluster>>>>;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Settings {
    /// With a KubevirtCluster, delete what CAPK's *-kccm templates have made for it, as CAPK does
    #[arg(long, env = "INFRALB_DELETE_EXTRA_RESOURCES", value_name = "BOOL", action = clap::ArgAction::Set, num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true", value_parser = clap::builder::BoolishValueParser::new())]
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
    used: Arc<orphans::Used>,
}

struct Dispatcher(Changes, Unfinalized);

impl Observer<InfraCluster> for Dispatcher {
    fn changed(&self, old: Option<&InfraCluster>, new: Option<&InfraCluster>) {
        self.0.changed(old, new);
    }

    fn deleted(&self, last: &Arc<InfraCluster>) {
        if decide::skipped_finalizer(last) {
            self.1.lock().insert(last.key(), last.clone());
        }
    }
}

pub async fn run(context: Context, settings: Settings) {
    let catalog = Catalog::new(&context);
    let clusters = Arc::new(Clusters::start(&catalog));
    let queues = Queues::new(PARALLEL_PASSES);
    let used = Arc::<orphans::Used>::default();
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
                used: used.clone(),
            }),
            changed,
        )
    });
    let counted = controllers.each_ref().map(|(controller, _)| controller.clone());
    let kinds = controllers.map(async |(controller, mut changed)| {
        let tasks = Tasks::new(queues.clone(), context.resync);
        while let Some(key) = changed.recv().await {
            tasks.wake(key, |key, wakeup| ClusterWorker {
                controller: controller.clone(),
                key: key.clone(),
                wakeup: wakeup.clone(),
                cluster_changes: None,
                uid: None,
                caller: Caller::new(&context.client),
                writer: Writer::default(),
                memory: Memory::default(),
                tallies: Box::default(),
            });
        }
    });
    let stores =
        counted.each_ref().map(|controller| (controller.adapter, &controller.objects.store));
    tokio::join!(
        futures::future::join_all(kinds),
        while_leading(orphans::count(&context, &stores, &used))
    );
}

struct ClusterWorker {
    controller: Arc<Controller>,
    key: Key,
    wakeup: Arc<Notify>,
    cluster_changes: Option<Subscription>,
    /// The UID of the object that `memory` is about.
    uid: Option<Box<str>>,
    memory: Memory,
    caller: Caller,
    writer: Writer,
    tallies: Box<[Tally]>,
}

impl Worker for ClusterWorker {
    fn kind(&self) -> &'static str {
        self.controller.adapter.kind.name
    }

    async fn changed(&mut self) {
        self.caller.changed().await;
    }

    async fn reconcile(&mut self) -> Result<Next, Error> {
        let Controller { adapter, context, settings, clusters, objects, used, .. } =
            &*self.controller.clone();
        if let Some(next) = self.finish_unfinalized().await? {
            return Ok(next);
        }
        let Some(object) = objects.get(&self.key).await? else { return Ok(self.stop_tracking()) };
        if self.uid.as_deref() != Some(&object.meta.uid) {
            self.uid = Some(object.meta.uid.as_str().into());
            self.memory = Memory::default();
        }
        self.cluster_changes = clusters.subscribe(&object.meta, &self.wakeup);
        let cluster = clusters.owner_of(&object.meta).await?;
        let is_paused = is_paused(&object.meta, cluster.as_deref());
        let pause = status::pause(Subject { adapter, object: &object }, is_paused);
        let mut handle = Handle { objects, object, writer: &mut self.writer };
        handle.patch_status(pause).await?;
        let object = handle.object;
        if is_paused {
            self.caller.forget();
            self.writer = Writer::default();
            tracing::debug!(object = %self.key, version = %object.version(), "reconciled");
            return Ok(Next::OnChange);
        }
        let subject = Subject { adapter, object: &object };
        if settings.delete_extra_resources
            && !self.memory.deleted_extras
            && extras::are_due(subject)
        {
            Box::pin(extras::delete(&context.api, subject)).await?;
            self.memory.deleted_extras = true;
        }
        let due = decide::due(subject, cluster.as_deref(), &self.memory);
        let pass = Pass {
            adapter,
            handle: Handle { objects, object: object.clone(), writer: &mut self.writer },
            cluster: cluster.as_deref(),
            caller: &mut self.caller,
            memory: &mut self.memory,
            outage_grace: context.outage_grace,
            now: Instant::now(),
        };
        let next = execute(pass, due, &context.client).await?;
        if let Some(target) = self.caller.followed() {
            used.add(&object.meta.namespace, object.secret(), &target.namespace);
        }
        let shown = std::mem::take(&mut self.memory.shown);
        if !shown.is_empty() {
            self.tallies = shown
                .into_iter()
                .map(|(condition, report)| tally(adapter, condition, &report))
                .collect();
        }
        Ok(if next == Next::Forget { self.stop_tracking() } else { next })
    }
}

async fn execute(mut pass: Pass<'_>, due: Due<'_>, client: &Client) -> Result<Next, Error> {
    let outcome = match due {
        Due::Nothing(next) => Ok(Outcome::Wait(next)),
        Due::Refuse(message) => Ok(Outcome::refuse(ReportReason::InvalidOption, &message)),
        Due::Manage(intent) => manage::manage(&mut pass, &intent).await,
        Due::DryRun(intent) => Box::pin(manage::dry_run(&mut pass, &intent)).await,
        Due::Follow => Box::pin(existing::follow(&mut pass)).await,
        Due::HandBack => Box::pin(leave::hand_back(&mut pass)).await,
        Due::AbandonTenant => Box::pin(leave::abandon_tenant(&mut pass, client)).await,
        Due::Finalize => Box::pin(leave::finalize(&mut pass)).await,
    };
    let outcome = match outcome {
        Err(Error::Call(error)) => {
            Outcome::show(decide::explain(&error)).then(Next::OnChange.after_error(&error))
        }
        outcome => outcome?,
    };
    pass.finish(outcome).await
}

fn tally(adapter: &Adapter, condition: &str, report: &Report) -> Tally {
    let labels = [
        ("kind", adapter.kind.name.into()),
        ("condition", condition.into()),
        ("status", report.status.to_string()),
        ("reason", report.event.reason.to_string()),
    ];
    Tally::new(&METRICS.infra_clusters, &labels)
}

impl ClusterWorker {
    /// Stops tracking an object that infralb does not manage. After a hand-back the task stays for
    /// a while, to notice if `managed-by` is reapplied.
    fn stop_tracking(&mut self) -> Next {
        self.caller.forget();
        self.tallies = Box::default();
        self.memory.reapply_window_left(Instant::now()).map_or(Next::Forget, Next::After)
    }

    /// Deletes the Service of an object that is gone. `None` once there is no such Service.
    async fn finish_unfinalized(&mut self) -> Result<Option<Next>, Error> {
        let Controller { adapter, unfinalized, .. } = &*self.controller.clone();
        let Some(object) = unfinalized.lock().get(&self.key).cloned() else { return Ok(None) };
        if let Some(request) = decide::deletion(Subject { adapter, object: &object }) {
            match self.caller.delete(request).await.map(|reply| retry_after(reply.retry_after)) {
                Ok(Some(delay)) => return Ok(Some(Next::After(delay))),
                Ok(None) => {}
                Err(error) if error.is_outage() => return Err(error.into()),
                // Gives up: no object is left to show the error, and a new one of this name must
                // not be blocked.
                Err(error) => {
                    tracing::warn!(object = %self.key, %error, "the object is gone, and its Service may be left behind");
                }
            }
        }
        unfinalized.lock().remove(&self.key);
        Ok(None)
    }
}
