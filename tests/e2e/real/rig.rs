//! What the cases share: one network namespace with a management and an infra cluster.

use std::sync::LazyLock;

use serde_json::{Value, json};
use testbed::{
    ControlPlane, Daemon, Net, Setup, crds,
    fixtures::text,
    path,
    real::{ClusterApi, MetalLb, enter_network, folder},
};

use crate::support::lab::*;

pub const MANAGED_BY: &str = "cluster.x-k8s.io/managed-by";
pub const HAND_BACK: &str = "infralb.io/hand-back";
pub const DRY_RUN: &str = "infralb.io/dry-run";
pub const CAPK_FINALIZER: &str = "kubevirtcluster.infrastructure.cluster.x-k8s.io";
pub const FINALIZER: &str = "infralb.io/load-balancer";

/// A management cluster with Cluster API and CAPK.
pub struct Management {
    pub cluster_api: ClusterApi,
    pub plane: ControlPlane,
}

impl Management {
    pub async fn start() -> Self {
        let plane = ControlPlane::start(Setup { controllers: true, ..Setup::default() }).await;
        Self { cluster_api: ClusterApi::start(&plane).await, plane }
    }
}

pub struct Site {
    pub net: Net,
    pub management: Management,
    /// MetalLB assigns from 192.0.2.0/24, and from 198.51.100.0/24 to those that name `reserve`.
    pub infra: ControlPlane,
    _metallb: MetalLb,
}

/// On a thread of its own, since it outlives the runtime of the test that needs it first.
pub static SITE: LazyLock<Site> = LazyLock::new(|| {
    let start = || {
        let net = enter_network();
        tokio::runtime::Runtime::new().unwrap().block_on(Site::start(net))
    };
    std::thread::spawn(start).join().unwrap()
});

impl Site {
    async fn start(net: Net) -> Self {
        let infra = ControlPlane::start(Setup { controllers: true, ..Setup::default() }).await;
        let kube = infra.kube();
        let vm = crds::small("kubevirt.io", "VirtualMachine", &["v1"], &crds::anything());
        crds::install(&kube, &[vm, crds::vmi()]).await;
        let metallb = MetalLb::start(&infra).await;
        for (name, range) in [("default", "192.0.2.0/24"), ("reserve", "198.51.100.0/24")] {
            kube.create(json!({
                "apiVersion": "metallb.io/v1beta1",
                "kind": "IPAddressPool",
                "metadata": {"name": name, "namespace": "metallb-system"},
                "spec": {"addresses": [range], "autoAssign": name == "default", "avoidBuggyIPs": true},
            }))
            .await;
        }
        Self { net, management: Management::start().await, infra, _metallb: metallb }
    }
}

/// One case's namespace, server and controller. It derefs to its [`Lab`].
///
/// The case's Cluster is called `prod`.
pub struct Rig {
    lab: Lab,
    pub controller: Daemon,
}

impl std::ops::Deref for Rig {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

impl Rig {
    /// Moves the test into the site's network namespace, so call it first.
    pub async fn new(ns: &'static str) -> Self {
        Self::with_flags(ns, "").await
    }

    /// The same, with `flags` for the server.
    pub async fn with_flags(ns: &'static str, flags: &str) -> Self {
        // Without the variable each case says so, and not only the one that starts the site.
        folder();
        SITE.net.enter();
        SITE.infra.kube().namespace(ns).await;
        Self::on(&SITE.management, ns, flags).await
    }

    /// infralb on a further management cluster.
    pub async fn on(management: &Management, ns: &'static str, flags: &str) -> Self {
        let lab = Lab::on(&management.plane, &SITE.infra, ns, flags).await;
        Self { controller: lab.start("controller").await, lab }
    }

    /// The path of the Cluster.
    pub fn cluster(&self) -> String {
        path("clusters", self.ns, "prod")
    }

    /// Waits until the Cluster has its Service's address, and returns the KubevirtCluster's path
    /// and the Service.
    pub async fn provisioned(&self) -> (String, Value) {
        let is_provisioned = |cluster: &Value| {
            cluster["status"]["initialization"]["infrastructureProvisioned"] == true
        };
        let cluster = self.management.until(&self.cluster(), is_provisioned).await;
        let service = self.infra.get(&self.service("prod-lb")).await;
        assert_eq!(published(&cluster), format!("{}:6443", address(&service)));
        let name = text(&cluster, "/spec/infrastructureRef/name");
        (path("kubevirtclusters", self.ns, name), service)
    }

