//! Reads a kubeconfig that is not trusted. No error here quotes it.

use kube::config::{AuthInfo, Cluster, Kubeconfig, NamedAuthInfo, NamedCluster};
use secrecy::{ExposeSecret, SecretString};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{
    Api, Secret,
    transport::{Connections, PoolKey},
};
use crate::model::{Error, Reason, Result, SecretRef, text};

const MAX_BYTES: usize = 256 << 10;

/// Equal for two kubeconfigs exactly when they reach the same server in the same way.
pub type Fingerprint = [u8; 32];

/// A checked kubeconfig, cut down to its current context.
pub struct Credentials {
    pub fingerprint: Fingerprint,
    pub namespace: Option<String>,
    pool: PoolKey,
    safe: Kubeconfig,
    origin: SecretRef,
}

/// What is wrong, as the end of a sentence about the kubeconfig.
struct Flaw {
    reason: Reason,
    words: String,
}

fn invalid(words: impl Into<String>) -> Flaw {
    Flaw { reason: Reason::KubeconfigInvalid, words: words.into() }
}

impl Flaw {
    fn of(self, secret: &SecretRef) -> Error {
        let remedy = match self.reason {
            Reason::KubeconfigUnsafe => {
                "Use an https server with a token or a client certificate written in the kubeconfig itself (`kubectl config view --minify --flatten`)."
            }
            _ => "Store the output of `kubectl config view --minify --flatten` there.",
        };
        self.reason.error(format!("the kubeconfig in {secret} {}. {remedy}", self.words))
    }
}

impl Credentials {
    /// Reads the kubeconfig under `key`.
    pub fn read(secret: &Secret, key: &str) -> Result<Self> {
        let origin = SecretRef {
            namespace: secret.metadata.namespace.clone(),
            name: secret.metadata.name.clone(),
        };
        let missing = || {
            invalid(format!(
                "is missing: there is no key {key:?}, only [{}]",
                text::some_of(&secret.keys())
            ))
        };
        secret
            .get(key)
            .ok_or_else(missing)
            .and_then(|bytes| Self::parse(bytes, &origin))
            .map_err(|flaw| flaw.of(&origin))
    }

    fn parse(bytes: &[u8], origin: &SecretRef) -> Result<Self, Flaw> {
        if bytes.len() > MAX_BYTES {
            return Err(invalid(format!(
                "has {} bytes, over the limit of {MAX_BYTES}",
                bytes.len()
            )));
        }
        let whole: Kubeconfig = serde_saphyr::from_reader(bytes).map_err(|error| {
            let line =
                error.location().map(|at| format!(" (line {}, column {})", at.line(), at.column()));
            invalid(format!("is not a kubeconfig in YAML or JSON{}", line.unwrap_or_default()))
        })?;
        let current =
            present(whole.current_context).ok_or_else(|| invalid("has no current-context"))?;
        let mut named = whole.contexts.into_iter().find(|named| named.name == current);
        let context = named.as_mut().and_then(|named| named.context.as_mut());
        let context = context.ok_or_else(|| invalid("does not define its current-context"))?;
        let cluster = whole.clusters.into_iter().find(|named| named.name == context.cluster);
        let cluster = cluster.and_then(|named| named.cluster);
        let cluster = safe_cluster(
            cluster.ok_or_else(|| invalid("does not define the cluster of its current context"))?,
        )?;
        let user =
            whole.auth_infos.into_iter().find(|named| Some(&named.name) == context.user.as_ref());
        let user = user.and_then(|named| named.auth_info);
        let user = safe_user(
            user.ok_or_else(|| invalid("does not define the user of its current context"))?,
        )?;

        let fingerprint = Sha256::digest(json!([cluster, user]).to_string()).into();
        let client_key = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
        let connection = json!([cluster, user.client_certificate_data, client_key]);
        let pool = Sha256::digest(connection.to_string()).into();
        let namespace = present(context.namespace.take());
        let safe = Kubeconfig {
            clusters: vec![NamedCluster {
                name: context.cluster.clone(),
                cluster: Some(cluster),
                ..Default::default()
            }],
            auth_infos: vec![NamedAuthInfo {
                name: context.user.clone().unwrap_or_default(),
                auth_info: Some(user),
                ..Default::default()
            }],
            contexts: named.into_iter().collect(),
            current_context: Some(current),
            ..Default::default()
        };
        Ok(Self { fingerprint, namespace, pool, safe, origin: origin.clone() })
    }

    /// Makes a client. It connects with its first request.
    pub async fn client(&self) -> Result<Api> {
        self.client_over(Connections::Shared(self.pool)).await
    }

