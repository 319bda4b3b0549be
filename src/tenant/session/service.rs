//! The task of one Service in a tenant: it gathers what [`balancer`] decides from.

use std::sync::Arc;

use tokio::{sync::Notify, time::Instant};

use super::Serving;
use crate::{
    capi::KUBEVIRT,
    k8s::{Key, Subscription},
    reconcile::{Error, Next, Shell, Tally, Worker, record_event},
    report::ReportReason,
    telemetry::metrics::METRICS,
    tenant::{
        backends::Backends,
        balancer::{self, Pass, State, TenantFacts},
        mapping::{self, infra_name},
        objects::Service,
    },
};

pub struct ServiceWorker {
    serving: Arc<Serving>,
    key: Key,
    _changes: [Subscription; 3],
    /// The infra Service that `shell` and `state` remember.
    name: Option<String>,
    shell: Shell,
    state: State,
    tally: Option<Tally>,
}

impl Worker for ServiceWorker {
    fn kind(&self) -> &'static str {
        "Service"
    }

    async fn changed(&mut self) {
        self.shell.changed().await;
    }

    async fn reconcile(&mut self) -> Result<Next, Error> {
        let serving = &*self.serving.clone();
        let stopped = serving.stopped.read().await;
        if *stopped {
            return Ok(Next::Forget);
        }
        let service = serving.services.get(&self.key).await?;
        self.remember(service.as_deref().map(infra_name));
        let Some(service) = service else { return Ok(Next::Forget) };
        let around = &surroundings(serving, &service).await?;
        let is_served = balancer::is_served(&serving.tenant, &serving.rules, &service);
        let next = self.shell.reconcile(
            &serving.services,
            service,
            &mut self.state,
            |service, replies, memory, state| {
                Pass { service, around, replies, memory, state }.decide()
            },
        );
        let next = next.await;
        self.tally = is_served.then(|| tally(&self.state));

        // The sweep finds a create that arrives late, so the tenant need not wait for it.
        if std::mem::take(&mut self.shell.memory.unanswered) {
            serving.unsettled.raise();
            serving.sweep_wakeup.notify_one();
        }
        if let Some(id) = self.state.infra_id.take() {
            serving.infra.lock().seen = Some(id);
            serving.cluster_wakeup.notify_one();
        }
        for event in std::mem::take(&mut self.state.escalations) {
            if serving.events.take(Instant::now()) {
                record_event(&serving.context.api, KUBEVIRT.kind, &serving.cluster, &event).await;
            } else {
                let object = serving.cluster.key();
                tracing::info!(%object, reason = event.reason, detail = event.message, "over the tenant's budget of Events");
            }
        }
        if let (Ok(Next::Forget), Some(name)) = (&next, &self.name) {
            serving.release(name);
            self.name = None;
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
        let shell = Shell::new(&serving.context.client);
        Self {
            serving,
            key,
            _changes: changes,
            name: None,
            shell,
            state: State::default(),
            tally: None,
        }
    }

    /// Starts afresh if the Service went without its finalizer, or was made again under its name.
    fn remember(&mut self, name: Option<String>) {
        if name == self.name {
            return;
        }
        if self.name.is_some() {
            self.serving.sweep_wakeup.notify_one();
        }
        let mut admitted = self.serving.admitted.lock();
        let at_start = name.as_ref().and_then(|name| admitted.get_mut(name));
        self.shell = Shell::new(&self.serving.context.client);
        self.state = at_start.map(std::mem::take).unwrap_or_default();
        self.name = name;
    }
}

/// The reason is never read from the tenant's status, where a tenant could make up any number.
fn tally(state: &State) -> Tally {
    let reason =
        if state.reason.is_empty() { ReportReason::Pending.into() } else { state.reason.as_str() };
    Tally::new(&METRICS.tenant_services, &[("reason", reason.to_owned())])
}

async fn surroundings<'a>(
    serving: &'a Serving,
    service: &Service,
) -> Result<TenantFacts<'a>, Error> {
    let Serving { tenant, rules, .. } = serving;
    let is_admitted = balancer::is_served(tenant, rules, service)
        && mapping::unsupported(rules, service).is_none()
        && serving.admit(&infra_name(service));
    // A store whose watch has broken still has the best that is known.
    let nodes = serving.nodes.under(&Key::default());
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
    let infra_id = serving.infra.lock().recorded.clone();
    Ok(TenantFacts {
        tenant,
        rules,
        infra_id,
        backends,
        lacks_workers,
        is_admitted,
        outage_grace: serving.context.outage_grace,
    })
}
