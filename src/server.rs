//! `infralb serve`: the gRPC handlers, the layers around them, and their wiring.

mod auth;
mod budget;
mod call;
mod connection;
mod handlers;
mod instances;
mod layers;
pub mod local;
mod stream;
mod streams;
mod tls;

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use futures::FutureExt;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::transport::Server;

use self::{
    auth::Authenticator,
    budget::{Budgets, Limits},
    call::Handlers,
};
use crate::{
    api::{DESCRIPTORS, v1::load_balancer_service_server::LoadBalancerServiceServer},
    infra::{ClusterRegistry, Policy, Settings, reload_policy},
    k8s::Api,
    model::flag,
    telemetry::{metrics::METRICS, probes},
};

/// How long calls in flight get after SIGTERM.
const DRAIN: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Auth {
    /// Every caller may do everything
    None,
    /// ServiceAccount tokens, checked against the management cluster's RBAC
    Kubernetes,
}

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Where to serve gRPC
    #[arg(long, env = "INFRALB_LISTEN", value_name = "ADDRESS", default_value = "127.0.0.1:50051", value_parser = flag::listen_address)]
    listen: SocketAddr,
    /// The PEM certificate chain, read again as it rotates
    #[arg(long, env = "INFRALB_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The key of --tls-cert
    #[arg(long, env = "INFRALB_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Accept only clients with a certificate that one of these has signed
    #[arg(long, env = "INFRALB_CLIENT_CA", value_name = "FILE", requires = "tls_cert")]
    client_ca: Option<PathBuf>,
    /// How callers are identified and authorized
    #[arg(long, env = "INFRALB_AUTH", default_value = "none", ignore_case = true)]
    auth: Auth,
    /// How long an answer about a caller is kept
    #[arg(long, env = "INFRALB_AUTH_CACHE", value_name = "DURATION", default_value = "10s", value_parser = flag::period)]
    auth_cache: Duration,
    /// Serve beyond loopback without TLS or authentication
    #[arg(long, env = "INFRALB_INSECURE", value_parser = clap::builder::BoolishValueParser::new())]
    insecure: bool,
    /// A YAML file with the rules for each owner, read again as it changes
    #[arg(long, env = "INFRALB_POLICY", value_name = "FILE")]
    policy: Option<PathBuf>,
    /// A namespace whose kubeconfig Secrets every owner may use; may be repeated
    #[arg(long, env = "INFRALB_SHARED_SECRET_NAMESPACE", value_name = "NAMESPACE", value_delimiter = ',', value_parser = flag::namespace)]
    shared_secret_namespace: Vec<String>,
    /// Calls in flight; one caller gets half, and one set of infra credentials a quarter
    #[arg(
        long,
        env = "INFRALB_MAX_CALLS",
        value_name = "COUNT",
        default_value_t = 4_096,
        help_heading = "Limits"
    )]
    max_calls: u32,
    /// Open watches and waits; one caller gets half
    #[arg(
        long,
        env = "INFRALB_MAX_STREAMS",
        value_name = "COUNT",
        default_value_t = 50_000,
        help_heading = "Limits"
    )]
    max_streams: u32,
    /// Sets of infra credentials that have a client
    #[arg(
        long,
        env = "INFRALB_MAX_CLUSTERS",
        value_name = "COUNT",
        default_value_t = 10_000,
        help_heading = "Limits"
    )]
    max_clusters: usize,
    /// Drop a client or watch that has been unused for this long
    #[arg(long, env = "INFRALB_IDLE_TIMEOUT", value_name = "DURATION", default_value = "10m", value_parser = flag::period, help_heading = "Limits")]
    idle_timeout: Duration,
}

