//! A way to an API server on which watches can be held back while all else passes.

use std::sync::Arc;

use bytes::Bytes;
use futures::StreamExt;
use http::{Request, Response, header};
use http_body_util::{BodyExt, BodyStream, StreamBody, combinators::UnsyncBoxBody};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto::Builder,
};
use testbed::{ControlPlane, Kube};
use tokio::{net::TcpListener, sync::watch};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

/// It ends TLS, because a TCP proxy cannot tell a watch from a read. It acts as the administrator.
pub struct Relay {
    pub port: u16,
    held: watch::Sender<bool>,
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    pub async fn start(plane: &ControlPlane) -> Self {
        let mut tls = plane.authority.server_config("relay");
        tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let tls = TlsAcceptor::from(Arc::new(tls));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let (held, holding) = watch::channel(false);
        let kube = plane.kube();
        let service = service_fn(move |request| forward(kube.clone(), holding.clone(), request));
        let task = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                stream.set_nodelay(true).unwrap();
                let Ok(stream) = tls.accept(stream).await else { continue };
                let service = service.clone();
                tokio::spawn(async move {
                    let http = Builder::new(TokioExecutor::new());
                    http.serve_connection(TokioIo::new(stream), service).await.ok();
                });
            }
        });
        Self { port, held, _task: AbortOnDropHandle::new(task) }
    }

    /// From now on, watches stay open and bring nothing.
    pub fn hold_watches(&self) {
        self.held.send_replace(true);
    }
}

async fn forward(
    kube: Kube,
    held: watch::Receiver<bool>,
    request: Request<Incoming>,
) -> anyhow::Result<Response<UnsyncBoxBody<Bytes, kube::Error>>> {
    let (head, body) = request.into_parts();
    let path = head.uri.path_and_query().unwrap().as_str();
    let is_watch = path.contains("watch=");
    let mut request = Request::builder().method(head.method).uri(path);
    for name in [header::ACCEPT, header::CONTENT_TYPE] {
        if let Some(value) = head.headers.get(&name) {
            request = request.header(name, value);
        }
    }
    let request = request.body(body.collect().await?.to_bytes().to_vec().into())?;
    let (head, body) = kube.0.send(request).await?.into_parts();
    let frames = BodyStream::new(body).then(move |frame| {
        let mut held = held.clone();
        async move {
            if is_watch {
                held.wait_for(|held| !held).await.ok();
            }
            frame
        }
    });
    Ok(Response::from_parts(head, StreamBody::new(frames).boxed_unsync()))
}
