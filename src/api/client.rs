//! The client that the controllers and the CLI share.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use futures::{Stream, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tonic::{
    Code, Request, Response, Status, Streaming,
    metadata::{AsciiMetadataValue, MetadataMap},
    transport::Channel,
};

use super::{
    Remote,
    request::VERSION,
    status::CallError,
    v1::{
        self, instance_service_client::InstanceServiceClient,
        load_balancer_service_client::LoadBalancerServiceClient as Stub,
    },
    watches::Watches,
};
use crate::backoff::Backoff;
use crate::telemetry;

/// Long enough for the server to report that an infra cluster is slow.
const DEADLINE: Duration = Duration::from_secs(45);
const MAX_REPLY: usize = 64 << 20;
const TOKEN_REREAD: Duration = Duration::from_secs(1);

type Result<T, E = CallError> = std::result::Result<T, E>;

/// Keeps several connections, which a Kubernetes Service spreads over the replicas. Calls take
/// them in turn, and move on when one fails.
#[derive(Clone)]
pub struct Client(Arc<ChannelPool>);

struct ChannelPool {
    remote: Remote,
    each: usize,
    connections: Mutex<Connections>,
    next: AtomicUsize,
    token: Mutex<Option<(Instant, AsciiMetadataValue)>>,
    watches: OnceLock<Arc<Watches>>,
}

struct Connections {
    channels: Vec<Channel>,
    /// The modification times of the certificate files that `channels` were built from.
    files: Vec<Option<SystemTime>>,
}

/// A stream that stayed open this long resets the backoff, however it ended.
const BACKOFF_RESET: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
enum Delivery {
    Unary,
    /// The deadline covers only the opening of the stream.
    Stream,
}

impl Client {
    /// Opens `each` connections to every server, when they are first needed.
    pub fn new(remote: Remote, each: usize) -> anyhow::Result<Self> {
        let connections =
            Connections { files: remote.modified(), channels: remote.channels(each)? };
        let client = Self::with(remote, each, connections);
        client.token()?;
        Ok(client)
    }

    /// For a server in this process.
    pub fn over(channel: Channel) -> Self {
        let connections = Connections { files: Vec::new(), channels: vec![channel] };
        Self::with(Remote::default(), 1, connections)
    }

    fn with(remote: Remote, each: usize, connections: Connections) -> Self {
        Self(Arc::new(ChannelPool {
            remote,
            each,
            connections: Mutex::new(connections),
            next: AtomicUsize::new(0),
            token: Mutex::default(),
            watches: OnceLock::new(),
        }))
    }

    pub async fn ensure(
        &self,
        mut request: v1::EnsureLoadBalancerRequest,
    ) -> Result<v1::EnsureLoadBalancerResponse> {
        request.min_server_version = VERSION.into();
        let send =
            |mut stub: Stub<_>, request| async move { stub.ensure_load_balancer(request).await };
        self.call(Delivery::Unary, &request, send).await
    }

    pub async fn delete(
        &self,
        mut request: v1::DeleteLoadBalancerRequest,
    ) -> Result<v1::DeleteLoadBalancerResponse> {
        request.min_server_version = VERSION.into();
        let send =
            |mut stub: Stub<_>, request| async move { stub.delete_load_balancer(request).await };
        self.call(Delivery::Unary, &request, send).await
    }

    pub async fn get(&self, mut request: v1::GetEndpointRequest) -> Result<v1::LoadBalancer> {
        request.min_server_version = VERSION.into();
        let send = |mut stub: Stub<_>, request| async move { stub.get_endpoint(request).await };
        Ok(self.call(Delivery::Unary, &request, send).await?.load_balancer.unwrap_or_default())
    }

