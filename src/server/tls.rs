//! TLS whose certificates are read again as they rotate.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use futures::{Stream, StreamExt};
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use super::connection::Connection;

const HANDSHAKE: Duration = Duration::from_secs(5);
const PARALLEL_HANDSHAKES: usize = 1_024;

pub struct Acceptor {
    paths: Files<PathBuf>,
    contents: Files<Vec<u8>>,
    config: Arc<ServerConfig>,
}

#[derive(PartialEq)]
struct Files<T> {
    cert: T,
    key: T,
    client_ca: Option<T>,
}

impl Acceptor {
    pub fn new(cert: PathBuf, key: PathBuf, client_ca: Option<PathBuf>) -> anyhow::Result<Self> {
        let paths = Files { cert, key, client_ca };
        let contents = read(&paths)?;
        Ok(Self { config: configure(&contents)?, paths, contents })
    }

    /// A handshake that fails or stalls holds up no other.
    pub fn accept(
        mut self,
        incoming: impl Stream<Item = io::Result<Connection>>,
    ) -> impl Stream<Item = io::Result<TlsStream<Connection>>> {
        let handshakes = incoming.map(move |connection| {
            if let Err(error) = self.reload() {
                tracing::warn!(error = format!("{error:#}"), "keeping the earlier certificate");
            }
            let acceptor = TlsAcceptor::from(self.config.clone());
            async move { timeout(HANDSHAKE, acceptor.accept(connection?)).await? }
        });
        handshakes.buffer_unordered(PARALLEL_HANDSHAKES).filter(|handshake: &io::Result<_>| {
            if let Err(error) = handshake {
                tracing::info!(%error, "a TLS handshake failed");
            }
            std::future::ready(handshake.is_ok())
        })
    }

    /// Runs for each connection: reading three small files costs less than the handshake does.
    fn reload(&mut self) -> anyhow::Result<()> {
        let contents = read(&self.paths)?;
        if contents != self.contents {
            self.contents = contents;
            self.config = configure(&self.contents)?;
            tracing::info!("loaded new certificates");
        }
        Ok(())
    }
}

fn read(paths: &Files<PathBuf>) -> anyhow::Result<Files<Vec<u8>>> {
    let read = |path: &PathBuf| {
        std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
    };
    Ok(Files {
        cert: read(&paths.cert)?,
        key: read(&paths.key)?,
        client_ca: paths.client_ca.as_ref().map(read).transpose()?,
    })
}

fn certificates(pem: &[u8], flag: &str) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_slice_iter(pem)
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|found| !found.is_empty());
    found.with_context(|| format!("{flag} holds no PEM certificate"))
}

fn configure(contents: &Files<Vec<u8>>) -> anyhow::Result<Arc<ServerConfig>> {
    #[expect(
        deprecated,
        reason = "ring is the one provider compiled in, and needs no C toolchain beyond cc"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?;
    let builder = match &contents.client_ca {
        None => builder.with_no_client_auth(),
        Some(ca) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates(ca, "--client-ca")?);
            builder.with_client_cert_verifier(
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider)
                    .build()
                    .context("cannot use --client-ca")?,
            )
        }
    };
    // The parser's error is dropped: it can quote a line of the key.
    let key = PrivateKeyDer::from_pem_slice(&contents.key)
        .ok()
        .context("--tls-key holds no PEM private key")?;
    let mut config = builder
        .with_single_cert(certificates(&contents.cert, "--tls-cert")?, key)
        .context("--tls-key does not go with --tls-cert")?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config))
}
