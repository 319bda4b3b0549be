//! The objects that stand for users, hosts, VMs and providers.

use k8s_openapi::{ByteString, jiff::Timestamp};
use serde_json::{Value, json};

use crate::{Kube, path, until};

/// The condition of that type in an object's status, or null.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.into_iter().find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

/// The text at a JSON pointer, or nothing.
pub fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

/// A KubevirtCluster for infralb, with a Service of type LoadBalancer and the Secret `infra`.
pub fn kubevirt_cluster(namespace: &str, name: &str) -> Value {
    json!({
        "apiVersion": "infrastructure.cluster.x-k8s.io/v1alpha1",
        "kind": "KubevirtCluster",
        "metadata": {"name": name, "namespace": namespace, "annotations": {"cluster.x-k8s.io/managed-by": "infralb"}},
        "spec": {"controlPlaneServiceTemplate": {"spec": {"type": "LoadBalancer"}}, "infraClusterSecretRef": {"name": "infra"}},
    })
}

/// The taint of a Node that waits for its cloud provider.
pub const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

/// A Node as a kubelet with `cloud-provider=external` registers it.
pub fn waiting_node(name: &str) -> Value {
    json!({
        "kind": "Node",
        "metadata": {"name": name},
        "spec": {"taints": [{"key": UNINITIALIZED, "value": "true", "effect": "NoSchedule"}]},
        "status": {"addresses": [{"type": "Hostname", "address": name}], "conditions": [{"type": "Ready", "status": "True"}]},
    })
}

/// A running worker VM on the node `host`.
pub fn vmi(namespace: &str, cluster: &str, name: &str, ip: &str) -> Value {
    let labels =
        json!({"cluster.x-k8s.io/cluster-name": cluster, "cluster.x-k8s.io/role": "worker"});
    let interface = json!({"name": "default", "ipAddress": ip, "ipAddresses": [ip]});
    json!({
        "kind": "VirtualMachineInstance",
        "metadata": {"name": name, "namespace": namespace, "labels": labels},
        "status": {"phase": "Running", "nodeName": "host", "interfaces": [interface]},
    })
}

/// The data of a Secret.
pub fn secret_data(pairs: &[(&str, &str)]) -> Value {
    pairs
        .iter()
        .map(|(key, value)| ((*key).to_owned(), json!(ByteString(value.as_bytes().into()))))
        .collect()
}

/// An RBAC rule. `verbs` and `resources` are separated by spaces.
pub fn rule(verbs: &str, resources: &str) -> Value {
    json!({"apiGroups": ["*"], "verbs": verbs.split(' ').collect::<Vec<_>>(), "resources": resources.split(' ').collect::<Vec<_>>()})
}

impl Kube {
    /// Creates a namespace.
    pub async fn namespace(&self, name: &str) {
        self.create(json!({"kind": "Namespace", "metadata": {"name": name}})).await;
    }

    /// Creates a Secret.
    pub async fn secret(&self, namespace: &str, name: &str, pairs: &[(&str, &str)]) {
        self.create(json!({"kind": "Secret", "metadata": {"name": name, "namespace": namespace}, "data": secret_data(pairs)})).await;
    }

    /// Creates a ServiceAccount.
    pub async fn account(&self, namespace: &str, name: &str) {
        self.create(
            json!({"kind": "ServiceAccount", "metadata": {"name": name, "namespace": namespace}}),
        )
        .await;
    }

    /// A ServiceAccount's token, for the API server itself unless there are `audiences`.
    pub async fn token(&self, namespace: &str, name: &str, audiences: &[&str]) -> String {
        let request = json!({"spec": {"audiences": audiences, "expirationSeconds": 86_400}});
        text(
            &self
                .post(&format!("{}/token", path("serviceaccounts", namespace, name)), request)
                .await,
            "/status/token",
        )
        .to_owned()
    }

