//! An infra cluster that sheds load.

use std::time::Duration;

use http::{HeaderMap, Method, Request};
use infralb::v1;
use serde_json::json;
use testbed::{Kube, Webhook, eventually, fixtures::rule, path, until};
use tonic::Code;
use tonic_types::StatusExt;

use crate::support::lab::*;

const FLOW_CONTROL: &str = "/apis/flowcontrol.apiserver.k8s.io/v1";

async fn reply_headers(kube: &Kube, path: &str) -> HeaderMap {
    let request = Request::get(path).body(Vec::new().into()).unwrap();
    kube.0.send(request).await.unwrap().into_parts().0.headers
}

/// Gives the account `limited` a priority level with no seat to spare and no queue. Returns its UID.
async fn confine(lab: &Lab) -> String {
    let metadata = json!({"name": lab.ns});
    let limited = json!({"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}});
    let level = json!({"metadata": metadata, "spec": {"type": "Limited", "limited": limited}});
    let level = lab.infra.post(&format!("{FLOW_CONTROL}/prioritylevelconfigurations"), level).await;
    let rule = json!({
        "subjects": [{"kind": "ServiceAccount", "serviceAccount": {"namespace": lab.ns, "name": "limited"}}],
        "resourceRules": [{"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": ["*"], "clusterScope": true}],
    });
    let spec =
        json!({"priorityLevelConfiguration": metadata, "matchingPrecedence": 100, "rules": [rule]});
    let schema = json!({"metadata": metadata, "spec": spec});
    lab.infra.post(&format!("{FLOW_CONTROL}/flowschemas"), schema).await;
    level["metadata"]["uid"].as_str().unwrap().into()
}

#[tokio::test]
async fn a_429_is_overloaded_with_its_delay() {
    let lab = Lab::new("shedding").await;
    lab.use_account(lab.ns, &[rule("*", "*")]).await;
    let account = Kube::new(&INFRA.account_config(lab.ns, "limited").await);
    let level = confine(&lab).await;
    let headers = async || reply_headers(&account, &lab.service("lb")).await;
    until("the level applies", async || {
        headers().await["x-kubernetes-pf-prioritylevel-uid"] == level
    })
    .await;

    // A level always has one seat, which this request keeps.
    let admission = Webhook::start(&lab.infra, lab.ns, "CREATE", &["secrets"]).await;
    admission.hold(Duration::from_secs(28));
    let occupant = account.clone();
    tokio::spawn(async move {
        let secret = json!({"metadata": {"name": "seat"}});
        occupant.send(Method::POST, &path("secrets", lab.ns, ""), &secret).await.ok();
    });
    until("the seat is taken", async || admission.held() == 1).await;

    // The delay grows while requests are refused, which tells it from any default.
    let retry_after =
        async || -> Option<u64> { headers().await.get("retry-after")?.to_str().ok()?.parse().ok() };
    let before = eventually(async || match retry_after().await {
        Some(seconds @ 4..) => Ok(seconds),
        other => Err(format!("Retry-After is {other:?}")),
    })
    .await;
    let refused = lab.try_ensure("lb", |_| ()).await;
    let after = retry_after().await.unwrap();
    let status = assert_error(refused, Code::Unavailable, "OVERLOADED", &[]);
    let delay = status.get_details_retry_info().unwrap().retry_delay.unwrap().as_secs();
    assert!([before, after].contains(&delay), "{delay} s, for {before} s or {after} s");
}

#[tokio::test]
async fn a_burst_is_refused_before_it_is_sent() {
    const BURST: usize = 300;
    let _turn = HEAVY.lock().await;
    // A create that is sent in time has 3.5 s to spare, which a busy machine can use up. One that
    // is sent too late times out in every try.
    for ns in ["burst", "burst-second", "burst-third"] {
        let lab = Lab::new(ns).await;
        lab.try_ensure("first", |_| ()).await.unwrap();
        let admission = Webhook::start(&lab.infra, lab.ns, "CREATE", &["services"]).await;
        admission.hold(Duration::from_millis(1_500));

        let cluster_ip = |request: &mut v1::EnsureLoadBalancerRequest| {
            spec(request).set_type(v1::ServiceType::ClusterIp);
        };
        let calls =
            (0..BURST).map(async |index| lab.try_ensure(&format!("lb-{index}"), cluster_ip).await);
        let replies = futures::future::join_all(calls).await;
        let refused: Vec<_> = replies.into_iter().filter_map(Result::err).collect();
        if let Some(late) = refused.iter().find(|status| reason(status) == "INFRA_UNREACHABLE") {
            println!("{ns}: {late}");
            continue;
        }
        let made = BURST - refused.len();
        assert!((32..BURST).contains(&made), "{made}");
        for refusal in refused {
            assert_error(
                Err::<(), _>(refusal),
                Code::Unavailable,
                "OVERLOADED",
                &["was not asked"],
            );
        }
        assert_eq!(lab.infra.list(&lab.service("")).await.len(), made + 1);
        return;
    }
    panic!("calls timed out in each of three bursts");
}
