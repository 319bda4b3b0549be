//! Single requests to an API server, each with a deadline and a span.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use k8s_openapi::jiff::Timestamp;
use kube::core::params::{DeleteParams, Preconditions};
use serde::{
    Serialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::json;
use tokio::{sync::Semaphore, time::timeout};
use tower::{BoxError, ServiceExt};
use tracing::{Instrument, field::Empty};

use super::{
    Failure, Meta, Record, ResourceVersion, Stamp,
    transport::{Connections, Http, Transport},
};
use crate::{
    model::{CreateToken, name::short_hash, text},
    telemetry,
};

/// How long any request may take, with its wait in the queue.
const DEADLINE: Duration = CreateToken::REQUEST_TIMEOUT;
/// A request that has queued longer than this fails unsent. Sent just before its deadline, it would
/// be cancelled while the API server still works on it, and a long queue of those overloads that
/// server.
const MAX_QUEUED: Duration = Duration::from_secs(5);
/// For one set of credentials.
const PARALLEL_REQUESTS: usize = 32;
/// etcd stores 1.5 MiB for an object, and JSON can take six bytes for each.
pub(super) const MAX_REPLY: usize = 32 << 20;

pub(super) const JSON: &str = "application/json";
const MERGE_PATCH: &str = "application/merge-patch+json";

/// Whether a write is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Store,
    DryRun,
}

impl Mode {
    pub fn of(dry_run: bool) -> Self {
        if dry_run { Self::DryRun } else { Self::Store }
    }

    /// The timeout is [`DEADLINE`], so that the API server stores nothing after infralb has given up.
    fn query(self) -> &'static str {
        match self {
            Self::Store => "?fieldManager=infralb&timeout=10s",
            Self::DryRun => "?fieldManager=infralb&dryRun=All",
        }
    }
}

pub struct Written<T> {
    pub object: T,
    pub warnings: Vec<String>,
}

/// Whether the caches that an [`Api`] fills stay up to date.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Refresh {
    ByWatch,
    /// For a command that reads once. It saves a watch for each list.
    Never,
}

#[derive(Clone)]
pub struct Api(Arc<Client>, Refresh);

struct Client {
    transport: Transport,
    permits: Semaphore,
    /// How many requests have ended before their deadline.
    answered: AtomicUsize,
    server: String,
    endpoint_hash: String,
    authority_hash: String,
}

impl Api {
    /// With connections of its own.
    pub fn new(config: kube::Config) -> Result<Self, BoxError> {
        Self::over(config, Connections::Own)
    }

    pub(super) fn over(config: kube::Config, connections: Connections) -> Result<Self, BoxError> {
        let url = &config.cluster_url;
        let server =
            format!("{}:{}", url.host().unwrap_or_default(), url.port_u16().unwrap_or(443));
        let certificates = config.root_cert.iter().flatten().flatten().copied();
        let endpoint_hash =
            short_hash(url.to_string().bytes().chain(certificates).collect::<Vec<_>>());
        let authority_hash = config.root_cert.iter().flatten().next().map(short_hash);
        let permits = Semaphore::new(PARALLEL_REQUESTS);
        let client = Client {
            transport: Transport::new(config, connections)?,
            permits,
            answered: AtomicUsize::new(0),
            server,
            authority_hash: authority_hash.unwrap_or_else(|| endpoint_hash.clone()),
            endpoint_hash,
        };
        Ok(Self(Arc::new(client), Refresh::ByWatch))
    }

    pub fn refresh(&self) -> Refresh {
        self.1
    }

    pub fn with_refresh(&self, refresh: Refresh) -> Self {
        Self(self.0.clone(), refresh)
    }

    /// Its host and port, for messages.
    pub fn server(&self) -> &str {
        &self.0.server
    }

    /// A hash of its URL and its CA, which all credentials for it share.
    pub fn endpoint_hash(&self) -> &str {
        &self.0.endpoint_hash
    }

    /// A hash of its CA, which is the same from inside the cluster and from outside.
    pub fn authority_hash(&self) -> &str {
        &self.0.authority_hash
    }

