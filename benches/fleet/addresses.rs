//! How long an address takes to arrive. Each clock starts before the write that assigns it.

use std::time::Duration;

use infralb::v1::{self, load_balancer_service_client::LoadBalancerServiceClient as Rpc};
use serde_json::json;
use testbed::{Daemon, fixtures::infra_name, path};

use crate::{
    measure::{Watch, row, timed},
    rig::{self, Cluster, Rig},
};

const SAMPLES: u8 = 200;

pub async fn run() {
    let rig = Rig::start().await;
    let servers = [rig.server(false).await];
    rig.infra.bare.post(&path("services", "bare", ""), rig::service("bare")).await;
    watch(&rig, &servers[0]).await;
    cluster(&rig, &servers).await;
    tenant(&rig, &servers).await;
}

/// Lets the last sample's after-effects pass, as they would between real clusters.
async fn pause() {
    tokio::time::sleep(Duration::from_millis(40)).await;
}

/// From before `service` gets an address until `arrival`.
async fn until(rig: &Rig, service: &str, index: u8, arrival: impl Future) -> Duration {
    pause().await;
    let ip = format!("198.18.0.{index}");
    tokio::join!(timed(arrival), rig::assign(&rig.infra.bare, service, &ip)).0
}

async fn bare_write(rig: &Rig, index: u8) -> Duration {
    pause().await;
    timed(rig::assign(
        &rig.infra.bare,
        &path("services", "bare", "bare"),
        &format!("198.18.1.{index}"),
    ))
    .await
}

async fn watch(rig: &Rig, server: &Daemon) {
    let mut rpc = Rpc::connect(server.url()).await.expect("a server");
    rpc.ensure_load_balancer(rig::ensure("ours")).await.expect("a reply");
    let request = v1::WatchEndpointRequest { r#ref: Some(rig::target("ours")), backends: false };
    let mut stream = rpc.watch_endpoint(request).await.expect("a stream").into_inner();
    stream.message().await.expect("the first state");
    let mut watch = Watch::open(&rig.infra.bare, &path("services", "bare", "")).await;
    let (mut ours, mut bare) = (Vec::new(), Vec::new());
    for index in 1..=SAMPLES {
        let message = async {
            let balancer = stream
                .message()
                .await
                .ok()
                .flatten()
                .and_then(|message| message.load_balancer?.endpoint);
            assert_eq!(balancer.expect("an endpoint").host, format!("198.18.0.{index}"));
        };
        ours.push(until(rig, &path("services", "lab", "ours"), index, message).await);
        bare.push(until(rig, &path("services", "bare", "bare"), index, watch.sees(&[])).await);
    }
    row("Address → WatchEndpoint, median", &ours, &bare);
}

async fn cluster(rig: &Rig, servers: &[Daemon]) {
    let _controller = rig.controller("controller", servers, false).await;
    let mut watch = Watch::open(&rig.management.bare, &path("kubevirtclusters", "lab", "")).await;
    let (mut ours, mut bare) = (Vec::new(), Vec::new());
    for index in 1..=SAMPLES {
        rig.cluster("lab", &format!("c{index}")).await;
        let (service, name) =
            (path("services", "lab", &format!("c{index}-lb")), format!("\"c{index}\""));
        rig.infra.bare.appears(&service).await;
        ours.push(until(rig, &service, index, watch.sees(&[&name, r#""ready":true"#])).await);
        bare.push(bare_write(rig, index).await);
    }
    row("Address → KubevirtCluster ready, median", &ours, &bare);
}

async fn tenant(rig: &Rig, servers: &[Daemon]) {
    let (tenant, management) = (Cluster::start().await, &rig.management.bare);
    tenant.bare.node("worker", &[]).await;
    management.secret("lab", "c1-kubeconfig", &[("value", &tenant.config().await)]).await;
    management
        .annotate(
            &path("kubevirtclusters", "lab", "c1"),
            json!({"infralb.io/tenant-services": "true"}),
        )
        .await;
    let _controller = rig
        .controller(&format!("tenant-controller --max-services {SAMPLES}"), servers, false)
        .await;
    let mut watch = Watch::open(&tenant.bare, &path("services", "bare", "")).await;
    let (mut ours, mut bare) = (Vec::new(), Vec::new());
    for index in 1..=SAMPLES {
        let theirs = tenant
            .bare
            .post(&path("services", "bare", ""), rig::service(&format!("s{index}")))
            .await;
        let service = path("services", "lab", &infra_name(&theirs));
        rig.infra.bare.appears(&service).await;
        ours.push(
            until(rig, &service, index, watch.sees(&[&format!("\"198.18.0.{index}\"")])).await,
        );
        bare.push(bare_write(rig, index).await);
    }
    row("Address → tenant Service has it, median", &ours, &bare);
}
