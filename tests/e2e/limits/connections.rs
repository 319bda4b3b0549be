//! Connections that send nothing.

use std::{sync::Arc, time::Duration};

use rustls::pki_types::{CertificateDer, pem::PemObject};
use testbed::{Authority, Process, Scratch};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    net::TcpStream,
    time::timeout,
};

use super::capped::{DESCRIPTORS, cap};
use crate::support::lab::*;

const SILENT: usize = 1_000;

async fn assert_closed(connections: Vec<impl AsyncRead + Unpin>) {
    let closing = async {
        for mut connection in connections {
            // An error is a close as well: TLS reports one that came without its own farewell.
            connection.read_to_end(&mut Vec::new()).await.ok();
        }
    };
    timeout(Duration::from_secs(90), closing).await.expect("a silent connection stays open");
}

#[tokio::test]
async fn silent_connections_lock_nobody_out() {
    let files = Scratch::default();
    let authority = Authority::default();
    let lab = cap(Lab::new("silent").await, &authority.serve_from(&files), DESCRIPTORS).await;
    let remote = format!("--server {} --server-ca {}", lab.server.tls_url(), files.path("ca.crt"));
    let mut watch = lab.cli(&format!("watch lb --secret infra {remote}"));
    let mut watch = Process::start(&mut watch, files.path("log"));
    watch.says("Absent").await;

    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(authority.pem().as_bytes()).unwrap()).unwrap();
    #[expect(deprecated, reason = "one provider is compiled in")]
    let builder = rustls::ClientConfig::builder();
    let config = builder.with_root_certificates(roots).with_no_client_auth();
    let tls = tokio_rustls::TlsConnector::from(Arc::new(config));
    let mut after_tls = Vec::new();
    let mut on_metrics_port = Vec::new();
    for _ in 0..SILENT {
        let tcp = TcpStream::connect(("127.0.0.1", lab.server.port)).await.unwrap();
        tcp.set_nodelay(true).unwrap();
        after_tls.push(tls.connect("localhost".try_into().unwrap(), tcp).await.unwrap());
        let metrics_port = lab.server.metrics_port;
        on_metrics_port.push(TcpStream::connect(("127.0.0.1", metrics_port)).await.unwrap());
    }
    assert_says(&lab.server.probe("/healthz").await, &["200 OK"]);
    let (code, _, error) = run(lab.cli(&format!("list --secret infra {remote}"))).await;
    assert_eq!(code, 0, "{error}");

    assert_closed(after_tls).await;
    assert_closed(on_metrics_port).await;
    assert_eq!(lab.server.metric_with("infralb_calls_total", "Watch").await, 1);
    assert_eq!(lab.server.metric("infralb_streams").await, 1);
}
