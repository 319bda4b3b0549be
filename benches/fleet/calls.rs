//! Calls that create, and calls that find nothing to do.

use std::time::{Duration, Instant};

use infralb::v1::{self, load_balancer_service_client::LoadBalancerServiceClient as Rpc};
use testbed::path;

use crate::{
    caller::Caller,
    measure::{each, row, spread, tally, timed},
    rig::{self, Rig},
};

/// The three kinds of warm call take turns this often.
const ROUNDS: u8 = 15;

pub async fn run() {
    let rig = Rig::start().await;
    let server = rig.server(false).await;
    let rpc = Rpc::connect(server.url()).await.expect("a server");
    let ours = async |index| {
        drop(
            rpc.clone()
                .ensure_load_balancer(rig::ensure(&format!("ours-{index}")))
                .await
                .expect("a reply"),
        );
    };
    let bare = async |index| {
        drop(
            rig.infra
                .bare
                .post(&path("services", "bare", ""), rig::service(&format!("bare-{index}")))
                .await,
        );
    };
    // The two take turns, so that whatever else changes, changes for both.
    let mut times = [Vec::new(), Vec::new()];
    for index in 0..500 {
        times[0].push(timed(ours(index)).await);
        times[1].push(timed(bare(index)).await);
    }
    row("Ensure that creates, median", &times[0], &times[1]);

    let mut times = [Vec::new(), Vec::new()];
    for first in (500..1_500).step_by(200) {
        times[0].push(timed(each(first..first + 200, &ours)).await);
        times[1].push(timed(each(first..first + 200, &bare)).await);
    }
    row("200 of those, 16 at once", &times[0], &times[1]);

    rig::assign(&rig.infra.bare, &path("services", "lab", "ours-0"), "198.18.0.1").await;
    let mut request = rig::ensure("ours-0");
    testbed::until("the placement has the address, and stays the same", async || {
        let sent = request.placement.get_or_insert_default().clone();
        let reply = rpc.clone().ensure_load_balancer(request.clone()).await.expect("a reply");
        let balancer = reply.into_inner().load_balancer.expect("a load balancer");
        *request.placement.insert(balancer.placement) == sent
            && balancer.published_address.is_some()
    })
    .await;
    drop(server);
    for guarded in [false, true] {
        warm(&rig, &request, guarded).await;
    }
}

async fn warm(rig: &Rig, request: &v1::EnsureLoadBalancerRequest, guarded: bool) {
    let server = rig.server(guarded).await;
    let get = v1::GetEndpointRequest {
        r#ref: request.r#ref.clone(),
        placement: request.placement.clone(),
        ..Default::default()
    };
    let get = Caller::new(rig, &server, guarded, "GetEndpoint", &get).await;
    let ensure = Caller::new(rig, &server, guarded, "EnsureLoadBalancer", request).await;
    let (get, ensure) = (async || get.call().await, async || ensure.call().await);
    // An administrator's GET is the API server's cheapest: no audit, no RBAC, no queue.
    let (admin, service) = (rig.infra.plane.kube(), path("services", "lab", "ours-0"));
    let bare = async || drop(admin.text(&service).await.expect("a Service"));

    let round = async || [rate(&get).await, rate(&ensure).await, rate(&bare).await];
    round().await;
    let mut rounds = Vec::new();
    let requests = rig.requests_during(async {
        for _ in 0..ROUNDS {
            rounds.push(round().await);
        }
    });
    let requests = tally(requests.await);
    let [get, ensure, bare] = [0, 1, 2]
        .map(|index| rounds.iter().map(|round| round[index]).sum::<f64>() / f64::from(ROUNDS));
    let how = if guarded { ", with TLS and authentication" } else { "" };
    for (index, call, rate) in [(0, "Warm GetEndpoint", get), (1, "Unchanged Ensure", ensure)] {
        let ratios = spread(rounds.iter().map(|round| round[index] / round[2]).collect());
        println!("| {call}{how} | {rate:.0}/s | {bare:.0}/s | {ratios} |");
    }
    println!("| API requests during those two | {requests} | | |");
}

/// Calls a second, over one second with 128 callers.
async fn rate(call: impl AsyncFn()) -> f64 {
    let started = Instant::now();
    let caller = async |_| {
        let mut calls = 0u32;
        while started.elapsed() < Duration::from_secs(1) {
            call().await;
            calls += 1;
        }
        calls
    };
    let calls: u32 = futures::future::join_all((0..128).map(caller)).await.into_iter().sum();
    f64::from(calls) / started.elapsed().as_secs_f64()
}
