//! Each caller's budget of calls, streams and bytes.

use futures::{StreamExt, stream::FuturesUnordered};
use infralb::v1;
use testbed::{Link, eventually, fixtures::rule};
use tonic::{Code, Request, Status};

use super::capped::{DESCRIPTORS, cap};
use crate::support::lab::*;

struct Caller {
    rpc: Rpc,
    header: String,
}

impl Caller {
    async fn new(lab: &Lab, name: &str, verbs: &str) -> Self {
        lab.management.account(lab.ns, name).await;
        if !verbs.is_empty() {
            lab.management.grant((lab.ns, name), lab.ns, &[rule(verbs, "loadbalancers")]).await;
        }
        let token = lab.management.token(lab.ns, name, &["infralb"]).await;
        Self { rpc: connect(&lab.server), header: format!("Bearer {token}") }
    }

    fn signed<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.metadata_mut().insert("authorization", self.header.parse().unwrap());
        request
    }

    async fn ensure(&self, request: v1::EnsureLoadBalancerRequest) -> Result<(), Status> {
        self.rpc.clone().ensure_load_balancer(self.signed(request)).await.map(drop)
    }

    async fn watch(
        &self,
        lab: &Lab,
    ) -> Result<tonic::Streaming<v1::WatchEndpointResponse>, Status> {
        let request = v1::WatchEndpointRequest { r#ref: Some(lab.target("lb")), backends: false };
        Ok(self.rpc.clone().watch_endpoint(self.signed(request)).await?.into_inner())
    }
}

#[tokio::test]
async fn silent_calls_lock_nobody_out() {
    const MAX_CALLS: usize = 64;
    let flags = format!("--auth kubernetes --max-calls {MAX_CALLS}");
    let lab = cap(Lab::new("mute").await, &flags, DESCRIPTORS).await;
    let healthy = Caller::new(&lab, "healthy", "update").await;
    let mut replies = FuturesUnordered::new();
    let mut bodies = Vec::new();
    // Together their shares are more than the server's limit.
    for name in ["mute-1", "mute-2", "mute-3"] {
        let mute = Caller::new(&lab, name, "").await;
        let forbidden = mute.ensure(lab.request("lb")).await;
        assert_error(forbidden, Code::PermissionDenied, "CALLER_FORBIDDEN", &[]);
        let tcp = tokio::net::TcpStream::connect(("127.0.0.1", lab.server.port)).await.unwrap();
        let (mut client, connection) = h2::client::handshake(tcp).await.unwrap();
        tokio::spawn(connection);
        for _ in 0..MAX_CALLS {
            let url = format!("{}/infralb.v1.LoadBalancerService/GetEndpoint", lab.server.url());
            let request = http::Request::post(url)
                .header("content-type", "application/grpc")
                .header("authorization", &mute.header);
            client = client.ready().await.unwrap();
            let (reply, body) = client.send_request(request.body(()).unwrap(), false).unwrap();
            replies.push(reply);
            bodies.push(body);
        }
    }
    let mut next = async || {
        let reply = replies.next().await.unwrap().unwrap();
        Status::from_header_map(reply.headers()).unwrap()
    };
    for _ in 0..3 * MAX_CALLS / 2 {
        let words = ["mute-", "its limit of 32 calls"];
        assert_error(Err::<(), _>(next().await), Code::Unavailable, "OVERLOADED", &words);
    }
    healthy.ensure(lab.request("lb")).await.unwrap();
    for _ in 0..3 * MAX_CALLS / 2 {
        assert_error(Err::<(), _>(next().await), Code::DeadlineExceeded, "", &["did not arrive"]);
    }
}

