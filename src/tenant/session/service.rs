//! The task of one Service in a tenant: it builds the request, calls, and patches.

use std::{sync::Arc, time::Duration};

use tokio::{sync::Notify, time::Instant};

use super::Serving;
use crate::{
    api::v1,
    capi::KUBEVIRT,
    k8s::{Key, Subscription},
    model::Reason,
    reconcile::{
        Caller, Error, Handle, MAX_CALLS, Next, StatusUpdate, Tally, Worker, Writer, record_event,
    },
    report::{Event, Report, ReportReason},
    telemetry::metrics::METRICS,
    tenant::{
        backends::Backends,
        balancer::{
            self, Due, Facts, Memory,
            status::{Presenter, address_change},
        },
        held_back,
        mapping::{self, infra_name},
        objects::Service,
    },
};

/// How long a new Service waits, so that missing load balancers are recreated first within the quota.
const RESTORE_GRACE: Duration = Duration::from_secs(30);

pub struct ServiceWorker {
    serving: Arc<Serving>,
    key: Key,
    _changes: [Subscription; 3],
    /// The infra Service that the fields below are about.
    name: Option<String>,
    /// The API's `placement`. It keeps the address, in case the load balancer is deleted by accident.
    placement: String,
    /// Whether the infra Service has yet to record the address in `placement`.
    has_new_address: bool,
    /// Whether the last Ensure was refused for a quota.
    is_over_quota: bool,
    waiting_since: Option<Instant>,
    memory: Memory,
    caller: Caller,
    tally: Option<Tally>,
}

/// The result of a pass, before the status is written.
enum Outcome {
    Wait(Next),
    Report(Report),
    Reply(Box<(v1::EnsureLoadBalancerResponse, v1::LoadBalancer)>),
}

impl Worker for ServiceWorker {
    fn kind(&self) -> &'static str {
        "Service"
    }

    async fn changed(&mut self) {
        self.caller.changed().await;
    }

    async fn reconcile(&mut self) -> Result<Next, Error> {
        let serving = &*self.serving.clone();
        let stopped = serving.stopped.read().await;
        if *stopped {
            return Ok(Next::Forget);
        }
        let service = serving.services.get(&self.key).await?;
        self.reset_if_replaced(service.as_deref().map(infra_name));
        let Some(service) = service else { return Ok(Next::Forget) };
        let due = balancer::due(&serving.tenant, &serving.rules, &service);
        let held_back = if due == Due::Serve { self.hold_back(&service).await? } else { None };
        let facts = &gather(serving, &service, due, held_back).await?;
        let handle = &mut Handle {
            objects: &serving.services,
            object: service,
            writer: &mut Writer::default(),
        };
        let outcome = match due {
            Due::Serve => self.serve(handle, facts).await,
            Due::Delete => Box::pin(self.delete(handle)).await,
            Due::Keep => Ok(Outcome::Wait(Next::OnChange)),
            Due::Nothing => Ok(Outcome::Wait(Next::Forget)),
        };
        let next = self.finish(handle, facts, outcome).await;
        self.tally = (due == Due::Serve).then(|| tally(&self.memory));
        for event in std::mem::take(&mut self.memory.escalations) {
            if serving.events.take(Instant::now()) {
                record_event(&serving.context.api, KUBEVIRT.kind, &serving.cluster, &event).await;
            } else {
                let object = serving.cluster.key();
                tracing::info!(%object, reason = *event.reason, detail = *event.message, "over the tenant's budget of Events");
            }
        }
        if let (Ok(Next::Forget), Some(name)) = (&next, &self.name) {
            serving.release(name);
            self.leave_address();
        }
        next
    }
}

impl ServiceWorker {
    pub fn new(serving: Arc<Serving>, key: Key, wakeup: &Arc<Notify>) -> Self {
        let changes = [
            serving.node_changes.subscribe(key.clone(), wakeup),
            serving.slice_changes.subscribe(key.clone(), wakeup),
            serving.machine_changes.subscribe(serving.cluster_key(), wakeup),
        ];
        Self {
            caller: Caller::new(&serving.context.client),
            serving,
            key,
            _changes: changes,
            name: None,
            placement: String::new(),
            has_new_address: false,
            is_over_quota: false,
            waiting_since: None,
            memory: Memory::default(),
            tally: None,
        }
    }

