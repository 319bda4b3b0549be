//! Many clusters: the time to ready, and what they cost once they have settled.

use std::time::Duration;

use serde_json::json;
use testbed::{Daemon, StandIn, path};

use crate::{
    gateway,
    measure::{
        QUIET, Rounds, Watch, connections, cpu_seconds, descriptors, each, memory, tally, timed,
        writes,
    },
    rig::{self, Rig},
};

pub const HEADER: &str = "| Fleet | All ready | Bare writes | Ratio | infralb's CPU time | MiB idle | MiB settled (peak) | \
    Server's descriptors | Connections, peak / settled | Watches on the infra cluster | Streams on each server | \
    Requests when settled | Writes on restart | `status` | Bare lists | Ratio |\n\
    | --- | --- | --- | --- | --- | --- | --- | --- | --- | --- | --- | --- | --- | --- | --- | --- |";

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    OneNamespace,
    /// A namespace and a Secret each. The Secrets hold the same credentials.
    Spread,
    /// The same, with other credentials in each Secret.
    OwnTokens,
    /// One namespace, with two servers, TLS, authentication and a lease.
    AsDeployed,
    /// One namespace, behind one Gateway.
    BehindGateway,
}

#[derive(Clone, Copy)]
pub struct Fleet {
    pub name: &'static str,
    count: usize,
    layout: Layout,
}

struct Running {
    /// The servers, and then the controller.
    daemons: Vec<Daemon>,
    rig: Rig,
    /// MiB, before the controller saw the fleet.
    idle: u64,
    all_ready: Duration,
}

pub const FLEETS: [Fleet; 11] = [
    Fleet { name: "500", count: 500, layout: Layout::OneNamespace },
    Fleet { name: "1000", count: 1_000, layout: Layout::OneNamespace },
    Fleet { name: "5000", count: 5_000, layout: Layout::OneNamespace },
    Fleet { name: "10000", count: 10_000, layout: Layout::OneNamespace },
    Fleet { name: "500-spread", count: 500, layout: Layout::Spread },
    Fleet { name: "5000-spread", count: 5_000, layout: Layout::Spread },
    Fleet { name: "500-tokens", count: 500, layout: Layout::OwnTokens },
    Fleet { name: "5000-tokens", count: 5_000, layout: Layout::OwnTokens },
    Fleet { name: "1000-deployed", count: 1_000, layout: Layout::AsDeployed },
    Fleet { name: "1000-gateway", count: 1_000, layout: Layout::BehindGateway },
    Fleet { name: "1-gateway", count: 1, layout: Layout::BehindGateway },
];

impl Fleet {
    pub async fn run(self) {
        let mut rounds = Rounds::default();
        let Running { mut daemons, rig, idle, .. } = loop {
            let bare = self.bare_writes(&self.prepare().await).await;
            let running = Box::pin(self.start()).await;
            rounds.push(running.all_ready, bare);
            eprintln!("{}: {rounds}", self.name);
            if rounds.is_complete() {
                break running;
            }
        };
        let cpu = cpu_seconds(&daemons);
        let busy = connections(&daemons[0], rig.infra.plane.port);

        settle(&daemons).await;
        let settled = tally(rig.requests_during(tokio::time::sleep(QUIET)).await);
        let descriptors = descriptors(&daemons[0]);
        let (now, peak) = (memory(&daemons, "VmRSS"), memory(&daemons, "VmHWM"));
        let quiet = connections(&daemons[0], rig.infra.plane.port);
        let streams = streams(&daemons).await;

        let [management, infra] =
            [&rig.management, &rig.infra].map(|cluster| cluster.plane.requests("infralb"));
        let watches = infra.iter().filter(|request| request.starts_with("watch ")).count();
        eprintln!("{}, management: {}; infra: {}", self.name, tally(management), tally(infra));

        let restart = rig.requests_during(self.restart(&mut daemons)).await;
        let status = self.status(&rig).await;
        println!(
            "| {} | {rounds} | {cpu:.1} s | {idle} | {now} ({peak}) | {descriptors} | {busy} / {quiet} | \
             {watches} | {streams:?} | {settled} | {} | {status} |",
            self.name,
            writes(restart),
        );
    }

    /// A cold `infralb status`, beside one list of each kind that it has to read.
    async fn status(self, rig: &Rig) -> Rounds {
        let mut lists = vec![
            (&rig.management.bare, "kubevirtclusters"),
            (&rig.management.bare, "clusters"),
            (&rig.infra.bare, "services"),
        ];
        if self.is_spread() {
            lists.push((&rig.management.bare, "secrets"));
        }
        let mut rounds = Rounds::default();
        // These are short, so even a run of one round has three.
        for _ in 0..3 {
            let bare = timed(async {
                for (kube, plural) in &lists {
                    kube.list(&path(plural, "", "")).await;
                }
            });
            let bare = bare.await;
            let ours = timed(async {
                let table = rig.cli("status -A").await;
                assert_eq!(table.matches(":6443").count(), self.count, "{table:.2000}");
            });
            rounds.push(ours.await, bare);
        }
        rounds
    }

