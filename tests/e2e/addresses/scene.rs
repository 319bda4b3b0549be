//! One scenario's namespace, pools, server and controller.

use std::sync::atomic::{AtomicU8, Ordering};

use serde_json::{Value, json};
use testbed::{
    Daemon, eventually,
    fixtures::{kubevirt_cluster, text},
    path,
};

use super::site::Site;
use crate::support::{capk, history::History, lab::*};

pub const POOL: &str = "metallb.io/address-pool";
/// The first host of the pool `other`.
pub const OTHER: u8 = 100;
/// The first host of the pool `gold`.
pub const GOLD: u8 = 200;

/// It has a subnet of its own, in pools. `main` starts at host 1, `gold` is for Services
/// with the label `tier: gold`, and `other` must be asked for.
pub struct Scene {
    pub lab: Lab,
    pub controller: Daemon,
    subnet: u8,
}

/// A running cluster.
pub struct Cluster {
    pub name: String,
    /// The path of its KubevirtCluster.
    pub object: String,
    /// The path of its Service.
    pub service: String,
    /// The address that its Service got first.
    pub ip: String,
}

pub fn ingress(service: &Value) -> Vec<&str> {
    let entries = service["status"]["loadBalancer"]["ingress"].as_array();
    entries.into_iter().flatten().map(|entry| text(entry, "/ip")).collect()
}

/// A patch to the labels or annotations in a KubevirtCluster's template.
pub fn template(metadata: &Value) -> Value {
    json!({"spec": {"controlPlaneServiceTemplate": {"metadata": metadata}}})
}

pub fn gold(object: &mut Value) {
    object["spec"]["controlPlaneServiceTemplate"]["metadata"] = json!({"labels": {"tier": "gold"}});
}

impl Scene {
    pub async fn new(site: Site, ns: &'static str) -> Self {
        static SUBNETS: AtomicU8 = AtomicU8::new(0);
        let lab = Lab::with_policy_on(site.management, site.infra, ns, "{}").await;
        lab.infra.namespace(ns).await;
        let controller = lab.start("controller").await;
        let scene = Self { lab, controller, subnet: SUBNETS.fetch_add(1, Ordering::Relaxed) };

        let namespaces = [ns, &scene.elsewhere()];
        let selectors = json!([{"matchLabels": {"tier": "gold"}}]);
        let gold = json!({"priority": 1, "namespaces": namespaces, "serviceSelectors": selectors});
        let main = json!({"priority": 2, "namespaces": namespaces});
        scene.add_pool("gold", GOLD, json!({"serviceAllocation": gold})).await;
        scene.add_pool("main", 1, json!({"serviceAllocation": main})).await;
        scene.add_pool("other", OTHER, json!({"autoAssign": false})).await;
        scene.add_pool("probes", 150, json!({"autoAssign": false})).await;
        scene
    }

    /// A second infra namespace that its pools would serve.
    pub fn elsewhere(&self) -> String {
        format!("{}-elsewhere", self.lab.ns)
    }

    pub fn ip(&self, host: u8) -> String {
        format!("198.18.{}.{host}", self.subnet)
    }

    /// The full name of one of its pools.
    pub fn pool(&self, name: &str) -> String {
        format!("{}-{name}", self.lab.ns)
    }

    pub fn range(&self, first: u8) -> String {
        format!("{}-{}", self.ip(first), self.ip(first + 49))
    }

    async fn add_pool(&self, name: &str, first: u8, mut spec: Value) {
        spec["addresses"] = json!([self.range(first)]);
        let metadata = json!({"name": self.pool(name), "namespace": "metallb-system"});
        let pool = json!({"apiVersion": "metallb.io/v1beta1", "kind": "IPAddressPool", "metadata": metadata, "spec": spec});
        self.lab.infra.create(pool).await;
    }

    /// Gives the pool `main` IPv6 addresses too.
    pub async fn add_ipv6(&self) {
        let pools = "/apis/metallb.io/v1beta1/namespaces/metallb-system/ipaddresspools";
        let addresses = [self.range(1), format!("2001:db8:{}::100/120", self.subnet)];
        let patch = json!({"spec": {"addresses": addresses}});
        self.lab.infra.patch(&format!("{pools}/{}", self.pool("main")), patch).await;
    }

    /// Restarts the server with a policy that sets `annotations`.
    pub async fn restart_with_policy(&mut self, annotations: &Value) {
        self.lab
            .files
            .write("policy.yaml", json!({"annotations": {"set": annotations}}).to_string());
        self.lab.server.restart().await;
    }