    /// Grants `rules` to a ServiceAccount in `scope`, or everywhere if that is empty, and waits
    /// until they hold. Returns the binding's path.
    pub async fn grant(
        &self,
        (namespace, name): (&str, &str),
        scope: &str,
        rules: &[Value],
    ) -> String {
        let (kind, role) = (
            if scope.is_empty() { "ClusterRole" } else { "Role" },
            format!("{namespace}-{name}-{}", fastrand::u32(..)),
        );
        let metadata = json!({"name": role, "namespace": scope});
        self.create(json!({"kind": kind, "metadata": metadata, "rules": rules})).await;
        let subjects = json!([{"kind": "ServiceAccount", "namespace": namespace, "name": name}]);
        self.create(json!({"kind": format!("{kind}Binding"), "metadata": metadata, "subjects": subjects, "roleRef": {"kind": kind, "name": role}})).await;
        self.granted(
            (namespace, name),
            scope,
            text(&rules[0], "/verbs/0"),
            text(&rules[0], "/resources/0"),
        )
        .await;
        path(&format!("{}bindings", kind.to_lowercase()), scope, &role)
    }

    /// Waits until a ServiceAccount may `verb` the `resource`, which is `plural` or `plural.group`.
    pub async fn granted(
        &self,
        (namespace, name): (&str, &str),
        scope: &str,
        verb: &str,
        resource: &str,
    ) {
        let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
        let attributes =
            json!({"namespace": scope, "verb": verb, "resource": resource, "group": group});
        let review = json!({"spec": {"user": format!("system:serviceaccount:{namespace}:{name}"), "resourceAttributes": attributes}});
        let ask = async || {
            self.post("/apis/authorization.k8s.io/v1/subjectaccessreviews", review.clone()).await["status"]
                ["allowed"]
                == true
        };
        until(&format!("{name} may {verb} {resource}"), ask).await;
    }

    /// Creates a Cluster in the newest version that is served, and returns a reference to it as an owner.
    pub async fn cluster(&self, namespace: &str, name: &str, control_plane_kind: &str) -> Value {
        let newest = !self.get("/apis/cluster.x-k8s.io/v1beta2").await.is_null();
        let mut reference = json!({"kind": control_plane_kind, "name": name});
        let version = if newest {
            reference["apiGroup"] = "controlplane.cluster.x-k8s.io".into();
            "cluster.x-k8s.io/v1beta2"
        } else {
            "cluster.x-k8s.io/v1beta1"
        };
        let manifest = json!({"apiVersion": version, "kind": "Cluster", "metadata": {"name": name, "namespace": namespace}, "spec": {"controlPlaneRef": reference}});
        json!({"apiVersion": version, "kind": "Cluster", "name": name, "uid": self.create(manifest).await["metadata"]["uid"]})
    }

    /// Creates an InfraCluster with a Cluster of its name that owns it, and returns its path.
    pub async fn owned(&self, mut object: Value, control_plane_kind: &str) -> String {
        let [kind, namespace, name] = ["/kind", "/metadata/namespace", "/metadata/name"]
            .map(|pointer| text(&object, pointer).to_owned());
        object["metadata"]["ownerReferences"] =
            json!([self.cluster(&namespace, &name, control_plane_kind).await]);
        self.create(object).await;
        path(&format!("{}s", kind.to_lowercase()), &namespace, &name)
    }

    /// Creates what a backup of `object` holds, owned by `cluster`: all but its status and identity.
    pub async fn restore(&self, object: &Value, cluster: &Value) -> Value {
        let kept = ["name", "namespace", "labels", "annotations", "finalizers"];
        let mut metadata: Value =
            kept.into_iter().map(|key| (key, object["metadata"][key].clone())).collect();
        metadata["ownerReferences"] = json!([cluster]);
        self.create(json!({"kind": object["kind"], "metadata": metadata, "spec": object["spec"]}))
            .await
    }

    /// Moves the object at `path` to `target` in the steps of `clusterctl move`.
    pub async fn move_to(&self, path: &str, target: &Self, cluster: &Value) {
        const PAUSED: &str = "cluster.x-k8s.io/paused";
        target.restore(&self.annotate(path, json!({PAUSED: ""})).await, cluster).await;
        let annotations = json!({"clusterctl.cluster.x-k8s.io/delete-for-move": ""});
        self.patch(path, json!({"metadata": {"annotations": annotations, "finalizers": null}}))
            .await;
        self.delete(path).await;
        target.annotate(path, json!({PAUSED: null})).await;
    }

