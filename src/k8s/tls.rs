//! The TLS settings for an API server. They are kube's, but for two things that kubectl accepts and
//! rustls by default does not: a client certificate of X.509 version 1, as MicroK8s issues, and a
//! server whose certificate is itself the kubeconfig's CA.

use std::sync::Arc;

use k8s_openapi::ByteString;
use kube::{Config, client::ConfigExt};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, InconsistentKeys, RootCertStore,
    SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    crypto::ring::sign::any_supported_type,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    sign::{CertifiedKey, SingleCertAndKey},
};
use secrecy::ExposeSecret;
use tower::BoxError;
use x509_cert::{
    Certificate,
    der::{Decode, oid::db::rfc5280::ID_KP_SERVER_AUTH},
    ext::pkix::ExtendedKeyUsage,
};

pub fn client_config(mut config: Config) -> Result<ClientConfig, BoxError> {
    let user = &mut config.auth_info;
    let mut identity = None;
    if let (Some(chain), Some(key)) = (&user.client_certificate_data, &user.client_key_data) {
        identity = Some(certified_key(chain, key.expose_secret())?);
        user.client_certificate_data = None;
        user.client_key_data = None;
    }
    let mut tls = config.rustls_client_config()?;
    if let Some(identity) = identity {
        tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
    }
    // A CA in a file is read again as it rotates, by kube's own verifier.
    if let Some(authorities) = config.root_cert
        && config.root_cert_file.is_none()
        && !config.accept_invalid_certs
    {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities.iter().map(|der| der.as_slice().into()));
        let webpki = WebPkiServerVerifier::builder_with_provider(
            roots.into(),
            tls.crypto_provider().clone(),
        )
        .build();
        let webpki = webpki.map_err(|_| "certificate-authority-data has no certificate in PEM")?;
        tls.dangerous().set_certificate_verifier(Arc::new(Verifier { webpki, authorities }));
    }
    Ok(tls)
}

/// Takes the kubeconfig's base64. No error quotes it.
fn certified_key(chain: &str, key: &str) -> Result<CertifiedKey, &'static str> {
    let decode = |text: &str| serde_json::from_value::<ByteString>(text.into()).ok();
    let chain = decode(chain).ok_or("client-certificate-data is not base64")?;
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&chain.0).flatten().collect();
    if chain.is_empty() {
        return Err("client-certificate-data has no certificate in PEM");
    }
    let key = decode(key).ok_or("client-key-data is not base64")?;
    let key = PrivateKeyDer::from_pem_slice(&key.0)
        .map_err(|_| "client-key-data has no unencrypted private key in PEM")?;
    let key = any_supported_type(&key).map_err(
        |_| "client-key-data must be RSA of 2048 to 4096 bits, ECDSA on P-256 or P-384, or Ed25519; issue such a key, or use a token",
    )?;
    let certified = CertifiedKey::new(chain, key);
    // rustls cannot compare the key of a version 1 certificate. The server does, in the handshake.
    if certified.keys_match() == Err(InconsistentKeys::KeyMismatch.into()) {
        return Err("client-key-data is not the key of client-certificate-data");
    }
    Ok(certified)
}

#[derive(Debug)]
struct Verifier {
    webpki: Arc<WebPkiServerVerifier>,
    /// In DER.
    authorities: Vec<Vec<u8>>,
}

/// For a server certificate that is itself the CA: checks its dates, purpose and name, as kubectl does.
fn verify_alone(der: &CertificateDer, name: &ServerName, now: UnixTime) -> Result<(), Error> {
    let certificate = Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)?;
    let fields = certificate.tbs_certificate();
    if now.as_secs() < fields.validity().not_before.to_unix_duration().as_secs() {
        return Err(CertificateError::NotValidYet.into());
    }
    if now.as_secs() > fields.validity().not_after.to_unix_duration().as_secs() {
        return Err(CertificateError::Expired.into());
    }
    let purposes = fields.get_extension().map_err(|_| CertificateError::BadEncoding)?;
    if purposes.is_some_and(|(_, ExtendedKeyUsage(uses))| !uses.contains(&ID_KP_SERVER_AUTH)) {
        return Err(CertificateError::InvalidPurpose.into());
    }
    verify_server_name(&ParsedCertificate::try_from(der)?, name)
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.authorities.iter().any(|authority| **authority == **own) {
            return verify_alone(own, name, now).map(|()| ServerCertVerified::assertion());
        }
        self.webpki.verify_server_cert(own, intermediates, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.webpki.supported_verify_schemes()
    }
}
