//! The task of one KubevirtCluster: it keeps the session with the tenant, and cleans up after it.

use std::{collections::HashSet, sync::Arc};

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::{
    Shared, identity,
    mapping::Tenant,
    objects::{KUBEVIRT_MACHINE, Machine},
    session::Session,
};
use crate::{
    api::{status::CallError, v1},
    controller::{
        ABANDON, BACKEND_INTERFACE, InfraCluster, KUBEVIRT, REPAIR_PROVIDER_ID, TENANT_PLACEMENT,
        TENANT_SERVICES, switch,
    },
    k8s::{
        Failure, Key, Mode, Subscription, Version,
        kubeconfig::{Credentials, Fingerprint},
    },
    model::SecretRef,
    reconcile::{
        Cause, Follow, Interruption, Next, Status, Subject, Turns, Worker,
        clusters::{Standing, cluster_name},
        emit,
    },
};

type Result<T> = std::result::Result<T, Interruption>;

const FINALIZER: &str = "infralb.io/tenant-services";

/// Where a cluster's tenant load balancers are. Its JSON is a stored format.
#[derive(Serialize, Deserialize)]
struct Placement {
    namespace: String,
}

pub struct TenantWorker {
    shared: Arc<Shared>,
    key: Key,
    bell: Arc<Notify>,
    changes: Vec<Subscription>,
    /// With the version of the Secret, and the credentials, that it runs on.
    session: Option<(Version, Fingerprint, Session)>,
    /// During deletion, an infra Service that finalizers still hold.
    follow: Follow,
    /// The Events of the last pass and of this one, so that a problem that stands is told once.
    told: (HashSet<String>, HashSet<String>),
    /// Whether the last pass ended with the tenant's API in working order.
    healthy: bool,
}

impl Worker for TenantWorker {
    fn kind(&self) -> &'static str {
        "TenantCluster"
    }

    fn turns(&self) -> &Arc<Turns> {
        &self.shared.turns
    }

    async fn news(&mut self) {
        match self.session.as_ref().filter(|_| self.healthy) {
            Some((.., session)) => drop(session.nodes.broken().await),
            None => self.follow.news().await,
        }
    }

    async fn pass(&mut self) -> Result<Next> {
        let shared = self.shared.clone();
        shared.objects.started().await?;
        let object = shared.objects.get(&self.key);
        let annotated = |object: &InfraCluster| {
            [TENANT_SERVICES, REPAIR_PROVIDER_ID]
                .iter()
                .any(|key| switch(&object.meta, key) != Ok(false))
        };
        let Some(object) = object.filter(|object| {
            if object.meta.is_deleting() {
                object.meta.has_finalizer(FINALIZER)
            } else {
                annotated(object)
            }
        }) else {
            return Ok(Next::Forget);
        };
        let earlier = std::mem::replace(
            &mut self.changes,
            shared.clusters.subscribe(&object.meta, &self.bell).into_iter().collect(),
        );
        self.healthy = false;
        let result =
            match (shared.clusters.standing(&object.meta).await?, cluster_name(&object.meta)) {
                (Standing::Active(_), _) if object.meta.is_deleting() => {
                    self.finalize(&object).await
                }
                (Standing::Active(Some(_)), Some(cluster)) => self.attend(&object, cluster).await,
                _ => {
                    self.session = None;
                    Ok(Next::OnChange)
                }
            };
        drop(earlier);
        let result = match result {
            Err(Interruption::Call(error)) => {
                let cause = Cause::of_error(&error);
                self.tell(&object, &cause.reason, &format!("Tenant Services: {}", cause.message))
                    .await;
                Ok(Next::Retry)
            }
            other => other,
        };
        self.told.0 = std::mem::take(&mut self.told.1);
        result
    }
}

impl TenantWorker {
    pub fn new(shared: Arc<Shared>, key: Key, bell: Arc<Notify>) -> Self {
        Self {
            shared,
            key,
            bell,
            changes: Vec::new(),
            session: None,
            follow: Follow::default(),
            told: Default::default(),
            healthy: false,
        }
    }

    async fn attend(&mut self, object: &InfraCluster, cluster: &str) -> Result<Next> {
        let switches = [TENANT_SERVICES, REPAIR_PROVIDER_ID]
            .map(|key| switch(&object.meta, key).map_err(|problem| format!("{key}: {problem}")));
        let (serve, repair) = match switches {
            [Ok(serve), Ok(repair)] => (serve, repair),
            [Err(problem), _] | [_, Err(problem)] => {
                self.tell(
                    object,
                    "InvalidOption",
                    &format!("Nothing was changed, because of {problem}. Correct that."),
                )
                .await;
                return Ok(Next::OnChange);
            }
        };
        let machines = Key::new(&object.meta.namespace, cluster);
        self.changes.push(self.shared.machine_changes.subscribe(machines.clone(), &self.bell));
        let Some(mut session) = self.connect(object, cluster).await? else {
            return Ok(Next::OnChange);
        };
        let result = self.attend_with(&mut session.2, object, cluster, serve, repair).await;
        self.session = Some(session);
        result
    }

