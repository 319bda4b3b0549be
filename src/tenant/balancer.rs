//! The task of one Service in a tenant.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::sync::Notify;

use super::{
    mapping::{self, infra_name},
    objects::{FINALIZER, Ingress, Service, UPSTREAM_FINALIZER},
    privacy,
    session::Serving,
};
use crate::{
    api::v1,
    controller::KUBEVIRT,
    k8s::{Key, Kind, Mode, Subscription},
    model::ServiceType,
    reconcile::{
        Cause, Follow, Interruption, Next, Reporter, Status, Subject, Turns, Worker, emit,
    },
};

type Result<T> = std::result::Result<T, Interruption>;

const CONDITION: &str = "infralb.io/LoadBalancerAvailable";

pub struct BalancerWorker {
    serving: Arc<Serving>,
    key: Key,
    _changes: [Subscription; 2],
    /// The infra Service of the last pass.
    name: Option<String>,
    follow: Follow,
    reporter: Reporter,
    held_back: Option<String>,
}

impl Worker for BalancerWorker {
    fn kind(&self) -> &'static str {
        "Service"
    }

    fn turns(&self) -> &Arc<Turns> {
        &self.serving.turns
    }

    async fn news(&mut self) {
        self.follow.news().await;
    }

    async fn pass(&mut self) -> Result<Next> {
        let serving = self.serving.clone();
        let stopped = serving.stopped.read().await;
        if *stopped {
            return Ok(Next::Forget);
        }
        serving.services.started().await?;
        let service = serving.services.get(&self.key);
        let name = service.as_deref().map(infra_name);
        if name != self.name {
            // It went without its finalizer, or was made again under its name.
            self.name.as_ref().inspect(|_| serving.orphaned.notify_one());
            (self.name, self.reporter, self.held_back) = (name, Reporter::default(), None);
        }
        let Some(service) = service else { return Ok(Next::Forget) };
        let rules = &serving.shared.rules;
        let adopts = rules.has_class(&service) && !serving.tenant.only_retires;
        let result = if rules.serves(&service) {
            if serving.tenant.only_retires {
                return Ok(Next::OnChange);
            }
            self.serve(service).await
        } else if service.meta.has_finalizer(FINALIZER)
            || (service.meta.has_finalizer(UPSTREAM_FINALIZER) && adopts)
        {
            self.retire(&service).await
        } else {
            Ok(Next::Forget)
        };
        let Err(Interruption::Call(error)) = result else { return result };
        let next = self.report(&privacy::of_error(&error), None, Some(&error.message)).await?;
        Ok(if error.needs_an_edit() { next } else { Next::Retry })
    }
}

impl BalancerWorker {
    pub fn new(serving: Arc<Serving>, key: Key, wakeup: &Arc<Notify>) -> Self {
        let changes = [&serving.node_changes, &serving.slice_changes]
            .map(|signals| signals.subscribe(key.clone(), wakeup));
        Self {
            serving,
            key,
            _changes: changes,
            name: None,
            follow: Follow::default(),
            reporter: Reporter::default(),
            held_back: None,
        }
    }

    async fn serve(&mut self, mut service: Arc<Service>) -> Result<Next> {
        let serving = self.serving.clone();
        let (client, rules, name) =
            (&serving.shared.context.client, &serving.shared.rules, infra_name(&service));
        let mut ready_nodes = Vec::new();
        if mapping::is_local(&service) {
            serving.slices().started().await?;
            ready_nodes.extend(
                serving
                    .slices()
                    .under(&self.key)
                    .iter()
                    .flat_map(|slice| slice.ready_nodes.clone()),
            );
        }
        let no_pod = mapping::is_local(&service) && ready_nodes.is_empty();
        let request = match serving.tenant.ensure(rules, &service, ready_nodes) {
            Ok(request) => request,
            Err(why) => {
                return self
                    .report(&Cause::new(Status::False, "Unsupported", &why), None, None)
                    .await;
            }
        };
        if !serving.admit(&name) {
            let why = format!(
                "This cluster has its {} load balancers. Delete one, or ask the platform's operator for more.",
                rules.max_services
            );
            return self
                .report(&Cause::new(Status::False, "TooManyServices", &why), None, None)
                .await;
        }
        if !service.meta.has_finalizer(FINALIZER) || service.meta.has_finalizer(UPSTREAM_FINALIZER)
        {
            let finalizers = service.meta.finalizers_with(Some(FINALIZER), &[UPSTREAM_FINALIZER]);
            service =
                self.write(&service, "", json!({"metadata": {"finalizers": finalizers}})).await?;
        }
        self.follow.before_call(client, &serving.tenant.target(name)).await;
        let balancer = client.ensure(request).await?.load_balancer.unwrap_or_default();

        let ingress = mapping::ingress(&balancer);
        let mut cause = privacy::of_balancer(balancer, &service.spec.load_balancer_ip);
        let no_worker = serving.nodes.started().await.is_ok()
            && !serving.nodes.under(&Key::default()).iter().any(|node| node.facts.is_worker);
        if cause.status == Status::True && no_pod {
            cause = Cause::new(
                Status::False,
                "NoBackends",
                "The load balancer has its address, but no node has a ready pod of this Service. Start one.",
            );
        } else if cause.status == Status::True && no_worker && !mapping::is_local(&service) {
            let why = "The load balancer has its address, but this cluster has no worker node to send to. Add one, or use externalTrafficPolicy: Local.";
            cause = Cause::new(Status::False, "NoWorkers", why);
        }
        let next = self.report(&cause, Some(ingress), None).await?;
        let held_back = rules.held_back(&service);
        if let Some(words) = held_back.as_ref().filter(|_| held_back != self.held_back) {
            emit(&serving.api, Subject(Kind::SERVICE, &service.meta), true, "HeldBack", words)
                .await;
        }
        self.held_back = held_back;
        Ok(next)
    }

