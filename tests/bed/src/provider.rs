//! A stand-in for a load balancer implementation, with MetalLB's rules. Its addresses lead nowhere.
//!
//! This file watches and writes. [`allocator`] decides.

mod allocator;
mod claim;
mod ledger;
mod pool;

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use k8s_openapi::{api::core::v1::Service, jiff::Timestamp};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, WatchEvent, WatchParams},
};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use self::{
    allocator::{Allocator, Decision},
    claim::{ALLOCATED_FROM, Claim},
    pool::Pool,
};
use crate::{Kube, crds, path};

/// Gives LoadBalancer Services their addresses, and takes them away when MetalLB would. It
/// stops when dropped.
///
/// Its pools are the `IPAddressPool`s in `metallb-system`, if [`StandIn::install`] came first.
/// Otherwise it has one pool, from 198.18.0.1 up, and records only failures as Events.
pub struct StandIn(#[expect(dead_code, reason = "held to keep the task")] AbortOnDropHandle<()>);

impl StandIn {
    /// The annotation that leaves a Service pending, without an Event.
    pub const EMPTY_POOL: &str = "stand-in.test/empty-pool";

    /// Installs the CRD and the namespace of `IPAddressPool`s.
    pub async fn install(kube: &Kube) {
        let crd = crds::small("metallb.io", "IPAddressPool", &["v1beta1"], &crds::anything());
        crds::install(kube, &[crd]).await;
        kube.namespace(POOL_NAMESPACE).await;
    }

    /// Starts serving every namespace.
    pub fn start(kube: Kube) -> Self {
        Self(AbortOnDropHandle::new(tokio::spawn(async move {
            let mut shell = Shell { kube, has_pools: false };
            loop {
                // The API server is killed on purpose in some tests.
                if shell.serve().await.is_err() {
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
            }
        })))
    }
}

const POOL_NAMESPACE: &str = "metallb-system";

struct Shell {
    kube: Kube,
    /// Stays true, since a restarting API server may deny a CRD for a moment.
    has_pools: bool,
}

impl Shell {
    /// Starts from what the API server has, and returns when a pool changes or a watch ends.
    async fn serve(&mut self) -> kube::Result<()> {
        let kind = GroupVersionKind::gvk("metallb.io", "v1beta1", "IPAddressPool");
        let resource = ApiResource::from_gvk(&kind);
        let api =
            Api::<DynamicObject>::namespaced_with(self.kube.0.clone(), POOL_NAMESPACE, &resource);
        let listed = match api.list(&ListParams::default()).await {
            Err(kube::Error::Api(status)) if status.code == 404 && !self.has_pools => {
                return self.allocate(vec![Pool::fallback()], std::future::pending::<()>()).await;
            }
            listed => listed?,
        };
        self.has_pools = true;
        let pools = listed.items.iter().map(|pool| Pool::new(&json!(pool))).collect();
        let version = listed.metadata.resource_version.unwrap_or_default();
        let changes = api.watch(&WatchParams::default().disable_bookmarks(), &version).await?;
        self.allocate(pools, changes.boxed().into_future()).await
    }

    async fn allocate(&self, pools: Vec<Pool>, until: impl Future) -> kube::Result<()> {
        let api = Api::<Service>::all(self.kube.0.clone());
        let listed = api.list(&ListParams::default()).await?;
        let version = listed.metadata.resource_version.unwrap_or_default();
        let changes = api.watch(&WatchParams::default(), &version).await?.take_until(until);

        let mut allocator = Allocator::new(pools);
        let first = allocator.load(listed.items.into_iter().map(Claim::new).collect());
        let later = changes.map_ok(|event| match event {
            WatchEvent::Added(service) | WatchEvent::Modified(service) => {
                allocator.changed(Claim::new(service))
            }
            WatchEvent::Deleted(service) => allocator.deleted(&Claim::new(service)),
            WatchEvent::Bookmark(_) | WatchEvent::Error(_) => Vec::new(),
        });
        // MetalLB writes one at a time. The benchmark, which has no pools, must not wait for that.
        let parallel = if self.has_pools { 1 } else { 16 };
        stream::iter([Ok(first)])
            .chain(later)
            .map_ok(|decisions| stream::iter(decisions).map(Ok))
            .try_flatten()
            .try_for_each_concurrent(parallel, |decision| self.carry_out(decision))
            .await
    }

    async fn carry_out(&self, decision: Decision) -> kube::Result<()> {
        let claim = &decision.claim;
        if let Some(failure) = &decision.failure {
            self.record(claim, "Warning", failure.reason, &failure.message).await?;
        }
        if !decision.is_change() {
            return Ok(());
        }
        if self.has_pools && !decision.addresses.is_empty() {
            let message = format!("Assigned IP {:?}", decision.addresses);
            self.record(claim, "Normal", "IPAllocated", &message).await?;
        }
        let ingress: Vec<_> = decision.addresses.iter().map(|ip| json!({"ip": ip})).collect();
        let patch = json!({
            "metadata": {"resourceVersion": claim.version, "annotations": {ALLOCATED_FROM: decision.pool}},
            "status": {"loadBalancer": {"ingress": ingress}},
        });
        let service = path("services", &claim.namespace, &claim.name);
        self.write(Method::PATCH, &format!("{service}/status"), &patch).await
    }

    async fn record(
        &self,
        claim: &Claim,
        kind: &str,
        reason: &str,
        message: &str,
    ) -> kube::Result<()> {
        let Claim { namespace, name, uid, .. } = claim;
        let event = json!({
            "metadata": {"generateName": format!("{name}-")},
            "involvedObject": {"apiVersion": "v1", "kind": "Service", "namespace": namespace, "name": name, "uid": uid},
            "type": kind,
            "reason": reason,
            "message": message,
            "source": {"component": "metallb-controller"},
            "lastTimestamp": format!("{:.0}", Timestamp::now()),
        });
        let events = path("events", namespace, "");
        self.write(Method::POST, &events, &event).await
    }

    async fn write(&self, method: Method, path: &str, body: &Value) -> kube::Result<()> {
        match self.kube.send(method, path, body).await {
            // The Service or its namespace has changed or is going, which the watch will show.
            Err(kube::Error::Api(status)) if [403, 404, 409].contains(&status.code) => Ok(()),
            result => result.map(drop),
        }
    }
}
