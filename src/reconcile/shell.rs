//! The I/O of both controllers: it carries out the actions that their pure functions choose.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    Action, Error, Memory, Next, Outcome, Replies, Step, Store, health::Blocker, watch::Watch,
};
use crate::{
    api::{client::Client, status::CallError, v1},
    k8s::{Api, Kind, Meta, Mode, Record},
    model::{self, FindingReason},
    report::{Event, ReportReason},
};

/// More actions than any pass needs.
const MAX_ACTIONS: usize = 16;

/// The objects of one kind in one cluster.
pub struct Objects<T> {
    pub api: Api,
    pub kind: Kind,
    pub store: Store<T>,
    /// Whether they are a tenant's. One tenant's trouble does not make the controller unready.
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
    tracing::info!(kind = kind.name, object = %meta.key(), reason, detail = message, "reporting");
    if let Err(failure) =
        api.create::<IgnoredAny>(&Kind::EVENT.all(&meta.namespace), &manifest, Mode::Store).await
    {
        tracing::warn!(kind = kind.name, object = %meta.key(), %failure, "cannot record an Event");
    }
}

/// The I/O of one object.
pub struct Shell {
    client: Client,
    pub memory: Memory,
    watch: Option<Box<Watch>>,
    /// Set once an address that was lost is back, until that has had its Event.
    restored: Option<Box<Event>>,
    /// Whether the last call failed, so that only the stream shows the load balancer.
    call_failed: bool,
    failed_writes: u8,
    blocked_call: Option<Blocker>,
    blocked_write: Option<Blocker>,
}

impl Shell {
    pub fn new(client: &Client) -> Self {
        Self {
            client: client.clone(),
            memory: Memory::default(),
            watch: None,
            restored: None,
            call_failed: false,
            failed_writes: 0,
            blocked_call: None,
            blocked_write: None,
        }
    }

    /// Carries out the actions of `decide` until it has an outcome, and then that. `decide` works on
    /// copies of the two memories, which are kept only once the outcome has been written.
    pub async fn reconcile<T: Record + AsRef<Meta>, State: Clone>(
        &mut self,
        objects: &Objects<T>,
        mut object: Arc<T>,
        state: &mut State,
        decide: impl Fn(&T, &Replies, &mut Memory, &mut State) -> Step<Outcome>,
    ) -> Result<Next, Error> {
        self.memory.now = Instant::now();
        let mut replies = Replies::default();
        for _ in 0..MAX_ACTIONS {
            let mut next_memory = self.memory.clone();
            let mut next_state = state.clone();
            match decide(&object, &replies, &mut next_memory, &mut next_state)
                .map_err(|action| *action)
            {
                Ok(outcome) => {
                    if let Some(patch) = outcome.status {
                        object = self.patch(objects, &object, "/status", patch).await?;
                    }
                    self.memory = next_memory;
                    *state = next_state;
                    self.failed_writes = 0;
                    self.blocked_write = None;
                    let meta = T::as_ref(&object);
                    for event in outcome.events.iter().chain(self.restored.take().as_deref()) {
                        record_event(&objects.api, objects.kind, meta, event).await;
                    }
                    tracing::debug!(object = %meta.key(), version = %meta.resource_version, "reconciled");
                    return Ok(outcome.next);
                }
                Err(Action::Release(patch, event)) => {
                    self.patch(objects, &object, "", patch).await?;
                    *state = next_state;
                    self.rest();
                    if let Some(event) = event {
                        record_event(&objects.api, objects.kind, T::as_ref(&object), &event).await;
                    }
                    return Ok(Next::Forget);
                }
                Err(Action::Patch(patch)) => {
                    object = self.patch(objects, &object, "", patch).await?;
                }
                Err(Action::PatchStatus(patch)) => {
                    object = self.patch(objects, &object, "/status", patch).await?;
                }
                Err(call) => self.call(call, &mut replies).await?,
            }
        }
        Err(Error::Unsettled)
    }

    /// Fails if anyone has written the object since `object`.
    pub async fn patch<T: Record + AsRef<Meta>>(
        &mut self,
        objects: &Objects<T>,
        object: &T,
        subresource: &str,
        patch: Value,
    ) -> Result<Arc<T>, Error> {
        let meta = object.as_ref();
        let path = objects.kind.one(&meta.namespace, &meta.name) + subresource;
        let failure = match objects.api.patch(&path, meta, patch, Mode::Store).await {
            Ok(written) => {
                objects.store.wrote(&written.object);
                return Ok(written.object);
            }
            Err(failure) => failure,
        };
        if !failure.is_conflict() && !objects.is_tenants {
            self.failed_writes = self.failed_writes.saturating_add(1);
            // One failure can be an object that was just deleted.
            if self.failed_writes > 1 {
                let cause = format!("cannot patch {}{subresource}: {failure}", objects.kind.plural);
                let message = format!(
                    "infralb {cause}. Check the controller's RBAC, the CRD and any admission webhook."
                );
                if self.blocked_write.replace(Blocker::new(cause)).is_none() {
                    record_event(
                        &objects.api,
                        objects.kind,
                        meta,
                        &Event::warning(ReportReason::CannotWrite, &message),
                    )
                    .await;
                }
            }
        }
        Err(Error::Write(objects.kind.name, failure))
    }

