//! A Kubernetes client that speaks plain JSON.

use http::{Method, Request, header::CONTENT_TYPE};
use kube::{Client, Config, config::Kubeconfig};
use serde_json::{Value, json};

use crate::eventually;

/// The API versions of the kinds that are not in the core group.
const GROUPS: [(&str, &[&str]); 9] = [
    ("gateway.networking.k8s.io/v1", &["gateways", "httproutes", "listenersets", "tlsroutes"]),
    ("infrastructure.cluster.x-k8s.io/v1alpha1", &["kubevirtclusters", "kubevirtmachines"]),
    ("infrastructure.cluster.x-k8s.io/v1beta1", &["virtinkclusters"]),
    ("cluster.x-k8s.io/v1beta2", &["clusters", "machines"]),
    ("kubevirt.io/v1", &["virtualmachineinstances"]),
    ("discovery.k8s.io/v1", &["endpointslices"]),
    ("coordination.k8s.io/v1", &["leases"]),
    (
        "rbac.authorization.k8s.io/v1",
        &["roles", "rolebindings", "clusterroles", "clusterrolebindings"],
    ),
    ("apiextensions.k8s.io/v1", &["customresourcedefinitions"]),
];

/// The path of an object, or of a list when `name` is empty. `namespace` may be empty too.
pub fn path(plural: &str, namespace: &str, name: &str) -> String {
    let version = GROUPS
        .iter()
        .find(|(_, plurals)| plurals.contains(&plural))
        .map_or("v1", |(version, _)| version);
    versioned(version, plural, namespace, name)
}

fn versioned(version: &str, plural: &str, namespace: &str, name: &str) -> String {
    let root = if version == "v1" { "api" } else { "apis" };
    let scope =
        if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
    format!("/{root}/{version}{scope}/{plural}/{name}").trim_end_matches('/').to_owned()
}

/// The objects in a YAML file.
pub fn documents(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap_or_else(|error| panic!("{error}"))
}

/// A client for one API server.
#[derive(Clone)]
pub struct Kube(pub Client);

impl Kube {
    /// From the text of a kubeconfig.
    pub fn new(kubeconfig: &str) -> Self {
        let options = kube::config::KubeConfigOptions::default();
        let config = futures::executor::block_on(Config::from_custom_kubeconfig(
            Kubeconfig::from_yaml(kubeconfig).expect("a kubeconfig"),
            &options,
        ));
        let mut config = config.expect("a kubeconfig");
        (config.proxy_url, config.default_retry) = (None, false);
        Self(config.try_into().expect("a client"))
    }

    /// The body at `path`.
    pub async fn text(&self, path: &str) -> Result<String, String> {
        self.0
            .request_text(Request::get(path).body(Vec::new()).expect("a path"))
            .await
            .map_err(|error| format!("{path}: {error}"))
    }

    /// Any request. A PATCH is a merge patch.
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        body: &Value,
    ) -> Result<Value, kube::Error> {
        let content_type = if method == Method::PATCH {
            "application/merge-patch+json"
        } else {
            "application/json"
        };
        let body = if body.is_null() { Vec::new() } else { body.to_string().into() };
        self.0
            .request(
                Request::builder()
                    .method(method)
                    .uri(path)
                    .header(CONTENT_TYPE, content_type)
                    .body(body)
                    .expect("a path"),
            )
            .await
    }

    async fn must(&self, method: Method, path: &str, body: &Value) -> Value {
        self.send(method.clone(), path, body)
            .await
            .unwrap_or_else(|error| panic!("{method} {path}: {error}"))
    }

    /// Null if there is no such object.
    pub async fn get(&self, path: &str) -> Value {
        match self.send(Method::GET, path, &Value::Null).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Value::Null,
            result => result.unwrap_or_else(|error| panic!("GET {path}: {error}")),
        }
    }

    /// The items of a list.
    pub async fn list(&self, path: &str) -> Vec<Value> {
        serde_json::from_value(self.get(path).await["items"].take()).unwrap_or_default()
    }

    /// Creates an object from its manifest, and then writes the status that the manifest has.
    pub async fn create(&self, object: Value) -> Value {
        let text =
            |pointer: &str| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let kind = text("/kind").to_lowercase();
        let plural = kind
            .strip_suffix("cy")
            .map_or_else(|| format!("{kind}s"), |stem| format!("{stem}cies"));
        let list = match text("/apiVersion") {
            "" => path(&plural, text("/metadata/namespace"), ""),
            version => versioned(version, &plural, text("/metadata/namespace"), ""),
        };
        let mut manifest = object.clone();
        let group = list
            .strip_prefix("/apis/")
            .map(|rest| rest.split('/').take(2).collect::<Vec<_>>().join("/"));
        manifest["apiVersion"] = group.unwrap_or_else(|| "v1".into()).into();
        let status = manifest
            .as_object_mut()
            .and_then(|fields| fields.remove("status"))
            .filter(|_| kind != "customresourcedefinition");
        let created =
            self.must(Method::POST, &format!("{list}?fieldValidation=Strict"), &manifest).await;
        match status {
            Some(status) => {
                self.patch(
                    &format!("{list}/{}/status", text("/metadata/name")),
                    json!({"status": status}),
                )
                .await
            }
            None => created,
        }
    }

    /// Posts `body` as it is.
    pub async fn post(&self, path: &str, body: Value) -> Value {
        self.must(Method::POST, path, &body).await
    }

    /// A merge patch.
    pub async fn patch(&self, path: &str, patch: Value) -> Value {
        self.must(Method::PATCH, path, &patch).await
    }

    /// Sets annotations, or removes those that are null.
    pub async fn annotate(&self, path: &str, annotations: Value) -> Value {
        self.patch(path, json!({"metadata": {"annotations": annotations}})).await
    }

    /// Asks for deletion, and does not wait for finalizers.
    pub async fn delete(&self, path: &str) {
        self.must(Method::DELETE, path, &Value::Null).await;
    }

    /// Waits until the object, or null for none, satisfies `holds`.
    pub async fn until(&self, path: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(async || {
            let mut object = self.get(path).await;
            if holds(&object) {
                return Ok(object);
            }
            object
                .get_mut("metadata")
                .and_then(Value::as_object_mut)
                .map(|meta| meta.remove("managedFields"));
            Err(format!("{path} is {object}"))
        })
        .await
    }

    /// Waits until the object exists.
    pub async fn appears(&self, path: &str) -> Value {
        self.until(path, |object| !object.is_null()).await
    }

    /// Waits until the object is gone.
    pub async fn vanishes(&self, path: &str) {
        self.until(path, Value::is_null).await;
    }
}
