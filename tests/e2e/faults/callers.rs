//! What acts on the objects: two controllers that elect a leader, or one caller written in Go.

use std::process::Command;

use serde_json::json;
use testbed::{
    ControlPlane, Daemon, Kube, Link, Proxy, Scratch, eventually,
    fixtures::{rule, text},
    path,
};

use crate::support::lab::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    Controller,
    Go,
}

struct Caller {
    daemon: Daemon,
    /// Its way to the management cluster.
    link: Proxy,
}

pub struct Callers {
    all: Vec<Caller>,
    /// The one that is frozen or cut off.
    deposed: Option<usize>,
    management: Kube,
    _files: Scratch,
}

impl Callers {
    pub async fn start(
        program: Program,
        management: &ControlPlane,
        ns: &str,
        servers: [u16; 2],
    ) -> Self {
        let files = Scratch::default();
        let mut all = Vec::new();
        for _ in 0..if program == Program::Go { 1 } else { 2 } {
            let link = Proxy::start(management.port).await;
            let daemon = match program {
                Program::Controller => controller(management, &link, &files, servers).await,
                Program::Go => go_caller(management, &link, &files, servers, ns).await,
            };
            all.push(Caller { daemon, link });
        }
        Self { all, deposed: None, management: management.kube(), _files: files }
    }

    /// Waits until one acts. Those that have ended are restarted, as the kubelet would.
    pub async fn leader(&mut self) -> usize {
        eventually(async || {
            let alone = self.all.len() == 1;
            let mut leaders = Vec::new();
            for (index, Caller { daemon, .. }) in self.all.iter_mut().enumerate() {
                if self.deposed == Some(index) {
                    continue;
                }
                if daemon.process.ended().is_some() {
                    assert!(!daemon.process.log().contains("panic"), "a caller panicked");
                    daemon.restart().await;
                }
                if alone || daemon.leads().await {
                    leaders.push(index);
                }
            }
            if let [leader] = leaders[..] { Ok(leader) } else { Err(format!("{leaders:?} lead")) }
        })
        .await
    }

    /// Also frees the Lease, so that the successor starts while the dead one's calls still run.
    pub async fn kill(&mut self) {
        let leader = self.leader().await;
        self.all[leader].daemon.process.kill();
        for lease in self.management.list(&path("leases", "default", "")).await {
            let lease = path("leases", "default", text(&lease, "/metadata/name"));
            self.management.patch(&lease, json!({"spec": {"holderIdentity": null}})).await;
        }
    }

    pub async fn freeze(&mut self) {
        let leader = self.leader().await;
        self.all[leader].daemon.process.freeze();
        self.deposed = Some(leader);
    }

    pub async fn cut_off(&mut self) {
        let leader = self.leader().await;
        self.all[leader].link.set(Link::Stalled);
        self.deposed = Some(leader);
    }

    /// Waits for the successor of a leader that is frozen or cut off.
    pub async fn succession(&mut self) {
        if self.deposed.is_some() && self.all.len() > 1 {
            self.leader().await;
        }
    }

    /// Lets a deposed leader go on, which must then end.
    pub async fn heal(&mut self) {
        let has_successor = self.all.len() > 1;
        if let Some(index) = self.deposed.take() {
            let Caller { daemon, link } = &mut self.all[index];
            link.set(Link::Up);
            daemon.process.thaw();
            if has_successor {
                daemon.process.end().await;
            }
        }
    }
}

async fn controller(
    management: &ControlPlane,
    link: &Proxy,
    files: &Scratch,
    servers: [u16; 2],
) -> Daemon {
    let config = files.write(&link.port.to_string(), management.admin_config_via(link.port));
    let servers = servers.map(|port| format!("http://127.0.0.1:{port}")).join(",");
    let line = format!("controller --leader-elect --kubeconfig {config} --server {servers}");
    Daemon::run(INFRALB, &line).await
}

async fn go_caller(
    management: &ControlPlane,
    link: &Proxy,
    files: &Scratch,
    servers: [u16; 2],
    ns: &str,
) -> Daemon {
    let program = files.path("testcaller");
    let mut build = Command::new("go");
    build.args(["build", "-C", "go", "-o", &program, "./internal/testcaller"]);
    let (code, _, errors) = run(build).await;
    assert_eq!(code, 0, "{errors}");

    let kube = management.kube();
    kube.account(ns, "provider").await;
    kube.grant((ns, "provider"), ns, &[rule("watch patch", "*")]).await;
    let mut command = Command::new(program);
    command.args([
        format!("--servers={}", servers.map(|port| format!("127.0.0.1:{port}")).join(",")),
        format!("--api=https://127.0.0.1:{}", link.port),
        format!("--api-ca={}", files.write("ca.crt", management.authority.pem())),
        format!("--api-token-file={}", files.write("token", kube.token(ns, "provider", &[]).await)),
        format!("--namespace={ns}"),
    ]);
    Daemon::start_until(command, "started").await
}