    async fn attend_with(
        &mut self,
        session: &mut Session,
        object: &InfraCluster,
        cluster: &str,
        serve: bool,
        repair: bool,
    ) -> Result<Next> {
        if let Err(failure) = session.nodes.started().await {
            return Ok(self.unreachable(object, session, &failure).await);
        }
        let next = self.check_nodes(session, object, cluster, repair).await?;
        let tenant = if serve { Some(self.place(object, cluster).await?) } else { None };
        if session.tenant() != tenant.as_ref() {
            session.stop_serving().await;
            if let Some(tenant) = tenant {
                let existing = self
                    .shared
                    .context
                    .client
                    .list(tenant.list())
                    .await?
                    .into_iter()
                    .map(|balancer| balancer.service_name)
                    .collect();
                session.serve(&self.shared, tenant, object.meta.clone(), existing);
            }
        }
        if let Some(services) = session.services()
            && let Err(failure) = services.started().await
        {
            return Ok(self.unreachable(object, session, &failure).await);
        }
        self.healthy = true;
        Ok(next)
    }

    async fn unreachable(
        &mut self,
        object: &InfraCluster,
        session: &Session,
        failure: &Failure,
    ) -> Next {
        let message = format!(
            "The tenant cluster at {} cannot be read ({failure}). Its load balancers stay as they are. This passes once its API server is up and accepts its kubeconfig Secret.",
            session.api.server()
        );
        // By reason alone: the words of a dead connection vary.
        if self.is_news("TenantUnreachable") {
            emit(
                &self.shared.context.api,
                Subject(KUBEVIRT.kind, &object.meta),
                true,
                "TenantUnreachable",
                &message,
            )
            .await;
        }
        Next::Retry
    }

    /// Takes the session, made anew if the credentials have changed. `None` until there are any.
    async fn connect(
        &mut self,
        object: &InfraCluster,
        cluster: &str,
    ) -> Result<Option<(Version, Fingerprint, Session)>> {
        let (secrets, name) = (
            &self.shared.secrets,
            SecretRef {
                namespace: object.meta.namespace.clone(),
                name: format!("{cluster}-kubeconfig"),
            },
        );
        self.changes.push(secrets.subscribe(&name, &self.bell));
        secrets.watch(&name).await?;
        if let Some((version, ..)) = self.session
            && secrets.is_current(&name, version).await
        {
            return Ok(self.session.take());
        }
        let Some(secret) = secrets.read(&name).await? else {
            self.session = None;
            let message = format!(
                "Tenant Services wait for {name}, which Cluster API makes with the control plane."
            );
            self.tell(object, "SecretNotFound", &message).await;
            return Ok(None);
        };
        let as_call = |error| CallError::from(tonic::Status::from(error));
        let credentials = Credentials::read(&secret, "value").map_err(as_call)?;
        let session = match self.session.take() {
            Some((_, fingerprint, session)) if fingerprint == credentials.fingerprint => session,
            _ => Session::new(credentials.client().await.map_err(as_call)?, self.bell.clone()),
        };
        Ok(Some((secret.metadata.resource_version, credentials.fingerprint, session)))
    }

    /// Puts the finalizer and the infra namespace on record before any load balancer is made.
    async fn place(&self, object: &InfraCluster, cluster: &str) -> Result<Tenant> {
        let mut tenant = tenant(object, cluster);
        if !tenant.namespace.is_empty() && object.meta.has_finalizer(FINALIZER) {
            return Ok(tenant);
        }
        if tenant.namespace.is_empty() {
            // A Service reaches only the VMs of its own namespace.
            self.shared
                .kubevirt_machines
                .started()
                .await
                .or_else(|failure| if failure.is_unserved() { Ok(()) } else { Err(failure) })?;
            let machines =
                self.shared.kubevirt_machines.under(&Key::new(&object.meta.namespace, cluster));
            tenant.namespace = machines.first().map_or_else(
                || object.template_namespace(),
                |machine| machine.vm_namespace.clone(),
            );
            let request = v1::GetEndpointRequest {
                r#ref: Some(tenant.target(cluster.to_owned())),
                ..Default::default()
            };
            tenant.namespace = self.shared.context.client.find(request).await?.0;
        }
        let placement = json!(Placement { namespace: tenant.namespace.clone() }).to_string();
        let finalizers = object.meta.finalizers_with(Some(FINALIZER), &[]);
        self.write(object, json!({"metadata": {"finalizers": finalizers, "annotations": {TENANT_PLACEMENT: placement}}})).await?;
        Ok(tenant)
    }

