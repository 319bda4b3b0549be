//! The control planes that the scenarios share, with one of the two providers.

use std::sync::{LazyLock, mpsc};

use testbed::{ControlPlane, Net, Setup, StandIn, crds, real};

use crate::support::lab::MANAGEMENT;

#[derive(Clone, Copy)]
pub struct Site {
    pub management: &'static ControlPlane,
    pub infra: &'static ControlPlane,
}

impl Site {
    pub fn stand_in() -> Self {
        static INFRA: LazyLock<ControlPlane> = LazyLock::new(|| {
            in_background(async || {
                let infra = ControlPlane::start(Setup::default()).await;
                StandIn::install(&infra.kube()).await;
                install_others(&infra).await;
                let provider = StandIn::start(infra.kube());
                (infra, provider)
            })
        });
        Self { management: &MANAGEMENT, infra: &INFRA }
    }

    /// Moves the calling test into the network namespace where MetalLB runs.
    pub fn real() -> Self {
        static SITE: LazyLock<(Net, ControlPlane, ControlPlane)> = LazyLock::new(|| {
            in_background(async || {
                let net = real::enter_network();
                let start = || ControlPlane::start(Setup::default());
                let (management, infra) = tokio::join!(start(), start());
                crds::install_usual(&management.kube()).await;
                install_others(&infra).await;
                let provider = real::MetalLb::start(&infra).await;
                ((net, management, infra), provider)
            })
        });
        let (net, management, infra) = &*SITE;
        net.enter();
        Self { management, infra }
    }
}

async fn install_others(infra: &ControlPlane) {
    crds::install(&infra.kube(), &[crds::gateway_api("v1"), vec![crds::vmi()]].concat()).await;
}

/// Runs `start` on a thread that outlives the test. That thread keeps the provider running.
fn in_background<T: Send + 'static, Provider>(
    start: impl AsyncFnOnce() -> (T, Provider) + Send + 'static,
) -> T {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let (started, _provider) = start().await;
            sender.send(started).ok();
            std::future::pending::<()>().await;
        });
    });
    receiver.recv().expect("the site starts")
}