    /// Waits for an Event about the KubevirtCluster at `object` that has `words`.
    pub async fn event(&self, object: &str, words: &str) -> String {
        self.management.event(self.ns, object.rsplit('/').next().unwrap(), words).await
    }

    /// Waits until infralb alone holds the KubevirtCluster.
    pub async fn taken_over(&self, object: &str) {
        self.event(object, "TakenOver").await;
        self.management.until(object, |object| finalizers(object) == [FINALIZER]).await;
    }

    /// Waits until CAPK alone holds the KubevirtCluster, and checks that it has all as it was
    /// `before`. Then CAPK must delete it, with infralb stopped.
    pub async fn returns_to_capk(&mut self, object: &str, before: &Value) {
        let back = |object: &Value| {
            finalizers(object) == [CAPK_FINALIZER]
                && object["metadata"]["annotations"]["infralb.io/placement"].is_null()
                && object["metadata"]["annotations"][MANAGED_BY].is_null()
                // CAPK's own reason, so it reconciles again.
                && available(object)["reason"] == "LoadBalancerAvailable"
        };
        self.management.until(object, back).await;
        self.event(object, "HandedBack").await;
        let after = self.assert_kept(before).await;
        for marks in ["labels", "annotations"] {
            assert_eq!(after["metadata"][marks], before["metadata"][marks]);
        }
        self.controller.process.kill();
        // CAPK looks on the wrong cluster for the VM of a machine that it has not yet worked on.
        if self.management.get(&self.cluster()).await["spec"]["controlPlaneRef"].is_object() {
            self.infra.until(&self.vms(), |list| list["items"][0].is_object()).await;
        }
        self.delete_cluster().await;
    }

    /// Checks that the Service is still the one from `before`, on its addresses, and returns it.
    pub async fn assert_kept(&self, before: &Value) -> Value {
        // MetalLB has one queue: once it has served a new Service, it has seen each earlier edit.
        let marker = json!({
            "metadata": {"generateName": "marker-"},
            "spec": {"type": "LoadBalancer", "ports": [{"port": 80}]},
        });
        let marker = self.infra.post(&self.service(""), marker).await;
        let marker = self.service(text(&marker, "/metadata/name"));
        self.infra.until(&marker, |service| !address(service).is_empty()).await;
        self.infra.delete(&marker).await;

        let after = self.infra.get(&self.service("prod-lb")).await;
        for field in
            ["/metadata/uid", "/status/loadBalancer", "/spec/clusterIP", "/spec/ports/0/nodePort"]
        {
            assert_eq!(after.pointer(field), before.pointer(field), "{field} changed");
        }
        after
    }

    /// Deletes the Cluster, and waits until nothing of it is left on either cluster.
    pub async fn delete_cluster(&self) {
        self.management.delete(&self.cluster()).await;
        self.management.vanishes(&self.cluster()).await;
        let is_empty = |list: &Value| list["items"] == json!([]);
        for plural in ["kubevirtclusters", "machines", "kubevirtmachines"] {
            self.management.until(&path(plural, self.ns, ""), is_empty).await;
        }
        for list in [self.service(""), self.vms(), path("secrets", self.ns, "")] {
            self.infra.until(&list, is_empty).await;
        }
    }

    /// The path of the list of VMs.
    pub fn vms(&self) -> String {
        format!("/apis/kubevirt.io/v1/namespaces/{}/virtualmachines", self.ns)
    }
}

impl Drop for Rig {
    /// The shared controllers are never dropped, so a failed case prints their lines about it.
    fn drop(&mut self) {
        if std::thread::panicking() {
            for process in &SITE.management.cluster_api.processes {
                let log = process.log();
                let lines: Vec<_> = log.lines().filter(|line| line.contains(self.ns)).collect();
                eprintln!("---\n{}", lines[lines.len().saturating_sub(8)..].join("\n"));
            }
        }
    }
}

/// A Service's first ingress IP, or nothing.
pub fn address(service: &Value) -> &str {
    text(service, "/status/loadBalancer/ingress/0/ip")
}

pub fn finalizers(object: &Value) -> Vec<&str> {
    let listed = object["metadata"]["finalizers"].as_array().into_iter().flatten();
    listed.filter_map(Value::as_str).collect()
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
#[should_panic(expected = "runs only in a network namespace")]
async fn controllers_need_a_network_namespace() {
    folder();
    MetalLb::start(&SITE.infra).await;
}
