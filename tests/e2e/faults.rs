//! Random work under random faults. `INFRALB_TEST_SEED` and `INFRALB_TEST_ROUNDS` vary it.

use std::collections::{BTreeSet, HashMap};

use fastrand::Rng;
use http::Method;
use infralb::v1;
use serde_json::{Value, json};
use testbed::{
    ControlPlane, Daemon, Link, Proxy, Setup, StandIn, crds, eventually,
    fixtures::{kubevirt_cluster, text},
    path, until,
};

use crate::lab::*;

const OBJECTS: usize = 200;
/// The first few names are taken by Services that are not the objects'.
const TAKEN: usize = 10;

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillServer(usize),
    KillController,
    KillInfra,
    /// The link to the infra cluster, or to one of the servers.
    Break(usize, Link),
    /// Long enough for deadlines to pass.
    StallInfra,
}

const FAULTS: [Fault; 9] = [
    Fault::KillServer(0),
    Fault::KillServer(1),
    Fault::KillController,
    Fault::KillInfra,
    Fault::Break(0, Link::Cut),
    Fault::Break(0, Link::Stalled),
    Fault::Break(1, Link::Cut),
    Fault::Break(2, Link::Stalled),
    Fault::StallInfra,
];

struct Work {
    lab: Lab,
    rng: Rng,
    owners: Vec<Value>,
    /// The first endpoint seen on each object, by UID.
    endpoints: HashMap<String, String>,
    steps: usize,
}

impl Work {
    async fn steps(&mut self, count: usize) {
        for _ in 0..count {
            self.step().await;
        }
        self.objects().await;
    }

    async fn step(&mut self) {
        let (index, kube, ns) = (self.rng.usize(..OBJECTS), &self.lab.management, self.lab.ns);
        let name = format!("c{index}");
        let (method, name, body) = match self.rng.u8(..10) {
            0..4 => {
                let mut object = kubevirt_cluster(ns, &name);
                object["metadata"]["ownerReferences"] = json!([self.owners[index]]);
                (Method::POST, String::new(), object)
            }
            4..7 => {
                let annotations =
                    json!({"infralb.io/extra-ports": self.rng.u16(1..1000).to_string()});
                (Method::PATCH, name, json!({"metadata": {"annotations": annotations}}))
            }
            7..9 => (Method::DELETE, name, Value::Null),
            _ => return self.meddle(index),
        };
        self.steps += 1;
        match kube.send(method, &path("kubevirtclusters", ns, &name), &body).await {
            Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => {}
            result => drop(result.unwrap()),
        }
    }

    /// Another owner tries to delete a Service, and to adopt one that has an owner.
    fn meddle(&self, index: usize) {
        let (mut rpc, taken) = (self.lab.rpc.clone(), format!("c{}-lb", index % (TAKEN / 2) * 2));
        let ensure = v1::EnsureLoadBalancerRequest { adopt: true, ..self.lab.request(&taken) };
        let target = Some(self.lab.target(&format!("c{index}-lb")));
        tokio::spawn(async move {
            rpc.delete_load_balancer(v1::DeleteLoadBalancerRequest {
                r#ref: target,
                ..Default::default()
            })
            .await
            .ok();
            rpc.ensure_load_balancer(ensure).await.ok();
        });
    }

    /// Lists the objects, and checks that no endpoint has changed.
    async fn objects(&mut self) -> Vec<Value> {
        let objects = self.lab.management.list(&path("kubevirtclusters", self.lab.ns, "")).await;
        for object in &objects {
            let (uid, now) = (text(object, "/metadata/uid"), published(object));
            if self.endpoints.contains_key(uid) || !now.starts_with(':') {
                assert_eq!(*self.endpoints.entry(uid.into()).or_insert(now.clone()), now);
            }
        }
        objects
    }

