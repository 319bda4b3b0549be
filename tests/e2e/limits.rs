//! The limits, and that one caller, neighbour or infra cluster cannot stop the rest.

mod callers;
mod capped;
mod connections;
mod credentials;
mod objects;
mod overload;
mod requests;

use futures::{StreamExt, stream::FuturesUnordered};
use infralb::v1;
use testbed::{Link, Proxy, eventually, until};
use tonic::Code;
use tonic_types::StatusExt;

use crate::support::lab::*;

/// Adds the Secret `other`, which reaches the infra cluster through a proxy.
async fn other_cluster(lab: &Lab) -> Proxy {
    let proxy = Proxy::start(INFRA.port).await;
    let config = INFRA.admin_config_via(proxy.port);
    lab.add_secret("other", &config).await;
    proxy
}

fn via_other(request: &mut v1::EnsureLoadBalancerRequest) {
    target(request).kubeconfig_secret.as_mut().unwrap().name = "other".into();
}

#[tokio::test]
async fn an_oversized_request_is_refused() {
    let lab = Lab::new("sizes").await;
    let ports = lab.try_ensure("lb", |request| spec(request).ports = (1..3002).map(port).collect());
    assert_error(ports.await, Code::InvalidArgument, "INVALID_FIELD", &["limit of 3000"]);
    let huge = lab.try_ensure("lb", |request| {
        spec(request).annotations = [("note".into(), "x".repeat(1 << 20))].into();
    });
    assert_error(huge.await, Code::OutOfRange, "", &["too large", "1048576"]);
}

#[tokio::test]
async fn a_stream_past_the_limit_is_refused() {
    let lab = Lab::with_flags("streams", "--max-streams 1").await;
    let first = lab.watch("lb").await;
    let wait = lab.try_ensure("lb", |request| request.wait = Some(seconds(60))).await;
    let status = assert_error(wait, Code::Unavailable, "OVERLOADED", &["--max-streams"]);
    assert!(status.get_details_retry_info().is_some());
    drop(first);
    until("the stream ends", async || lab.server.metric("infralb_streams").await == 0).await;
    lab.watch("lb").await.next().await.unwrap();
}

#[tokio::test]
async fn a_stalled_cluster_gets_only_its_share() {
    let lab = Lab::with_flags("stalled", "--max-calls 16").await;
    let proxy = other_cluster(&lab).await;
    proxy.set(Link::Stalled);
    let mut stuck: FuturesUnordered<_> = (0..10).map(|_| lab.try_ensure("a", via_other)).collect();
    for _ in 0..6 {
        assert_error(stuck.next().await.unwrap(), Code::Unavailable, "OVERLOADED", &["its share"]);
    }
    tokio::select! {
        biased;
        early = stuck.next() => panic!("the healthy cluster waited for {early:?}"),
        _ = lab.ensure("b", |_| ()) => {}
    }
    let late = stuck.next().await.unwrap();
    assert_error(late, Code::Unavailable, "INFRA_UNREACHABLE", &["no answer within"]);
}

#[tokio::test]
async fn a_call_past_the_limit_is_refused() {
    let lab = Lab::with_flags("calls", "--max-calls 1").await;
    let proxy = other_cluster(&lab).await;
    proxy.set(Link::Stalled);
    let refused = async {
        until("a call is under way", async || proxy.connections() > 0).await;
        lab.get("lb", false).await
    };
    tokio::select! {
        early = lab.try_ensure("lb", via_other) => panic!("{early:?}"),
        result = refused => assert_error(result, Code::Unavailable, "OVERLOADED", &["--max-calls"]),
    };
}

#[tokio::test]
async fn an_idle_cluster_makes_room() {
    let lab = Lab::with_flags("idle", "--max-clusters 1 --idle-timeout 300ms").await;
    let proxy = other_cluster(&lab).await;
    let watch = lab.watch("lb").await;
    let second = lab.try_ensure("lb", via_other).await;
    assert_error(second, Code::Unavailable, "OVERLOADED", &["--max-clusters"]);
    drop(watch);
    eventually(async || lab.try_ensure("lb", via_other).await.map_err(|status| status.to_string()))
        .await;
    until("its connections close", async || proxy.connections() == 0).await;
    assert_eq!(lab.server.metric("infralb_cached_clusters").await, 0);
}
