//! What the tests of the tenant controller share.

use std::collections::BTreeMap;

use serde_json::{Value, json};
pub use testbed::fixtures::{UNINITIALIZED, infra_name, vmi, waiting_node};
use testbed::{
    Daemon, Kube, eventually,
    fixtures::{condition, kubevirt_cluster, text},
    path,
};

use super::{
    history::History,
    lab::{Lab, Spare},
};

pub const SERVICES: &str = "infralb.io/tenant-services";
pub const NODES: &str = "infralb.io/tenant-nodes";
pub const SHUTDOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";
pub const UPSTREAM: &str = "service.kubernetes.io/load-balancer-cleanup";
pub const WORKER_IP: &str = "10.244.0.9";
pub const REPAIR: &str = "infralb.io/repair-provider-id";

/// A tenant cluster. Its Services are in `default` unless a test says otherwise.
pub struct Tenant {
    pub plane: Spare,
    pub kube: Kube,
}

/// The cluster `prod`, with one worker, and a tenant controller that has `flags`.
pub async fn served(ns: &'static str, flags: &str) -> (Lab, Tenant, Daemon) {
    let (tenant, lab) = (Tenant::start().await, Lab::new(ns).await);
    lab.infra.namespace(ns).await;
    worker_pod(&lab).await;
    let controller = tenant.serve(&lab, flags).await;
    (lab, tenant, controller)
}

/// The pod of `prod`'s worker VM, without which no Service has a backend.
pub async fn worker_pod(lab: &Lab) {
    let labels = vmi(lab.ns, "prod", "worker", WORKER_IP)["metadata"]["labels"].take();
    lab.infra.vm_pod(lab.ns, "worker", labels, WORKER_IP, true).await;
}

/// The load balancer that cloud-provider-kubevirt has made for `prod`'s Service `service`.
pub fn upstreams(lab: &Lab, name: &str, service: &str) -> Value {
    let labels = json!({
        "cluster.x-k8s.io/tenant-service-name": service,
        "cluster.x-k8s.io/tenant-service-namespace": "default",
        "cluster.x-k8s.io/cluster-name": "prod",
    });
    let selector =
        json!({"cluster.x-k8s.io/cluster-name": "prod", "cluster.x-k8s.io/role": "worker"});
    json!({
        "kind": "Service",
        "metadata": {"name": name, "namespace": lab.ns, "labels": labels},
        "spec": {"type": "LoadBalancer", "selector": selector, "ports": [{"port": 80, "targetPort": 30080}]},
        "status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.74"}]}},
    })
}

/// Waits until the controller's metric has `count` Services with `reason`.
pub async fn counts(controller: &Daemon, reason: &str, count: u64) {
    eventually(async || {
        let labels = format!("reason=\"{reason}\"");
        let found = controller.metric_with("infralb_tenant_services", &labels).await;
        (found == count).then_some(()).ok_or_else(|| format!("{found} Services are {reason}"))
    })
    .await;
}

/// A KubevirtCluster whose control plane's Service is another manager's.
pub async fn cluster(lab: &Lab, name: &str) -> String {
    let mut object = kubevirt_cluster(lab.ns, name);
    object["metadata"]["annotations"] = json!({SERVICES: "true"});
    lab.management.owned(object, "RKE2ControlPlane").await
}

/// A Machine and its KubevirtMachine, as they are before their Node has been matched.
pub async fn machine(lab: &Lab, cluster: &str, name: &str) {
    let labels = json!({"cluster.x-k8s.io/cluster-name": cluster});
    let metadata = json!({"name": name, "namespace": lab.ns, "labels": labels});
    let spec = json!({"providerID": format!("kubevirt://{name}")});
    lab.management
        .create(json!({"kind": "KubevirtMachine", "metadata": metadata, "spec": spec}))
        .await;
    let reference = json!({"apiGroup": "infrastructure.cluster.x-k8s.io", "kind": "KubevirtMachine", "name": name});
    let spec = json!({"clusterName": cluster, "bootstrap": {"dataSecretName": name}, "infrastructureRef": reference});
    lab.management.create(json!({"kind": "Machine", "metadata": metadata, "spec": spec})).await;
}

pub fn at(name: &str) -> String {
    path("services", "default", name)
}

pub fn shown(service: &Value) -> &Value {
    condition(service, "infralb.io/LoadBalancerAvailable")
}

pub fn shown_ip(service: &Value) -> &str {
    text(service, "/status/loadBalancer/ingress/0/ip")
}

pub fn has_taint(node: &Value, key: &str) -> bool {
    node["spec"]["taints"].as_array().into_iter().flatten().any(|taint| taint["key"] == key)
}

pub fn ready_addresses<'a>(slices: impl IntoIterator<Item = &'a Value>) -> Vec<&'a str> {
    let all = slices.into_iter().filter_map(|slice| slice["endpoints"].as_array()).flatten();
    let ready = all.filter(|backend| backend["conditions"]["ready"] == true);
    ready.map(|backend| text(backend, "/addresses/0")).collect()
}

