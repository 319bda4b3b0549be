//! `WatchLoadBalancers`.

use std::time::Duration;

use futures::channel::mpsc::{UnboundedSender, unbounded};
use infralb::v1::{self, State};
use serde_json::json;
use testbed::{Link, Proxy, until};
use tonic::Streaming;

use crate::support::lab::*;

struct Stream {
    requests: UnboundedSender<v1::WatchLoadBalancersRequest>,
    messages: Streaming<v1::WatchLoadBalancersResponse>,
}

impl Stream {
    async fn follow(lab: &Lab, follow: Vec<v1::LoadBalancerRef>) -> Self {
        let (requests, sent) = unbounded();
        requests
            .unbounded_send(v1::WatchLoadBalancersRequest { follow, ..Default::default() })
            .unwrap();
        let messages = lab.rpc.clone().watch_load_balancers(sent).await.unwrap().into_inner();
        Self { requests, messages }
    }

    /// Waits until each of `wanted` has come, as `NAME STATE` or `NAME REASON`, in any order.
    async fn brings(&mut self, wanted: &[&str]) {
        let mut left = wanted.to_vec();
        while !left.is_empty() {
            let message =
                tokio::time::timeout(Duration::from_secs(90), self.messages.message()).await;
            let message = message.unwrap_or_else(|_| panic!("no {left:?}")).unwrap().unwrap();
            let state =
                message.load_balancer.map_or(State::Unspecified, |balancer| balancer.state());
            let what = message.error.map_or(format!("{state:?}"), |error| error.reason);
            let line = format!("{} {what}", message.r#ref.as_ref().unwrap().name);
            left.retain(|wanted| *wanted != line);
        }
    }
}

fn through(lab: &Lab, name: &str, secret: &str) -> v1::LoadBalancerRef {
    let mut target = lab.target(name);
    target.kubeconfig_secret.as_mut().unwrap().name = secret.into();
    target
}

#[tokio::test]
async fn one_stream_follows_many() {
    let lab = Lab::new("stream-many").await;
    lab.ensure("a", |_| ()).await;
    let mut stream = Stream::follow(&lab, vec![lab.target("a"), lab.target("b")]).await;
    stream.brings(&["a Pending", "b Absent"]).await;
    lab.ensure("b", |_| ()).await;
    lab.infra.assign(&lab.service("a"), json!([{"ip": "192.0.2.1"}])).await;
    stream.brings(&["a Ready", "b Pending"]).await;

    let forget =
        v1::WatchLoadBalancersRequest { forget: vec![lab.target("a")], ..Default::default() };
    stream.requests.unbounded_send(forget).unwrap();
    until("one is left", async || lab.server.metric("infralb_streams").await == 1).await;
    drop(stream);
    until("none is left", async || lab.server.metric("infralb_streams").await == 0).await;
}

#[tokio::test]
async fn one_failure_spares_the_rest() {
    let lab = Lab::new("stream-errors").await;
    let link = Proxy::start(INFRA.port).await;
    link.set(Link::Stalled);
    let stalled = INFRA.admin_config_via(link.port);
    lab.management.secret(lab.ns, "stalled", &[("kubeconfig", &stalled)]).await;
    let mut follow: Vec<_> =
        (0..40).map(|index| through(&lab, &format!("s{index}"), "stalled")).collect();
    follow.extend([through(&lab, "late", "late"), lab.target("Bad Name"), lab.target("good")]);
    let mut stream = Stream::follow(&lab, follow).await;
    stream.brings(&["late SECRET_NOT_FOUND", "Bad Name INVALID_FIELD", "good Absent"]).await;

    lab.ensure("good", |_| ()).await;
    lab.management.secret(lab.ns, "late", &[("kubeconfig", &INFRA.admin_config())]).await;
    stream.brings(&["good Pending", "late Absent"]).await;
    link.set(Link::Up);
    stream.brings(&["s0 Absent", "s39 Absent"]).await;
}
