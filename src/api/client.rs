//! The client that the controllers and the CLI share.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use futures::{Stream, TryStreamExt};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tonic::{
    Code, Request, Response, Status, Streaming,
    metadata::{AsciiMetadataValue, MetadataMap},
    transport::Channel,
};

use super::{
    Remote, legacy, remote,
    status::CallError,
    v1::{self, load_balancer_service_client::LoadBalancerServiceClient as Stub},
};
use crate::telemetry;

/// It leaves the server time to say that an infra cluster is slow.
const DEADLINE: Duration = Duration::from_secs(45);
const TOKEN_REREAD: Duration = Duration::from_secs(1);

type Result<T, E = CallError> = std::result::Result<T, E>;

pub type Updates = Pin<Box<dyn Stream<Item = Result<v1::LoadBalancer, Status>> + Send + Sync>>;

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
}

struct Connections {
    stubs: Vec<Stub<Channel>>,
    /// When the certificate files that they use were last changed.
    files: Vec<Option<SystemTime>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Delivery {
    /// It is sent on another connection if one fails.
    Repeated,
    /// The caller has to know that it went unanswered.
    Once,
    /// Repeated, and with no deadline once it is open.
    Stream,
}

impl Client {
    /// Opens `each` connections to every server, when they are first needed.
    pub fn new(remote: Remote, each: usize) -> anyhow::Result<Self> {
        let connections = Connections { files: remote.modified(), stubs: remote.channels(each)? };
        let client = Self::with(remote, each, connections);
        client.token()?;
        Ok(client)
    }

    /// For a server in this process.
    pub fn over(channel: Channel) -> Self {
        let connections = Connections { files: Vec::new(), stubs: vec![remote::stub(channel)] };
        Self::with(Remote::default(), 1, connections)
    }

    fn with(remote: Remote, each: usize, connections: Connections) -> Self {
        Self(Arc::new(ChannelPool {
            remote,
            each,
            connections: Mutex::new(connections),
            next: AtomicUsize::new(0),
            token: Mutex::default(),
        }))
    }

    pub async fn ensure(
        &self,
        request: v1::EnsureLoadBalancerRequest,
    ) -> Result<v1::EnsureLoadBalancerResponse> {
        let delivery =
            if request.create_token.is_empty() { Delivery::Repeated } else { Delivery::Once };
        let send =
            |mut stub: Stub<_>, request| async move { stub.ensure_load_balancer(request).await };
        let mut reply = self.call(delivery, &request, send).await?;
        legacy::complete(
            reply.load_balancer.get_or_insert_default(),
            request.endpoint_in_use.as_ref(),
        );
        Ok(reply)
    }

    pub async fn delete(
        &self,
        request: v1::DeleteLoadBalancerRequest,
    ) -> Result<v1::DeleteLoadBalancerResponse> {
        let send =
            |mut stub: Stub<_>, request| async move { stub.delete_load_balancer(request).await };
        self.call(Delivery::Repeated, &request, send).await
    }

    pub async fn get(&self, request: v1::GetEndpointRequest) -> Result<v1::GetEndpointResponse> {
        let send = |mut stub: Stub<_>, request| async move { stub.get_endpoint(request).await };
        let reply = self.call(Delivery::Repeated, &request, send).await;
        let mut reply = reply.or_else(|error| legacy::absent(&request, error))?;
        legacy::complete(
            reply.load_balancer.get_or_insert_default(),
            request.endpoint_in_use.as_ref(),
        );
        Ok(reply)
    }

