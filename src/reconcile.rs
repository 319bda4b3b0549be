//! What both controllers are built from: stores, one task for each object, Events and the lease.

mod cause;
pub mod clusters;
mod events;
mod follow;
mod leader;
mod store;
mod tasks;

use std::net::SocketAddr;

use tokio_util::sync::CancellationToken;

pub use self::{
    cause::{Cause, Status, camel_case},
    events::{Reporter, Subject, emit},
    follow::Follow,
    store::{Catalog, Store, changes},
    tasks::{Backoff, Next, Tasks, Turns, Worker},
};
use crate::{
    api::{Remote, client::Client, status::CallError},
    k8s::{Api, Failure},
    model::flag,
    telemetry::{metrics::METRICS, probes},
};

/// Enough for a Kubernetes Service to spread one controller over a few replicas.
const CONNECTIONS: usize = 4;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Act only on objects in this namespace [default: all]
    #[arg(long, env = "INFRALB_NAMESPACE", value_parser = flag::namespace)]
    namespace: Option<String>,
    /// Act only while holding a Lease in this process's own namespace
    #[arg(long, env = "INFRALB_LEADER_ELECT", value_parser = clap::builder::BoolishValueParser::new())]
    leader_elect: bool,
    /// How long an outage lasts before a working load balancer's condition shows it
    #[arg(long, env = "INFRALB_OUTAGE_GRACE", value_name = "DURATION", default_value = "30s", value_parser = flag::period)]
    outage_grace: std::time::Duration,
    #[command(flatten)]
    remote: Remote,
}

/// What a controller works with.
#[derive(Clone)]
pub struct Context {
    /// The management cluster.
    pub api: Api,
    pub client: Client,
    /// Empty for all.
    pub namespace: String,
    pub outage_grace: std::time::Duration,
}

/// Why a pass over an object stopped early.
#[derive(Debug, thiserror::Error)]
pub enum Interruption {
    #[error(transparent)]
    Call(#[from] CallError),
    #[error(transparent)]
    Kubernetes(#[from] Failure),
}

/// Runs `controller` until `stop`, holding the lease `name` if asked to.
pub async fn run<F: Future<Output = ()>>(
    name: &str,
    options: Options,
    config: kube::Config,
    metrics_listen: Option<SocketAddr>,
    stop: CancellationToken,
    controller: impl FnOnce(Context) -> F,
) -> anyhow::Result<()> {
    let context = Context {
        api: Api::new(config.clone()).map_err(anyhow::Error::from_boxed)?,
        client: Client::new(options.remote, CONNECTIONS)?,
        namespace: options.namespace.unwrap_or_default(),
        outage_grace: options.outage_grace,
    };
    // Controllers with a namespace each must not compete for one lease.
    let lease = if context.namespace.is_empty() {
        name.to_owned()
    } else {
        format!("{name}.{}", context.namespace)
    };
    let stopping = stop.clone();
    probes::serve(metrics_listen, METRICS.of_controller(), || (), move || !stopping.is_cancelled())
        .await?;
    let work = async {
        METRICS.leader.set(1);
        tracing::info!("{name} is running");
        stop.run_until_cancelled(controller(context)).await;
    };
    if options.leader_elect {
        return leader::hold(config, &lease, &stop, work).await;
    }
    work.await;
    Ok(())
}
