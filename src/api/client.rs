//! The client that the controllers and the CLI share.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tonic::{
    Code, Request, Response, Status, Streaming,
    metadata::{AsciiMetadataValue, MetadataMap},
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};

use super::{
    status::{CallError, SERVER_UNREACHABLE},
    v1::{self, load_balancer_service_client::LoadBalancerServiceClient as Stub},
};
use crate::{model::Reason, telemetry};

/// Beyond any `wait`. It leaves the server time to say that an infra cluster is slow.
const DEADLINE: Duration = Duration::from_secs(45);
const PING: Duration = Duration::from_secs(5);
const TOKEN_REREAD: Duration = Duration::from_secs(1);

type Result<T, E = CallError> = std::result::Result<T, E>;

/// How to reach the server.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Server")]
pub struct Remote {
    /// The infralb server; several replicas may be separated by commas
    #[arg(
        long,
        env = "INFRALB_SERVER",
        value_name = "URL",
        value_delimiter = ',',
        default_value = "http://127.0.0.1:50051"
    )]
    server: Vec<String>,
    /// The PEM certificates that sign the server's [default: the system's]
    #[arg(long, env = "INFRALB_SERVER_CA", value_name = "FILE")]
    server_ca: Option<PathBuf>,
    /// A ServiceAccount token for the audience `infralb`, read again as it rotates
    #[arg(long, env = "INFRALB_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// A PEM certificate, for a server that has --client-ca
    #[arg(long, env = "INFRALB_CLIENT_CERT", value_name = "FILE", requires = "client_key")]
    client_cert: Option<PathBuf>,
    /// The key of --client-cert
    #[arg(long, env = "INFRALB_CLIENT_KEY", value_name = "FILE", requires = "client_cert")]
    client_key: Option<PathBuf>,
}

impl Remote {
    fn channels(&self, each: usize) -> anyhow::Result<Vec<Stub<Channel>>> {
        let endpoints = self
            .server
            .iter()
            .map(|url| self.endpoint(url.trim()))
            .collect::<anyhow::Result<Vec<_>>>()?;
        let lanes = endpoints.iter().cycle().take(each * endpoints.len());
        Ok(lanes
            .map(|endpoint| Stub::new(endpoint.connect_lazy()).max_decoding_message_size(64 << 20))
            .collect())
    }

    fn endpoint(&self, url: &str) -> anyhow::Result<Endpoint> {
        let endpoint = Endpoint::from_shared(url.to_owned())
            .context("--server is no URL")?
            .connect_timeout(PING)
            .http2_keep_alive_interval(PING)
            .keep_alive_timeout(PING)
            .http2_max_header_list_size(64 << 10);
        let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        match endpoint.uri().scheme_str() {
            Some("https") => Ok(endpoint
                .tls_config(self.tls()?.domain_name(host))
                .context("cannot use --server-ca, --client-cert or --client-key")?),
            Some("http") if self.server_ca.is_some() => {
                bail!("--server-ca needs an https:// --server")
            }
            Some("http") => {
                let local = host == "localhost"
                    || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
                anyhow::ensure!(
                    local || self.token_file.is_none(),
                    "--token-file needs an https:// --server, or the token would travel in plain text"
                );
                Ok(endpoint)
            }
            _ => bail!("--server must start with http:// or https://"),
        }
    }

    fn tls(&self) -> anyhow::Result<ClientTlsConfig> {
        let read = |path: &PathBuf| {
            std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let mut tls = ClientTlsConfig::new().timeout(PING);
        tls = match &self.server_ca {
            Some(ca) => tls.ca_certificate(Certificate::from_pem(read(ca)?)),
            None => tls.with_native_roots(),
        };
        if let (Some(cert), Some(key)) = (&self.client_cert, &self.client_key) {
            tls = tls.identity(Identity::from_pem(read(cert)?, read(key)?));
        }
        Ok(tls)
    }
}

/// Keeps several connections, which a Kubernetes Service spreads over the replicas. One owner's
/// calls stay on one of them, so it reads its own writes, and move on only when that one fails.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    remote: Remote,
    each: usize,
    lanes: Mutex<Lanes>,
    token: Mutex<Option<(Instant, AsciiMetadataValue)>>,
}