impl Options {
    /// Validates the flags and loads their files, without contacting a cluster.
    pub fn check(self) -> anyhow::Result<Checked> {
        let protected =
            self.tls_cert.is_some() && (self.auth == Auth::Kubernetes || self.client_ca.is_some());
        ensure!(
            protected || self.insecure || self.listen.ip().is_loopback(),
            "refusing to serve on {} without TLS and authentication. Give --tls-cert, --tls-key and --auth kubernetes, or --insecure.",
            self.listen
        );
        let policy = self.policy.as_deref().map(Policy::load);
        let files = self.tls_cert.clone().zip(self.tls_key.clone());
        let tls = files.map(|(cert, key)| tls::Acceptor::new(cert, key, self.client_ca.clone()));
        Ok(Checked {
            policy: policy.transpose()?.unwrap_or_default(),
            tls: tls.transpose()?,
            options: self,
        })
    }
}

pub struct Checked {
    options: Options,
    policy: Policy,
    tls: Option<tls::Acceptor>,
}

pub async fn run(
    checked: Checked,
    api: Api,
    metrics_listen: Option<SocketAddr>,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let Checked { options, policy, tls } = checked;
    let max_calls = options.max_calls as usize;
    let settings = Settings {
        shared_namespaces: options.shared_secret_namespace,
        max_clusters: options.max_clusters,
        max_calls_per_cluster: max_calls.div_ceil(4),
        idle_timeout: options.idle_timeout,
        follows_reads: true,
    };
    let registry = ClusterRegistry::new(&api, settings, policy);
    if let Some(path) = options.policy {
        tokio::spawn(reload_policy(path, registry.clone()));
    }
    tokio::spawn(sweep(registry.clone(), options.idle_timeout));

    let authenticator = Arc::new(Authenticator::new(
        (options.auth == Auth::Kubernetes).then_some(api),
        options.auth_cache,
    ));
    let budgets = Arc::new(Budgets::new(&Limits {
        calls: max_calls,
        streams: options.max_streams as usize,
        connections_per_caller: connection::share(),
        has_shares: options.auth == Auth::Kubernetes,
    }));
    let handlers =
        Handlers { registry: registry.clone(), authenticator, budgets, stop: stop.clone() };

    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<LoadBalancerServiceServer<Handlers>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let router = Server::builder()
        // Bounds how much a caller can send of a message that is rejected unread.
        .initial_stream_window_size(64 << 10)
        .http2_keepalive_interval(Some(Duration::from_secs(20)))
        .http2_keepalive_timeout(Some(Duration::from_secs(10)))
        .add_routes(layers::routes(handlers))
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);

    let listener = TcpListener::bind(options.listen)
        .await
        .with_context(|| format!("cannot listen on {} (--listen)", options.listen))?;
    let address = listener.local_addr()?;
    let stopping = stop.clone();
    probes::serve(
        metrics_listen,
        METRICS.of_server(),
        move || registry.measure(),
        move || if stopping.is_cancelled() { Err("it is shutting down".into()) } else { Ok(()) },
    )
    .await?;
    tracing::info!(%address, tls = tls.is_some(), auth = ?options.auth, "serving gRPC");

    let incoming = connection::incoming(listener);
    let drain = async {
        stop.cancelled().await;
        reporter.set_not_serving::<LoadBalancerServiceServer<Handlers>>().await;
        reporter.set_service_status("", tonic_health::ServingStatus::NotServing).await;
    };
    let serving = match tls {
        Some(tls) => router.serve_with_incoming_shutdown(tls.accept(incoming), drain).left_future(),
        None => router.serve_with_incoming_shutdown(incoming, drain).right_future(),
    };
    tokio::select! {
        result = serving => result.context("the server failed"),
        // A half-open connection would hold a graceful shutdown for ever.
        () = stop.cancelled().then(|()| tokio::time::sleep(DRAIN)) => {
            tracing::warn!("closing the connections that are still open after {DRAIN:?}");
            Ok(())
        }
    }
}

async fn sweep(registry: Arc<ClusterRegistry>, idle: Duration) {
    loop {
        tokio::time::sleep(idle).await;
        registry.sweep();
    }
}