    /// As [`Self::client`], for one of many API servers that get few requests each.
    pub async fn single_connection_client(&self) -> Result<Api> {
        self.client_over(Connections::Single).await
    }

    async fn client_over(&self, connections: Connections) -> Result<Api> {
        // Only the outer error: inner ones can quote key material.
        let unusable = |error: &dyn std::fmt::Display| {
            let words = error.to_string();
            let step = words.split(": ").take(2).collect::<Vec<_>>().join(": ");
            invalid(format!(
                "has a certificate, key or address that cannot be used ({})",
                text::relay(&step)
            ))
            .of(&self.origin)
        };
        let config = super::proxy::config(self.safe.clone(), None).await;
        let config = config.map_err(|error| unusable(&error))?;
        Api::over(config, connections).map_err(|error| unusable(&error))
    }
}

fn present(value: Option<String>) -> Option<String> {
    value.map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn refuse(risks: &[(bool, &str)]) -> Result<(), Flaw> {
    let found: Vec<_> = risks.iter().filter(|(found, _)| *found).map(|(_, risk)| *risk).collect();
    if found.is_empty() {
        return Ok(());
    }
    let words = format!("is refused, because it would {}", found.join(" and "));
    Err(Flaw { reason: Reason::KubeconfigUnsafe, words })
}

/// Copies only the fields that are known to be harmless.
fn safe_cluster(cluster: Cluster) -> Result<Cluster, Flaw> {
    let server = present(cluster.server).ok_or_else(|| invalid("has no server"))?;
    let url: http::Uri = server.parse().map_err(|_| invalid("has a server that is no URL"))?;
    refuse(&[
        (
            url.scheme_str() != Some("https"),
            "send credentials without TLS (server is not https://)",
        ),
        (present(cluster.proxy_url).is_some(), "reroute its requests (proxy-url)"),
        (
            present(cluster.certificate_authority).is_some(),
            "read a local file (certificate-authority)",
        ),
    ])?;
    if url.query().is_some()
        || url.authority().is_none_or(|authority| authority.as_str().contains('@'))
    {
        return Err(invalid("has a server URL with a user or a query"));
    }
    Ok(Cluster {
        server: Some(server),
        certificate_authority_data: present(cluster.certificate_authority_data)
            .map(|data| unwrapped(&data)),
        insecure_skip_tls_verify: cluster.insecure_skip_tls_verify.filter(|skip| *skip),
        tls_server_name: present(cluster.tls_server_name),
        ..Default::default()
    })
}

fn safe_user(user: AuthInfo) -> Result<AuthInfo, Flaw> {
    refuse(&[
        (user.exec.is_some(), "run a program (exec)"),
        (user.auth_provider.is_some(), "run a program (auth-provider)"),
        (present(user.token_file).is_some(), "read a local file (tokenFile)"),
        (present(user.client_certificate).is_some(), "read a local file (client-certificate)"),
        (present(user.client_key).is_some(), "read a local file (client-key)"),
    ])?;
    Ok(AuthInfo {
        token: usable_token(user.token).map_err(invalid)?,
        username: present(user.username),
        password: user.password,
        client_certificate_data: present(user.client_certificate_data).map(|data| unwrapped(&data)),
        client_key_data: exposed(user.client_key_data).map(|data| unwrapped(&data).into()),
        impersonate: present(user.impersonate),
        impersonate_uid: present(user.impersonate_uid),
        impersonate_groups: user.impersonate_groups,
        impersonate_user_extra: user.impersonate_user_extra,
        ..Default::default()
    })
}

fn exposed(value: Option<SecretString>) -> Option<String> {
    present(value.map(|value| value.expose_secret().to_owned()))
}

/// Trims a token, and refuses one that cannot be a header, on which kube would panic.
pub fn usable_token(token: Option<SecretString>) -> Result<Option<SecretString>, &'static str> {
    match exposed(token) {
        Some(token) if !token.bytes().all(|byte| byte.is_ascii_graphic()) => {
            Err("has a token with a space, a line break or a character outside ASCII")
        }
        token => Ok(token.map(Into::into)),
    }
}

