//! A healthy owner's Ensure, alone and beside each abuse that the isolation tests cover.

use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use h2::client::SendRequest;
use infralb::v1::{self, load_balancer_service_client::LoadBalancerServiceClient as Rpc};
use serde_json::json;
use testbed::{Daemon, Kube, fixtures::rule, path};
use tokio::{net::TcpStream, runtime::Runtime, sync::oneshot};

use crate::{
    measure::{Rounds, median, timed},
    rig::{self, Rig},
};

const SAMPLES: usize = 60;

#[derive(Clone, Copy, Debug)]
enum Abuse {
    /// 130 Services with 256 KiB of annotations, and one that cannot be decoded.
    OddServices,
    /// 4,096 calls that send no message.
    MuteCalls,
    /// 1,000 connections that send nothing.
    SilentConnections,
    /// 220 Ensures with 80,000 labels each, over and over.
    HugeRequests,
    /// Waits of 200 KiB each, 64 at once, over and over.
    LargeWaits,
}

/// It has a runtime of its own, so that its work does not delay the healthy caller's.
struct Neighbour {
    port: u16,
    header: String,
    infra_config: String,
}

pub async fn run() {
    use Abuse::*;
    for abuse in [OddServices, MuteCalls, SilentConnections, HugeRequests, LargeWaits] {
        let rig = Rig::start().await;
        let management = &rig.management.bare;
        management.account("lab", "neighbour").await;
        management.grant(("lab", "neighbour"), "lab", &[rule("update", "loadbalancers")]).await;
        let token = management.token("lab", "neighbour", &["infralb"]).await;
        let mut rounds = Rounds::default();
        let mut names = (0..).map(|index| format!("healthy-{index}"));
        while !rounds.is_complete() {
            let server = rig.run("serve --auth kubernetes").await;
            let alone = Box::pin(ensures(&rig, &server, &mut names)).await;
            let neighbour = Neighbour {
                port: server.port,
                header: format!("Bearer {token}"),
                infra_config: rig.infra.plane.admin_config(),
            };
            let runtime = Runtime::new().expect("a runtime");
            let (begun, has_begun) = oneshot::channel();
            let task = runtime.spawn(neighbour.commit(abuse, begun));
            has_begun.await.expect("the abuse begins");
            rounds.push(Box::pin(ensures(&rig, &server, &mut names)).await, alone);
            assert!(!task.is_finished(), "the abuse lasts");
            task.abort();
            task.await.expect_err("it was aborted");
            runtime.shutdown_background();
            rig.infra.bare.delete(&path("services", "bare", "")).await;
        }
        println!("| Ensure that creates, beside {abuse:?} | {rounds} |");
    }
}

/// The median time of an Ensure that creates.
async fn ensures(rig: &Rig, server: &Daemon, names: &mut impl Iterator<Item = String>) -> Duration {
    let mut rpc = Rpc::connect(server.url()).await.expect("a server");
    let signed = |metadata: &mut tonic::metadata::MetadataMap| {
        metadata.insert("authorization", format!("Bearer {}", rig.token).parse().expect("a token"));
    };
    // The list has the server watch every namespace, and so the neighbour's too.
    let v1::LoadBalancerRef { owner, kubeconfig_secret, .. } = rig::target("healthy");
    let list = v1::ListLoadBalancersRequest { owner, kubeconfig_secret, ..Default::default() };
    let mut list = tonic::Request::new(list);
    signed(list.metadata_mut());
    rpc.list_load_balancers(list).await.expect("a reply");
    let mut times = Vec::new();
    for name in names.take(SAMPLES) {
        let mut request = tonic::Request::new(rig::ensure(&name));
        signed(request.metadata_mut());
        let call = async { rpc.ensure_load_balancer(request).await.expect("a reply") };
        times.push(timed(call).await);
    }
    median(times)
}

impl Neighbour {
    async fn commit(self, abuse: Abuse, begun: oneshot::Sender<()>) {
        let mut request = rig::ensure("neighbour");
        let spec = request.spec.as_mut().expect("a spec");
        let mut connections = Vec::new();
        let mut calls = Vec::new();
        match abuse {
            Abuse::OddServices => self.create_odd_services().await,
            Abuse::MuteCalls => {
                for _ in 0..64 {
                    let client = self.connect().await;
                    for _ in 0..64 {
                        calls.push(self.open(&client).await);
                    }
                }
            }
            Abuse::SilentConnections => {
                for _ in 0..1_000 {
                    connections.push(self.dial().await);
                }
            }
            Abuse::HugeRequests => {
                spec.labels = (0..80_000).map(|key| (format!("k{key}"), String::new())).collect();
                return self.flood(&request, 220, begun).await;
            }
            Abuse::LargeWaits => {
                spec.annotations = [("example.net/bulk".into(), "x".repeat(200 << 10))].into();
                request.wait = Some(prost_types::Duration { seconds: 600, nanos: 0 });
                return self.flood(&request, 64, begun).await;
            }
        }
        begun.send(()).expect("the healthy caller waits");
        std::future::pending::<()>().await;
    }

    async fn create_odd_services(&self) {
        let kube = Kube::new(&self.infra_config);
        let annotations = json!({"example.net/bulk": "x".repeat((256 << 10) - 100)});
        for index in 0..130 {
            let metadata = json!({"name": format!("odd-{index}"), "annotations": annotations});
            let service = json!({"metadata": metadata, "spec": {"clusterIP": "None"}});
            kube.post(&path("services", "bare", ""), service).await;
        }
        let first = path("services", "bare", "odd-0");
        let mut manager = kube.get(&first).await["metadata"]["managedFields"][0].take();
        manager["manager"] = "neighbour".into();
        manager["time"] = "9999-12-31T23:59:59Z".into();
        let metadata = json!({"managedFields": [manager], "labels": {"odd": "true"}});
        kube.patch(&first, json!({"metadata": metadata})).await;
    }

    /// Sends `request` again as soon as it is refused, on `at_once` connections.
    async fn flood(
        &self,
        request: &impl prost::Message,
        at_once: usize,
        begun: oneshot::Sender<()>,
    ) {
        let body = request.encode_to_vec();
        let length = u32::try_from(body.len()).expect("a small message").to_be_bytes();
        let frame = Bytes::from([&[0][..], &length, &body].concat());
        let clients = join_all((0..at_once).map(|_| self.connect())).await;
        let senders = clients.iter().map(async |client| {
            loop {
                let (reply, mut body) = self.open(client).await;
                body.send_data(frame.clone(), true).ok();
                reply.await.ok();
            }
        });
        begun.send(()).expect("the healthy caller waits");
        join_all(senders).await;
    }

    async fn dial(&self) -> TcpStream {
        TcpStream::connect(("127.0.0.1", self.port)).await.expect("a server")
    }

    async fn connect(&self) -> SendRequest<Bytes> {
        let (client, connection) = h2::client::handshake(self.dial().await).await.expect("HTTP/2");
        tokio::spawn(connection);
        client
    }

    /// Sends the headers of an Ensure.
    async fn open(
        &self,
        client: &SendRequest<Bytes>,
    ) -> (h2::client::ResponseFuture, h2::SendStream<Bytes>) {
        let method = "infralb.v1.LoadBalancerService/EnsureLoadBalancer";
        let request = http::Request::post(format!("http://127.0.0.1:{}/{method}", self.port))
            .header("content-type", "application/grpc")
            .header("authorization", &self.header);
        let mut client = client.clone().ready().await.expect("a connection");
        client.send_request(request.body(()).expect("a request"), false).expect("a stream")
    }
}
