//! Reads and writes the objects that a controller reconciles.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{Error, Next, Store, health::Blocker};
use crate::{
    k8s::{Api, Kind, Meta, Mode, Record},
    report::{Event, ReportReason},
};

/// The objects of one kind in one cluster.
pub struct Objects<T> {
    pub api: Api,
    pub kind: Kind,
    pub store: Store<T>,
    /// Whether they are in a tenant cluster, where failed writes do not make the controller unready.
    pub is_tenants: bool,
}

impl<T: Record + AsRef<Meta>> Objects<T> {
    /// Fails while the store is not live: a stale copy could undo a hand-back or miss a pause.
    pub async fn get(&self, key: &crate::k8s::Key) -> Result<Option<Arc<T>>, Error> {
        self.store.started().await.map_err(|failure| Error::Read(self.kind.plural, failure))?;
        Ok(self.store.get(key))
    }
}

/// A lost Event is logged, and stops nothing.
pub async fn record_event(api: &Api, kind: Kind, meta: &Meta, event: &Event) {
    let Event { is_warning, reason, message } = event;
    let now = format!("{:.0}", Timestamp::now());
    let about = json!({"apiVersion": kind.api_version, "kind": kind.name, "namespace": meta.namespace, "name": meta.name, "uid": meta.uid});
    let manifest = json!({
        "metadata": {"generateName": format!("{}-", meta.name)},
        "involvedObject": about,
        "type": if *is_warning { "Warning" } else { "Normal" },
        "reason": reason,
        "message": message,
        "source": {"component": "infralb"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    });
    tracing::info!(kind = kind.name, object = %meta.key(), reason = **reason, detail = **message, "reporting");
    // Kubernetes keeps the Events of cluster-scoped objects in `default`.
    let namespace = if meta.namespace.is_empty() { "default" } else { &meta.namespace };
    if let Err(failure) =
        api.create::<IgnoredAny>(&Kind::EVENT.all(namespace), &manifest, Mode::Store).await
    {
        tracing::warn!(kind = kind.name, object = %meta.key(), %failure, "cannot record an Event");
    }
}

/// The last writes of a pass, and when to requeue.
#[derive(Debug, Default)]
pub struct StatusUpdate {
    /// A merge patch of the status.
    pub patch: Option<Value>,
    pub events: Vec<Event>,
    pub next: Next,
}

impl StatusUpdate {
    /// Writes nothing, and requeues after `delay`.
    pub fn after(delay: Duration) -> Self {
        Self { next: Next::After(delay), ..Self::default() }
    }

    /// See [`Next::within`].
    pub fn within(self, delay: Option<Duration>) -> Self {
        Self { next: self.next.within(delay), ..self }
    }
}

/// Makes the process unready while the patches of one object keep failing.
#[derive(Default)]
pub struct Writer {
    failures: u8,
    blocker: Option<Blocker>,
}

/// One object during a pass.
pub struct Handle<'a, T> {
    pub objects: &'a Objects<T>,
    /// As it was last read or written.
    pub object: Arc<T>,
    pub writer: &'a mut Writer,
}

impl<T: Record + AsRef<Meta>> Handle<'_, T> {
    /// Sends a merge patch, if there is one. Fails with a conflict if the object has changed meanwhile.
    pub async fn patch(&mut self, patch: impl Into<Option<Value>>) -> Result<(), Error> {
        self.write("", patch.into()).await
    }

    pub async fn patch_status(&mut self, patch: Option<Value>) -> Result<(), Error> {
        self.write("/status", patch).await
    }

    pub async fn record(&self, events: impl IntoIterator<Item = Event>) {
        for event in Vec::from_iter(events) {
            let recorded =
                record_event(&self.objects.api, self.objects.kind, T::as_ref(&self.object), &event);
            Box::pin(recorded).await;
        }
    }

    pub async fn finish(&mut self, update: StatusUpdate) -> Result<Next, Error> {
        self.patch_status(update.patch).await?;
        *self.writer = Writer::default();
        self.record(update.events).await;
        let meta = T::as_ref(&self.object);
        tracing::debug!(object = %meta.key(), version = %meta.resource_version, "reconciled");
        Ok(update.next)
    }

    async fn write(&mut self, subresource: &str, patch: Option<Value>) -> Result<(), Error> {
        let Some(patch) = patch else { return Ok(()) };
        let Objects { api, kind, store, is_tenants } = self.objects;
        let meta = T::as_ref(&self.object);
        let path = kind.one(&meta.namespace, &meta.name) + subresource;
        let written = Box::pin(api.patch(&path, meta, patch, Mode::Store)).await;
        let failure = match written {
            Ok(written) => {
                store.wrote(&written.object);
                self.object = written.object;
                return Ok(());
            }
            Err(failure) => failure,
        };
        if !failure.is_conflict() && !is_tenants {
            self.writer.failures = self.writer.failures.saturating_add(1);
            let cause = format!("cannot patch {}{subresource}: {failure}", kind.plural);
            let message = format!(
                "infralb {cause}. Check the controller's RBAC, the CRD and any admission webhook."
            );
            // One failure can be an object that was just deleted.
            if self.writer.failures > 1
                && self.writer.blocker.replace(Blocker::new(cause)).is_none()
            {
                self.record([Event::warning(ReportReason::CannotWrite, &message)]).await;
            }
        }
        Err(Error::Write(kind.name, failure))
    }
}