    /// `None` only for a `NotFound` Status from the API server, and not for any other 404.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Failure> {
        match self.document(path).await {
            Err(failure) if failure.is_not_found() => Ok(None),
            found => found.map(Some),
        }
    }

    /// As [`Self::get`], but a missing object is an error.
    pub async fn document<T: DeserializeOwned>(&self, path: &str) -> Result<T, Failure> {
        decode(&self.read(path, JSON, MAX_REPLY).await?)
    }

    pub async fn create<T: DeserializeOwned>(
        &self,
        path: &str,
        object: &impl Serialize,
        mode: Mode,
    ) -> Result<Written<T>, Failure> {
        self.create_with(None, path, object, mode).await
    }

    /// A create that is sent only if `token` still allows it once it has left the queue.
    pub async fn create_with<T: DeserializeOwned>(
        &self,
        token: Option<CreateToken>,
        path: &str,
        object: &impl Serialize,
        mode: Mode,
    ) -> Result<Written<T>, Failure> {
        let path = [path, mode.query()].concat();
        let mut request = request(Method::POST, &path, JSON, JSON, encode(object))?;
        if let Some(token) = token {
            request.extensions_mut().insert(token);
        }
        self.write(request).await
    }

    /// A JSON merge patch, with the `resourceVersion` of `seen` as its precondition.
    pub async fn patch<T: DeserializeOwned>(
        &self,
        path: &str,
        seen: &Meta,
        mut patch: serde_json::Value,
        mode: Mode,
    ) -> Result<Written<T>, Failure> {
        patch["metadata"]["resourceVersion"] = json!(seen.resource_version);
        let path = [path, mode.query()].concat();
        self.write(request(Method::PATCH, &path, JSON, MERGE_PATCH, encode(&patch))?).await
    }

    /// Deletes the object, with the UID and `resourceVersion` of `seen` as preconditions.
    pub async fn delete(&self, path: &str, seen: &Meta, mode: Mode) -> Result<(), Failure> {
        let options = DeleteParams {
            dry_run: mode == Mode::DryRun,
            preconditions: Some(Preconditions {
                uid: Some(seen.uid.clone()),
                resource_version: Some(seen.resource_version.to_string()),
            }),
            ..DeleteParams::default()
        };
        let request = request(Method::DELETE, path, JSON, JSON, encode(&options))?;
        decode::<IgnoredAny>(&self.exchange(request, MAX_REPLY).await?.1).map(drop)
    }

    pub(super) async fn read(
        &self,
        path: &str,
        accept: &'static str,
        max_bytes: usize,
    ) -> Result<Bytes, Failure> {
        let request = request(Method::GET, path, accept, JSON, Bytes::new())?;
        Ok(self.exchange(request, max_bytes).await?.1)
    }

    /// Starts a watch. The body comes with the connection that carries it.
    pub(super) async fn open(
        &self,
        path: &str,
        accept: &'static str,
    ) -> Result<(Incoming, Arc<Http>), Failure> {
        let request = request(Method::GET, path, accept, JSON, Bytes::new())?;
        let connection =
            self.0.transport.watch_connection().map_err(|error| Failure::unreachable(&*error))?;
        let response = self.in_time(send(self.0.transport.authorize(&connection), request)).await?;
        Ok((response.into_body(), connection))
    }

    async fn write<T: DeserializeOwned>(
        &self,
        request: Request<Full<Bytes>>,
    ) -> Result<Written<T>, Failure> {
        let (headers, body) = self.exchange(request, MAX_REPLY).await?;
        Ok(Written { object: decode(&body)?, warnings: warnings(&headers) })
    }

    async fn exchange(
        &self,
        mut request: Request<Full<Bytes>>,
        max_bytes: usize,
    ) -> Result<(HeaderMap, Bytes), Failure> {
        let span = tracing::debug_span!(
            "kubernetes",
            otel.name = %request.method(),
            otel.kind = "client",
            url.path = request.uri().path(),
            server.address = self.server(),
            http.response.status_code = Empty,
        );
        telemetry::trace::inject(&span, request.headers_mut());
        // Boxed, so that the thousands of futures that might make a request stay small.
        Box::pin(self.in_time(async {
            let token = request.extensions().get::<CreateToken>();
            if token.is_some_and(|token| !token.allows_create(Timestamp::now())) {
                return Err(Failure::Expired);
            }
            let (head, body) = send(self.0.transport.requests.clone(), request).await?.into_parts();
            Ok((head.headers, collect(body, max_bytes).await?))
        }))
        .instrument(span)
        .await
    }

    async fn in_time<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let started = Instant::now();
        let answered = self.0.answered.load(Relaxed);
        let queued = async {
            let _own = self.0.permits.acquire().await;
            let shared = self.0.transport.permits().acquire().await;
            // If no request finished meanwhile, the server is unreachable, which the timeout reports.
            if started.elapsed() > MAX_QUEUED && self.0.answered.load(Relaxed) != answered {
                return Err(Failure::Backlog(MAX_QUEUED));
            }
            let result = shared.run(work, Result::is_ok).await;
            self.0.answered.fetch_add(1, Relaxed);
            result
        };
        timeout(DEADLINE, queued)
            .await
            .unwrap_or_else(|_| Err(Failure::Unreachable(format!("no answer within {DEADLINE:?}"))))
    }
}

