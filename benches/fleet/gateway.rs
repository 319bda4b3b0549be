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

/// Installs Gateway API, with the Gateway `gateways/web` for tenants.
pub async fn install_web(kube: &Kube) {
    install(kube).await;
    kube.web_gateway("gateways", "198.18.0.1").await;
}

/// The Service, a route on `gateway` for each port, and their acceptance.
pub async fn bare_writes(kube: &Kube, namespace: &str, name: &str, gateway: &str, ports: &[u16]) {
    let mut service = rig::service(name);
    service["spec"]["type"] = "ClusterIP".into();
    service["spec"]["ports"] = rig::ports(ports);
    let service = kube.post(&path("services", namespace, ""), service).await;
    for &port in ports {
        kube.accept_route(&kube.create(route(&service, gateway, port)).await).await;
    }
}

/// For the routes of `kind`. It stops when dropped.
pub fn stand_in(kube: Kube, kind: &'static str) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        let kind = GroupVersionKind::gvk("gateway.networking.k8s.io", "v1", kind);
        let resource = ApiResource::from_gvk(&kind);
        let routes = Api::<DynamicObject>::all_with(kube.0.clone(), &resource);
        let list = kube.get(&path(&resource.plural, "", "")).await;
        let mut version = text(&list, "/metadata/resourceVersion").to_owned();
        let kube = &kube;
        // An API server ends a watch whose reader falls behind.
        loop {
            let events = routes.watch(&WatchParams::default(), &version).await.expect("a watch");
            let served = events.boxed().try_for_each_concurrent(16, |event| {
                if let WatchEvent::Added(route) | WatchEvent::Modified(route) = &event {
                    version = route.metadata.resource_version.clone().expect("a version");
                }
                async move {
                    if let WatchEvent::Added(route) = event {
                        kube.accept_route(&json!(route)).await;
                    }
                    Ok(())
                }
            });
            served.await.expect("the watch holds");
        }
    }))
}

/// The route that infralb makes for one port of `service`.
fn route(service: &Value, gateway: &str, port: u16) -> Value {
    let meta = &service["metadata"];
    let name = meta["name"].as_str().expect("a name");
    json!({
        "apiVersion": "gateway.networking.k8s.io/v1",
        "kind": if port == 80 { "HTTPRoute" } else { "TLSRoute" },
        "metadata": {
            "name": name,
            "namespace": meta["namespace"],
            "labels": {"app.kubernetes.io/managed-by": "infralb", "infralb.io/service": name},
            "annotations": {"infralb.io/owner": meta["annotations"]["infralb.io/owner"]},
            "ownerReferences": [{"apiVersion": "v1", "kind": "Service", "name": name, "uid": meta["uid"]}],
        },
        "spec": {
            "hostnames": [format!("{name}.lab.k8s.example.net")],
            "parentRefs": [{"group": "gateway.networking.k8s.io", "kind": "Gateway", "namespace": "gateways", "name": gateway, "port": port}],
            "rules": [{"backendRefs": [{"name": name, "port": port}]}],
        },
    })
}