    pub async fn watch(
        &self,
        target: v1::LoadBalancerRef,
    ) -> Result<Streaming<v1::WatchEndpointResponse>> {
        let send = |mut stub: Stub<_>, request| async move { stub.watch_endpoint(request).await };
        let request = v1::WatchEndpointRequest { r#ref: Some(target), backends: false };
        self.call(Delivery::Stream, &request, send).await
    }

    /// Never ends: after each error it opens the stream again, with backoff.
    pub fn follow_instances(
        &self,
        request: v1::WatchInstancesRequest,
    ) -> impl Stream<Item = Result<v1::WatchInstancesResponse>> + use<> {
        let start = (self.clone(), request, Backoff::default(), Duration::ZERO);
        let streams = stream::unfold(start, async |(client, request, mut backoff, pause)| {
            tokio::time::sleep(pause).await;
            let messages = match Box::pin(client.watch_instances(&request)).await {
                Ok(messages) => {
                    backoff = Backoff::default();
                    messages.err_into().left_stream()
                }
                Err(error) => stream::iter([Err(error)]).right_stream(),
            };
            let pause = backoff.next();
            Some((messages, (client, request, backoff, pause)))
        });
        streams.flatten()
    }

    async fn watch_instances(
        &self,
        request: &v1::WatchInstancesRequest,
    ) -> Result<Streaming<v1::WatchInstancesResponse>> {
        let send = |channel, request| async move {
            let mut stub = InstanceServiceClient::new(channel).max_decoding_message_size(MAX_REPLY);
            stub.watch_instances(request).await
        };
        self.send(Delivery::Stream, request, send).await
    }

    /// `requests` is called for each connection that is tried.
    async fn watch_many<S>(
        &self,
        requests: impl Fn() -> S,
    ) -> Result<Streaming<v1::WatchLoadBalancersResponse>>
    where
        S: Stream<Item = v1::WatchLoadBalancersRequest> + Send + 'static,
    {
        let send = |mut stub: Stub<_>, request: Request<()>| {
            let request = request.map(|()| requests());
            async move { stub.watch_load_balancers(request).await }
        };
        self.call(Delivery::Stream, &(), send).await
    }

    /// The stream that all of this client's trackers share. It runs until the process ends.
    pub(super) fn watches(&self) -> &Arc<Watches> {
        self.0.watches.get_or_init(|| {
            let watches = Arc::<Watches>::default();
            tokio::spawn(self.clone().keep_open(watches.clone()));
            watches
        })
    }

    async fn keep_open(self, watches: Arc<Watches>) {
        let mut backoff = Backoff::default();
        loop {
            let opened = Instant::now();
            let failure = match self.watch_many(|| watches.requests()).await {
                Ok(mut stream) => loop {
                    match stream.message().await {
                        Ok(Some(message)) => watches.deliver(message),
                        end => break end.err().map(Into::into),
                    }
                },
                Err(error) => Some(error),
            };
            // Only debug: each subscriber now polls the server, and reports the error if it persists.
            tracing::debug!(?failure, "the stream of load balancers has ended");
            watches.end();
            if opened.elapsed() > BACKOFF_RESET {
                backoff = Backoff::default();
            }
            tokio::time::sleep(backoff.next()).await;
        }
    }

    pub async fn check_credentials(
        &self,
        request: v1::CheckCredentialsRequest,
    ) -> Result<v1::CheckCredentialsResponse> {
        let send =
            |mut stub: Stub<_>, request| async move { stub.check_credentials(request).await };
        self.call(Delivery::Unary, &request, send).await
    }

    /// Collects all pages.
    pub async fn list(
        &self,
        request: v1::ListLoadBalancersRequest,
    ) -> Result<Vec<v1::LoadBalancer>> {
        let mut all = Vec::new();
        self.list_each(request, |balancer| all.push(balancer)).await?;
        Ok(all)
    }

    /// Keeps only one page in memory. A full list takes 2 KB for each load balancer.
    pub async fn list_each(
        &self,
        mut request: v1::ListLoadBalancersRequest,
        mut visit: impl FnMut(v1::LoadBalancer),
    ) -> Result<()> {
        loop {
            let send =
                |mut stub: Stub<_>, request| async move { stub.list_load_balancers(request).await };
            let page = self.call(Delivery::Unary, &request, send).await?;
            page.load_balancers.into_iter().for_each(&mut visit);
            if page.next_page_token.is_empty() {
                return Ok(());
            }
            request.page_token = page.next_page_token;
        }
    }

    pub async fn prune(
        &self,
        mut request: v1::PruneLoadBalancersRequest,
    ) -> Result<v1::PruneLoadBalancersResponse> {
        request.min_server_version = VERSION.into();
        let send =
            |mut stub: Stub<_>, request| async move { stub.prune_load_balancers(request).await };
        self.call(Delivery::Unary, &request, send).await
    }

    pub async fn claim(
        &self,
        request: v1::ClaimLoadBalancersRequest,
    ) -> Result<v1::ClaimLoadBalancersResponse> {
        let send =
            |mut stub: Stub<_>, request| async move { stub.claim_load_balancers(request).await };
        self.call(Delivery::Unary, &request, send).await
    }

    /// [`Self::send`], for a method of `LoadBalancerService`.
    async fn call<In: Clone, Out, F>(
        &self,
        delivery: Delivery,
        message: &In,
        send: impl Fn(Stub<Channel>, Request<In>) -> F,
    ) -> Result<Out>
    where
        F: Future<Output = Result<Response<Out>, Status>>,
    {
        let stub = |channel| Stub::new(channel).max_decoding_message_size(MAX_REPLY);
        self.send(delivery, message, |channel, request| send(stub(channel), request)).await
    }

    async fn send<In: Clone, Out, F>(
        &self,
        delivery: Delivery,
        message: &In,
        send: impl Fn(Channel, Request<In>) -> F,
    ) -> Result<Out>
    where
        F: Future<Output = Result<Response<Out>, Status>>,
    {
        let mut headers = http::HeaderMap::new();
        telemetry::trace::inject(&tracing::Span::current(), &mut headers);
        let mut metadata = MetadataMap::from_headers(headers);
        if let Some(token) = self.token()? {
            metadata.insert("authorization", token);
        }
        let first = self.0.next.fetch_add(1, Relaxed);
        let count = self.0.connections.lock().channels.len();
        let mut attempt = 0;
        loop {
            let channel =
                self.0.connections.lock().channels[(first % count + attempt) % count].clone();
            let mut request =
                Request::from_parts(metadata.clone(), http::Extensions::new(), message.clone());
            if delivery != Delivery::Stream {
                request.set_timeout(DEADLINE);
            }
            let error = match timeout(DEADLINE, send(channel, request)).await {
                Ok(Ok(reply)) => return Ok(reply.into_inner()),
                Ok(Err(status)) => CallError::from(status),
                Err(_) => CallError::from(Status::deadline_exceeded("the deadline passed")),
            };
            if !error.is_server_unreachable()
                || matches!(error.code, Code::DeadlineExceeded | Code::Cancelled)
            {
                return Err(error);
            }
            self.reload_certificates();
            attempt += 1;
            if attempt >= count {
                return Err(error);
            }
        }
    }

    /// Rotated certificates matter only to a new connection, so this runs when one fails.
    fn reload_certificates(&self) {
        let mut connections = self.0.connections.lock();
        let files = self.0.remote.modified();
        if connections.files != files {
            match self.0.remote.channels(self.0.each) {
                Ok(channels) => *connections = Connections { channels, files },
                Err(error) => {
                    tracing::warn!(
                        error = format!("{error:#}"),
                        "keeping the earlier certificates"
                    );
                }
            }
        }
    }

    fn token(&self) -> Result<Option<AsciiMetadataValue>> {
        let mut cached = self.0.token.lock();
        if cached.as_ref().is_none_or(|(read, _)| read.elapsed() > TOKEN_REREAD) {
            *cached = self.0.remote.read_token()?.map(|token| (Instant::now(), token));
        }
        Ok(cached.as_ref().map(|(_, token)| token.clone()))
    }
}
