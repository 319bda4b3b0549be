//! The tower layers around every call: telemetry, the limit on calls, and authentication.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use futures::future::BoxFuture;
use tokio::sync::Semaphore;
use tonic::{Code, Status, body::Body};
use tonic_types::StatusExt;
use tower::{Layer, Service};
use tracing::{Instrument, field::Empty};

use super::auth::Authenticator;
use crate::{
    model::Reason,
    telemetry::{metrics::METRICS, trace},
};

type Request = http::Request<Body>;
type Response = http::Response<Body>;
type Outcome = Result<Response, Infallible>;

/// The rest of the stack.
pub trait Next:
    Service<Request, Response = Response, Error = Infallible, Future: Send> + Clone + Send + 'static
{
}
impl<
    S: Service<Request, Response = Response, Error = Infallible, Future: Send>
        + Clone
        + Send
        + 'static,
> Next for S
{
}

/// What one layer does around a call.
pub trait Step: Clone + Send + 'static {
    fn run(self, request: Request, next: impl Next) -> impl Future<Output = Outcome> + Send;
}

/// Makes a [`Step`] a layer.
#[derive(Clone)]
pub struct Around<T>(pub T);

#[derive(Clone)]
pub struct Wrapped<T, S>(T, S);

impl<T: Step, S> Layer<S> for Around<T> {
    type Service = Wrapped<T, S>;

    fn layer(&self, next: S) -> Self::Service {
        Wrapped(self.0.clone(), next)
    }
}

impl<T: Step, S: Next> Service<Request> for Wrapped<T, S> {
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Outcome>;

    /// tonic's services are always ready.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        Box::pin(self.0.clone().run(request, self.1.clone()))
    }
}

#[derive(Clone)]
pub struct Observe;

impl Step for Observe {
    async fn run(self, request: Request, mut next: impl Next) -> Outcome {
        const METHODS: [&str; 8] = [
            "EnsureLoadBalancer",
            "DeleteLoadBalancer",
            "GetEndpoint",
            "WatchEndpoint",
            "ListLoadBalancers",
            "PruneLoadBalancers",
            "WatchLoadBalancer",
            "CheckCredentials",
        ];
        let method = METHODS
            .into_iter()
            .find(|method| request.uri().path().ends_with(method))
            .unwrap_or("Unknown");
        let span = tracing::debug_span!(
            "call",
            otel.name = format!("infralb.v1.LoadBalancerService/{method}"),
            otel.kind = "server",
            otel.status_code = Empty,
            rpc.system = "grpc",
            error.type = Empty,
        );
        trace::follow(&span, request.headers());
        let started = Instant::now();
        let Ok(response) = next.call(request).instrument(span.clone()).await;

        let status = response.extensions().get::<Status>();
        let info = status.and_then(StatusExt::get_details_error_info);
        let reason =
            info.and_then(|info| info.reason.parse::<Reason>().ok()).map_or("", Into::into);
        if let Some(status) = status {
            span.record("otel.status_code", "error").record("error.type", reason);
            tracing::debug!(parent: &span, method, reason, error = status.message(), "a call failed");
        }
        let code = code_name(status.map_or(Code::Ok, Status::code));
        METRICS
            .calls
            .get_or_create(&[("method", method), ("code", code), ("reason", reason)])
            .inc();
        METRICS
            .call_seconds
            .get_or_create(&[("method", method)])
            .observe(started.elapsed().as_secs_f64());
        Ok(response)
    }
}

fn code_name(code: Code) -> &'static str {
    #[rustfmt::skip]
    const NAMES: [&str; 17] = [
        "OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND", "ALREADY_EXISTS",
        "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "ABORTED", "OUT_OF_RANGE",
        "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS", "UNAUTHENTICATED",
    ];
    NAMES[code as usize]
}

/// The permit travels with the request, so that a handler can give it back before it waits.
#[derive(Clone)]
pub struct Limit(pub Arc<Semaphore>);

impl Step for Limit {
    async fn run(self, mut request: Request, mut next: impl Next) -> Outcome {
        let Ok(permit) = self.0.try_acquire_owned() else {
            let error = Reason::Overloaded.error("the server has as many calls in flight as --max-calls allows. Try again shortly, or add a replica.");
            return Ok(Status::from(error).into_http());
        };
        request.extensions_mut().insert(Arc::new(permit));
        next.call(request).await
    }
}

/// Authorization follows in the handlers, because it depends on the message.
#[derive(Clone)]
pub struct Authenticate(pub Arc<Authenticator>);

impl Step for Authenticate {
    async fn run(self, mut request: Request, mut next: impl Next) -> Outcome {
        let header = request.headers_mut().remove(http::header::AUTHORIZATION);
        match self.0.identify(header.as_ref()).await {
            Ok(caller) => request.extensions_mut().insert(caller),
            Err(error) => return Ok(Status::from(error).into_http()),
        };
        next.call(request).await
    }
}
