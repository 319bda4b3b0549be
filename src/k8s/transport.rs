//! The connections to one API server under one set of credentials.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::{
    client::{
        legacy::{
            Client,
            connect::{Connect, HttpConnector, proxy::Tunnel},
        },
        proxy::matcher::Matcher,
    },
    rt::{TokioExecutor, TokioTimer},
};
use kube::{Config, client::ConfigExt};
use parking_lot::Mutex;
use tower::{BoxError, ServiceBuilder, util::BoxCloneSyncService};

/// An API server allows 100 streams on a connection unless told otherwise.
const WATCHES_PER_CONNECTION: usize = 90;
/// A connection that has gone silent is given up within twice this.
const PING: Duration = Duration::from_secs(5);

pub type Http = BoxCloneSyncService<Request<Full<Bytes>>, Response<Incoming>, BoxError>;

/// Requests use HTTP/1.1, which costs an API server least. Watches share HTTP/2 connections,
/// whose pings expose a stall that would otherwise look like a quiet cluster.
pub struct Transport {
    config: Config,
    tls: rustls::ClientConfig,
    pub requests: Http,
    watches: Mutex<Vec<Arc<Http>>>,
}

impl Transport {
    pub fn new(config: Config) -> Result<Self, BoxError> {
        let tls = config.rustls_client_config()?;
        let requests = connect(&config, tls.clone(), false)?;
        Ok(Self { config, tls, requests, watches: Mutex::default() })
    }

    /// A connection with room for one more watch, which holds it for as long as it runs.
    pub fn watch_connection(&self) -> Result<Arc<Http>, BoxError> {
        let mut watches = self.watches.lock();
        if let Some(connection) = watches
            .iter()
            .find(|connection| Arc::strong_count(connection) <= WATCHES_PER_CONNECTION)
        {
            return Ok(connection.clone());
        }
        let connection = Arc::new(connect(&self.config, self.tls.clone(), true)?);
        watches.push(connection.clone());
        Ok(connection)
    }
}

fn connect(config: &Config, tls: rustls::ClientConfig, http2: bool) -> Result<Http, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(PING));
    tcp.set_keepalive(Some(2 * PING));
    tcp.set_keepalive_interval(Some(PING));
    tcp.set_keepalive_retries(Some(2));

    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = &config.tls_server_name {
        https =
            https.with_server_name_resolver(FixedServerNameResolver::new(name.clone().try_into()?));
    }
    let https = https.enable_http1();
    let Some(url) = &config.proxy_url else {
        return stack(
            config,
            if http2 {
                https.enable_http2().wrap_connector(tcp)
            } else {
                https.wrap_connector(tcp)
            },
        );
    };
    let proxy = Matcher::builder().all(url.to_string()).build().intercept(&config.cluster_url);
    let proxy = proxy
        .filter(|proxy| proxy.uri().scheme_str() == Some("http"))
        .ok_or("only an http:// proxy is supported")?;
    let mut tunnel = Tunnel::new(proxy.uri().clone(), tcp);
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    stack(
        config,
        if http2 {
            https.enable_http2().wrap_connector(tunnel)
        } else {
            https.wrap_connector(tunnel)
        },
    )
}

fn stack(
    config: &Config,
    connector: impl Connect + Clone + Send + Sync + 'static,
) -> Result<Http, BoxError> {
    let client = Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(Duration::from_secs(30))
        .http2_keep_alive_interval(PING)
        .http2_keep_alive_timeout(PING)
        .build(connector);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(client);
    Ok(Http::new(service))
}
