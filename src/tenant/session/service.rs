//! The task of one Service in a tenant: it gathers what [`balancer`] decides from.

use std::sync::Arc;

use tokio::sync::Notify;

use super::Serving;
use crate::{
    capi::KUBEVIRT,
    k8s::{Key, Subscription},
    reconcile::{Error, Next, Shell, Worker, record_event},
    tenant::{
        balancer::{self, Pass, State, Surroundings},
        mapping::{self, infra_name},
        objects::Service,
    },
};

pub struct ServiceWorker {
    serving: Arc<Serving>,
    key: Key,
    _changes: [Subscription; 2],
    /// The infra Service that `shell` and `state` remember.
    name: Option<String>,
    shell: Shell,
    state: State,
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
        let next = self.shell.reconcile(
            &serving.services,
            service,
            &mut self.state,
            |service, replies, memory, state| {
                Pass { service, around, replies, memory, state }.decide()
            },
        );
        let next = next.await;

        // The sweep finds a create that arrives late, so the tenant need not wait for it.
        if std::mem::take(&mut self.shell.memory.unanswered) {
            serving.unsettled.raise();
            serving.sweep_wakeup.notify_one();
        }
        if let Some(id) = self.state.infra_id.take() {
            serving.infra.lock().seen = Some(id);
            serving.cluster_wakeup.notify_one();
        }
        if let Some(event) = self.state.escalation.take() {
            record_event(&serving.context.api, KUBEVIRT.kind, &serving.cluster, &event).await;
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
        let changes = [&serving.node_changes, &serving.slice_changes]
            .map(|signals| signals.subscribe(key.clone(), wakeup));
        let shell = Shell::new(&serving.context.client);
        Self { serving, key, _changes: changes, name: None, shell, state: State::default() }
    }

    /// Starts afresh if the Service went without its finalizer, or was made again under its name.
    fn remember(&mut self, name: Option<String>) {
        if name == self.name {
            return;
        }
        if self.name.is_some() {
            self.serving.sweep_wakeup.notify_one();
        }
        let address =
            name.as_ref().and_then(|name| self.serving.admitted.lock().get_mut(name)?.take());
        self.shell = Shell::new(&self.serving.context.client);
        self.state = State::new(address);
        self.name = name;
    }
}

async fn surroundings<'a>(
    serving: &'a Serving,
    service: &Service,
) -> Result<Surroundings<'a>, Error> {
    let Serving { tenant, rules, nodes, .. } = serving;
    let is_served = balancer::is_served(tenant, rules, service);
    let mut ready_nodes = Vec::new();
    if is_served && mapping::is_local(service) {
        let slices = serving.slices();
        slices
            .started()
            .await
            .map_err(|failure| Error::Read("the tenant's EndpointSlices", failure))?;
        ready_nodes.extend(
            slices.under(&service.meta.key()).iter().flat_map(|slice| slice.ready_nodes.clone()),
        );
    }
    let lacks_workers = nodes.started().await.is_ok()
        && !nodes.under(&Key::default()).iter().any(|node| node.facts.is_worker);
    let is_admitted =
        is_served && mapping::unsupported(service).is_none() && serving.admit(&infra_name(service));
    let infra_id = serving.infra.lock().recorded.clone();
    Ok(Surroundings {
        tenant,
        rules,
        infra_id,
        ready_nodes,
        lacks_workers,
        is_admitted,
        outage_grace: serving.context.outage_grace,
    })
}