    /// Why `service` must stay pending. Deletes its load balancer if that has no address yet, since
    /// it could get the wrong one.
    async fn hold_back(&mut self, service: &Service) -> Result<Option<String>, Error> {
        let Serving { tenant, rules, placement, .. } = &*self.serving;
        let Some(why) = held_back::refusal(rules, service).filter(|_| !service.has_address())
        else {
            return Ok(None);
        };
        let name = infra_name(service);
        let request =
            v1::GetEndpointRequest { r#ref: Some(tenant.target(name.clone())), ..tenant.probe() };
        let found = Box::pin(self.caller.get(request)).await?;
        if found.state() == v1::State::Ready || found.published_address.is_some() {
            return Ok(None);
        }
        if found.state() == v1::State::Pending {
            Box::pin(self.caller.delete(tenant.delete(name.clone(), placement.get()))).await?;
        }
        self.serving.release(&name);
        Ok(Some(why))
    }

    /// Whether a Service without an address must wait until other Services' load balancers are recreated.
    async fn waits_for_restore(&mut self, service: &Service, now: Instant) -> Result<bool, Error> {
        if service.has_address() || !Box::pin(self.serving.has_missing(self.is_over_quota)).await? {
            self.waiting_since = None;
            return Ok(false);
        }
        Ok(now < *self.waiting_since.get_or_insert(now) + RESTORE_GRACE)
    }

    async fn serve(
        &mut self,
        handle: &mut Handle<'_, Service>,
        facts: &Facts<'_>,
    ) -> Result<Outcome, Error> {
        if let Some(report) = balancer::refusal(facts, &handle.object) {
            return Ok(Outcome::Report(report));
        }
        handle.patch(balancer::add_finalizer(&handle.object)).await?;
        let service = &*handle.object;
        if self.waits_for_restore(service, facts.now).await? {
            return Ok(Outcome::Wait(Next::After(Duration::from_secs(1))));
        }
        let serving = self.serving.clone();
        let _turn = if mapping::may_share(facts.rules, service) {
            Some(serving.sharing.lock().await)
        } else {
            None
        };
        for _ in 0..MAX_CALLS {
            let sent = self.serving.placement.get();
            let request = v1::EnsureLoadBalancerRequest {
                placement: Some(self.placement.clone()),
                owner_placement: Some(sent.clone()),
                ..facts.tenant.ensure(facts.rules, service, self.memory.backends(facts, service))
            };
            let reply = self.caller.ensure(request).await;
            self.is_over_quota = reply.as_ref().is_err_and(|error| error.is(Reason::QuotaExceeded));
            let (reply, mut balancer) = match reply {
                Err(error) if self.memory.fall_back(facts, service, &error) => continue,
                reply => reply?,
            };
            // A further Ensure, with the new placement, stores the address on the infra Service.
            self.has_new_address =
                self.placement != balancer.placement && balancer.published_address.is_some();
            self.placement = std::mem::take(&mut balancer.placement);
            let change = address_change(service, &reply, &balancer);
            if reply.outcome() == v1::EnsureOutcome::Deferred {
                self.serving.placement.replace(&sent, reply.owner_placement).await?;
                // The sweep finds a create that arrives late, so the tenant need not wait for it.
                self.serving.sweep_wakeup.notify_one();
                continue;
            }
            // These Events name the infra Service, so only the operator gets them.
            let is_in_use = !service.status.load_balancer.ingress.is_empty();
            for event in Event::of_write(&reply, &balancer, is_in_use)
                .into_iter()
                .filter(|event| event.is_warning)
            {
                self.memory.escalate(service, event);
            }
            let restored = self.memory.reporter.track_address(&balancer, facts.now);
            handle.record([change, restored].into_iter().flatten().collect::<Vec<_>>()).await;
            return Ok(Outcome::Reply(Box::new((reply, balancer))));
        }
        Err(Error::Unsettled)
    }

    async fn delete(&mut self, handle: &mut Handle<'_, Service>) -> Result<Outcome, Error> {
        let Serving { tenant, placement, .. } = &*self.serving;
        let request = v1::DeleteLoadBalancerRequest {
            adopt_if: Some(tenant.marks(&handle.object)),
            ..tenant.delete(infra_name(&handle.object), placement.get())
        };
        if self.caller.delete(request).await?.outcome() == v1::DeleteOutcome::Deleting {
            let message = "The platform is removing the load balancer.";
            return Ok(Outcome::Report(Report::broken(ReportReason::FinalizerPending, message)));
        }
        handle.patch_status(balancer::clear_status(&handle.object)).await?;
        handle.patch(balancer::remove_finalizers(&handle.object)).await?;
        Ok(Outcome::Wait(Next::Forget))
    }

    async fn finish(
        &mut self,
        handle: &mut Handle<'_, Service>,
        facts: &Facts<'_>,
        outcome: Result<Outcome, Error>,
    ) -> Result<Next, Error> {
        // Works on a copy, so that a report counts as sent only if the status write succeeds.
        let mut memory = self.memory.clone();
        let mut presenter = Presenter { service: &handle.object, facts, memory: &mut memory };
        let update = match outcome {
            Ok(Outcome::Wait(next)) => StatusUpdate { next, ..StatusUpdate::default() },
            Ok(Outcome::Report(report)) => presenter.show(&report, None, None),
            Ok(Outcome::Reply(reply)) => presenter.show_reply(&reply.0, reply.1),
            Err(Error::Call(error)) => presenter.show_error(&error),
            Err(error) => return Err(error),
        };
        let next = handle.finish(update).await?;
        self.memory = memory;
        Ok(if std::mem::take(&mut self.has_new_address) {
            next.with_deferred_writes()
        } else {
            next
        })
    }

    /// Resets the state if the Service was deleted without its finalizer, or recreated under the same name.
    fn reset_if_replaced(&mut self, name: Option<String>) {
        if name == self.name {
            return;
        }
        if self.name.is_some() {
            self.serving.sweep_wakeup.notify_one();
        }
        self.caller.forget();
        self.leave_address();
        let predecessors = self.serving.predecessors.lock();
        let earlier =
            name.as_ref().and_then(|name| predecessors.of(&self.key, name, Instant::now()));
        self.placement = earlier.unwrap_or_default().into();
        self.memory = Memory::default();
        self.name = name;
    }

    /// Keeps the placement for a successor, and forgets the infra Service.
    fn leave_address(&mut self) {
        let Serving { predecessors, rules, .. } = &*self.serving;
        let placement = std::mem::take(&mut self.placement);
        if let Some(name) = self.name.take().filter(|_| !placement.is_empty()) {
            predecessors.lock().add(&self.key, name, placement, rules.max_services, Instant::now());
        }
    }
}

/// The reason comes from memory: one from the tenant's status would allow unbounded label values.
fn tally(memory: &Memory) -> Tally {
    let reason = if memory.reason.is_empty() {
        ReportReason::Pending.into()
    } else {
        memory.reason.as_str()
    };
    Tally::new(&METRICS.tenant_services, &[("reason", reason.to_owned())])
}

async fn gather<'a>(
    serving: &'a Serving,
    service: &Service,
    due: Due,
    held_back: Option<String>,
) -> Result<Facts<'a>, Error> {
    let Serving { tenant, rules, .. } = serving;
    let is_admitted = due == Due::Serve
        && held_back.is_none()
        && mapping::unsupported(tenant, rules, service).is_none()
        && serving.admit(&infra_name(service));
    // If a watch is down, its last known state is used.
    let nodes = serving.nodes.store.under(&Key::default());
    let machines = serving.machines.under(&serving.cluster_key());
    let backends = if !is_admitted {
        Backends::default()
    } else if mapping::is_local(service) {
        let slices = serving.slices();
        slices
            .started()
            .await
            .map_err(|failure| Error::Read("the tenant's EndpointSlices", failure))?;
        Backends::of_hosts(&slices.under(&service.meta.key()), &nodes, &machines)
    } else {
        Backends::of_cluster(&nodes, &machines)
    };
    let lacks_workers = !nodes.iter().any(|node| node.facts.is_worker);
    let outage_grace = serving.context.outage_grace;
    Ok(Facts {
        tenant,
        rules,
        backends,
        lacks_workers,
        is_admitted,
        held_back,
        outage_grace,
        now: Instant::now(),
    })
}
