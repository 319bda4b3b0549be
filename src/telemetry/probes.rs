//! Serves `/metrics`, `/healthz` and `/readyz`.

use std::{net::SocketAddr, sync::Arc};

use anyhow::Context;
use axum::{Router, routing::get};
use http::{StatusCode, header};
use prometheus_client::{encoding::text::encode, registry::Registry};
use tokio::net::TcpListener;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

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
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}