    async fn check_nodes(
        &mut self,
        session: &Session,
        object: &InfraCluster,
        cluster: &str,
        repair: bool,
    ) -> Result<Next> {
        let shared = self.shared.clone();
        let (api, key) = (&shared.context.api, Key::new(&object.meta.namespace, cluster));
        let (nodes, kubevirt_machines) =
            (session.nodes.under(&Key::default()), shared.kubevirt_machines.under(&key));
        let current = shared.machines.started().await.is_ok() && shared.kubevirt_machines.is_live();
        let machines = if current { shared.machines.under(&key) } else { Vec::new() };
        for mismatch in identity::mismatches(&machines, &kubevirt_machines, &nodes) {
            let repaired = repair && mismatch.is_repairable(&kubevirt_machines);
            if repaired {
                let meta = &mismatch.kubevirt_machine.meta;
                let patch = json!({"spec": {"providerID": mismatch.node_id}});
                let written = api
                    .patch::<Arc<Machine>>(
                        &KUBEVIRT_MACHINE.one(&meta.namespace, &meta.name),
                        meta,
                        patch,
                        Mode::Store,
                    )
                    .await?;
                shared.kubevirt_machines.wrote(&written.object);
            }
            let (reason, message) = (
                if repaired { "ProviderIDRepaired" } else { "ProviderIDMismatch" },
                mismatch.message(repaired),
            );
            if self.tell(object, reason, &message).await {
                emit(
                    api,
                    Subject(mismatch.machine.kind, &mismatch.machine.meta),
                    true,
                    reason,
                    &message,
                )
                .await;
            }
        }
        let (stuck, next) =
            identity::uninitialized(&nodes, shared.rules.node_grace, Timestamp::now());
        if let Some(message) = stuck {
            self.tell(object, "NodeUninitialized", &message).await;
        }
        Ok(next.map_or(Next::OnChange, Next::After))
    }

    /// Deletes the cluster's load balancers without asking the tenant, whose API may be gone.
    async fn finalize(&mut self, object: &InfraCluster) -> Result<Next> {
        if let Some((.., mut session)) = self.session.take() {
            session.stop_serving().await;
        }
        let abandon = switch(&object.meta, ABANDON) == Ok(true);
        let obstacle = match self.delete_all(&tenant(object, "")).await {
            Err(error) if !abandon => return Err(error.into()),
            Err(error) => Some(Cause::of_error(&error)),
            Ok(held) => held,
        };
        match obstacle {
            Some(cause) if abandon => {
                let message = format!(
                    "The load balancers of tenant Services may be left behind on the infra cluster: {}",
                    cause.message
                );
                self.tell(object, "Abandoned", &message).await;
            }
            Some(cause) => {
                self.tell(object, &cause.reason, &format!("Deletion waits: {}", cause.message))
                    .await;
                return Ok(Next::OnChange);
            }
            None => {}
        }
        self.write(
            object,
            json!({"metadata": {"finalizers": object.meta.finalizers_with(None, &[FINALIZER])}}),
        )
        .await?;
        Ok(Next::Forget)
    }

    /// Returns what holds one of them, and then follows that one.
    async fn delete_all(
        &mut self,
        tenant: &Tenant,
    ) -> std::result::Result<Option<Cause>, CallError> {
        let client = &self.shared.context.client;
        let mut held = None;
        for balancer in client.list(tenant.list()).await? {
            let target = v1::LoadBalancerRef {
                namespace: balancer.namespace().to_owned(),
                ..tenant.target(balancer.service_name)
            };
            if held.is_none() {
                self.follow.before_call(client, &target).await;
            }
            let reply = client
                .delete(v1::DeleteLoadBalancerRequest { r#ref: Some(target), ..Default::default() })
                .await?;
            held = held.or(Cause::of_findings(Status::False, &reply.findings));
        }
        Ok(held)
    }

    fn is_news(&mut self, message: &str) -> bool {
        self.told.1.insert(message.to_owned()) && !self.told.0.contains(message)
    }

    /// Puts a warning on the KubevirtCluster unless the last pass did, and says whether it did.
    async fn tell(&mut self, object: &InfraCluster, reason: &str, message: &str) -> bool {
        let news = self.is_news(message);
        if news {
            emit(
                &self.shared.context.api,
                Subject(KUBEVIRT.kind, &object.meta),
                true,
                reason,
                message,
            )
            .await;
        }
        news
    }

    async fn write(&self, object: &InfraCluster, patch: Value) -> Result<()> {
        let path = KUBEVIRT.kind.one(&object.meta.namespace, &object.meta.name);
        self.shared.objects.wrote(
            &self.shared.context.api.patch(&path, &object.meta, patch, Mode::Store).await?.object,
        );
        Ok(())
    }
}

/// Its namespace is empty until one is on record.
fn tenant(object: &InfraCluster, cluster: &str) -> Tenant {
    let meta = &object.meta;
    let placement = meta
        .annotation(TENANT_PLACEMENT)
        .and_then(|stored| serde_json::from_str::<Placement>(stored).ok());
    Tenant {
        owner: v1::Owner {
            kind: "TenantServices".into(),
            namespace: meta.namespace.clone(),
            name: meta.name.clone(),
        },
        cluster: cluster.to_owned(),
        namespace: placement.map(|placement| placement.namespace).unwrap_or_default(),
        secret: object.secret(),
        interface: meta
            .annotation(BACKEND_INTERFACE)
            .map(str::trim)
            .filter(|name| !name.is_empty())
            .map(Into::into),
    }
}
