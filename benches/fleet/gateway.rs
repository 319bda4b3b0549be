//! A Gateway, and a stand-in for its controller that accepts every route in one write.

use futures::{StreamExt, TryStreamExt};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, WatchEvent, WatchParams},
};
use serde_json::{Value, json};
use testbed::{
    Kube, crds, documents,
    fixtures::{kubevirt_cluster, text},
    path,
};
use tokio_util::task::AbortOnDropHandle;

use crate::rig::{self, Rig};

pub async fn install(kube: &Kube) {
    crds::install(kube, &crds::releases("gateway-api")[0].crds).await;
    kube.namespace("gateways").await;
    kube.create(documents(include_str!("../../examples/gateway.yaml")).remove(0)).await;
}

/// Makes a KubevirtCluster behind that Gateway, and its Cluster.
pub async fn cluster(rig: &Rig, namespace: &str, name: &str) {
    let mut object = kubevirt_cluster(namespace, name);
    object["metadata"]["annotations"]["infralb.io/gateway"] = "gateways/control-planes".into();
    rig.management.bare.owned(object, "KubeadmControlPlane").await;
}

/// The Service, its route, and the route's acceptance.
pub async fn bare_writes(kube: &Kube, namespace: &str, name: &str) {
    let mut service = rig::service(name);
    service["spec"]["type"] = "ClusterIP".into();
    let service = kube.post(&path("services", namespace, ""), service).await;
    kube.post(&path("tlsroutes", namespace, ""), route(&service)).await;
    accept(kube, namespace, name).await;
}

/// It stops when dropped.
pub fn stand_in(kube: Kube) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        let kind = GroupVersionKind::gvk("gateway.networking.k8s.io", "v1", "TLSRoute");
        let routes = Api::<DynamicObject>::all_with(kube.0.clone(), &ApiResource::from_gvk(&kind));
        let list = kube.get(&path("tlsroutes", "", "")).await;
        let version = text(&list, "/metadata/resourceVersion");
        let events = routes.watch(&WatchParams::default(), version).await.expect("a watch").boxed();
        let kube = &kube;
        let served = events.try_for_each_concurrent(16, |event| async move {
            if let WatchEvent::Added(DynamicObject { metadata, .. }) = event {
                accept(
                    kube,
                    &metadata.namespace.unwrap_or_default(),
                    &metadata.name.unwrap_or_default(),
                )
                .await;
            }
            Ok(())
        });
        served.await.expect("the watch holds");
    }))
}

fn parent() -> Value {
    json!({"group": "gateway.networking.k8s.io", "kind": "Gateway", "namespace": "gateways", "name": "control-planes", "port": 6443})
}

/// The route that infralb makes for the Service `service`.
fn route(service: &Value) -> Value {
    let meta = &service["metadata"];
    let name = meta["name"].as_str().expect("a name");
    json!({
        "apiVersion": "gateway.networking.k8s.io/v1",
        "kind": "TLSRoute",
        "metadata": {
            "name": name,
            "labels": {"app.kubernetes.io/managed-by": "infralb", "infralb.io/service": name},
            "annotations": {"infralb.io/owner": meta["annotations"]["infralb.io/owner"]},
            "ownerReferences": [{"apiVersion": "v1", "kind": "Service", "name": name, "uid": meta["uid"]}],
        },
        "spec": {
            "hostnames": [format!("{name}.lab.k8s.example.net")],
            "parentRefs": [parent()],
            "rules": [{"backendRefs": [{"name": name, "port": 6443}]}],
        },
    })
}

async fn accept(kube: &Kube, namespace: &str, route: &str) {
    let accepted = json!({"type": "Accepted", "status": "True", "reason": "Accepted", "message": "", "observedGeneration": 1, "lastTransitionTime": "2026-01-01T00:00:00Z"});
    let parents = json!([{"controllerName": "example.net/gateway", "parentRef": parent(), "conditions": [accepted]}]);
    let status = format!("{}/status", path("tlsroutes", namespace, route));
    kube.patch(&status, json!({"status": {"parents": parents}})).await;
}
