//! The objects that a user of Cluster API makes, and what KubeVirt would make of them.

use serde_json::{Value, json};
use testbed::{fixtures::kubevirt_cluster, path};

use super::rig::Rig;
use crate::support::tenancy::{Tenant, vmi};

const CORE: &str = "cluster.x-k8s.io/v1beta2";
const KUBEADM: &str = "controlplane.cluster.x-k8s.io/v1beta2";
const CAPK: &str = "infrastructure.cluster.x-k8s.io/v1alpha1";
const KUBERNETES: &str = "v1.34.3";

/// A reference by group, as objects have them.
fn reference(version: &str, kind: &str, name: &str) -> Value {
    json!({"apiGroup": version.split('/').next(), "kind": kind, "name": name})
}

/// A reference by version, as a ClusterClass has them.
fn template(version: &str, kind: &str, name: &str) -> Value {
    json!({"templateRef": {"apiVersion": version, "kind": kind, "name": name}})
}

fn machine_spec() -> Value {
    let vm = json!({"runStrategy": "Always", "template": {"spec": {"domain": {"devices": {}}}}});
    json!({
        "virtualMachineBootstrapCheck": {"checkStrategy": "none"},
        "virtualMachineTemplate": {"spec": vm},
    })
}

impl Rig {
    fn object(&self, version: &str, kind: &str, name: &str, spec: Value) -> Value {
        let metadata = json!({"name": name, "namespace": self.ns});
        let mut object = json!({"apiVersion": version, "kind": kind, "metadata": metadata});
        object["spec"] = spec;
        object
    }

    async fn create(&self, version: &str, kind: &str, name: &str, spec: Value) {
        self.management.create(self.object(version, kind, name, spec)).await;
    }

    /// The manifest of the KubevirtCluster `prod`.
    pub fn kubevirt_cluster(&self, annotations: Value) -> Value {
        let mut object = kubevirt_cluster(self.ns, "prod");
        object["metadata"]["annotations"] = annotations;
        object
    }

    /// A Cluster with no control plane object, whose KubevirtCluster has `annotations`.
    pub async fn plain_cluster(&self, annotations: Value) {
        self.management.create(self.kubevirt_cluster(annotations)).await;
        let spec = json!({"infrastructureRef": reference(CAPK, "KubevirtCluster", "prod")});
        self.create(CORE, "Cluster", "prod", spec).await;
    }

    /// A Cluster with a `KubeadmControlPlane` of one machine.
    pub async fn kubeadm_cluster(&self, annotations: Value) {
        self.management.create(self.kubevirt_cluster(annotations)).await;
        self.machine_template().await;
        let machines =
            json!({"infrastructureRef": reference(CAPK, "KubevirtMachineTemplate", "vm")});
        let spec =
            json!({"replicas": 1, "version": KUBERNETES, "machineTemplate": {"spec": machines}});
        self.create(KUBEADM, "KubeadmControlPlane", "prod", spec).await;
        let spec = json!({
            "infrastructureRef": reference(CAPK, "KubevirtCluster", "prod"),
            "controlPlaneRef": reference(KUBEADM, "KubeadmControlPlane", "prod"),
        });
        self.create(CORE, "Cluster", "prod", spec).await;
    }

    async fn machine_template(&self) {
        let spec = json!({"template": {"spec": machine_spec()}});
        self.create(CAPK, "KubevirtMachineTemplate", "vm", spec).await;
    }

    /// A Cluster from a ClusterClass, whose `KubevirtClusterTemplate` has `annotations`.
    pub async fn class_cluster(&self, annotations: Value) {
        self.machine_template().await;
        let spec = json!({"template": {"spec": {"kubeadmConfigSpec": {"format": "cloud-config"}}}});
        self.create(KUBEADM, "KubeadmControlPlaneTemplate", "kubeadm", spec).await;
        let mut control_plane = template(KUBEADM, "KubeadmControlPlaneTemplate", "kubeadm");
        control_plane["machineInfrastructure"] = template(CAPK, "KubevirtMachineTemplate", "vm");
        let infrastructure = self.cluster_template("first", annotations).await;
        let spec = json!({"infrastructure": infrastructure, "controlPlane": control_plane});
        let class = self.object(CORE, "ClusterClass", "class", spec);
        self.management.post(&self.classes(), class).await;
        let topology = json!({
            "classRef": {"name": "class"},
            "version": KUBERNETES,
            "controlPlane": {"replicas": 1},
        });
        self.create(CORE, "Cluster", "prod", json!({"topology": topology})).await;
    }

    /// Points the ClusterClass at a new template with `annotations`, since a template is immutable.
    pub async fn change_class(&self, name: &str, annotations: Value) {
        let spec = json!({"infrastructure": self.cluster_template(name, annotations).await});
        self.management.patch(&format!("{}/class", self.classes()), json!({"spec": spec})).await;
    }

    fn classes(&self) -> String {
        format!("/apis/{CORE}/namespaces/{}/clusterclasses", self.ns)
    }

    /// Makes a `KubevirtClusterTemplate`, and returns a reference to it.
    async fn cluster_template(&self, name: &str, annotations: Value) -> Value {
        let spec = kubevirt_cluster(self.ns, "prod")["spec"].take();
        let spec = json!({"template": {"metadata": {"annotations": annotations}, "spec": spec}});
        self.create(CAPK, "KubevirtClusterTemplate", name, spec).await;
        template(CAPK, "KubevirtClusterTemplate", name)
    }

    /// Makes a control plane Machine, boots its VM and joins it to `tenant` as a Node with
    /// `provider_id`. Returns the Machine's path.
    pub async fn machine(&self, tenant: &Tenant, name: &str, provider_id: &str) -> String {
        let kube = &self.management;
        let labels = json!({"cluster.x-k8s.io/cluster-name": "prod"});
        // Core reads only the Secrets that have the label.
        for (secret, value) in
            [("prod-kubeconfig", &*tenant.plane.admin_config()), ("boot", "#cloud-config\n")]
        {
            kube.secret(self.ns, secret, &[("value", value)]).await;
            let patch = json!({"metadata": {"labels": labels}});
            kube.patch(&path("secrets", self.ns, secret), patch).await;
        }
        self.create(CAPK, "KubevirtMachine", name, machine_spec()).await;
        let spec = json!({
            "clusterName": "prod",
            "bootstrap": {"dataSecretName": "boot"},
            "infrastructureRef": reference(CAPK, "KubevirtMachine", name),
        });
        let mut machine = self.object(CORE, "Machine", name, spec);
        machine["metadata"]["labels"] = json!({"cluster.x-k8s.io/control-plane": ""});
        kube.create(machine).await;

        self.infra.appears(&format!("{}/{name}", self.vms())).await;
        let mut instance = vmi(self.ns, "prod", name, "203.0.113.2");
        instance["metadata"]["labels"]["cluster.x-k8s.io/role"] = "control-plane".into();
        instance["status"]["conditions"] = json!([
            {"type": "Ready", "status": "True"},
            {"type": "LiveMigratable", "status": "True"},
        ]);
        self.infra.create(instance).await;
        tenant.node(name, provider_id).await;
        path("machines", self.ns, name)
    }
}
