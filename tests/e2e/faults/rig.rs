//! The processes and links of the fault test, and what can go wrong with them.

use std::time::Duration;

use testbed::{
    ControlPlane, Daemon, Link, Proxy, Scratch, Setup, StandIn, Webhook, crds, eventually, until,
};

use super::callers::{Callers, Program};
use crate::support::lab::*;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    KillServer(usize),
    KillInfra,
    Break(Hop, Link),
    /// Long enough for deadlines to pass.
    StallInfra,
    SlowAdmission,
    KillLeader,
    /// Until its Lease has passed to another.
    FreezeLeader,
    /// Likewise.
    CutOffLeader,
}

#[derive(Clone, Copy, Debug)]
pub enum Hop {
    /// From the callers to one server.
    ToServer(usize),
    /// From one server to the infra cluster, for the objects that name no Secret.
    FromServer(usize),
    /// From both servers to the infra cluster, for the others.
    FromSecret,
}

const LAG: Link = Link::Lagging(Duration::from_millis(150));

pub const FAULTS: [Fault; 14] = [
    Fault::KillServer(0),
    Fault::KillServer(1),
    Fault::KillInfra,
    Fault::Break(Hop::FromSecret, Link::Cut),
    Fault::Break(Hop::FromServer(0), LAG),
    Fault::Break(Hop::FromServer(1), LAG),
    Fault::Break(Hop::FromServer(1), Link::Stalled),
    Fault::Break(Hop::ToServer(0), Link::Cut),
    Fault::Break(Hop::ToServer(1), Link::Stalled),
    Fault::StallInfra,
    Fault::SlowAdmission,
    Fault::KillLeader,
    Fault::FreezeLeader,
    Fault::CutOffLeader,
];

/// The servers run in the infra cluster, so that each can have a way to it of its own.
pub struct Rig {
    callers: Callers,
    callers_abroad: Callers,
    /// Has the first server.
    pub lab: Lab,
    /// A second management cluster, on the same infra namespace.
    pub abroad: Lab,
    second: Daemon,
    to_servers: [Proxy; 2],
    from_servers: [Proxy; 2],
    from_secret: Proxy,
    admission: Webhook,
    infra: ControlPlane,
    _kept: (StandIn, [ControlPlane; 2], Scratch),
}

impl Rig {
    pub async fn start(program: Program) -> Self {
        let start = || ControlPlane::start(Setup::default());
        let (management, other, infra) = tokio::join!(start(), start(), start());
        crds::install_usual(&other.kube()).await;
        crds::install_usual(&management.kube()).await;
        crds::install(&infra.kube(), &crds::gateway_api("v1")).await;
        let files = Scratch::default();
        let mut lab = Lab::on(&infra, &infra, "faults", "").await;
        lab.infra.web_gateway(lab.ns, "192.0.2.80").await;
        let from_secret = Proxy::start(infra.port).await;
        lab.use_kubeconfig(&infra.admin_config_via(from_secret.port)).await;
        let abroad = Lab::on(&other, &infra, lab.ns, "").await;
        abroad.use_kubeconfig(&infra.admin_config_via(from_secret.port)).await;
        lab.management = management.kube();
        lab.management.namespace(lab.ns).await;

        let from_servers = [Proxy::start(infra.port).await, Proxy::start(infra.port).await];
        let serve = async |link: &Proxy| {
            let config = files.write(&link.port.to_string(), infra.admin_config_via(link.port));
            Daemon::run(INFRALB, &format!("serve --kubeconfig {config}")).await
        };
        lab.server = serve(&from_servers[0]).await;
        lab.rpc = connect(&lab.server);
        let second = serve(&from_servers[1]).await;
        let to_servers = [Proxy::start(lab.server.port).await, Proxy::start(second.port).await];
        let ports = to_servers.each_ref().map(|link| link.port);

        let callers_abroad = Callers::start(program, &other, lab.ns, [abroad.server.port; 2]).await;
        let rig = Self {
            callers: Callers::start(program, &management, lab.ns, ports).await,
            admission: Webhook::start(&lab.infra, lab.ns, "CREATE", &["services"]).await,
            _kept: (StandIn::start(infra.kube()), [management, other], files),
            callers_abroad,
            abroad,
            lab,
            second,
            to_servers,
            from_servers,
            from_secret,
            infra,
        };
        rig.restore_links();
        rig
    }

    /// Waits until a caller acts in each management cluster.
    pub async fn has_callers(&mut self) {
        self.callers.leader().await;
        self.callers_abroad.leader().await;
    }

    pub async fn inject(&mut self, fault: Fault) {
        match fault {
            Fault::KillServer(index) => {
                let process = &mut self.server(index).process;
                assert_eq!(process.ended(), None, "a server ended by itself");
                process.kill();
            }
            Fault::KillInfra => self.infra.crash(),
            Fault::Break(hop, link) => self.link(hop).set(link),
            Fault::StallInfra => {
                let get = async || self.lab.get("c0-lb", false).await;
                eventually(async || get().await.map_err(|status| status.to_string())).await;
                self.set_infra_links(Link::Stalled);
            }
            Fault::SlowAdmission => self.admission.hold(Duration::from_secs(9)),
            Fault::KillLeader => self.callers.kill().await,
            Fault::FreezeLeader => self.callers.freeze().await,
            Fault::CutOffLeader => self.callers.cut_off().await,
        }
        self.callers.succession().await;
    }

    pub async fn heal(&mut self, fault: Fault) {
        match fault {
            Fault::KillServer(index) => self.server(index).restart().await,
            Fault::KillInfra => {
                // kube-apiserver exits if new Services keep upsetting its first check of node ports.
                self.set_infra_links(Link::Cut);
                self.infra.resume().await;
            }
            Fault::Break(..) => {}
            Fault::StallInfra => {
                let fails = async || self.lab.get("c0-lb", false).await.is_err();
                until("the stall is noticed", fails).await;
            }
            Fault::SlowAdmission => {
                // The creates that are held lose their caller.
                self.callers.kill().await;
                self.callers.leader().await;
                self.admission.hold(Duration::from_millis(1));
            }
            Fault::KillLeader | Fault::FreezeLeader | Fault::CutOffLeader => {
                self.callers.heal().await;
            }
        }
        self.restore_links();
    }

    /// The second replica is always a little behind.
    fn restore_links(&self) {
        self.set_infra_links(Link::Up);
        self.from_servers[1].set(Link::Lagging(Duration::from_millis(5)));
        for link in &self.to_servers {
            link.set(Link::Up);
        }
    }

    fn set_infra_links(&self, state: Link) {
        for link in self.from_servers.iter().chain([&self.from_secret]) {
            link.set(state);
        }
    }

    fn server(&mut self, index: usize) -> &mut Daemon {
        if index == 0 { &mut self.lab.server } else { &mut self.second }
    }

    fn link(&self, hop: Hop) -> &Proxy {
        match hop {
            Hop::ToServer(index) => &self.to_servers[index],
            Hop::FromServer(index) => &self.from_servers[index],
            Hop::FromSecret => &self.from_secret,
        }
    }
}
