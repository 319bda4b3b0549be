//! Serves `/metrics`, `/healthz` and `/readyz`.

use std::{collections::VecDeque, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use axum::{Router, routing::get};
use http::{StatusCode, header};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use prometheus_client::{encoding::text::encode, registry::Registry};
use tokio::{
    net::TcpListener,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// How long a connection may stay open. Each serves one request.
const DEADLINE: Duration = Duration::from_secs(10);
/// These have to fit in the reserve of [`crate::descriptors`].
const MAX_CONNECTIONS: usize = 32;

/// Starts serving in the background. `refresh` runs before each scrape.
pub async fn serve(
    address: Option<SocketAddr>,
    registry: Registry,
    refresh: impl Fn() + Clone + Send + Sync + 'static,
    ready: impl Fn() -> Result<(), String> + Clone + Send + Sync + 'static,
) -> anyhow::Result<()> {
    let Some(address) = address else { return Ok(()) };
    let registry = Arc::new(registry);
    let metrics = move || async move {
        refresh();
        let mut text = String::new();
        let encoded = encode(&mut text, &registry)
            .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()));
        encoded.map(|()| ([(header::CONTENT_TYPE, OPEN_METRICS)], text))
    };
    let readiness = move || async move {
        match ready() {
            Ok(()) => (StatusCode::OK, "ok".into()),
            Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {why}")),
        }
    };
    let routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get("ok"))
        .route("/readyz", get(readiness));
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address} (--metrics-listen)"))?;
    tracing::info!(address = %listener.local_addr()?, "serving metrics");
    tokio::spawn(accept(listener, routes));
    Ok(())
}

/// A new connection displaces the oldest, so that silent ones cannot keep a probe out.
async fn accept(listener: TcpListener, routes: Router) {
    let mut open = VecDeque::<AbortOnDropHandle<()>>::new();
    loop {
        let tcp = match listener.accept().await {
            Ok((tcp, _)) => tcp,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection on the metrics port");
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        open.retain(|task| !task.is_finished());
        if open.len() >= MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
            // Its descriptor is free once it has ended.
            oldest.await.ok();
        }
        let connection = http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(tcp), TowerToHyperService::new(routes.clone()));
        open.push_back(AbortOnDropHandle::new(tokio::spawn(async move {
            if let Ok(Err(error)) = timeout(DEADLINE, connection).await {
                tracing::debug!(%error, "a request on the metrics port failed");
            }
        })));
    }
}
