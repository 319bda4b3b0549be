//! One namespace of an API server, shown as if its Services were all that the cluster has, with
//! the Nodes that are labelled for it.

use std::sync::Arc;

use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use kube::client::Body;
use testbed::{Kube, path};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use crate::rig::Cluster;

/// The label by which a Node names its view's namespace.
pub const VIEW: &str = "view";

/// A proxy on loopback. It stops when dropped.
pub struct View {
    pub kubeconfig: String,
    _task: AbortOnDropHandle<()>,
}

impl View {
    /// Its requests reach `cluster` as infralb's.
    pub async fn start(cluster: &Cluster, namespace: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port");
        let port = listener.local_addr().expect("an address").port();
        let (tls, kube) = (acceptor(cluster), Kube::new(&cluster.config().await));
        let task = tokio::spawn(async move {
            loop {
                let (stream, _) = listener.accept().await.expect("a connection");
                stream.set_nodelay(true).expect("TCP");
                let stream = TokioIo::new(tls.accept(stream).await.expect("a handshake"));
                let (kube, namespace) = (kube.clone(), namespace.clone());
                let service =
                    service_fn(move |request| forward(kube.clone(), namespace.clone(), request));
                let server = auto::Builder::new(TokioExecutor::new());
                tokio::spawn(server.serve_connection(stream, service).into_owned());
            }
        });
        Self {
            kubeconfig: cluster.plane.admin_config_via(port),
            _task: AbortOnDropHandle::new(task),
        }
    }
}

fn acceptor(cluster: &Cluster) -> TlsAcceptor {
    let mut config = cluster.plane.authority.server_config("view");
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    TlsAcceptor::from(Arc::new(config))
}

async fn forward(
    kube: Kube,
    namespace: String,
    request: Request<Incoming>,
) -> anyhow::Result<Response<Body>> {
    let asked = request.uri().path_and_query().map_or("/", |asked| asked.as_str());
    let narrowed = asked.replace(&path("services", "", ""), &path("services", &namespace, ""));
    let narrowed =
        narrowed.replace("/nodes?", &format!("/nodes?labelSelector={VIEW}%3D{namespace}&"));
    // From the API server's cache, since etcd would decode every tenant's Nodes for each list.
    let is_node_list = asked.contains("/nodes?") && !asked.contains("watch=");
    let narrowed = if is_node_list { narrowed + "&resourceVersion=0" } else { narrowed };
    let mut forwarded = Request::builder().method(request.method()).uri(narrowed);
    for name in [http::header::ACCEPT, http::header::CONTENT_TYPE] {
        if let Some(value) = request.headers().get(&name) {
            forwarded = forwarded.header(name, value);
        }
    }
    let body = request.into_body().collect().await?.to_bytes();
    Ok(kube.0.send(forwarded.body(body.into())?).await?)
}