struct Lanes {
    stubs: Vec<Stub<Channel>>,
    files: Vec<Option<std::time::SystemTime>>,
}

impl Client {
    /// Opens `each` connections to every server, when they are first needed.
    pub fn new(remote: Remote, each: usize) -> anyhow::Result<Self> {
        let lanes = Mutex::new(Lanes { files: modified(&remote), stubs: remote.channels(each)? });
        let client = Self(Arc::new(Shared { remote, each, lanes, token: Mutex::default() }));
        client.token()?;
        Ok(client)
    }

    pub async fn ensure(
        &self,
        request: v1::EnsureLoadBalancerRequest,
    ) -> Result<v1::EnsureLoadBalancerResponse> {
        let (lane, deadline) = (lane(request.r#ref.as_ref()), deadline(request.wait));
        self.call(lane, deadline, request, |mut stub, request| async move {
            stub.ensure_load_balancer(request).await
        })
        .await
    }

    pub async fn delete(
        &self,
        request: v1::DeleteLoadBalancerRequest,
    ) -> Result<v1::DeleteLoadBalancerResponse> {
        let (lane, deadline) = (lane(request.r#ref.as_ref()), deadline(request.wait));
        self.call(lane, deadline, request, |mut stub, request| async move {
            stub.delete_load_balancer(request).await
        })
        .await
    }

    pub async fn get(&self, request: v1::GetEndpointRequest) -> Result<v1::LoadBalancer> {
        let (lane, deadline) = (lane(request.r#ref.as_ref()), deadline(request.wait));
        let reply = self.call(lane, deadline, request, |mut stub, request| async move {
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
        let lane = lane(Some(&target));
        let request = v1::WatchEndpointRequest { r#ref: Some(target) };
        self.call(lane, None, request, |mut stub, request| async move {
            stub.watch_endpoint(request).await
        })
        .await
    }

    /// Every page.
    pub async fn list(
        &self,
        mut request: v1::ListLoadBalancersRequest,
    ) -> Result<Vec<v1::LoadBalancer>> {
        let (lane, mut all) = (owner_lane(request.owner.as_ref()), Vec::new());
        loop {
            let page =
                self.call(lane, Some(DEADLINE), request.clone(), |mut stub, request| async move {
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
        lane: usize,
        deadline: Option<Duration>,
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
        let mut attempt = 0;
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
                Ok(reply) => return Ok(reply.into_inner()),
                Err(status) => CallError::from(status),
            };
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
        let (mut lanes, files) = (self.0.lanes.lock(), modified(&self.0.remote));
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

fn modified(remote: &Remote) -> Vec<Option<std::time::SystemTime>> {
    let files = [&remote.server_ca, &remote.client_cert, &remote.client_key];
    files
        .into_iter()
        .flatten()
        .map(|path| path.metadata().and_then(|file| file.modified()).ok())
        .collect()
}

fn lane(target: Option<&v1::LoadBalancerRef>) -> usize {
    owner_lane(target.and_then(|target| target.owner.as_ref()))
}

fn owner_lane(owner: Option<&v1::Owner>) -> usize {
    let mut hasher = DefaultHasher::new();
    owner.hash(&mut hasher);
    usize::from(hasher.finish().to_le_bytes()[0])
}

#[expect(clippy::unnecessary_wraps, reason = "a watch has none")]
fn deadline(wait: Option<prost_types::Duration>) -> Option<Duration> {
    Some(DEADLINE + wait.and_then(|wait| wait.try_into().ok()).unwrap_or_default())
}
