//! The task of one object: it picks what is due, and writes what comes of it.

mod leave;
mod manage;

use std::sync::Arc;

use serde_json::Value;
use tokio::sync::Notify;

use super::{
    Shared,
    intent::{Identity, Intent, owner},
    object::{FINALIZER, InfraCluster, MANAGED_BY},
    options::{DRY_RUN, HAND_BACK, switch},
    placement::Placement,
    status,
};
use crate::{
    k8s::{Key, Mode, Subscription},
    reconcile::{
        Cause, Follow, Interruption, Next, Reporter, Status, Subject, Turns, Worker,
        clusters::Standing, emit,
    },
};

type Result<T> = std::result::Result<T, Interruption>;

/// Whether this pass has seen the object's Service.
#[derive(Clone, Copy, PartialEq)]
enum Seen {
    No,
    Yes,
    /// Another pass follows, so the Event need not delay other clusters' readiness.
    JustPublished,
}

pub struct ClusterWorker {
    shared: Arc<Shared>,
    key: Key,
    wakeup: Arc<Notify>,
    cluster_changes: Option<Subscription>,
    follow: Follow,
    reporter: Reporter,
    first_pass: bool,
}

impl Worker for ClusterWorker {
    fn kind(&self) -> &'static str {
        self.shared.adapter.kind.name
    }

    fn turns(&self) -> &Arc<Turns> {
        &self.shared.turns
    }

    async fn news(&mut self) {
        self.follow.news().await;
    }

    async fn pass(&mut self) -> Result<Next> {
        let shared = self.shared.clone();
        // A stale copy could undo a hand-back or miss a pause.
        shared.objects.started().await?;
        if let Some(next) = self.delete_what_is_owed().await? {
            return Ok(next);
        }
        let Some(object) = shared.objects.get(&self.key) else { return Ok(Next::Forget) };
        let meta = &object.meta;
        let dry_run = meta.annotation(MANAGED_BY).is_none() && switch(meta, DRY_RUN) != Ok(false);
        let holds = meta.has_finalizer(FINALIZER)
            || (object.is_managed() && meta.has_finalizer(shared.adapter.upstream_finalizer));
        if !(if meta.is_deleting() { holds } else { object.is_managed() || dry_run }) {
            return Ok(Next::Forget);
        }
        if std::mem::take(&mut self.first_pass) && meta.has_finalizer(FINALIZER) {
            shared.context.client.doubt(&owner(shared.adapter, &object));
        }
        self.cluster_changes = shared.clusters.subscribe(meta, &self.wakeup);
        let result = match shared.clusters.standing(meta).await? {
            Standing::Active(_) if meta.is_deleting() => self.finalize(&object).await,
            Standing::Active(Some(cluster)) => self.act(&object, &cluster.control_plane_kind).await,
            Standing::Active(None) | Standing::Paused => {
                self.follow.stop();
                Ok(Next::OnChange)
            }
        };
        let Err(Interruption::Call(error)) = result else { return result };
        let next = self.report(&Cause::of_error(&error), Seen::No).await?;
        Ok(if error.needs_an_edit() { next } else { Next::Retry })
    }
}

impl ClusterWorker {
    pub fn new(shared: Arc<Shared>, key: Key, wakeup: Arc<Notify>) -> Self {
        Self {
            shared,
            key,
            wakeup,
            cluster_changes: None,
            follow: Follow::default(),
            reporter: Reporter::default(),
            first_pass: true,
        }
    }

    async fn act(&mut self, object: &InfraCluster, control_plane_kind: &str) -> Result<Next> {
        let Some(identity) = Identity::new(self.shared.adapter, object) else {
            return Ok(Next::OnChange);
        };
        let intent = match Intent::new(identity, control_plane_kind) {
            Ok(intent) => intent,
            Err(problems) => {
                return self
                    .refuse(
                        "InvalidOption",
                        &format!("Nothing was changed, because of {problems}. Correct that."),
                    )
                    .await;
            }
        };
        if !object.is_managed() {
            self.dry_run(&intent).await
        } else if switch(&object.meta, HAND_BACK) == Ok(true) {
            self.hand_back(&intent).await
        } else if let Some(name) = &intent.options.existing_service {
            self.observe(&intent, name).await
        } else {
            self.manage(&intent).await
        }
    }

    async fn refuse(&mut self, reason: &str, message: &str) -> Result<Next> {
        self.report(&Cause::new(Status::False, reason, message), Seen::No).await
    }

    /// Shows `cause` on the newest object.
    async fn report(&mut self, cause: &Cause, seen: Seen) -> Result<Next> {
        let Some(object) = self.shared.objects.get(&self.key) else { return Ok(Next::Forget) };
        let adapter = self.shared.adapter;
        // `clusterctl move` drops the status, but the placement remembers.
        let published = Placement::of(&object.meta).is_ok_and(|placement| {
            placement.is_some_and(|placement| placement.published.is_some())
        });
        let ready =
            object.status.ready || (object.endpoint().is_some() && (seen != Seen::No || published));
        let delay = self.reporter.delay(
            cause,
            ready && !object.meta.is_deleting(),
            self.shared.context.outage_grace,
        );
        if let Some(delay) = delay.filter(|_| ready == object.status.ready) {
            return Ok(Next::After(delay));
        }
        // In a dry run the status is still upstream's.
        let ours = object.is_managed() || object.meta.has_finalizer(FINALIZER);
        if let Some(patch) = status::status(adapter, &object, cause, ready).filter(|_| ours) {
            self.write(&object, "/status", patch).await?;
        }
        if seen == Seen::JustPublished {
            self.reporter.owe();
        } else if self.reporter.is_news(cause, ours && status::is_shown(adapter, &object, cause)) {
            self.event(&object, cause.is_warning(), &cause.reason, &cause.message).await;
        }
        Ok(Next::OnChange)
    }

    async fn event(&self, object: &InfraCluster, warning: bool, reason: &str, message: &str) {
        emit(
            &self.shared.context.api,
            Subject(self.shared.adapter.kind, &object.meta),
            warning,
            reason,
            message,
        )
        .await;
    }

    /// Fails if anyone has written the object since `object`.
    async fn write(
        &self,
        object: &InfraCluster,
        subresource: &str,
        patch: Value,
    ) -> Result<Arc<InfraCluster>> {
        let path =
            self.shared.adapter.kind.one(&object.meta.namespace, &object.meta.name) + subresource;
        let written =
            self.shared.context.api.patch(&path, &object.meta, patch, Mode::Store).await?.object;
        self.shared.objects.wrote(&written);
        Ok(written)
    }
}