    /// Makes a cluster from the usual KubevirtCluster after `edit`, and waits until it runs.
    pub async fn cluster(&self, name: &str, edit: impl FnOnce(&mut Value)) -> Cluster {
        let mut manifest = kubevirt_cluster(self.lab.ns, name);
        edit(&mut manifest);
        let has_own_endpoint = manifest["spec"]["controlPlaneEndpoint"].is_object();
        let object = self.lab.management.owned(manifest, "KubeadmControlPlane").await;
        let service = self.lab.service(&format!("{name}-lb"));
        let ip = self.address(&service).await;
        self.lab.cause(&object, "Available").await;
        if !has_own_endpoint {
            let stored = "/metadata/annotations/infralb.io~1published";
            self.lab.infra.until(&service, |service| service.pointer(stored).is_some()).await;
        }
        Cluster { name: name.into(), object, service, ip }
    }

    /// The cluster `prod` on host 2. Host 1 is free, so that a fresh allocation shows as a move.
    pub async fn cluster_above_a_free_address(&self) -> Cluster {
        let lower = self.occupy(self.lab.ns, "lower", &self.ip(1)).await;
        let cluster = self.cluster("prod", |_| ()).await;
        assert_eq!(cluster.ip, self.ip(2));
        self.free(&lower).await;
        cluster
    }

    /// A cluster that is still CAPK's.
    pub async fn capk_cluster(&self, name: &str) -> Cluster {
        self.lab.infra.create(capk::service(self.lab.ns, name)).await;
        let service = self.lab.service(&format!("{name}-lb"));
        let ip = self.address(&service).await;
        let manifest = capk::object(self.lab.ns, name, &ip);
        let object = self.lab.management.owned(manifest, "KubeadmControlPlane").await;
        Cluster { name: name.into(), object, service, ip }
    }

    /// Makes a Service that is not infralb's hold `ip`, and returns its path.
    pub async fn occupy(&self, namespace: &str, name: &str, ip: &str) -> String {
        let metadata = json!({"name": name, "namespace": namespace});
        let spec = json!({"type": "LoadBalancer", "loadBalancerIP": ip, "ports": [{"port": 80}]});
        self.lab.infra.create(json!({"kind": "Service", "metadata": metadata, "spec": spec})).await;
        let service = path("services", namespace, name);
        self.gets(&service, ip).await;
        service
    }

    /// Deletes a Service, and waits until its address is free.
    pub async fn free(&self, service: &str) {
        self.lab.infra.delete(service).await;
        self.provider_catches_up().await;
    }

    /// Waits until a Service has an address, and returns the first.
    pub async fn address(&self, service: &str) -> String {
        let service = self.lab.infra.until(service, |service| !ingress(service).is_empty()).await;
        ingress(&service)[0].into()
    }

    /// Waits until a Service has only `ip`.
    pub async fn gets(&self, service: &str, ip: &str) {
        self.lab.infra.until(service, |service| ingress(service) == [ip]).await;
    }

    /// Returns once the provider, which takes changes in order, has dealt with all so far.
    pub async fn provider_catches_up(&self) {
        let annotations = json!({POOL: self.pool("probes")});
        let metadata = json!({"generateName": "probe-", "annotations": annotations});
        let spec = json!({"type": "LoadBalancer", "ports": [{"port": 80}]});
        let probe = json!({"metadata": metadata, "spec": spec});
        let probe = self.lab.infra.post(&self.lab.service(""), probe).await;
        let probe = self.lab.service(text(&probe, "/metadata/name"));
        self.address(&probe).await;
        self.lab.infra.delete(&probe).await;
    }

    /// Records its infra Services from now on.
    pub async fn history(&self) -> History {
        History::start(&self.lab.infra, &self.lab.service("")).await
    }

    /// Waits until the cluster's object satisfies `holds`, and fails at once if its address goes.
    pub async fn keeps_address_until(
        &self,
        cluster: &Cluster,
        holds: impl Fn(&Value) -> bool,
    ) -> Value {
        eventually(async || {
            let service = self.lab.infra.get(&cluster.service).await;
            assert_has(&service, &cluster.ip);
            let object = self.lab.management.get(&cluster.object).await;
            let status = object["status"].to_string();
            holds(&object).then_some(object).ok_or(status)
        })
        .await
    }

    /// The same, for a reason. Returns the condition.
    pub async fn keeps_address_with(&self, cluster: &Cluster, reason: &str) -> Value {
        let has_reason = |object: &Value| available(object)["reason"] == reason;
        available(&self.keeps_address_until(cluster, has_reason).await).clone()
    }

    /// Checks that the Service has had `ip` throughout `history`, and that the provider is done.
    pub async fn assert_kept(&self, history: &History, service: &str, ip: &str) {
        // A write of the provider's own can set off another.
        self.provider_catches_up().await;
        self.provider_catches_up().await;
        let states = history.of(service.rsplit('/').next().unwrap()).await;
        assert!(!states.is_empty());
        for state in &states {
            assert_has(state, ip);
        }
    }
}

#[track_caller]
fn assert_has(service: &Value, ip: &str) {
    let meta = &service["metadata"];
    assert!(
        ingress(service).contains(&ip),
        "{} lost {ip} and has {:?}, with {} {} {}",
        meta["name"],
        ingress(service),
        meta["labels"],
        meta["annotations"],
        service["spec"],
    );
}
