//! What both controllers are built from.
//!
//! A [`Store`] watches objects, and wakes one task in [`Tasks`] for each that changes. A pass (one
//! reconcile) of that task builds a request, makes the call through its [`Caller`], and patches the
//! object through a [`Handle`]. The task also wakes when the load balancer of its last call
//! changes.

mod caller;
mod clusters;
mod health;
mod lease;
mod objects;
mod queues;
mod reporter;
mod store;
mod tasks;

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use futures::future::join_all;
use tokio_util::sync::CancellationToken;

pub use self::lease::while_leading;
pub use self::{
    caller::{Caller, MAX_CALLS},
    clusters::Clusters,
    objects::{Handle, Objects, StatusUpdate, Writer, record_event},
    queues::Queues,
    reporter::Reporter,
    store::{Catalog, Changes, Store, changes},
    tasks::{Next, Tasks, Worker},
};
pub use crate::telemetry::metrics::Tally;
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
    /// Act only on objects in this namespace; may be repeated [default: all]
    #[arg(long, env = "INFRALB_NAMESPACE", value_delimiter = ',', value_parser = flag::namespace)]
    namespace: Vec<String>,
    /// Act only while holding a Lease in this process's own namespace
    #[arg(long, env = "INFRALB_LEADER_ELECT", value_parser = clap::builder::BoolishValueParser::new())]
    leader_elect: bool,
    /// How long an outage lasts before a working load balancer's condition shows it
    #[arg(long, env = "INFRALB_OUTAGE_GRACE", value_name = "DURATION", default_value = "30s", value_parser = flag::period)]
    outage_grace: Duration,
    /// About how often each object is reconciled although nothing has changed
    #[arg(long, env = "INFRALB_RESYNC", value_name = "DURATION", default_value = "10m", value_parser = flag::period)]
    resync: Duration,
    #[command(flatten)]
    remote: Remote,
}

/// What a controller works with.
#[derive(Clone)]
pub struct Context {
    /// The management cluster.
    pub api: Api,
    pub client: Client,
    /// `None` for all.
    pub namespace: Option<String>,
    pub outage_grace: Duration,
    pub resync: Duration,
}

/// The step at which a reconcile stopped.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {0}: {1}")]
    Read(&'static str, Failure),
    #[error("cannot read the tenant cluster: {0}")]
    Tenant(Failure),
    #[error("cannot write the {0}: {1}")]
    Write(&'static str, Failure),
    #[error("a call to the server failed: {0}")]
    Call(#[from] CallError),
    #[error("it does not settle: something undoes its writes, or the servers' clocks differ")]
    Unsettled,
}

/// The Lease of the controller `name`, where that is confined to one namespace.
pub fn lease_in(name: &str, namespace: &str) -> String {
    format!("{name}.{namespace}")
}

/// Runs a `controller` for each namespace until `stop`, holding the lease `name` if asked to.
pub async fn run<F: Future<Output = ()>>(
    name: &str,
    options: Options,
    config: kube::Config,
    metrics_listen: Option<SocketAddr>,
    stop: CancellationToken,
    controller: impl Fn(Context) -> F,
) -> anyhow::Result<()> {
    health::exit_on_panic();
    let context = Context {
        api: Api::new(config.clone()).map_err(anyhow::Error::from_boxed)?,
        client: Client::new(options.remote, CONNECTIONS)?,
        namespace: None,
        outage_grace: options.outage_grace,
        resync: options.resync,
    };
    // Controllers with a namespace each must not compete for one lease.
    let namespaces = BTreeSet::from_iter(options.namespace);
    let lease = match namespaces.first() {
        Some(namespace) if namespaces.len() == 1 => lease_in(name, namespace),
        _ => name.to_owned(),
    };
    let mut contexts: Vec<_> = namespaces
        .into_iter()
        .map(|namespace| Context { namespace: Some(namespace), ..context.clone() })
        .collect();
    if contexts.is_empty() {
        contexts.push(context);
    }
    let stopping = stop.clone();
    let ready = move || {
        if stopping.is_cancelled() { Err("it is shutting down".into()) } else { health::ready() }
    };
    probes::serve(metrics_listen, METRICS.of_controller(), || (), ready).await?;
    let work = async {
        METRICS.leader.set(1);
        tracing::info!("{name} is running");
        stop.run_until_cancelled(join_all(contexts.into_iter().map(controller))).await;
    };
    if options.leader_elect {
        return lease::hold(config, lease, &stop, work).await;
    }
    work.await;
    Ok(())
}