    async fn retire(&mut self, service: &Service) -> Result<Next> {
        let serving = self.serving.clone();
        let (client, name) = (&serving.shared.context.client, infra_name(service));
        let target = serving.tenant.target(name.clone());
        self.follow.before_call(client, &target).await;
        let request = v1::DeleteLoadBalancerRequest {
            r#ref: Some(target),
            adopt_if: Some(serving.tenant.marks(service)),
            ..Default::default()
        };
        let doubt = client.in_doubt(&serving.tenant.owner);
        if client.delete(request).await?.outcome() == v1::DeleteOutcome::Deleting {
            return self
                .report(
                    &Cause::new(
                        Status::False,
                        "FinalizerPending",
                        "The platform is removing the load balancer.",
                    ),
                    None,
                    None,
                )
                .await;
        }
        serving.release(&name);
        let mut latest = None;
        if !service.meta.is_deleting() {
            let conditions: Vec<_> = service
                .status
                .conditions
                .iter()
                .filter(|condition| condition.kind != CONDITION)
                .collect();
            latest = Some(self.write(service, "/status", json!({"status": {"conditions": conditions, "loadBalancer": {"ingress": null}}})).await?);
        }
        let service = latest.as_deref().unwrap_or(service);
        let finalizers = service.meta.finalizers_with(None, &[FINALIZER, UPSTREAM_FINALIZER]);
        self.write(service, "", json!({"metadata": {"finalizers": finalizers}})).await?;
        // The sweep finds what arrives late, so the tenant need not wait for it.
        doubt.inspect(|_| serving.orphaned.notify_one());
        Ok(Next::Forget)
    }

    /// `ingress` is `None` where it is not known, and then stays. `detail` is for the operator.
    async fn report(
        &mut self,
        cause: &Cause,
        ingress: Option<Vec<Ingress>>,
        detail: Option<&str>,
    ) -> Result<Next> {
        let serving = self.serving.clone();
        let Some(service) = serving.services.get(&self.key) else { return Ok(Next::Forget) };
        let (context, current) = (&serving.shared.context, &service.status.load_balancer.ingress);
        let ingress = ingress.filter(|ingress| {
            ingress != current && service.spec.service_type == ServiceType::LoadBalancer
        });
        if let Some(delay) = self
            .reporter
            .delay(cause, !current.is_empty(), context.outage_grace)
            .filter(|_| ingress.is_none())
        {
            return Ok(Next::After(delay));
        }
        let mut conditions = service.status.conditions.clone();
        let changed = cause.set(&mut conditions, CONDITION, service.meta.generation);
        if changed || ingress.is_some() {
            let mut patch = json!({"status": {"conditions": conditions}});
            if let Some(ingress) = ingress {
                patch["status"]["loadBalancer"] = json!({"ingress": ingress});
            }
            self.write(&service, "/status", patch).await?;
        }
        if self.reporter.is_news(cause, !changed) {
            emit(
                &serving.api,
                Subject(Kind::SERVICE, &service.meta),
                cause.is_warning(),
                &cause.reason,
                &cause.message,
            )
            .await;
            if let Some(detail) = detail.or((cause.reason == "NoWorkers").then_some(&cause.message))
            {
                let message = format!(
                    "The tenant's Service {}: {detail}",
                    crate::model::text::quote(&self.key.to_string())
                );
                emit(
                    &context.api,
                    Subject(KUBEVIRT.kind, &serving.cluster),
                    true,
                    &cause.reason,
                    &message,
                )
                .await;
            }
        }
        Ok(Next::OnChange)
    }

    async fn write(
        &self,
        service: &Service,
        subresource: &str,
        patch: Value,
    ) -> Result<Arc<Service>> {
        let path = Kind::SERVICE.one(&service.meta.namespace, &service.meta.name) + subresource;
        let written =
            self.serving.api.patch(&path, &service.meta, patch, Mode::Store).await?.object;
        self.serving.services.wrote(&written);
        Ok(written)
    }
}
