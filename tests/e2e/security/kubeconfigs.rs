//! The certificates in kubeconfigs that people have. kubectl says what should work.

use std::process::Command;

use k8s_openapi::ByteString;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, SigningKey, date_time_ymd,
};
use serde_json::{Value, json};
use testbed::{ControlPlane, Scratch, Setup, documents, tool};
use tonic::Code;
use x509_cert::der::{Any, Decode, Encode, Tagged, asn1::BitString};

use crate::support::lab::*;

type Authority = CertifiedIssuer<'static, KeyPair>;

fn self_signed(name: &str, edit: impl FnOnce(&mut CertificateParams)) -> Authority {
    let mut params = CertificateParams::new([name.into()]).unwrap();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, name);
    edit(&mut params);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

fn base64(bytes: impl Into<Vec<u8>>) -> Value {
    json!(ByteString(bytes.into()))
}

/// An administrator's certificate of X.509 version 1, in PEM: one without a version or extensions.
fn version_one(authority: &Authority, key: &KeyPair) -> String {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::OrganizationName, "system:masters");
    let mut parts = Vec::<Any>::from_der(params.signed_by(key, authority).unwrap().der()).unwrap();
    let mut fields: Vec<Any> = parts[0].decode_as().unwrap();
    fields.retain(|field| !field.tag().is_context_specific());
    let signature = authority.key().sign(&fields.to_der().unwrap()).unwrap();
    parts[0] = Any::encode_from(&fields).unwrap();
    parts[2] = Any::encode_from(&BitString::from_bytes(&signature).unwrap()).unwrap();
    let body = base64(parts.to_der().unwrap());
    format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", body.as_str().unwrap())
}

#[tokio::test]
async fn certificates_work_as_with_kubectl() {
    let files = Scratch::default();
    let servers = [
        ("own.test", self_signed("own.test", |_| ())),
        ("misnamed.test", self_signed("other.test", |_| ())),
        (
            "expired.test",
            self_signed("expired.test", |params| params.not_after = date_time_ymd(2020, 1, 1)),
        ),
        (
            "client.test",
            self_signed("client.test", |params| {
                params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
            }),
        ),
    ];
    let clients = self_signed("clients.test", |_| ());
    let mut flags = vec![format!("--client-ca-file={}", files.write("ca", clients.pem()))];
    for (name, server) in &servers {
        let key = files.write(&format!("{name}.key"), server.key().serialize_pem());
        flags.push(format!("--tls-sni-cert-key={},{key}:{name}", files.write(name, server.pem())));
    }
    let infra = ControlPlane::start(Setup { flags, ..Setup::default() }).await;
    let lab = Lab::on(&MANAGEMENT, &infra, "certificates", "").await;

    let clean = documents(&infra.admin_config()).remove(0);
    let trusting = |name: &str, authority: usize| {
        let mut config = clean.clone();
        let cluster = &mut config["clusters"][0]["cluster"];
        cluster["tls-server-name"] = name.into();
        cluster["certificate-authority-data"] = base64(servers[authority].1.pem());
        config
    };
    let user = |certificate: String, key: &KeyPair| {
        let mut config = clean.clone();
        config["users"][0]["user"] = json!({"client-certificate-data": base64(certificate), "client-key-data": base64(key.serialize_pem())});
        config
    };
    let mut without_ca = clean.clone();
    without_ca["clusters"][0]["cluster"]["certificate-authority-data"].take();
    let key = KeyPair::generate().unwrap();

    for (index, (config, refusal)) in [
        (user(version_one(&clients, &key), &key), None),
        (trusting("own.test", 0), None),
        (trusting("misnamed.test", 1), Some("not valid for name")),
        (trusting("expired.test", 2), Some("Expired")),
        (trusting("client.test", 3), Some("InvalidPurpose")),
        (trusting("own.test", 1), Some("does not trust")),
        (without_ca, Some("certificate-authority-data")),
        (user(clients.pem(), &key), Some("is not the key of")),
    ]
    .into_iter()
    .enumerate()
    {
        let mut kubectl = Command::new(tool("kubectl"));
        kubectl.args(["get", "--raw", "/api/v1/namespaces/default", "--kubeconfig"]);
        kubectl.arg(files.write("kubeconfig", config.to_string()));
        let (code, _, error) = run(kubectl).await;
        assert_eq!(code == 0, refusal.is_none(), "case {index}: {error}");

        let secret = format!("case-{index}");
        lab.management.secret(lab.ns, &secret, &[("kubeconfig", &config.to_string())]).await;
        let ensured = lab.try_ensure(&secret, |request| {
            target(request).kubeconfig_secret.as_mut().unwrap().name.clone_from(&secret);
        });
        let ensured = ensured.await;
        if let Some(words) = refusal {
            assert_error(ensured, Code::FailedPrecondition, "KUBECONFIG_INVALID", &[words]);
        } else {
            ensured.unwrap();
        }
    }
}
