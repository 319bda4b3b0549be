//! Throwaway certificates.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

/// A certificate authority.
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its key, in PEM.
pub struct Identity {
    /// The certificate.
    pub cert: String,
    /// Its private key.
    pub key: String,
}

impl Default for Authority {
    fn default() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(DnType::CommonName, format!("test bed CA {}", fastrand::u32(..)));
        Self(
            CertifiedIssuer::self_signed(params, KeyPair::generate().expect("a key"))
                .expect("a CA"),
        )
    }
}

impl Authority {
    /// Its own certificate, in PEM.
    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// Writes `ca.crt`, `tls.crt` and `tls.key`, and returns the flags that serve with them.
    pub fn serve_from(&self, files: &crate::Scratch) -> String {
        let Identity { cert, key } = self.issue("infralb", "servers");
        files.write("ca.crt", self.pem());
        format!(
            "--tls-cert {} --tls-key {}",
            files.write("tls.crt", cert),
            files.write("tls.key", key)
        )
    }

    /// TLS for a server on loopback that asks for no client certificate.
    pub fn server_config(&self, name: &str) -> rustls::ServerConfig {
        let Identity { cert, key } = self.issue(name, "");
        let cert = CertificateDer::from_pem_slice(cert.as_bytes()).expect("PEM");
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).expect("PEM");
        #[expect(deprecated, reason = "one provider is compiled in")]
        let builder = rustls::ServerConfig::builder().with_no_client_auth();
        builder.with_single_cert(vec![cert], key).expect("a pair")
    }

    /// A certificate that serves loopback, and that names `user` in `group` as a client.
    pub fn issue(&self, user: &str, group: &str) -> Identity {
        self.issue_with_names(user, group, Vec::new())
    }

    /// The same, and it serves `names` too.
    pub fn issue_with_names(&self, user: &str, group: &str, mut names: Vec<String>) -> Identity {
        names.extend(["localhost".into(), "127.0.0.1".into()]);
        let mut params = CertificateParams::new(names).expect("valid names");
        params.distinguished_name.push(DnType::CommonName, user);
        params.distinguished_name.push(DnType::OrganizationName, group);
        let key = KeyPair::generate().expect("a key");
        Identity {
            cert: params.signed_by(&key, &self.0).expect("a certificate").pem(),
            key: key.serialize_pem(),
        }
    }
}