/// `base64` wraps its output unless told not to, and kubectl accepts that.
fn unwrapped(base64: &str) -> String {
    base64.split_whitespace().collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const CLEAN: &str = "apiVersion: v1\nkind: Config\ncurrent-context: c\n\
        contexts:\n- name: c\n  context: {cluster: k, user: u, namespace: vms}\n\
        clusters:\n- name: k\n  cluster:\n    server: https://infra.test\n\
        users:\n- name: u\n  user:\n    token: HUSH\n";

    fn parse(bytes: impl AsRef<[u8]>) -> Result<Credentials> {
        let origin = SecretRef { namespace: "lab".into(), name: "infra".into() };
        Credentials::parse(bytes.as_ref(), &origin).map_err(|flaw| flaw.of(&origin))
    }

    #[test]
    fn a_file_as_users_save_it_gives_the_same_credentials() {
        let as_json = serde_saphyr::from_str::<serde_json::Value>(CLEAN).unwrap().to_string();
        let utf16: Vec<u8> =
            format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let texts = [
            CLEAN.replace('\n', "\r\n"),
            format!("\u{feff}{CLEAN}"),
            format!("---\n{CLEAN}preferences: null\n"),
            as_json,
            CLEAN.replace("token: HUSH", "token: |\n      HUSH"),
            format!("{CLEAN}    exec: null\n    tokenFile: \"\"\n"),
            format!("{CLEAN}- name: unused\n  user:\n    exec: {{command: aws}}\n"),
        ];
        for variant in texts.map(String::into_bytes).into_iter().chain([utf16]) {
            let parsed = parse(&variant).unwrap();
            assert_eq!(parsed.fingerprint, parse(CLEAN).unwrap().fingerprint);
            assert_eq!(parsed.namespace.as_deref(), Some("vms"));
        }
    }

    #[test]
    fn other_credentials_have_another_fingerprint() {
        for other in [
            CLEAN.replace("HUSH", "OTHER"),
            CLEAN.replace("infra.test", "b.test"),
            format!("{CLEAN}    as: bob\n"),
        ] {
            assert_ne!(parse(other).unwrap().fingerprint, parse(CLEAN).unwrap().fingerprint);
        }
    }

    #[test]
    fn only_what_goes_into_a_header_may_differ_on_one_connection() {
        let shares = |text: &str| parse(text).unwrap().pool == parse(CLEAN).unwrap().pool;
        let cluster = |line: &str| CLEAN.replace("    server", &format!("    {line}\n    server"));
        assert!(
            shares(&CLEAN.replace("HUSH", "OTHER")) && shares(&format!("{CLEAN}    as: bob\n"))
        );
        for other in [
            CLEAN.replace("infra.test", "b.test"),
            format!("{CLEAN}    client-certificate-data: QQ==\n"),
            format!("{CLEAN}    client-key-data: QQ==\n"),
            cluster("certificate-authority-data: QQ=="),
            cluster("insecure-skip-tls-verify: true"),
            cluster("tls-server-name: b.test"),
        ] {
            assert!(!shares(&other), "{other}");
        }
    }

    #[test]
    fn whatever_runs_reads_or_reroutes_is_refused_by_name() {
        let user = |line: &str| format!("{CLEAN}    {line}\n");
        let cluster = |line: &str| CLEAN.replace("    server", &format!("    {line}\n    server"));
        for (field, text) in [
            ("exec", user("exec: {command: sh}")),
            ("auth-provider", user("auth-provider: {name: gcp}")),
            ("tokenFile", user("tokenFile: token")),
            ("client-key", user("client-key: key.pem")),
            ("client-certificate", user("client-certificate: cert.pem")),
            ("certificate-authority", cluster("certificate-authority: ca.pem")),
            ("proxy-url", cluster("proxy-url: http://proxy.test")),
            ("https", CLEAN.replace("https:", "http:")),
        ] {
            let error = parse(text).err().unwrap();
            assert_eq!(error.reason, Reason::KubeconfigUnsafe);
            assert!(error.message.contains(field), "{error}");
        }
    }

    #[test]
    fn a_broken_file_is_named_but_not_quoted() {
        for (words, text) in [
            ("line 14", CLEAN.replace("token: HUSH", "token: [HUSH]")),
            ("line break", CLEAN.replace("HUSH", "\"HUSH\\nHUSH\"")),
            ("no current-context", CLEAN.replace("current-context: c", "")),
            ("over the limit", CLEAN.repeat(2_000)),
            ("not a kubeconfig", "HUSH".into()),
        ] {
            let error = parse(text).err().unwrap();
            assert_eq!(error.reason, Reason::KubeconfigInvalid);
            assert!(error.message.contains(words) && !error.message.contains("HUSH"), "{error}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_damage_makes_an_error_quote_the_token(at in 0..CLEAN.len(), junk in "[ -~\n]{1,4}") {
            if let Err(error) = parse(format!("{}{junk}{}", &CLEAN[..at], &CLEAN[at..])) {
                prop_assert!(!error.message.contains("HUSH"));
            }
        }
    }
}
