//! The connections to an API server, and the credentials that go into each request.
//!
//! A token is only a header, so all [`Transport`]s that differ in nothing else share a [`ConnectionPool`].

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_rustls::{
    FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder, builderstates::WantsProtocols2,
};
use hyper_util::{
    client::{
        legacy::{
            Client,
            connect::{
                Connect, HttpConnector,
                proxy::{SocksV5, Tunnel},
            },
        },
        proxy::matcher::Matcher,
    },
    rt::{TokioExecutor, TokioTimer},
};
use kube::{Config, client::ConfigExt};
use parking_lot::Mutex;
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn, util::BoxCloneSyncService};

use crate::{descriptors, limiter::Limiter, model::text};

/// An API server allows 100 streams on a connection unless told otherwise.
const WATCHES_PER_CONNECTION: usize = 90;
/// For all the credentials of a pool. Each takes a connection.
const PARALLEL_REQUESTS: usize = 128;
/// A request that takes longer stops counting against the connections that credentials share, so
/// that one owner's slow admission webhook does not hold up the others.
const SLOW: Duration = Duration::from_secs(1);
/// A connection that has gone silent is given up within twice this.
const PING: Duration = Duration::from_secs(5);

pub type Http = BoxCloneSyncService<Request<Full<Bytes>>, Response<Incoming>, BoxError>;

/// A hash of all that a connection depends on: the server, how it is verified, and any client certificate.
pub type PoolKey = [u8; 32];

static POOLS: Mutex<BTreeMap<PoolKey, Weak<ConnectionPool>>> = Mutex::new(BTreeMap::new());

/// Which connections a [`Transport`] uses.
#[derive(Clone, Copy)]
pub enum Connections {
    /// A pool of its own.
    Own,
    /// The pool of all transports with this key.
    Shared(PoolKey),
    /// A single connection for requests and watches, if the server speaks HTTP/2. A pool takes
    /// about 40 KiB for each request in flight, which adds up over hundreds of API servers.
    Single,
}

pub struct Transport {
    pool: Arc<ConnectionPool>,
    /// Adds the server's URL and the credentials to each request on a connection.
    authorize: Box<dyn Fn(Http) -> Http + Send + Sync>,
    pub requests: Http,
}

/// Requests use HTTP/1.1, which costs an API server least. Watches share HTTP/2 connections,
/// whose pings expose a stall that would otherwise look like a quiet cluster.
///
/// An API server closes an HTTP/2 connection after a request with a bad token. A cache lists
/// before it watches, so such a token fails on a connection that carries nothing else.
struct ConnectionPool {
    /// Without credentials.
    config: Config,
    tls: rustls::ClientConfig,
    requests: Arc<Http>,
    permits: Limiter,
    watches: Mutex<Vec<Weak<Http>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Requests,
    Watches,
}

impl Transport {
    pub fn new(config: Config, connections: Connections) -> Result<Self, BoxError> {
        let layers = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(config.auth_layer()?)
            .layer(config.extra_headers_layer()?);
        let authorize = Box::new(move |http: Http| Http::new(layers.service(http)));
        let pool = match connections {
            Connections::Shared(key) => ConnectionPool::shared(config, key)?,
            Connections::Own => ConnectionPool::new(config, Purpose::Requests)?,
            Connections::Single => ConnectionPool::new(config, Purpose::Watches)?,
        };
        let requests = authorize(Http::clone(&pool.requests));
        Ok(Self { pool, authorize, requests })
    }

    pub fn permits(&self) -> &Limiter {
        &self.pool.permits
    }

    pub fn authorize(&self, connection: &Http) -> Http {
        (self.authorize)(connection.clone())
    }

    pub fn watch_connection(&self) -> Result<Arc<Http>, BoxError> {
        self.pool.watch_connection()
    }
}

impl ConnectionPool {
    /// A connection with room for one more watch. It closes when no watch holds it any more.
    fn watch_connection(&self) -> Result<Arc<Http>, BoxError> {
        let Self { config, tls, watches, .. } = self;
        let mut watches = watches.lock();
        watches.retain(|connection| connection.strong_count() > 0);
        let has_room =
            |connection: &&Weak<Http>| connection.strong_count() < WATCHES_PER_CONNECTION;
        if let Some(connection) = watches.iter().filter(has_room).find_map(Weak::upgrade) {
            return Ok(connection);
        }
        let connection = Arc::new(connect(config, tls.clone(), Purpose::Watches)?);
        watches.push(Arc::downgrade(&connection));
        Ok(connection)
    }

