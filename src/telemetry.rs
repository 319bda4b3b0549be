//! Logs, traces, metrics and probes.

pub mod metrics;
pub mod probes;
pub mod trace;

use std::io::{IsTerminal, stderr};

use anyhow::Context;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{
    EnvFilter, Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt,
};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Sets up logs and traces. The provider, if there is one, must be shut down to flush it.
pub fn init(format: LogFormat) -> anyhow::Result<Option<SdkTracerProvider>> {
    let logs = tracing_subscriber::fmt::layer().with_writer(stderr).with_target(false);
    let logs = match format {
        LogFormat::Text => logs.with_ansi(stderr().is_terminal()).boxed(),
        LogFormat::Json => logs.json().flatten_event(true).boxed(),
    };
    let level = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env();
    let provider = trace::provider()?;
    // Spans are at debug level, so that they cost nothing unless they are exported.
    let spans = provider.as_ref().map(|provider| {
        trace::layer(provider)
            .with_filter(Targets::new().with_target("infralb", LevelFilter::DEBUG))
    });
    tracing_subscriber::registry()
        .with(logs.with_filter(level.context("RUST_LOG is invalid")?))
        .with(spans)
        .init();
    Ok(provider)
}
