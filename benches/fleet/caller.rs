//! A gRPC caller that, like the baseline's, encodes and decodes nothing. It shares the cores with
//! the server, and a generated client would take almost half of them.

use std::sync::Arc;

use bytes::{BufMut, Bytes};
use h2::client::SendRequest;
use http::{HeaderValue, Request, Uri, header};
use prost::Message;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use testbed::Daemon;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;

use crate::rig::Rig;

/// One call, over and over, on one connection.
pub struct Caller {
    connection: SendRequest<Bytes>,
    uri: Uri,
    token: Option<HeaderValue>,
    frame: Bytes,
}

impl Caller {
    pub async fn new(
        rig: &Rig,
        server: &Daemon,
        guarded: bool,
        method: &str,
        message: &impl Message,
    ) -> Self {
        let tcp = TcpStream::connect(("127.0.0.1", server.port)).await.expect("a server");
        tcp.set_nodelay(true).expect("a socket");
        let (url, connection) = if guarded {
            let tls = tls(rig).connect("localhost".try_into().expect("a name"), tcp);
            (server.tls_url(), handshake(tls.await.expect("TLS")).await)
        } else {
            (server.url(), handshake(tcp).await)
        };
        let mut frame = vec![0];
        frame.put_u32(message.encoded_len().try_into().expect("a small message"));
        frame.extend(message.encode_to_vec());
        Self {
            connection,
            uri: format!("{url}/infralb.v1.LoadBalancerService/{method}").parse().expect("a URL"),
            token: guarded.then(|| format!("Bearer {}", rig.token).parse().expect("a token")),
            frame: frame.into(),
        }
    }

    /// Reads the whole reply, and panics unless it is a success.
    pub async fn call(&self) {
        let mut request = Request::post(self.uri.clone()).body(()).expect("a request");
        let headers = request.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        headers.extend(self.token.clone().map(|token| (header::AUTHORIZATION, token)));
        let mut connection = self.connection.clone().ready().await.expect("a connection");
        let (reply, mut body) = connection.send_request(request, false).expect("a stream");
        body.send_data(self.frame.clone(), true).expect("a stream");

        let (head, mut body) = reply.await.expect("a reply").into_parts();
        while let Some(data) = body.data().await {
            body.flow_control().release_capacity(data.expect("a message").len()).expect("a stream");
        }
        let trailers = body.trailers().await.expect("an end").unwrap_or(head.headers);
        assert_eq!(trailers["grpc-status"], "0", "{trailers:?}");
    }
}

#[expect(deprecated, reason = "ring is the provider that the server uses")]
fn tls(rig: &Rig) -> TlsConnector {
    let mut roots = RootCertStore::empty();
    let authority = CertificateDer::from_pem_slice(rig.authority.pem().as_bytes());
    roots.add(authority.expect("PEM")).expect("a certificate");
    let builder =
        ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().expect("TLS versions");
    let mut config = builder.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into()];
    Arc::new(config).into()
}

async fn handshake(io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> SendRequest<Bytes> {
    let handshake =
        h2::client::Builder::new().initial_connection_window_size(1 << 20).handshake(io);
    let (sender, connection) = handshake.await.expect("HTTP/2");
    tokio::spawn(connection);
    sender
}
