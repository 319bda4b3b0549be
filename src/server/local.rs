//! The server inside the CLI. It listens on nothing: its only caller is this process.

use std::{io, path::Path, sync::Arc, time::Duration};

use hyper_util::rt::TokioIo;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tonic::transport::{Channel, Endpoint, Server};

use super::{
    auth::Authenticator,
    budget::{Budgets, Limits},
    call::Handlers,
    layers,
};
use crate::{
    infra::{ClusterRegistry, Policy, Settings},
    k8s::Api,
};

const PIPE_BYTES: usize = 256 << 10;

/// Which infra namespaces borrowed credentials may reach.
#[derive(Clone, Copy)]
pub enum Confinement<'a> {
    /// Every namespace, since the user can read the Secrets anyway.
    None,
    /// Those that a server with this `--policy` would allow.
    AsInstalled(Option<&'a Path>),
}

/// `api` is the management cluster, as the user. The server runs until the process ends.
pub fn start(
    api: &Api,
    confinement: Confinement,
    shared_namespaces: Vec<String>,
) -> anyhow::Result<Channel> {
    let policy = match confinement {
        Confinement::None => {
            Policy::parse(b"borrowedNamespaces: ['*']").map_err(anyhow::Error::msg)?
        }
        Confinement::AsInstalled(path) => path.map(Policy::load).transpose()?.unwrap_or_default(),
    };
    let unlimited = Semaphore::MAX_PERMITS;
    let settings = Settings {
        shared_namespaces,
        max_clusters: unlimited,
        max_calls_per_cluster: unlimited,
        idle_timeout: Duration::from_hours(1),
        follows_reads: false,
    };
    let limits = Limits {
        calls: unlimited,
        streams: unlimited,
        connections_per_caller: unlimited,
        has_shares: false,
    };
    let routes = layers::routes(Handlers {
        registry: ClusterRegistry::new(api, settings, policy),
        authenticator: Arc::new(Authenticator::new(None, Duration::ZERO)),
        budgets: Arc::new(Budgets::new(&limits)),
        stop: CancellationToken::new(),
    });
    let connect = tower::service_fn(move |_| {
        let (client, server) = tokio::io::duplex(PIPE_BYTES);
        let incoming = futures::stream::iter([Ok::<_, io::Error>(server)]);
        tokio::spawn(Server::builder().add_routes(routes.clone()).serve_with_incoming(incoming));
        async { Ok::<_, io::Error>(TokioIo::new(client)) }
    });
    let endpoint = Endpoint::from_static("http://local").http2_max_header_list_size(64 << 10);
    Ok(endpoint.connect_with_connector_lazy(connect))
}
