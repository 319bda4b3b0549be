//! A stand-in for a load balancer implementation. Its addresses lead nowhere.

use std::{collections::HashMap, net::Ipv4Addr, time::Duration};

use futures::{StreamExt, TryStreamExt};
use http::Method;
use kube::{
    Api,
    api::{ApiResource, DynamicObject, ListParams, WatchEvent, WatchParams},
};
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use crate::{Kube, fixtures::text, path};

/// Gives each LoadBalancer Service an address from 198.18.0.0/15, or the one that it asks for.
/// A Service with the annotation [`StandIn::EMPTY_POOL`] gets none. It stops when dropped.
pub struct StandIn(#[expect(dead_code, reason = "held to keep the task")] AbortOnDropHandle<()>);

impl StandIn {
    /// The annotation that leaves a Service pending.
    pub const EMPTY_POOL: &str = "stand-in.test/empty-pool";

    /// Starts serving every namespace.
    pub fn start(kube: Kube) -> Self {
        Self(AbortOnDropHandle::new(tokio::spawn(async move {
            let mut given = HashMap::new();
            loop {
                // The API server is killed on purpose in some tests.
                serve(&kube, &mut given).await.ok();
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        })))
    }
}

async fn serve(kube: &Kube, given: &mut HashMap<String, Ipv4Addr>) -> kube::Result<()> {
    let api = Api::<DynamicObject>::all_with(
        kube.0.clone(),
        &ApiResource::erase::<k8s_openapi::api::core::v1::Service>(&()),
    );
    let listed = api.list(&ListParams::default()).await?;
    let changes = api
        .watch(&WatchParams::default(), listed.metadata.resource_version.as_deref().unwrap_or("0"))
        .await?;
    let services = futures::stream::iter(listed.items)
        .map(|service| Ok(WatchEvent::Added(service)))
        .chain(changes);
    let assignments = services.try_filter_map(|event| {
        let (WatchEvent::Added(service) | WatchEvent::Modified(service)) = event else { return std::future::ready(Ok(None)) };
        let service = json!(service);
        let pending = service["spec"]["type"] == "LoadBalancer" && service["status"]["loadBalancer"]["ingress"].is_null();
        let assignment = (pending && service["metadata"]["annotations"][StandIn::EMPTY_POOL].is_null()).then(|| {
            let (uid, next) = (text(&service, "/metadata/uid"), u32::from(Ipv4Addr::new(198, 18, 0, 1)) + u32::try_from(given.len()).expect("few"));
            let ip = *given.entry(uid.to_owned()).or_insert_with(|| text(&service, "/spec/loadBalancerIP").parse().unwrap_or(next.into()));
            let path = path("services", text(&service, "/metadata/namespace"), text(&service, "/metadata/name"));
            (path, json!({"metadata": {"uid": uid}, "status": {"loadBalancer": {"ingress": [{"ip": ip}]}}}))
        });
        std::future::ready(Ok(assignment))
    });
    assignments
        .try_for_each_concurrent(16, |(path, patch)| async move {
            match kube.send(Method::PATCH, &format!("{path}/status"), &patch).await {
                // It was deleted or changed in the meantime.
                Err(kube::Error::Api(status)) if status.code < 500 => Ok(()),
                result => result.map(drop),
            }
        })
        .await
}
