//! The middleware around every call: telemetry, then admission.
//!
//! Admission identifies the caller and reads its message, within that caller's budgets.
//! Authorization follows in the handlers, because it depends on the message.

use std::{
    convert::Infallible,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use axum::{body::Body, extract::Request};
use bytes::{Bytes, BytesMut};
use http_body_util::{BodyExt, Either, Full};
use tokio::time::{sleep, timeout};
use tonic::{Code, Status, service::Routes};
use tonic_types::StatusExt;
use tower::{ServiceExt, service_fn};
use tracing::{Instrument, field::Empty};

use super::{
    auth::Authenticator,
    budget::{Budgets, FREE_BYTES_IN_FLIGHT, Permit},
    call::{Admitted, Handlers},
    connection::Claim,
    streams,
};
use crate::{
    api::{
        check_map_sizes,
        v1::{
            instance_service_server::{self, InstanceServiceServer},
            load_balancer_service_server::{self, LoadBalancerServiceServer},
        },
    },
    model::{Reason, text},
    telemetry::{metrics::METRICS, trace},
};

const MAX_MESSAGE: usize = 1 << 20;
/// What gRPC puts before a message.
const PREFIX: usize = 5;
/// From a call's headers to the end of its message.
const MESSAGE_DEADLINE: Duration = Duration::from_secs(10);
const REFUSAL_PAUSE: Duration = Duration::from_millis(500);

/// The budget key shared by all connections that have had no authenticated call yet.
static UNIDENTIFIED: LazyLock<Arc<str>> = LazyLock::new(|| "the queue of new callers".into());

type Response = http::Response<tonic::body::Body>;

struct Admission {
    authenticator: Arc<Authenticator>,
    budgets: Arc<Budgets>,
    handlers: LoadBalancerServiceServer<Handlers>,
    /// For the one method that takes a stream of messages.
    streaming: LoadBalancerServiceServer<Handlers>,
    instances: InstanceServiceServer<Handlers>,
}

/// The API, behind its middleware. That is one service, since each `axum::middleware::from_fn`
/// adds about 4% to a warm call.
pub fn routes(handlers: Handlers) -> Routes {
    let admission = Arc::new(Admission {
        authenticator: handlers.authenticator.clone(),
        budgets: handlers.budgets.clone(),
        streaming: LoadBalancerServiceServer::new(handlers.clone())
            .max_decoding_message_size(streams::MAX_MESSAGE),
        instances: InstanceServiceServer::new(handlers.clone())
            .max_decoding_message_size(streams::MAX_MESSAGE),
        handlers: LoadBalancerServiceServer::new(handlers).max_decoding_message_size(MAX_MESSAGE),
    });
    let service = service_fn(move |request| observe(admission.clone(), request));
    let mut router = Routes::default().into_axum_router();
    for name in [load_balancer_service_server::SERVICE_NAME, instance_service_server::SERVICE_NAME]
    {
        router = router.route_service(&format!("/{name}/{{*method}}"), service.clone());
    }
    router.into()
}

async fn observe(admission: Arc<Admission>, request: Request) -> Result<Response, Infallible> {
    const METHODS: [&str; 10] = [
        "EnsureLoadBalancer",
        "DeleteLoadBalancer",
        "GetEndpoint",
        "WatchEndpoint",
        "ListLoadBalancers",
        "PruneLoadBalancers",
        "WatchLoadBalancers",
        "ClaimLoadBalancers",
        "CheckCredentials",
        "WatchInstances",
    ];
    let method = METHODS
        .into_iter()
        .find(|method| request.uri().path().ends_with(method))
        .unwrap_or("Unknown");
    let service = match method {
        "WatchInstances" => instance_service_server::SERVICE_NAME,
        _ => load_balancer_service_server::SERVICE_NAME,
    };
    let span = tracing::debug_span!(
        "call",
        otel.name = format!("{service}/{method}"),
        otel.kind = "server",
        otel.status_code = Empty,
        rpc.system = "grpc",
        error.type = Empty,
    );
    trace::follow(&span, request.headers());
    let started = Instant::now();
    let response = admission.call(request).instrument(span.clone()).await;

    let status = response.extensions().get::<Status>();
    let info = status.and_then(StatusExt::get_details_error_info);
    let reason = info.and_then(|info| info.reason.parse::<Reason>().ok()).map_or("", Into::into);
    if let Some(status) = status {
        span.record("otel.status_code", "error").record("error.type", reason);
        tracing::debug!(parent: &span, method, reason, error = status.message(), "a call failed");
    }
    let code = code_name(status.map_or(Code::Ok, Status::code));
    METRICS.calls.get_or_create(&[("method", method), ("code", code), ("reason", reason)]).inc();
    METRICS
        .call_seconds
        .get_or_create(&[("method", method)])
        .observe(started.elapsed().as_secs_f64());
    Ok(response)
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

impl Admission {
    async fn call(&self, request: Request) -> Response {
        let is_streaming = request.uri().path().ends_with("/WatchLoadBalancers");
        let handlers = if is_streaming { &self.streaming } else { &self.handlers };
        let admitted = match self.admit(request, is_streaming).await {
            Ok(request) => request,
            Err(status) => return status.into_http(),
        };
        let Ok(response) = if admitted.uri().path().ends_with("/WatchInstances") {
            self.instances.clone().oneshot(admitted).await
        } else {
            handlers.clone().oneshot(admitted).await
        };
        response
    }

    async fn admit(
        &self,
        request: Request,
        is_streaming: bool,
    ) -> Result<Request<Either<Full<Bytes>, Body>>, Status> {
        let budgets = &self.budgets;
        let (mut head, body) = request.into_parts();
        let Claim(claim) = Claim::of(&head.extensions);
        let header = head.headers.remove(http::header::AUTHORIZATION);
        let caller = if let Some(known) = self.authenticator.cached(header.as_ref()).await {
            known?
        } else {
            let payer = claim.get().map_or(&*UNIDENTIFIED, |permit| &permit.caller);
            let _reviewing = budgets.received_calls.take(payer, 1)?;
            Box::pin(self.authenticator.identify(header.as_ref())).await?
        };
        if claim.get().is_none() {
            // Where two first calls race, the loser's permit is given back.
            claim.set(budgets.connections.take(&caller.name, 1)?).ok();
        }
        let call = budgets.received_calls.take(&caller.name, 1)?;
        let bytes = budgets.bytes.take(&caller.name, 0)?;
        if is_streaming {
            head.extensions.insert(Admitted {
                caller,
                call: Arc::new(call),
                bytes: Arc::new(bytes),
                message_size: 0,
            });
            return Ok(Request::from_parts(head, Either::Right(body)));
        }
        let reading = read(body, bytes);
        let received = timeout(MESSAGE_DEADLINE, reading).await.map_err(|_| {
            Status::deadline_exceeded(format!(
                "the request's message did not arrive within {MESSAGE_DEADLINE:?}"
            ))
        })?;
        let (message, bytes) = match received {
            Ok(received) => received,
            Err(refusal) => return Err(after_pause(refusal).await),
        };
        if message.len() > FREE_BYTES_IN_FLIGHT
            && head.uri.path().ends_with("EnsureLoadBalancer")
            && let Err(refusal) = check_map_sizes(&message[PREFIX..])
        {
            return Err(after_pause(refusal.into()).await);
        }
        head.extensions.insert(Admitted {
            caller,
            call: Arc::new(call),
            bytes: Arc::new(bytes),
            message_size: message.len(),
        });
        Ok(Request::from_parts(head, Either::Left(Full::new(message))))
    }
}

/// Delays a rejection, so that a caller that retries at once cannot keep the server busy reading.
async fn after_pause(refusal: Status) -> Status {
    sleep(REFUSAL_PAUSE).await;
    refusal
}

/// Reads the single message of a call. One that is too large is cut short, and tonic refuses it.
async fn read(mut body: Body, mut permit: Permit) -> Result<(Bytes, Permit), Status> {
    let mut message = BytesMut::new();
    while message.len() <= PREFIX + MAX_MESSAGE
        && let Some(frame) = body.frame().await
    {
        let frame = frame.map_err(|error| Status::cancelled(text::chain(&error)))?;
        if let Some(data) = frame.data_ref() {
            permit.grow_to((message.len() + data.len()).saturating_sub(FREE_BYTES_IN_FLIGHT))?;
            message.extend_from_slice(data);
        }
    }
    Ok((message.freeze(), permit))
}
