//! The flags that say how to reach the server, and the connections that they describe.

use std::{
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::{Context, bail};
use tonic::{
    metadata::AsciiMetadataValue,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};

use crate::model::{Error, Reason};

const DEFAULT_SERVER: &str = "http://127.0.0.1:50051";
const PING: Duration = Duration::from_secs(5);

/// How to reach the server.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Server")]
pub struct Remote {
    #[arg(
        long,
        env = "INFRALB_SERVER",
        value_name = "URL",
        value_delimiter = ',',
        help = format!("The infralb server; several replicas may be separated by commas [default: {DEFAULT_SERVER}]")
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
    /// Whether `--server` was given.
    pub fn is_named(&self) -> bool {
        !self.server.is_empty()
    }

    /// When each certificate file was last changed.
    pub(super) fn modified(&self) -> Vec<Option<SystemTime>> {
        let files = [&self.server_ca, &self.client_cert, &self.client_key];
        files
            .into_iter()
            .flatten()
            .map(|path| path.metadata().and_then(|file| file.modified()).ok())
            .collect()
    }

    /// The value of the header `authorization`.
    pub(super) fn read_token(&self) -> Result<Option<AsciiMetadataValue>, Error> {
        let Some(path) = &self.token_file else { return Ok(None) };
        let unusable = |words: &dyn std::fmt::Display| {
            Reason::CallerUnknown.error(format!(
                "cannot use the token in {}: {words}. Check --token-file.",
                path.display()
            ))
        };
        let text = std::fs::read_to_string(path).map_err(|error| unusable(&error))?;
        let header = format!("Bearer {}", text.trim_start_matches('\u{feff}').trim());
        let mut value = AsciiMetadataValue::try_from(header)
            .map_err(|_| unusable(&"it is not one line of text"))?;
        value.set_sensitive(true);
        Ok(Some(value))
    }

    pub(super) fn channels(&self, each: usize) -> anyhow::Result<Vec<Channel>> {
        let urls = if self.is_named() { self.server.clone() } else { vec![DEFAULT_SERVER.into()] };
        let endpoints =
            urls.iter().map(|url| self.endpoint(url.trim())).collect::<anyhow::Result<Vec<_>>>()?;
        let connections = endpoints.iter().cycle().take(each * endpoints.len());
        Ok(connections.map(Endpoint::connect_lazy).collect())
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