    /// Makes the call of `action`, and puts its answer into `replies`.
    pub async fn call(&mut self, action: Action, replies: &mut Replies) -> Result<(), CallError> {
        match action {
            Action::Get(mut request) => {
                let target = request.r#ref.clone().unwrap_or_default();
                request.not_older_than = self.not_older_than(&target);
                let reply = self.client.get(request).await;
                self.replied(
                    &target,
                    reply.as_ref().map(|reply| reply.load_balancer.as_ref()),
                    None,
                );
                replies.gets.push((target, reply));
            }
            Action::Ensure(mut request) => {
                let target = request.r#ref.clone().unwrap_or_default();
                let may_create = !request.create_token.is_empty();
                let is_dry_run = request.dry_run;
                request.not_older_than = self.not_older_than(&target);
                let reply = self.client.ensure(request).await;
                self.memory.unanswered |=
                    may_create && reply.as_ref().is_err_and(CallError::is_outage);
                self.replied(
                    &target,
                    reply.as_ref().map(|reply| reply.load_balancer.as_ref()),
                    None,
                );
                if let Ok(reply) = &reply
                    && !is_dry_run
                {
                    // The same write can come many times while no pass gets to its end.
                    let events = Event::of_write(reply);
                    self.memory.written.retain(|earlier| !events.contains(earlier));
                    self.memory.written.extend(events);
                }
                replies.ensure = Some(reply);
            }
            Action::Delete(request) => {
                let target = request.r#ref.clone().unwrap_or_default();
                let reply = self.client.delete(request).await;
                self.replied(
                    &target,
                    reply.as_ref().map(|_| None),
                    reply.as_ref().ok().map(|reply| &reply.version),
                );
                replies.delete = Some(reply);
            }
            Action::List(request) => replies.list = Some(self.client.list(request).await),
            Action::Fail(error) => return Err(error),
            Action::Patch(_) | Action::PatchStatus(_) | Action::Release(..) => {}
        }
        Ok(())
    }

    /// Returns when the load balancer of the last call has changed.
    pub async fn changed(&mut self) {
        let Some(watch) = &mut self.watch else { return std::future::pending().await };
        if let Some(balancer) = watch.changed(&self.client).await
            && self.call_failed
        {
            self.track_address(&balancer);
        }
    }

    /// Drops the watch, and what the last pass held against readiness.
    pub fn rest(&mut self) {
        self.watch = None;
        self.blocked_call = None;
        self.blocked_write = None;
        self.failed_writes = 0;
    }

    fn not_older_than(&self, target: &v1::LoadBalancerRef) -> Vec<String> {
        let watch = self.watch.as_ref().filter(|watch| watch.follows(target));
        watch.map(|watch| watch.not_older_than()).unwrap_or_default()
    }

    fn replied(
        &mut self,
        target: &v1::LoadBalancerRef,
        reply: Result<Option<&v1::LoadBalancer>, &CallError>,
        version: Option<&String>,
    ) {
        let balancer = reply.ok().flatten();
        let mut target = target.clone();
        if let Some(balancer) = balancer {
            balancer.namespace().clone_into(&mut target.namespace);
            self.track_address(balancer);
        }
        self.watch.take_if(|watch| !watch.follows(&target));
        let watch = self.watch.get_or_insert_with(|| Box::new(Watch::new(target)));
        watch.replied(balancer, version.or(balancer.map(|balancer| &balancer.version)));

        self.call_failed = reply.is_err();
        let is_shut_out = |error: &&CallError| {
            error.is_server_unreachable()
                || error.is(model::Reason::CallerUnknown)
                || error.is(model::Reason::CallerForbidden)
        };
        self.blocked_call =
            reply.err().filter(is_shut_out).map(|error| Blocker::new(error.message.clone()));
    }

    fn track_address(&mut self, balancer: &v1::LoadBalancer) {
        let Some(published) = &balancer.published_address else { return };
        if balancer.has_finding(FindingReason::AddressChanged) {
            self.memory.lost.get_or_insert((published.clone(), Instant::now()));
        } else if let Some((lost, _)) = self.memory.lost.take()
            && let Some(address) = lost.to_model()
            && lost == *published
        {
            let message = format!(
                "The load balancer had lost the address {}, and has it back.",
                address.endpoint
            );
            self.restored = Some(Box::new(Event::normal(ReportReason::AddressRestored, &message)));
        }
    }
}
