//! TLS, callers, and what each may reach.

use std::{process::Command, sync::Arc};

use serde_json::json;
use testbed::{Authority, Process, Scratch, eventually, fixtures::rule, path, until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::Code;

use crate::support::lab::*;

const EVERY_VERB: &str = "update delete get watch list";

/// A lab whose server has TLS and `--auth kubernetes`.
async fn guarded(ns: &'static str, flags: &str) -> Lab {
    let files = Scratch::default();
    let tls = Authority::default().serve_from(&files);
    let flags = format!("{tls} --auth kubernetes --auth-cache 300ms {flags}");
    let mut lab = Lab::with_flags(ns, &flags).await;
    lab.files = files;
    lab
}

/// Makes the caller `name`, with `verbs` in `scope`. Returns its binding's path.
async fn add_caller(lab: &Lab, name: &str, scope: &str, verbs: &str) -> String {
    let (kube, ns) = (&lab.management, lab.ns);
    kube.account(ns, name).await;
    lab.files.write(name, kube.token(ns, name, &["infralb"]).await + "\r\n");
    kube.grant((ns, name), scope, &[rule(verbs, "loadbalancers")]).await
}

fn caller_flags(lab: &Lab, caller: &str) -> String {
    let (ca, token) = (lab.files.path("ca.crt"), lab.files.path(caller));
    format!("--server-ca {ca} --token-file {token}")
}

fn cli_as(lab: &Lab, caller: &str, line: &str) -> Command {
    let mut command = lab.cli(&format!("{line} {}", caller_flags(lab, caller)));
    command.env("INFRALB_SERVER", lab.server.tls_url());
    command
}

async fn allows(lab: &Lab, caller: &str, line: &str) -> String {
    let (code, output, error) = run(cli_as(lab, caller, line)).await;
    assert_eq!(code, 0, "{line}: {error}");
    output
}

async fn refuses(lab: &Lab, caller: &str, line: &str, words: &[&str]) -> String {
    let (code, _, error) = run(cli_as(lab, caller, line)).await;
    assert_eq!(code, 1, "{line}: {error}");
    assert_says(&error, words);
    error
}

#[tokio::test]
async fn only_infralbs_audience_names_a_caller() {
    let lab = guarded("unknown", "").await;
    add_caller(&lab, "provider", "unknown", EVERY_VERB).await;
    let for_kubernetes = lab.management.token("unknown", "provider", &[]).await;
    for token in [for_kubernetes.as_str(), "HUSH", ""] {
        lab.files.write("other", token);
        let error = refuses(&lab, "other", "list", &["CALLER_UNKNOWN", "audience"]).await;
        assert!(!error.contains("HUSH") && !error.contains(&for_kubernetes));
    }
    allows(&lab, "provider", "ensure lb --port 80 --secret infra").await;
    let log = lab.server.process.log();
    assert_says(&log, &["created the Service", "system:serviceaccount:unknown:provider"]);
    assert!(!log.contains("HUSH") && !log.contains("eyJ"));
}

#[tokio::test]
async fn each_call_needs_its_own_verb() {
    let lab = guarded("verbs", "").await;
    add_caller(&lab, "writer", "verbs", "update").await;
    add_caller(&lab, "reader", "verbs", "get").await;
    allows(&lab, "writer", "ensure lb --port 80 --secret infra").await;
    allows(&lab, "reader", "get lb --secret infra").await;
    for (caller, line, verb) in [
        ("reader", "ensure lb --port 81", "`update`"),
        ("writer", "ensure lb --port 81 --adopt", "`adopt`"),
        ("writer", "get lb", "`get`"),
        ("reader", "watch lb", "`watch`"),
        ("reader", "list", "`list`"),
        ("writer", "delete lb", "`delete`"),
    ] {
        refuses(&lab, caller, line, &["CALLER_FORBIDDEN", verb]).await;
    }
}

#[tokio::test]
async fn a_caller_stays_in_its_namespace() {
    let lab = guarded("bank", "--shared-secret-namespace bank-shared").await;
    let kube = &lab.management;
    kube.namespace("bank-rival").await;
    kube.namespace("bank-shared").await;
    let shared = [("kubeconfig", &*INFRA.admin_config()), ("namespace", "bank-shared")];
    kube.secret("bank-shared", "infra", &shared).await;
    add_caller(&lab, "bank", "bank", EVERY_VERB).await;
    add_caller(&lab, "rival", "bank-rival", EVERY_VERB).await;
    for secret in ["", "--secret infra", "--secret bank-shared/infra"] {
        allows(&lab, "bank", &format!("ensure vault --port 80 {secret}")).await;
    }
    let before = lab.infra.get(&path("services", "bank-shared", "vault")).await;

    let as_itself = "-n bank-rival --secret bank-shared/infra";
    for (line, reason) in [
        ("get vault".to_owned(), "CALLER_FORBIDDEN"),
        ("list -A".into(), "CALLER_FORBIDDEN"),
        ("get vault -n bank-rival --secret bank/infra".into(), "SECRET_NOT_ALLOWED"),
        ("get vault -n bank-rival --infra-namespace bank".into(), "POLICY_DENIED"),
        (format!("list {as_itself} --infra-namespace bank"), "POLICY_DENIED"),
        (format!("get vault {as_itself}"), "CALLER_FORBIDDEN"),
        (format!("watch vault {as_itself}"), "CALLER_FORBIDDEN"),
        (format!("ensure vault --port 81 {as_itself}"), "NAME_TAKEN"),
    ] {
        let error = refuses(&lab, "rival", &line, &[reason]).await;
        assert!(!error.contains("/bank/vault"), "the owner is named: {error}");
    }
    assert_eq!(allows(&lab, "rival", &format!("list {as_itself}")).await, "");
    assert_eq!(run(cli_as(&lab, "rival", &format!("delete vault {as_itself}"))).await.0, 3);
    assert_eq!(lab.infra.get(&path("services", "bank-shared", "vault")).await, before);
}

#[tokio::test]
async fn lost_permission_ends_a_stream() {
    let lab = guarded("revoked", "").await;
    let binding = add_caller(&lab, "provider", "revoked", EVERY_VERB).await;
    let mut watch =
        Process::start(&mut cli_as(&lab, "provider", "watch lb"), lab.files.path("log"));
    watch.says("Absent").await;
    lab.management.delete(&binding).await;
    assert_eq!(watch.end().await.code(), Some(1));
    assert_says(&watch.log(), &["CALLER_FORBIDDEN"]);
}

#[tokio::test]
async fn a_controller_reloads_its_credentials() {
    let mut lab = guarded("rotating", "").await;
    let old = add_caller(&lab, "old", "rotating", EVERY_VERB).await;
    lab.files.write("stale", std::fs::read(lab.files.path("old")).unwrap());
    add_caller(&lab, "new", "rotating", EVERY_VERB).await;
    let (server, flags) = (lab.server.tls_url(), caller_flags(&lab, "old"));
    let _controller = lab.start(&format!("controller --server {server} {flags}")).await;
    lab.barrier("first").await;

    lab.files.write("old", std::fs::read(lab.files.path("new")).unwrap());
    lab.management.delete(&old).await;
    until("the old token is of no use", async || run(cli_as(&lab, "stale", "list")).await.0 == 1)
        .await;
    // The server remembers each verb's review by itself, so the old token may create a little longer.
    let mut count = 0;
    until("a Service is made with the new token", async || {
        count += 1;
        lab.barrier(&format!("second-{count}")).await;
        lab.server.process.log().contains("rotating:new")
    })
    .await;

    Authority::default().serve_from(&lab.files);
    allows(&lab, "new", "list").await;
    lab.files.write("tls.key", "HUSH");
    allows(&lab, "new", "list").await;
    assert_says(&lab.server.process.log(), &["keeping the earlier certificate"]);

    Authority::default().serve_from(&lab.files);
    lab.server.restart().await;
    lab.barrier("third").await;
}

#[tokio::test]
async fn a_client_ca_requires_a_certificate() {
    let (files, authority) = (Scratch::default(), Authority::default());
    let (tls, ca) = (authority.serve_from(&files), files.path("ca.crt"));
    let lab = Lab::with_flags("mutual", &format!("{tls} --client-ca {ca}")).await;
    let list = format!("list --server {} --server-ca {ca}", lab.server.tls_url());
    assert_eq!(run(lab.cli(&list)).await.0, 5);
    for (signer, code) in [(&Authority::default(), 5), (&authority, 0)] {
        let client = signer.issue("provider", "callers");
        let (cert, key) = (files.write("my.crt", client.cert), files.write("my.key", client.key));
        let line = format!("{list} --client-cert {cert} --client-key {key}");
        assert_eq!(run(lab.cli(&line)).await.0, code);
    }
}

#[tokio::test]
async fn a_bad_flag_stops_the_start() {
    let files = Scratch::default();
    let tls = Authority::default().serve_from(&files);
    let policy = files.write("policy.yaml", "annotations:\n  denny: [a]\n");
    let cert = files.path("tls.crt");
    for (flags, words) in [
        ("--listen 192.0.2.1:50051".to_owned(), "without TLS and authentication"),
        (format!("--listen 192.0.2.1:50051 {tls}"), "without TLS and authentication"),
        ("--listen 192.0.2.1:50051 --auth kubernetes".into(), "without TLS and authentication"),
        (format!("--policy {policy}"), "line 2"),
        (format!("--tls-cert {cert} --tls-key {cert}"), "--tls-key holds no PEM private key"),
        (format!("--kubeconfig {cert}"), "it is not a kubeconfig"),
    ] {
        let mut command = Command::new(INFRALB);
        command.arg("serve").args(flags.split(' ')).env("KUBECONFIG", files.path("none"));
        let (code, _, error) = run(command).await;
        assert!(code == 1 && error.contains(words), "{flags}: {error}");
    }
}

#[tokio::test]
async fn the_policy_limits_borrowed_credentials() {
    let lab =
        Lab::with_policy("ruled", include_str!("../../cases/policy-without-rules.yaml")).await;
    let ensure = async |namespace: &str, key: &str| {
        lab.try_ensure("lb", |request| {
            target(request).kubeconfig_secret = None;
            target(request).namespace = namespace.into();
            spec(request).annotations = [(key.into(), "mine".into())].into();
        })
        .await
    };
    ensure("ruled-vms", "metallb.io/address-pool").await.unwrap();
    let service = lab.management.get(&path("services", "ruled-vms", "lb")).await;
    assert_eq!(service["metadata"]["annotations"]["metallb.io/address-pool"], "tenants");
    let namespace = lab.management.get(&path("namespaces", "", "ruled-vms")).await;
    assert_eq!(namespace["metadata"]["labels"]["pod-security.kubernetes.io/enforce"], "baseline");
    for (namespace, key, words) in [
        ("unruled-vms", "note", "borrowedNamespaces"),
        ("ruled-vms", "MetalLB.io/allow-shared-ip", "allow-shared-ip"),
    ] {
        let refused = ensure(namespace, key).await;
        assert_error(refused, Code::PermissionDenied, "POLICY_DENIED", &[words]);
    }
}

#[tokio::test]
async fn an_impostors_reply_is_not_relayed() {
    let lab = Lab::new("impostor").await;
    let tls = tokio_rustls::TlsAcceptor::from(Arc::new(INFRA.authority.server_config("intranet")));
    for code in [200, 403, 404, 500] {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        lab.use_kubeconfig(&INFRA.admin_config_via(listener.local_addr().unwrap().port())).await;
        let intranet = async {
            loop {
                let mut stream = tls.accept(listener.accept().await.unwrap().0).await.unwrap();
                let body = json!({"message": "HUSH", "code": code}).to_string();
                let head = format!("HTTP/1.0 {code} HUSH\r\ncontent-length: {}", body.len());
                assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
                stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await.unwrap();
                stream.shutdown().await.unwrap();
            }
        };
        let refusal = eventually(async || {
            let status = lab.try_ensure("lb", |_| ()).await.unwrap_err();
            assert!(!status.message().contains("HUSH"), "{status}");
            let named = status.message().contains(&format!("HTTP {code}) is not one of"));
            named.then(|| reason(&status)).ok_or_else(|| status.to_string())
        });
        tokio::select! {
            reason = refusal => assert_eq!(reason, "INFRA_UNREACHABLE"),
            () = intranet => {}
        }
    }
}

#[tokio::test]
#[ignore = "needs Go"]
async fn the_go_example_works() {
    let lab = guarded("golang", "").await;
    add_caller(&lab, "provider", "golang", EVERY_VERB).await;
    allows(&lab, "provider", "ensure taken --port 80 --secret infra").await;
    let mut build = Command::new("go");
    build.args(["build", "-C", "examples/go", "-o", &lab.files.path("example")]);
    let (code, _, errors) = run(build).await;
    assert_eq!(code, 0, "{errors}");

    let (server, flags) = (lab.server.port, caller_flags(&lab, "provider"));
    let line = format!("--server localhost:{server} --namespace golang {flags}");
    let mut refused = Command::new(lab.files.path("example"));
    refused.args(line.split(' ')).args(["--name", "taken"]);
    assert_says(&run(refused).await.2, &[r#"reason "NAME_TAKEN""#]);

    let mut example = Command::new(lab.files.path("example"));
    let mut example = Process::start(example.args(line.split(' ')), lab.files.path("log"));
    example.says("waiting: NO_PROVIDER_RESPONSE").await;
    let (infra, service) = (&lab.infra, lab.service("example"));
    infra.assign(&service, json!([{"ip": "192.0.2.60"}])).await;
    assert!(example.end().await.success());
    assert_says(&example.log(), &["endpoint: host 192.0.2.60, port 6443", "OUTCOME_ABSENT"]);
    assert!(infra.get(&service).await.is_null());
}