    /// Starts the controller on a fresh fleet, and returns once every cluster is ready.
    async fn start(self) -> Running {
        let (rig, deployed) = (self.prepare().await, self.layout == Layout::AsDeployed);
        let is_behind_gateway = self.layout == Layout::BehindGateway;
        let _allocator = (!is_behind_gateway).then(|| StandIn::start(rig.infra.bare.clone()));
        let _gateway =
            is_behind_gateway.then(|| gateway::stand_in(rig.infra.bare.clone(), "TLSRoute"));
        let mut daemons = vec![rig.server(deployed).await];
        if deployed {
            daemons.push(rig.server(true).await);
        }
        let idle = idle_memory(&rig, &daemons, deployed).await;

        let mut watch = Watch::open(&rig.management.bare, &path("kubevirtclusters", "", "")).await;
        let all_ready = timed(async {
            daemons.push(rig.controller("controller", &daemons, deployed).await);
            watch.sees_objects(self.count, &[r#""ready":true"#]).await;
        })
        .await;
        Running { daemons, rig, idle, all_ready }
    }

    fn is_spread(self) -> bool {
        matches!(self.layout, Layout::Spread | Layout::OwnTokens)
    }

    fn names(self, index: usize) -> (String, String) {
        (if self.is_spread() { format!("n{index}") } else { "lab".into() }, format!("c{index}"))
    }

    /// Fresh API servers with the fleet's objects, which nothing has acted on.
    async fn prepare(self) -> Rig {
        let rig = Rig::start().await;
        if self.layout == Layout::BehindGateway {
            gateway::install(&rig.infra.plane.kube()).await;
        }
        each(0..self.count, async |index| {
            let (namespace, name) = self.names(index);
            match self.layout {
                Layout::Spread => rig.home(&namespace, None).await,
                Layout::OwnTokens => rig.home(&namespace, Some(&rig.infra.config().await)).await,
                Layout::OneNamespace | Layout::AsDeployed => {}
                Layout::BehindGateway => return gateway::cluster(&rig, &namespace, &name).await,
            }
            rig.cluster(&namespace, &name).await;
        })
        .await;
        rig
    }

    /// The finalizer, any namespace, the Service, its address or its route and that one's
    /// acceptance, the endpoint and the status.
    async fn bare_writes(self, rig: &Rig) -> Duration {
        let (management, infra) = (&rig.management.bare, &rig.infra.bare);
        let conditions = ["Ready", "LoadBalancerAvailable"].map(|kind| {
            json!({"type": kind, "status": "True", "reason": "Available", "message": "It answers.", "lastTransitionTime": "2026-01-01T00:00:00Z"})
        });
        let status = json!({"status": {"ready": true, "initialization": {"provisioned": true}, "conditions": conditions}});
        timed(each(0..self.count, async |index| {
            let (namespace, name) = self.names(index);
            let object = path("kubevirtclusters", &namespace, &name);
            management
                .patch(&object, json!({"metadata": {"finalizers": ["infralb.io/load-balancer"]}}))
                .await;
            if self.is_spread() {
                infra.namespace(&namespace).await;
            }
            if self.layout == Layout::BehindGateway {
                gateway::bare_writes(infra, &namespace, &name, "control-planes", &[6443]).await;
            } else {
                infra.post(&path("services", &namespace, ""), rig::service(&name)).await;
                rig::assign(infra, &path("services", &namespace, &name), "198.18.0.1").await;
            }
            management
                .patch(
                    &object,
                    json!({"spec": {"controlPlaneEndpoint": {"host": "198.18.0.1", "port": 6443}}}),
                )
                .await;
            management.patch(&format!("{object}/status"), status.clone()).await;
        }))
        .await
    }

    /// First the servers under a running controller, which then asks for all its streams at once.
    /// Then everything.
    async fn restart(self, daemons: &mut [Daemon]) {
        for server in daemons.split_last_mut().expect("a controller").1 {
            server.process.terminate().await;
            server.restart().await;
        }
        testbed::until("the controller follows each cluster again", async || {
            streams(daemons).await.iter().sum::<u64>() >= self.count as u64
        })
        .await;
        settle(daemons).await;
        for daemon in daemons.iter_mut().rev() {
            daemon.process.terminate().await;
        }
        for daemon in &mut *daemons {
            daemon.restart().await;
        }
        let controller = daemons.last().expect("a controller");
        let passed =
            async || controller.metric("infralb_reconciles_total").await >= self.count as u64;
        testbed::until("each object has had a pass", passed).await;
        settle(daemons).await;
    }
}

/// How many load balancers are followed on each server.
async fn streams(daemons: &[Daemon]) -> Vec<u64> {
    let servers = &daemons[..daemons.len() - 1];
    futures::future::join_all(servers.iter().map(|server| server.metric("infralb_streams"))).await
}

/// With a controller whose namespace is empty.
async fn idle_memory(rig: &Rig, servers: &[Daemon], deployed: bool) -> u64 {
    let controller = rig.controller("controller --namespace default", servers, deployed).await;
    settle(servers).await;
    memory(servers.iter().chain([&controller]), "VmRSS")
}

/// Waits until no call has reached a server for three seconds.
pub async fn settle(daemons: &[Daemon]) {
    let calls = || {
        futures::future::join_all(daemons.iter().map(|daemon| daemon.metric("infralb_calls_total")))
    };
    loop {
        let before = calls().await;
        tokio::time::sleep(Duration::from_secs(3)).await;
        if calls().await == before {
            return;
        }
    }
}
