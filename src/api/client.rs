//! The client that the controllers and the CLI share.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tonic::{
    Code, Request, Response, Status, Streaming,
    metadata::{AsciiMetadataValue, MetadataMap},
    transport::Channel,
};

use super::{
    Remote,
    doubts::Doubts,
    status::{CallError, SERVER_UNREACHABLE},
    v1::{self, load_balancer_service_client::LoadBalancerServiceClient as Stub},
};
use crate::{model::Reason, telemetry};

/// Beyond any `wait`. It leaves the server time to say that an infra cluster is slow.
const DEADLINE: Duration = Duration::from_secs(45);
const TOKEN_REREAD: Duration = Duration::from_secs(1);

type Result<T, E = CallError> = std::result::Result<T, E>;

/// Keeps several connections, which a Kubernetes Service spreads over the replicas. One owner's
/// calls stay on one of them, so it reads its own writes, and move on only when that one fails.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    remote: Remote,
    each: usize,
    lanes: Mutex<Lanes>,
    token: Mutex<Option<(Instant, AsciiMetadataValue)>>,
    doubts: Mutex<Doubts>,
}

struct Lanes {
    stubs: Vec<Stub<Channel>>,
    files: Vec<Option<std::time::SystemTime>>,
}

impl Client {
    /// Opens `each` connections to every server, when they are first needed.
    pub fn new(remote: Remote, each: usize) -> anyhow::Result<Self> {
        let lanes = Mutex::new(Lanes { files: remote.modified(), stubs: remote.channels(each)? });
        let client = Self(Arc::new(Shared {
            remote,
            each,
            lanes,
            token: Mutex::default(),
            doubts: Mutex::default(),
        }));
        client.token()?;
        Ok(client)
    }

    /// Notes that an earlier process may have left an Ensure of `owner` under way.
    pub fn doubt(&self, owner: &v1::Owner) {
        self.0.doubts.lock().raise(hash(Some(owner)), Instant::now());
    }

    /// How much longer an Ensure of `owner` may yet arrive. Only a Delete sent after that is final.
    pub fn in_doubt(&self, owner: &v1::Owner) -> Option<Duration> {
        self.0.doubts.lock().left(hash(Some(owner)), Instant::now())
    }

