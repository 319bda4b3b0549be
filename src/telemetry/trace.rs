//! OpenTelemetry traces, under the standard `OTEL_*` variables.

use std::env;

use anyhow::Context;
use http::HeaderMap;
use opentelemetry::{propagation::TextMapPropagator, trace::TracerProvider};
use opentelemetry_http::{HeaderExtractor, HeaderInjector};
use opentelemetry_sdk::{Resource, propagation::TraceContextPropagator, trace::SdkTracerProvider};
use tracing::{Span, Subscriber};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{Layer, registry::LookupSpan};

/// `None` unless an endpoint or the exporter is named.
pub(super) fn provider() -> anyhow::Result<Option<SdkTracerProvider>> {
    let set = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
    let is =
        |name: &str, value: &str| set(name).is_some_and(|given| given.eq_ignore_ascii_case(value));
    let wanted =
        set("OTEL_EXPORTER_OTLP_ENDPOINT").or(set("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")).is_some()
            || is("OTEL_TRACES_EXPORTER", "otlp");
    if !wanted || is("OTEL_SDK_DISABLED", "true") || is("OTEL_TRACES_EXPORTER", "none") {
        return Ok(None);
    }
    let exporter =
        opentelemetry_otlp::SpanExporter::builder().build().context("cannot export traces")?;
    let mut resource = Resource::builder();
    if set("OTEL_SERVICE_NAME").is_none()
        && set("OTEL_RESOURCE_ATTRIBUTES").is_none_or(|given| !given.contains("service.name="))
    {
        resource = resource.with_service_name("infralb");
    }
    Ok(Some(
        SdkTracerProvider::builder()
            .with_resource(resource.build())
            .with_batch_exporter(exporter)
            .build(),
    ))
}

pub(super) fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(
    provider: &SdkTracerProvider,
) -> impl Layer<S> + use<S> {
    tracing_opentelemetry::layer().with_location(false).with_tracer(provider.tracer("infralb"))
}

/// Makes the receiver of `headers` continue the trace of `span`.
pub fn inject(span: &Span, headers: &mut HeaderMap) {
    if !span.is_disabled() {
        TraceContextPropagator::new().inject_context(&span.context(), &mut HeaderInjector(headers));
    }
}

/// Makes `span` continue the trace of whoever sent `headers`.
pub fn follow(span: &Span, headers: &HeaderMap) {
    if !span.is_disabled() {
        // It fails only where spans are logged and not exported.
        span.set_parent(TraceContextPropagator::new().extract(&HeaderExtractor(headers))).ok();
    }
}
