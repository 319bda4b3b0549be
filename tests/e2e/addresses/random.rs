//! Random edits, policies and take-overs. `INFRALB_TEST_SEED` and `INFRALB_TEST_ROUNDS` vary them.

use fastrand::Rng;
use serde_json::{Value, json};

use super::{scene::*, site::Site};
use crate::support::{capk::MANAGED_BY, lab::*};

const TEMPLATE: &str = "/spec/controlPlaneServiceTemplate";

struct Member {
    cluster: Cluster,
    is_managed: bool,
    /// Patches that take back the edits which infralb has not accepted, oldest first.
    undo: Vec<Value>,
}

struct Work {
    scene: Scene,
    rng: Rng,
    members: Vec<Member>,
    steps: usize,
    accepted: usize,
    refused: usize,
}

/// A merge patch that puts `value` at a JSON pointer.
fn patch(pointer: &str, value: Value) -> Value {
    let keys = pointer.rsplit('/').filter(|key| !key.is_empty());
    keys.fold(value, |value, key| json!({key.replace("~1", "/"): value}))
}

impl Work {
    fn pool(&mut self) -> String {
        self.scene.pool(self.rng.choice(["main", "gold", "other", "missing"]).unwrap())
    }

    /// A JSON pointer into a KubevirtCluster, and a value for it.
    fn edit(&mut self, own_ip: String) -> (String, Value) {
        let prefix = self.rng.choice(["metallb.io", "metallb.universe.tf"]).unwrap();
        let annotation = |name| format!("{TEMPLATE}/metadata/annotations/{prefix}~1{name}");
        let label = |name| format!("{TEMPLATE}/metadata/labels/{name}");
        let option = |name| format!("/metadata/annotations/infralb.io~1{name}");
        let ip = if self.rng.bool() { own_ip } else { self.scene.ip(self.rng.u8(1..20)) };
        let policies = ["SingleStack", "PreferDualStack", "RequireDualStack"];
        let (pointer, value) = match self.rng.u8(..9) {
            0 => (annotation("address-pool"), self.pool()),
            1 => (annotation("loadBalancerIPs"), ip),
            2 => (option("load-balancer-ip"), ip),
            3 => (label("tier"), self.rng.choice(["gold", "tin"]).unwrap().into()),
            4 => (label("team"), self.rng.lowercase().into()),
            5 => (option("ip-families"), self.rng.choice(["IPv4", "IPv4, IPv6"]).unwrap().into()),
            6 => (option("ip-family-policy"), self.rng.choice(policies).unwrap().into()),
            7 => (option("extra-ports"), self.rng.u16(1..1000).to_string()),
            _ => {
                let kind = self.rng.choice(["LoadBalancer", "NodePort", "ClusterIP"]);
                return (format!("{TEMPLATE}/spec/type"), json!(kind));
            }
        };
        (pointer, if self.rng.u8(..4) == 0 { Value::Null } else { value.into() })
    }

    async fn step(&mut self) {
        let index = self.rng.usize(..self.members.len());
        let kube = self.scene.lab.management.clone();
        let object = self.members[index].cluster.object.clone();
        if !self.members[index].is_managed && self.rng.u8(..3) == 0 {
            println!("{object}: take-over");
            kube.annotate(&object, json!({MANAGED_BY: "infralb"})).await;
            self.members[index].is_managed = true;
        } else {
            let (pointer, value) = self.edit(self.members[index].cluster.ip.clone());
            println!("{object}: {pointer} = {value}");
            let before = json!(kube.get(&object).await.pointer(&pointer));
            self.members[index].undo.push(patch(&pointer, before));
            kube.patch(&object, patch(&pointer, value)).await;
        }
        self.await_verdict(index).await;
    }

    async fn change_policy(&mut self) {
        let key = self.rng.choice([POOL, "metallb.universe.tf/address-pool"]).unwrap();
        let policy = if self.rng.u8(..4) == 0 { json!({}) } else { json!({key: self.pool()}) };
        println!("policy: {policy}");
        self.scene.restart_with_policy(&policy).await;
        for index in 0..self.members.len() {
            self.await_verdict(index).await;
        }
    }

    /// Takes a refused edit back, since it would hide every later one.
    async fn await_verdict(&mut self, index: usize) {
        let member = &mut self.members[index];
        if !member.is_managed {
            return;
        }
        // Some CRDs drop a condition's generation. A condition that comes back has seen the edit.
        let kube = &self.scene.lab.management;
        let status = format!("{}/status", member.cluster.object);
        kube.patch(&status, json!({"status": {"conditions": null}})).await;
        self.steps += 1;
        let mark = template(&json!({"annotations": {"example.net/step": self.steps.to_string()}}));
        kube.patch(&member.cluster.object, mark).await;
        let is_judged =
            |object: &Value| matches!(available(object)["status"].as_str(), Some("True" | "False"));
        let object = self.scene.keeps_address_until(&member.cluster, is_judged).await;
        println!("  {}: {}", member.cluster.name, available(&object)["reason"]);
        let undo = std::mem::take(&mut member.undo);
        if available(&object)["status"] == "True" {
            self.accepted += undo.len();
            return;
        }
        self.refused += undo.len();
        for patch in undo.into_iter().rev() {
            kube.patch(&member.cluster.object, patch).await;
        }
    }
}

pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

pub async fn random_edits_move_no_address(site: Site) {
    let seed = setting("INFRALB_TEST_SEED", 6443);
    let rounds = setting("INFRALB_TEST_ROUNDS", 1);
    let scene = Scene::new(site, "random").await;
    scene.add_ipv6().await;
    // Once it is free, a fresh allocation shows as a move.
    let lowest = scene.occupy(scene.lab.ns, "lowest", &scene.ip(1)).await;
    let own_name = |object: &mut Value| {
        object["spec"]["controlPlaneEndpoint"] = json!({"host": "api.example.net", "port": 6443});
    };
    let mut clusters = vec![
        scene.cluster("plain", |_| ()).await,
        scene.cluster("gold", gold).await,
        scene.cluster("named", own_name).await,
    ];
    for index in 0..4 {
        clusters.push(scene.capk_cluster(&format!("capk-{index}")).await);
    }
    scene.free(&lowest).await;
    let member = |cluster: Cluster| Member {
        is_managed: !cluster.name.starts_with("capk"),
        cluster,
        undo: Vec::new(),
    };
    let members = clusters.into_iter().map(member).collect();
    let history = scene.history().await;
    let rng = Rng::with_seed(seed);
    let mut work = Work { scene, rng, members, steps: 0, accepted: 0, refused: 0 };

    for _ in 0..rounds * 4 {
        for _ in 0..30 {
            work.step().await;
        }
        work.change_policy().await;
    }
    for Member { cluster, .. } in &work.members {
        work.scene.assert_kept(&history, &cluster.service, &cluster.ip).await;
    }
    println!("seed {seed}: {} edits accepted, {} refused", work.accepted, work.refused);
    assert!(work.accepted >= 10 && work.refused >= 10);
}
