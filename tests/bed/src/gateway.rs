//! What a gateway's controller writes.

use serde_json::{Value, json};

use crate::{Kube, documents, fixtures::text, path};

fn holds(kind: &str, object: &Value) -> Value {
    let generation = &object["metadata"]["generation"];
    json!({"type": kind, "status": "True", "reason": kind, "message": "", "observedGeneration": generation, "lastTransitionTime": "2026-01-01T00:00:00Z"})
}

impl Kube {
    /// Makes the Gateway `web` of `examples/web-gateway.yaml` in `namespace`, programmed and with the address `ip`.
    pub async fn web_gateway(&self, namespace: &str, ip: &str) {
        let mut gateway = documents(include_str!("../../../examples/web-gateway.yaml")).remove(0);
        gateway["metadata"]["namespace"] = namespace.into();
        let gateway = self.create(gateway).await;
        let conditions = ["Accepted", "Programmed"].map(|kind| holds(kind, &gateway));
        let status =
            json!({"conditions": conditions, "addresses": [{"type": "IPAddress", "value": ip}]});
        let at = format!("{}/status", path("gateways", namespace, "web"));
        self.patch(&at, json!({"status": status})).await;
    }

    /// Accepts `route` as its first parent, in one write.
    pub async fn accept_route(&self, route: &Value) {
        let parent = json!({"controllerName": "example.net/gateway", "parentRef": route["spec"]["parentRefs"][0], "conditions": [holds("Accepted", route)]});
        let plural = format!("{}s", text(route, "/kind").to_lowercase());
        let at = path(&plural, text(route, "/metadata/namespace"), text(route, "/metadata/name"));
        self.patch(&format!("{at}/status"), json!({"status": {"parents": [parent]}})).await;
    }

    /// The `HTTPRoute`s of `namespace`, then its `TLSRoute`s.
    pub async fn routes(&self, namespace: &str) -> Vec<Value> {
        let list = async |plural| self.list(&path(plural, namespace, "")).await;
        [list("httproutes").await, list("tlsroutes").await].concat()
    }
}