/// `history` is that of one Service's slices.
pub async fn assert_always_a_backend(history: &History) {
    let mut slices = BTreeMap::new();
    for (name, slice) in history.changes().await {
        slices.insert(name.clone(), slice);
        let has_backend = !ready_addresses(slices.values()).is_empty();
        assert!(has_backend, "no backend after the change to {name}");
    }
}

/// Waits until the ready backends of the lab's Services are exactly `expected`.
pub async fn backends(lab: &Lab, expected: &[&str]) {
    eventually(async || {
        let slices = lab.infra.list(&path("endpointslices", lab.ns, "")).await;
        let mut found = ready_addresses(&slices);
        found.sort_unstable();
        (found == expected).then_some(()).ok_or_else(|| format!("the backends are {found:?}"))
    })
    .await;
}

impl Tenant {
    pub async fn start() -> Self {
        let plane = Spare::take().await;
        Self { kube: plane.kube(), plane }
    }

    /// Becomes the cluster `name`, with one Node, and asks for its Services to be served.
    pub async fn register(&self, lab: &Lab, name: &str) {
        self.node("worker", "kubevirt://worker").await;
        self.join(lab, name).await;
        cluster(lab, name).await;
    }

    /// Registers as `prod`, and starts a tenant controller that has `flags`.
    pub async fn serve(&self, lab: &Lab, flags: &str) -> Daemon {
        self.register(lab, "prod").await;
        lab.start(&format!("tenant-controller {flags}")).await
    }

    /// Sets a Node's condition `Ready`.
    pub async fn set_ready(&self, node: &str, status: &str) {
        let patch = json!({"status": {"conditions": [{"type": "Ready", "status": status}]}});
        self.kube.patch(&format!("{}/status", path("nodes", "", node)), patch).await;
    }

    /// Waits until a Node has lost the taint of its cloud provider, and returns it.
    pub async fn initialized(&self, node: &str) -> Value {
        self.kube.until(&path("nodes", "", node), |node| !has_taint(node, UNINITIALIZED)).await
    }

    /// The messages of infralb's warnings.
    pub async fn warnings(&self) -> Vec<String> {
        let list =
            format!("{}?fieldSelector=type%3DWarning,source%3Dinfralb", path("events", "", ""));
        self.kube.list(&list).await.iter().map(|event| text(event, "/message").into()).collect()
    }

    /// Stores its kubeconfig, as Cluster API does.
    pub async fn join(&self, lab: &Lab, cluster: &str) {
        let (name, config) = (format!("{cluster}-kubeconfig"), self.plane.admin_config());
        lab.management.secret(lab.ns, &name, &[("value", &config)]).await;
    }

    pub async fn node(&self, name: &str, provider_id: &str) -> Value {
        self.kube.create(json!({"kind": "Node", "metadata": {"name": name}, "spec": {"providerID": provider_id}})).await
    }

    /// Creates a LoadBalancer Service on port 80, with `spec` on top. Returns its infra name.
    pub async fn service(&self, name: &str, spec: Value) -> String {
        let mut whole = json!({"type": "LoadBalancer", "ports": [{"port": 80}]});
        whole.as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
        infra_name(&self.kube.create(json!({"kind": "Service", "metadata": {"name": name, "namespace": "default"}, "spec": whole})).await)
    }

    /// Says, as the tenant's EndpointSlice controller would, which nodes have a ready pod.
    pub async fn ready_pods(&self, service: &str, nodes: &[&str]) {
        self.pods(service, nodes, &[]).await;
    }

    /// The same, with the nodes whose pods are terminating and still serve.
    pub async fn pods(&self, service: &str, ready: &[&str], terminating: &[&str]) {
        let pod = |node: &str, ready: bool, terminating: bool| {
            let conditions = json!({"ready": ready, "serving": ready || terminating, "terminating": terminating});
            json!({"addresses": ["10.42.0.2"], "nodeName": node, "conditions": conditions})
        };
        let mut endpoints = vec![pod("unready", false, false)];
        endpoints.extend(ready.iter().map(|node| pod(node, true, false)));
        endpoints.extend(terminating.iter().map(|node| pod(node, false, true)));
        let slice = path("endpointslices", "default", service);
        if self.kube.get(&slice).await.is_null() {
            let metadata = json!({"name": service, "namespace": "default", "labels": {"kubernetes.io/service-name": service}});
            self.kube
                .create(
                    json!({"kind": "EndpointSlice", "metadata": metadata, "addressType": "IPv4"}),
                )
                .await;
        }
        self.kube.patch(&slice, json!({"endpoints": endpoints})).await;
    }

    /// Waits until a Service's condition has `reason`, and returns the Service.
    pub async fn cause(&self, name: &str, reason: &str) -> Value {
        self.kube.until(&at(name), |service| shown(service)["reason"] == reason).await
    }
}