    /// Creates a Ready Node. `addresses` are pairs of a type and an address.
    pub async fn node(&self, name: &str, addresses: &[(&str, &str)]) {
        let addresses: Vec<_> = addresses
            .iter()
            .map(|(kind, address)| json!({"type": kind, "address": address}))
            .collect();
        let status =
            json!({"addresses": addresses, "conditions": [{"type": "Ready", "status": "True"}]});
        self.create(json!({"kind": "Node", "metadata": {"name": name}, "status": status})).await;
    }

    /// Creates a Node with its status in one write, as a kubelet does.
    pub async fn register(&self, node: Value) -> Value {
        self.post(&path("nodes", "", ""), node).await
    }

    /// Creates the pod of a VM on the node `host`.
    pub async fn vm_pod(&self, namespace: &str, name: &str, labels: Value, ip: &str, ready: bool) {
        self.appears(&path("serviceaccounts", namespace, "default")).await;
        let conditions = json!([{"type": "Ready", "status": if ready { "True" } else { "False" }}]);
        self.create(json!({
            "kind": "Pod",
            "metadata": {"name": name, "namespace": namespace, "labels": labels},
            "spec": {"nodeName": "host", "terminationGracePeriodSeconds": 0, "containers": [{"name": "compute", "image": "none"}]},
            "status": {"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}], "conditions": conditions},
        }))
        .await;
    }

    /// Gives a Service its ingress once it exists, as a load balancer implementation would.
    pub async fn assign(&self, service: &str, ingress: Value) {
        self.appears(service).await;
        self.patch(
            &format!("{service}/status"),
            json!({"status": {"loadBalancer": {"ingress": ingress}}}),
        )
        .await;
    }

    /// Records an Event on a Service once it exists, as a load balancer implementation would.
    pub async fn report(&self, service: &str, kind: &str, reason: &str, message: &str) {
        let meta = self.appears(service).await["metadata"].take();
        // Times are in whole seconds, and a status from the same second would count as the later one.
        let writes = meta["managedFields"].as_array().into_iter().flatten();
        let status = writes.filter(|write| write["subresource"] == "status");
        let written = status.map(|write| text(write, "/time")).max().unwrap_or_default();
        let now = || format!("{:.0}", Timestamp::now());
        until("the second of the last status is over", async || *now() > *written).await;
        self.create(json!({
            "kind": "Event",
            "metadata": {"generateName": "report-", "namespace": meta["namespace"]},
            "involvedObject": {"apiVersion": "v1", "kind": "Service", "namespace": meta["namespace"], "name": meta["name"], "uid": meta["uid"]},
            "type": kind,
            "reason": reason,
            "message": message,
            "source": {"component": "stand-in"},
            "lastTimestamp": now(),
        }))
        .await;
    }

    /// The Events about the objects named `name`, oldest first, as `Reason: message`.
    pub async fn events(&self, namespace: &str, name: &str) -> Vec<String> {
        let mut events = self
            .list(&format!(
                "{}?fieldSelector=involvedObject.name%3D{name}",
                path("events", namespace, "")
            ))
            .await;
        events.sort_by_key(|event| text(event, "/metadata/resourceVersion").parse::<u64>().ok());
        events
            .iter()
            .map(|event| format!("{}: {}", text(event, "/reason"), text(event, "/message")))
            .collect()
    }

    /// Waits for an Event about `name` that has `words`, and returns it.
    pub async fn event(&self, namespace: &str, name: &str, words: &str) -> String {
        crate::eventually(async || {
            let events = self.events(namespace, name).await;
            events
                .iter()
                .rfind(|event| event.contains(words))
                .cloned()
                .ok_or_else(|| format!("no Event has {words:?}: {events:#?}"))
        })
        .await
    }
}

/// The name that cloud-provider-kubevirt gives the infra Service of a tenant's `service`.
pub fn infra_name(service: &Value) -> String {
    format!("a{:.31}", text(service, "/metadata/uid").replace('-', ""))
}
