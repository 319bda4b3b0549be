//! Many sets of credentials, and the descriptors that they take.

use futures::{StreamExt, stream};
use infralb::v1;
use serde_json::json;
use testbed::{ControlPlane, Kube, Proxy, Setup, eventually, fixtures::rule, path, until};
use tonic::{Code, Status};

use super::capped::{DESCRIPTORS, cap, open_descriptors, resident_mib};
use crate::support::lab::*;

async fn ensure_with(lab: &Lab, secret: &str) -> Result<(), Status> {
    let edit = |request: &mut v1::EnsureLoadBalancerRequest| {
        target(request).kubeconfig_secret.as_mut().unwrap().name = secret.into();
    };
    lab.try_ensure("lb", edit).await.map(drop)
}

#[tokio::test]
async fn tokens_share_only_connections() {
    const TOKENS: usize = 2_000;
    let _turn = HEAVY.lock().await;
    let plane = ControlPlane::start(Setup::default()).await;
    let lab = cap(Lab::on(&plane, &plane, "tokens", "").await, "", DESCRIPTORS).await;
    for name in ["shared", "revoked", "powerless"] {
        lab.infra.account(lab.ns, name).await;
    }
    let rules = [rule("get list watch create patch", "services events")];
    for name in ["shared", "revoked"] {
        lab.infra.grant((lab.ns, name), lab.ns, &rules).await;
    }
    lab.ensure("lb", |_| ()).await;
    let mut watch = lab.watch("lb").await;

    let served = stream::iter(0..TOKENS).for_each_concurrent(8, async |index| {
        // Each token has an ID of its own.
        let name = format!("token-{index}");
        lab.add_secret(&name, &plane.account_config(lab.ns, "shared").await).await;
        // On a busy machine a first call can miss its deadline.
        eventually(async || match ensure_with(&lab, &name).await {
            Err(status) if status.message().contains("no answer within") => Err(status.to_string()),
            result => Ok(result),
        })
        .await
        .unwrap();
    });
    served.await;
    assert_eq!(lab.server.metric("infralb_cached_clusters").await, TOKENS as u64 + 1);
    let descriptors = open_descriptors(&lab.server);
    let memory = resident_mib(&lab.server);
    println!("{TOKENS} tokens: {descriptors} descriptors, {memory} MiB");
    assert!(descriptors < 300 && memory < 150, "{descriptors} descriptors, {memory} MiB");

    lab.add_secret("powerless", &plane.account_config(lab.ns, "powerless").await).await;
    let forbidden = ensure_with(&lab, "powerless").await;
    assert_error(forbidden, Code::FailedPrecondition, "INFRA_FORBIDDEN", &["powerless"]);
    let revoked = plane.account_config(lab.ns, "revoked").await;
    let witness = Kube::new(&plane.account_config(lab.ns, "revoked").await);
    lab.infra.delete(&path("serviceaccounts", lab.ns, "revoked")).await;
    // The API server learns of that through a watch, and remembers a token that it has accepted.
    until("the account is revoked", async || {
        witness.text(&lab.service("lb")).await.is_err_and(|error| error.contains("Unauthorized"))
    })
    .await;
    lab.add_secret("revoked", &revoked).await;
    lab.add_secret("invented", &plane.config(plane.port, &json!({"token": "none"}), lab.ns)).await;
    for secret in ["revoked", "invented"].repeat(3) {
        let refused = ensure_with(&lab, secret).await;
        assert_error(refused, Code::FailedPrecondition, "INFRA_UNAUTHORIZED", &[]);
    }
    lab.infra.assign(&lab.service("lb"), json!([{"ip": "192.0.2.75"}])).await;
    watch.until(|balancer| balancer.state() == v1::State::Ready).await;
    ensure_with(&lab, "token-0").await.unwrap();
    assert!(!lab.server.process.log().contains("a watch broke"));
}

#[tokio::test]
async fn descriptor_exhaustion_is_named() {
    const LIMIT: u32 = 128;
    let lab = cap(Lab::new("descriptors").await, "", LIMIT).await;
    lab.ensure("lb", |_| ()).await;
    // Under an address of its own, the infra cluster counts as another, and shares no connection.
    let mut proxies = Vec::new();
    let refusal = loop {
        assert!(proxies.len() < LIMIT as usize, "the descriptors never run out");
        let proxy = Proxy::start(INFRA.port).await;
        let name = format!("via-{}", proxy.port);
        lab.add_secret(&name, &INFRA.admin_config_via(proxy.port)).await;
        proxies.push(proxy);
        if let Err(status) = ensure_with(&lab, &name).await {
            break status;
        }
    };
    // The soft limit was raised to the hard one.
    let words = ["run out of file descriptors", &LIMIT.to_string(), "hard limit"];
    assert_error(Err::<(), _>(refusal), Code::Unavailable, "OVERLOADED", &words);
    for probe in ["/healthz", "/readyz", "/metrics"] {
        assert_says(&lab.server.probe(probe).await, &["200 OK"]);
    }
    lab.get("lb", false).await.unwrap();

    let last = format!("via-{}", proxies.pop().unwrap().port);
    drop(proxies);
    eventually(async || match ensure_with(&lab, &last).await {
        Err(status) if reason(&status) == "INFRA_UNREACHABLE" => Ok(()),
        other => Err(format!("{other:?}")),
    })
    .await;
}