    /// The number of objects, once each has exactly its Service and no other Service is left.
    async fn settled(&mut self, taken: &[Value]) -> Result<usize, String> {
        let (objects, services) =
            (self.objects().await, self.lab.infra.list(&self.lab.service("")).await);
        let name = |object: &Value| text(object, "/metadata/name").to_owned();
        let mut spare: HashMap<_, _> =
            services.iter().map(|service| (name(service), service)).collect();
        for service in taken {
            assert_eq!(
                spare.remove(&name(service)),
                Some(service),
                "another's Service was changed"
            );
        }
        for object in &objects {
            let extra = text(object, "/metadata/annotations/infralb.io~1extra-ports");
            let fits = match spare.remove(&format!("{}-lb", name(object))) {
                None => available(object)["reason"] == "NameTaken",
                Some(service) => {
                    available(object)["reason"] == "Available"
                        && published(object)
                            == format!(
                                "{}:6443",
                                text(service, "/status/loadBalancer/ingress/0/ip")
                            )
                        && service["spec"]["ports"][1]["port"].as_u64() == extra.parse().ok()
                }
            };
            if !fits || !object["metadata"]["deletionTimestamp"].is_null() {
                return Err(format!("{} has not settled: {}", name(object), object["status"]));
            }
        }
        let leaked: BTreeSet<_> = spare.into_keys().collect();
        leaked.is_empty().then_some(objects.len()).ok_or_else(|| format!("leaked: {leaked:?}"))
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

#[tokio::test]
async fn nothing_leaks_or_moves_and_everything_settles() {
    let (seed, rounds) = (setting("INFRALB_TEST_SEED", 6443), setting("INFRALB_TEST_ROUNDS", 1));
    let (management, mut infra) =
        tokio::join!(ControlPlane::start(Setup::default()), ControlPlane::start(Setup::default()));
    crds::install_usual(&management.kube()).await;
    let (lab, serve) = (
        Lab::on(&management, &infra, "faults", "").await,
        format!("serve --kubeconfig {}", management.kubeconfig()),
    );
    let mut second = Daemon::run(INFRALB, &serve).await;
    let links = [
        Proxy::start(infra.port).await,
        Proxy::start(lab.server.port).await,
        Proxy::start(second.port).await,
    ];
    lab.use_kubeconfig(&infra.admin_config_via(links[0].port)).await;
    let servers = format!("http://127.0.0.1:{},http://127.0.0.1:{}", links[1].port, links[2].port);
    let mut controller = lab.start(&format!("controller --server {servers}")).await;
    let _stand_in = StandIn::start(infra.kube());

    lab.infra.namespace(lab.ns).await;
    let mut owners = Vec::new();
    for index in 0..TAKEN {
        let annotations =
            (index % 2 == 0).then(|| json!({"infralb.io/owner": "Other/faults/owner"}));
        let metadata = json!({"name": format!("c{index}-lb"), "namespace": lab.ns, "annotations": annotations});
        lab.infra
            .create(
                json!({"kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 80}]}}),
            )
            .await;
    }
    let taken = lab.infra.list(&lab.service("")).await;
    for index in 0..OBJECTS {
        owners.push(
            lab.management.cluster(lab.ns, &format!("c{index}"), "KubeadmControlPlane").await,
        );
    }
    let mut work =
        Work { lab, rng: Rng::with_seed(seed), owners, endpoints: HashMap::new(), steps: 0 };

    for _ in 0..rounds {
        let mut faults = FAULTS;
        work.rng.shuffle(&mut faults);
        for fault in faults {
            work.steps(100).await;
            let broken = |server: &Daemon| server.process.log().matches("a watch broke").count();
            let before = broken(&work.lab.server);
            match fault {
                Fault::KillServer(index) => {
                    [&mut work.lab.server, &mut second][index].process.kill();
                }
                Fault::KillController => controller.process.kill(),
                Fault::KillInfra => infra.crash(),
                Fault::Break(index, link) => links[index].set(link),
                Fault::StallInfra => {
                    eventually(async || {
                        work.lab.get("c0-lb", false).await.map_err(|status| status.to_string())
                    })
                    .await;
                    links[0].set(Link::Stalled);
                }
            }
            let count = work.rng.usize(10..80);
            work.steps(count).await;
            match fault {
                Fault::KillServer(index) => {
                    [&mut work.lab.server, &mut second][index].restart().await;
                }
                Fault::KillController => controller.restart().await,
                Fault::KillInfra => {
                    // kube-apiserver exits if new Services keep upsetting its first check of node ports.
                    links[0].set(Link::Cut);
                    infra.resume().await;
                    links[0].set(Link::Up);
                }
                Fault::Break(index, _) => links[index].set(Link::Up),
                Fault::StallInfra => {
                    until("the stall is noticed", async || broken(&work.lab.server) > before).await;
                    links[0].set(Link::Up);
                }
            }
        }
    }
    let healed = std::time::Instant::now();
    let left = eventually(async || work.settled(&taken).await).await;
    assert!(left > TAKEN && work.endpoints.len() > left - TAKEN);
    println!(
        "seed {seed}: {} faults, {} writes to objects, {} endpoints published, {left} objects settled {:.0?} after the last fault",
        rounds * FAULTS.len() as u64,
        work.steps,
        work.endpoints.len(),
        healed.elapsed()
    );
}