    pub async fn watch(
        &self,
        target: v1::LoadBalancerRef,
    ) -> Result<Streaming<v1::WatchEndpointResponse>> {
        let send = |mut stub: Stub<_>, request| async move { stub.watch_endpoint(request).await };
        self.call(Delivery::Stream, &v1::WatchEndpointRequest { r#ref: Some(target) }, send).await
    }

    /// Follows the backends too, where the server can.
    pub async fn watch_backends(&self, target: v1::LoadBalancerRef) -> Result<Updates> {
        let request = v1::WatchLoadBalancerRequest { r#ref: Some(target.clone()), backends: true };
        let send =
            |mut stub: Stub<_>, request| async move { stub.watch_load_balancer(request).await };
        match self.call(Delivery::Stream, &request, send).await {
            Err(error) if error.code == Code::Unimplemented => {
                let stream = self.watch(target).await?;
                Ok(Box::pin(stream.map_ok(|message| message.load_balancer.unwrap_or_default())))
            }
            stream => {
                Ok(Box::pin(stream?.map_ok(|message| message.load_balancer.unwrap_or_default())))
            }
        }
    }

    pub async fn check_credentials(
        &self,
        request: v1::CheckCredentialsRequest,
    ) -> Result<v1::CheckCredentialsResponse> {
        let send =
            |mut stub: Stub<_>, request| async move { stub.check_credentials(request).await };
        self.call(Delivery::Repeated, &request, send).await
    }

    /// Every page.
    pub async fn list(
        &self,
        request: v1::ListLoadBalancersRequest,
    ) -> Result<Vec<v1::LoadBalancer>> {
        let mut all = Vec::new();
        self.list_each(request, |balancer| all.push(balancer)).await?;
        Ok(all)
    }

    /// Holds one page at a time, where a whole fleet would take 2 KB for each load balancer.
    pub async fn list_each(
        &self,
        mut request: v1::ListLoadBalancersRequest,
        mut visit: impl FnMut(v1::LoadBalancer),
    ) -> Result<()> {
        loop {
            let send =
                |mut stub: Stub<_>, request| async move { stub.list_load_balancers(request).await };
            let page = self.call(Delivery::Repeated, &request, send).await?;
            page.load_balancers.into_iter().for_each(&mut visit);
            if page.next_page_token.is_empty() {
                return Ok(());
            }
            request.page_token = page.next_page_token;
        }
    }

    pub async fn prune(
        &self,
        request: v1::PruneLoadBalancersRequest,
    ) -> Result<v1::PruneLoadBalancersResponse> {
        let send =
            |mut stub: Stub<_>, request| async move { stub.prune_load_balancers(request).await };
        match self.call(Delivery::Repeated, &request, send).await {
            Err(error) if error.code == Code::Unimplemented => self.prune_one_by_one(request).await,
            reply => reply,
        }
    }

    /// For a server of the first release, which has no Prune.
    async fn prune_one_by_one(
        &self,
        request: v1::PruneLoadBalancersRequest,
    ) -> Result<v1::PruneLoadBalancersResponse> {
        let v1::PruneLoadBalancersRequest { owner, namespace, kubeconfig_secret, .. } = request;
        let mut pruned = v1::PruneLoadBalancersResponse::default();
        for found in self
            .list(v1::ListLoadBalancersRequest {
                owner,
                namespace,
                kubeconfig_secret,
                ..Default::default()
            })
            .await?
        {
            let reply = self
                .delete(v1::DeleteLoadBalancerRequest { r#ref: found.r#ref, ..Default::default() })
                .await?;
            if reply.outcome() == v1::DeleteOutcome::Deleting {
                pruned.outcome = reply.outcome;
                pruned.findings = reply.findings;
            }
        }
        Ok(pruned)
    }

    async fn call<In: Clone, Out, F>(
        &self,
        delivery: Delivery,
        message: &In,
        send: impl Fn(Stub<Channel>, Request<In>) -> F,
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
        let count = self.0.connections.lock().stubs.len();
        let mut attempt = 0;
        loop {
            let stub = self.0.connections.lock().stubs[(first % count + attempt) % count].clone();
            let mut request =
                Request::from_parts(metadata.clone(), http::Extensions::new(), message.clone());
            if delivery != Delivery::Stream {
                request.set_timeout(DEADLINE);
            }
            let error = match timeout(DEADLINE, send(stub, request)).await {
                Ok(Ok(reply)) => return Ok(reply.into_inner()),
                Ok(Err(status)) => CallError::from(status),
                Err(_) => CallError::from(Status::deadline_exceeded("the deadline passed")),
            };
            if !error.is_server_unreachable()
                || matches!(
                    error.code,
                    Code::DeadlineExceeded | Code::Cancelled | Code::Unimplemented
                )
            {
                return Err(error);
            }
            self.reload_certificates();
            attempt += 1;
            if attempt >= count || delivery == Delivery::Once {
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
                Ok(stubs) => *connections = Connections { stubs, files },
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