#[tokio::test]
async fn a_caller_gets_half_of_the_streams() {
    let lab = cap(Lab::new("greedy").await, "--auth kubernetes --max-streams 4", DESCRIPTORS).await;
    let greedy = Caller::new(&lab, "greedy", "watch").await;
    let first = greedy.watch(&lab).await.unwrap();
    let _second = greedy.watch(&lab).await.unwrap();
    let words = ["greedy:greedy is at its limit of 2", "--max-streams"];
    assert_error(greedy.watch(&lab).await, Code::Unavailable, "OVERLOADED", &words);
    Caller::new(&lab, "healthy", "watch").await.watch(&lab).await.unwrap();
    drop(first);
    eventually(async || greedy.watch(&lab).await.map_err(|status| status.to_string())).await;
}

#[tokio::test]
async fn huge_maps_are_refused_early() {
    let lab = cap(Lab::new("labelled").await, "", DESCRIPTORS).await;
    let proxy = lab.use_proxy().await;
    proxy.set(Link::Stalled);
    let mut request = lab.request("lb");
    spec(&mut request).labels = (0..80_000).map(|key| (format!("k{key}"), String::new())).collect();
    // Encoded once: 220 copies of the map would strain the test itself.
    let body = prost::Message::encode_to_vec(&request);
    let length = u32::try_from(body.len()).unwrap().to_be_bytes();
    let message = bytes::Bytes::from([&[0][..], &length, &body].concat());
    let calls = (0..220).map(async |_| {
        let tcp = tokio::net::TcpStream::connect(("127.0.0.1", lab.server.port)).await.unwrap();
        let (mut client, connection) = h2::client::handshake(tcp).await.unwrap();
        tokio::spawn(connection);
        let url = format!("{}/infralb.v1.LoadBalancerService/EnsureLoadBalancer", lab.server.url());
        let head = http::Request::post(url).header("content-type", "application/grpc");
        let (reply, mut body) = client.send_request(head.body(()).unwrap(), false).unwrap();
        body.send_data(message.clone(), true).unwrap();
        Status::from_header_map(reply.await.unwrap().headers()).unwrap()
    });
    let refusals = futures::future::join_all(calls).await;
    let too_many = "spec.labels has more entries than the limit of 1000";
    assert!(refusals.iter().any(|status| status.message().contains(too_many)));
    // On a busy machine some of the 170 MB miss their deadline.
    let causes = [too_many, "bytes of large requests", "did not arrive"];
    for status in refusals {
        assert!(causes.iter().any(|cause| status.message().contains(cause)), "{status}");
    }
    assert_eq!(proxy.connections(), 0);
    let annotated = lab.try_ensure("lb", |request| {
        spec(request).annotations =
            (0..1_001).map(|key| (format!("k{key}"), String::new())).collect();
    });
    assert_error(annotated.await, Code::InvalidArgument, "INVALID_FIELD", &["limit of 1000"]);
}

#[tokio::test]
async fn a_caller_has_a_budget_of_bytes() {
    const WAITS: usize = 4_000;
    const SIZE: usize = 200 << 10;
    let lab = cap(Lab::new("heavy").await, "--auth kubernetes", DESCRIPTORS).await;
    let heavy = Caller::new(&lab, "heavy", "update").await;
    let mut large = lab.request("large");
    spec(&mut large).annotations = [("example.net/bulk".into(), "x".repeat(SIZE))].into();
    heavy.ensure(large.clone()).await.unwrap();
    let wait = v1::EnsureLoadBalancerRequest { wait: Some(seconds(600)), ..large.clone() };
    let fitting = (8 << 20) / SIZE + 2;
    let mut waits = futures::stream::repeat(wait)
        .take(WAITS)
        .map(|wait| heavy.ensure(wait))
        .buffer_unordered(fitting + 200);
    for _ in 0..WAITS - fitting {
        let words = ["heavy:heavy is at its limit of 8388608 bytes"];
        assert_error(waits.next().await.unwrap(), Code::Unavailable, "OVERLOADED", &words);
    }
    Caller::new(&lab, "healthy", "update").await.ensure(large.clone()).await.unwrap();
    drop(waits);
    eventually(async || heavy.ensure(large.clone()).await.map_err(|status| status.to_string()))
        .await;
}