    /// If `first` is `Purpose::Watches`, requests share the first watch connection.
    fn new(mut config: Config, first: Purpose) -> Result<Arc<Self>, BoxError> {
        let tls = super::tls::client_config(config.clone())?;
        config.auth_info = kube::config::AuthInfo::default();
        let requests = Arc::new(connect(&config, tls.clone(), first)?);
        let watches = match first {
            Purpose::Requests => Vec::new(),
            Purpose::Watches => vec![Arc::downgrade(&requests)],
        };
        Ok(Arc::new(Self {
            config,
            tls,
            requests,
            permits: Limiter::new(PARALLEL_REQUESTS, SLOW, 1, Arc::default()),
            watches: Mutex::new(watches),
        }))
    }

    fn shared(config: Config, key: PoolKey) -> Result<Arc<Self>, BoxError> {
        let mut pools = POOLS.lock();
        if let Some(pool) = pools.get(&key).and_then(Weak::upgrade) {
            return Ok(pool);
        }
        let pool = Self::new(config, Purpose::Requests)?;
        pools.retain(|_, pool| pool.strong_count() > 0);
        pools.insert(key, Arc::downgrade(&pool));
        Ok(pool)
    }
}

fn connect(config: &Config, tls: rustls::ClientConfig, purpose: Purpose) -> Result<Http, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(PING));
    tcp.set_keepalive(Some(2 * PING));
    tcp.set_keepalive_interval(Some(PING));
    tcp.set_keepalive_retries(Some(2));
    let tcp = service_fn(move |uri: Uri| {
        let connecting = tcp.clone().oneshot(uri);
        async move {
            descriptors::check()?;
            Ok::<_, BoxError>(connecting.await?)
        }
    });

    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_or_http();
    if let Some(name) = &config.tls_server_name {
        https =
            https.with_server_name_resolver(FixedServerNameResolver::new(name.clone().try_into()?));
    }
    let https = https.enable_http1();
    let Some(url) = &config.proxy_url else { return Ok(secured(https, tcp, purpose)) };

    let proxy = Matcher::builder().all(url.to_string()).build().intercept(&config.cluster_url);
    let proxy = proxy.ok_or("a proxy's URL must start with http://, https:// or socks5://")?;
    // This URI has no credentials, so it is safe to show.
    let uri = proxy.uri().clone();
    let shown = uri.to_string();
    let named = move |error: BoxError| {
        BoxError::from(format!("through the proxy {shown}: {}", text::chain(&*error)))
    };
    if uri.scheme_str().is_some_and(|scheme| scheme.starts_with("socks")) {
        let mut socks = SocksV5::new(uri, tcp);
        if let Some((user, password)) = proxy.raw_auth() {
            socks = socks.with_auth(user.into(), password.into());
        }
        return Ok(secured(https, socks.map_err(BoxError::from).map_err(named), purpose));
    }
    // kubectl verifies an https:// proxy with the cluster's CA too.
    let to_proxy = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    let mut tunnel = Tunnel::new(uri, to_proxy.enable_http1().wrap_connector(tcp));
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    Ok(secured(https, tunnel.map_err(BoxError::from).map_err(named), purpose))
}

fn secured<C>(https: HttpsConnectorBuilder<WantsProtocols2>, connector: C, purpose: Purpose) -> Http
where
    HttpsConnector<C>: Connect + Clone + Send + Sync + 'static,
{
    match purpose {
        Purpose::Requests => client(https.wrap_connector(connector), purpose),
        Purpose::Watches => client(https.enable_http2().wrap_connector(connector), purpose),
    }
}

fn client(connector: impl Connect + Clone + Send + Sync + 'static, purpose: Purpose) -> Http {
    // hyper counts a connection as idle while no request starts on it, though it carries watches.
    let idle_timeout = (purpose == Purpose::Requests).then_some(Duration::from_secs(30));
    let client = Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(idle_timeout)
        .pool_max_idle_per_host(PARALLEL_REQUESTS)
        .http2_keep_alive_interval(PING)
        .http2_keep_alive_timeout(PING)
        .build(connector);
    Http::new(client.map_err(BoxError::from))
}
