//! The three long-running commands: their flags, and what each runs.

use super::{Exit, daemon::Daemon};
use crate::{controller, k8s::Api, reconcile, server, tenant};

#[derive(clap::Subcommand)]
pub enum DaemonCommand {
    /// Run the gRPC server
    Serve {
        #[command(flatten)]
        daemon: Daemon,
        #[command(flatten)]
        options: server::Options,
    },
    /// Give KubevirtClusters and VirtinkClusters their endpoints
    Controller {
        #[command(flatten)]
        daemon: Daemon,
        #[command(flatten)]
        options: reconcile::Options,
        #[command(flatten)]
        settings: controller::Settings,
    },
    /// Serve the LoadBalancer Services inside tenant clusters, and initialize their Nodes
    TenantController {
        #[command(flatten)]
        daemon: Daemon,
        #[command(flatten)]
        options: reconcile::Options,
        #[command(flatten)]
        rules: tenant::Rules,
    },
}

impl DaemonCommand {
    pub(super) fn run(self) -> anyhow::Result<Exit> {
        match self {
            Self::Serve { daemon, options } => {
                let checked = options.check()?;
                daemon.run(async |config, metrics, stop| {
                    server::run(
                        checked,
                        Api::new(config).map_err(anyhow::Error::from_boxed)?,
                        metrics,
                        stop,
                    )
                    .await
                })
            }
            Self::Controller { daemon, options, settings } => {
                daemon.run(|config, metrics, stop| {
                    reconcile::run(
                        controller::NAME,
                        options,
                        config,
                        metrics,
                        stop,
                        move |context| controller::run(context, settings),
                    )
                })
            }
            Self::TenantController { daemon, options, rules } => {
                daemon.run(|config, metrics, stop| {
                    reconcile::run(tenant::NAME, options, config, metrics, stop, move |context| {
                        tenant::run(context, rules.clone())
                    })
                })
            }
        }
    }
}