fn request(
    method: Method,
    path: &str,
    accept: &'static str,
    content_type: &'static str,
    body: Bytes,
) -> Result<Request<Full<Bytes>>, Failure> {
    Request::builder()
        .method(method)
        .uri(path)
        .header(header::ACCEPT, header::HeaderValue::from_static(accept))
        .header(header::CONTENT_TYPE, header::HeaderValue::from_static(content_type))
        .header(header::USER_AGENT, concat!("infralb/", env!("CARGO_PKG_VERSION")))
        .body(Full::new(body))
        .map_err(|error| Failure::unreachable(&error))
}

async fn send(http: Http, request: Request<Full<Bytes>>) -> Result<Response<Incoming>, Failure> {
    let response = http.oneshot(request).await.map_err(|error| Failure::unreachable(&*error))?;
    let status = response.status();
    tracing::Span::current().record("http.response.status_code", status.as_u16());
    if status.is_success() {
        return Ok(response);
    }
    let pause = retry_after(response.headers());
    let failure =
        Failure::of_reply(status.as_u16(), &collect(response.into_body(), MAX_REPLY).await?);
    // Priority and fairness answers in plain text.
    match pause {
        Some(pause) if status == StatusCode::TOO_MANY_REQUESTS => Err(Failure::Throttled(pause)),
        _ => Err(failure),
    }
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let seconds = headers.get(header::RETRY_AFTER)?.to_str().ok()?.parse().ok()?;
    Some(Duration::from_secs(seconds).min(Duration::from_mins(5)))
}

async fn collect(body: Incoming, max_bytes: usize) -> Result<Bytes, Failure> {
    match Limited::new(body, max_bytes).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(Failure::TooLarge(max_bytes)),
        Err(error) => Err(Failure::unreachable(&*error)),
    }
}

fn encode(object: &impl Serialize) -> Bytes {
    serde_json::to_vec(object).expect("objects have only string keys").into()
}

/// The parser's error quotes the reply, so it is passed on only for a Kubernetes object.
pub(super) fn decode<'a, T: serde::Deserialize<'a>>(body: &'a [u8]) -> Result<T, Failure> {
    serde_json::from_slice(body).map_err(|error| match serde_json::from_slice::<Stamp>(body) {
        Ok(stamp) if stamp.is_named() && stamp.version() != ResourceVersion::default() => {
            Failure::Undecodable(text::relay(&format!(
                "{} cannot be decoded: {error}",
                stamp.key()
            )))
        }
        _ => Failure::Foreign(200),
    })
}

fn warnings(headers: &HeaderMap) -> Vec<String> {
    let texts = headers.get_all(header::WARNING).iter().take(8).map(|value| {
        let value = String::from_utf8_lossy(value.as_bytes());
        let quoted = value.trim_start_matches("299 - ");
        text::relay(&serde_json::from_str(quoted).unwrap_or_else(|_| quoted.to_owned()))
    });
    texts.collect()
}
