//! What the tests of the tenant controller share.

use serde_json::{Value, json};
use testbed::{
    ControlPlane, Daemon, Kube, Setup, eventually,
    fixtures::{condition, kubevirt_cluster, text},
    path,
};

use crate::lab::Lab;

pub const SERVICES: &str = "infralb.io/tenant-services";
pub const REPAIR: &str = "infralb.io/repair-provider-id";

/// A tenant cluster. Its Services are in `default` unless a test says otherwise.
pub struct Tenant {
    pub plane: ControlPlane,
    pub kube: Kube,
}

/// The cluster `prod`, with one worker, and a tenant controller that has `flags`.
pub async fn served(ns: &'static str, flags: &str) -> (Lab, Tenant, Daemon) {
    let (tenant, lab) = (Tenant::start().await, Lab::new(ns).await);
    lab.infra.namespace(ns).await;
    tenant.node("worker", "kubevirt://worker").await;
    tenant.join(&lab, "prod").await;
    cluster(&lab, "prod").await;
    let controller = lab.start(&format!("tenant-controller {flags}")).await;
    (lab, tenant, controller)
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

/// A running worker VM.
pub fn vmi(namespace: &str, cluster: &str, name: &str, ip: &str) -> Value {
    let labels =
        json!({"cluster.x-k8s.io/cluster-name": cluster, "cluster.x-k8s.io/role": "worker"});
    json!({
        "kind": "VirtualMachineInstance",
        "metadata": {"name": name, "namespace": namespace, "labels": labels},
        "status": {"phase": "Running", "nodeName": "host", "interfaces": [{"name": "default", "ipAddress": ip}]},
    })
}

/// The name that cloud-provider-kubevirt gives the infra Service.
pub fn infra_name(service: &Value) -> String {
    format!("a{:.31}", text(service, "/metadata/uid").replace('-', ""))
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

/// Waits until the ready backends of the lab's Services are exactly `expected`.
pub async fn backends(lab: &Lab, expected: &[&str]) {
    eventually(async || {
        let slices = lab.infra.list(&path("endpointslices", lab.ns, "")).await;
        let all = slices.iter().filter_map(|slice| slice["endpoints"].as_array()).flatten();
        let ready = all.filter(|backend| backend["conditions"]["ready"] == true);
        let mut found: Vec<_> = ready.map(|backend| text(backend, "/addresses/0")).collect();
        found.sort_unstable();
        (found == expected).then_some(()).ok_or_else(|| format!("the backends are {found:?}"))
    })
    .await;
}

impl Tenant {
    pub async fn start() -> Self {
        let plane = ControlPlane::start(Setup::default()).await;
        Self { kube: plane.kube(), plane }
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
        let pod = |node: &str, ready| json!({"addresses": ["10.42.0.2"], "nodeName": node, "conditions": {"ready": ready}});
        let endpoints: Vec<_> =
            nodes.iter().map(|node| pod(node, true)).chain([pod("unready", false)]).collect();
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
