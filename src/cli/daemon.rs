//! What the three long-running commands share: the kubeconfig, telemetry and signals.

use std::{net::SocketAddr, path::PathBuf};

use kube::Config;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{Exit, kubeconfig};
use crate::{
    model::flag,
    telemetry::{self, LogFormat},
};

#[derive(Debug, clap::Args)]
pub struct Daemon {
    /// The management cluster's kubeconfig [default: the usual Kubernetes rules]
    #[arg(long, env = "INFRALB_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Where to serve /metrics, /healthz and /readyz [default: nowhere]
    #[arg(long, env = "INFRALB_METRICS_LISTEN", value_name = "ADDRESS", value_parser = flag::listen_address)]
    metrics_listen: Option<SocketAddr>,
    /// The format of the log on standard error; `RUST_LOG` sets its level
    #[arg(long, env = "INFRALB_LOG_FORMAT", default_value = "text", ignore_case = true)]
    log_format: LogFormat,
}

impl Daemon {
    /// The token that `work` gets is cancelled by SIGTERM or SIGINT.
    pub(super) fn run<F>(
        self,
        work: impl FnOnce(Config, Option<SocketAddr>, CancellationToken) -> F,
    ) -> anyhow::Result<Exit>
    where
        F: Future<Output = anyhow::Result<()>>,
    {
        let runtime = tokio::runtime::Runtime::new()?;
        let _entered = runtime.enter();
        let traces = telemetry::init(self.log_format)?;
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let stop = CancellationToken::new();
        let stopping = stop.clone();
        runtime.spawn(async move {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            tracing::info!("shutting down");
            stopping.cancel();
        });
        let result = runtime.block_on(async {
            work(
                kubeconfig::load(self.kubeconfig.as_deref(), None).await?,
                self.metrics_listen,
                stop,
            )
            .await
        });
        if let Some(Err(error)) = traces.map(|traces| traces.shutdown()) {
            tracing::warn!(%error, "cannot flush the traces");
        }
        runtime.shutdown_background();
        result.map(|()| Exit::Done)
    }
}