    pub async fn ensure(
        &self,
        request: v1::EnsureLoadBalancerRequest,
    ) -> Result<v1::EnsureLoadBalancerResponse> {
        let call = Call { creates: true, ..Call::new(request.r#ref.as_ref(), request.wait) };
        self.call(call, request, |mut stub, request| async move {
            stub.ensure_load_balancer(request).await
        })
        .await
    }

    pub async fn delete(
        &self,
        request: v1::DeleteLoadBalancerRequest,
    ) -> Result<v1::DeleteLoadBalancerResponse> {
        let call = Call::new(request.r#ref.as_ref(), request.wait);
        self.call(call, request, |mut stub, request| async move {
            stub.delete_load_balancer(request).await
        })
        .await
    }

    pub async fn get(&self, request: v1::GetEndpointRequest) -> Result<v1::LoadBalancer> {
        let call = Call::new(request.r#ref.as_ref(), request.wait);
        let reply = self.call(call, request, |mut stub, request| async move {
            stub.get_endpoint(request).await
        });
        Ok(reply.await?.load_balancer.unwrap_or_default())
    }

    /// The infra namespace that `request` means, and the load balancer if there is one.
    pub async fn find(
        &self,
        request: v1::GetEndpointRequest,
    ) -> Result<(String, Option<v1::LoadBalancer>)> {
        match self.get(request).await {
            Ok(found) => Ok((found.namespace().to_owned(), Some(found))),
            Err(error) => error
                .namespace
                .clone()
                .filter(|_| error.is(Reason::ServiceNotFound))
                .map(|namespace| (namespace, None))
                .ok_or(error),
        }
    }

    pub async fn watch(
        &self,
        target: v1::LoadBalancerRef,
    ) -> Result<Streaming<v1::WatchEndpointResponse>> {
        let call = Call { deadline: None, ..Call::new(Some(&target), None) };
        let request = v1::WatchEndpointRequest { r#ref: Some(target) };
        self.call(
            call,
            request,
            |mut stub, request| async move { stub.watch_endpoint(request).await },
        )
        .await
    }

    /// Every page.
    pub async fn list(
        &self,
        mut request: v1::ListLoadBalancersRequest,
    ) -> Result<Vec<v1::LoadBalancer>> {
        let call = Call { owner: hash(request.owner.as_ref()), ..Call::new(None, None) };
        let mut all = Vec::new();
        loop {
            let page = self.call(call, request.clone(), |mut stub, request| async move {
                stub.list_load_balancers(request).await
            });
            let page = page.await?;
            all.extend(page.load_balancers);
            if page.next_page_token.is_empty() {
                return Ok(all);
            }
            request.page_token = page.next_page_token;
        }
    }

    async fn call<In: Clone, Out, F>(
        &self,
        Call { owner, deadline, creates }: Call,
        message: In,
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
        let (lane, mut attempt) = (usize::from(owner.to_le_bytes()[0]), 0);
        loop {
            let (stub, lanes) = {
                let stubs = &self.0.lanes.lock().stubs;
                (stubs[(lane + attempt) % stubs.len()].clone(), stubs.len())
            };
            let mut request =
                Request::from_parts(metadata.clone(), http::Extensions::new(), message.clone());
            if let Some(deadline) = deadline {
                request.set_timeout(deadline);
            }
            let reply = timeout(deadline.unwrap_or(DEADLINE), send(stub, request)).await;
            let error = match reply
                .unwrap_or_else(|_| Err(Status::deadline_exceeded("the deadline passed")))
            {
                Ok(reply) => {
                    self.0.doubts.lock().answered(owner, Instant::now());
                    return Ok(reply.into_inner());
                }
                Err(status) => CallError::from(status),
            };
            if creates && error.is_outage() {
                self.0.doubts.lock().raise(owner, Instant::now());
            }
            attempt += 1;
            if error.reason != SERVER_UNREACHABLE
                || matches!(error.code, Code::DeadlineExceeded | Code::Cancelled)
            {
                return Err(error);
            }
            self.reload_certificates();
            if attempt >= lanes {
                return Err(error);
            }
        }
    }

    /// Rotated certificates matter only to a new connection, so this runs when one fails.
    fn reload_certificates(&self) {
        let (mut lanes, files) = (self.0.lanes.lock(), self.0.remote.modified());
        if lanes.files != files {
            match self.0.remote.channels(self.0.each) {
                Ok(stubs) => *lanes = Lanes { stubs, files },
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
        let Some(path) = &self.0.remote.token_file else { return Ok(None) };
        let mut cached = self.0.token.lock();
        if cached.as_ref().is_none_or(|(read, _)| read.elapsed() > TOKEN_REREAD) {
            let unusable = |words: &dyn std::fmt::Display| {
                let message = format!(
                    "cannot use the token in {}: {words}. Check --token-file.",
                    path.display()
                );
                CallError::from(Status::from(Reason::CallerUnknown.error(message)))
            };
            let text = std::fs::read_to_string(path).map_err(|error| unusable(&error))?;
            let header = format!("Bearer {}", text.trim_start_matches('\u{feff}').trim());
            let mut value = AsciiMetadataValue::try_from(header)
                .map_err(|_| unusable(&"it is not one line of text"))?;
            value.set_sensitive(true);
            *cached = Some((Instant::now(), value));
        }
        Ok(cached.as_ref().map(|(_, token)| token.clone()))
    }
}

#[derive(Clone, Copy)]
struct Call {
    /// The owner's hash.
    owner: u64,
    /// A watch has none.
    deadline: Option<Duration>,
    creates: bool,
}

impl Call {
    fn new(target: Option<&v1::LoadBalancerRef>, wait: Option<prost_types::Duration>) -> Self {
        let wait: Duration = wait.and_then(|wait| wait.try_into().ok()).unwrap_or_default();
        let owner = hash(target.and_then(|target| target.owner.as_ref()));
        Self { owner, deadline: Some(DEADLINE + wait), creates: false }
    }
}

fn hash(owner: Option<&v1::Owner>) -> u64 {
    let mut hasher = DefaultHasher::new();
    owner.hash(&mut hasher);
    hasher.finish()
}
