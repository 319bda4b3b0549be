//! Calls that create, and calls that find nothing to do.

use std::time::{Duration, Instant};

use infralb::v1::{self, load_balancer_service_client::LoadBalancerServiceClient as Rpc};
use testbed::path;
use tonic::{
    Request,
    metadata::AsciiMetadataValue,
    transport::{Certificate, Channel, ClientTlsConfig},
};

use crate::{
    measure::{each, median, row, tally, timed},
    rig::{self, Rig},
};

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
    let [ours_median, bare_median] = times.map(median);
    row("Ensure that creates, median", ours_median, bare_median);

    let mut totals = [Duration::ZERO; 2];
    for first in (500..1_500).step_by(100) {
        totals[0] += timed(each(first..first + 100, &ours)).await;
        totals[1] += timed(each(first..first + 100, &bare)).await;
    }
    row("1,000 of those, 16 at once", totals[0], totals[1]);
    drop(server);

    rig::assign(&rig.infra.bare, &path("services", "lab", "ours-0"), "198.18.0.1").await;
    for guarded in [false, true] {
        warm(&rig, guarded).await;
    }
}

async fn warm(rig: &Rig, guarded: bool) {
    let server = rig.server(guarded).await;
    let endpoint = if guarded {
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(rig.authority.pem()));
        Channel::from_shared(server.tls_url()).expect("a URL").tls_config(tls).expect("a CA")
    } else {
        Channel::from_shared(server.url()).expect("a URL")
    };
    let token: Option<AsciiMetadataValue> =
        guarded.then(|| format!("Bearer {}", rig.token).parse().expect("a token"));
    let rpc = Rpc::with_interceptor(
        endpoint.connect().await.expect("a server"),
        move |mut request: Request<()>| {
            token.clone().map(|token| request.metadata_mut().insert("authorization", token));
            Ok(request)
        },
    );
    let get = v1::GetEndpointRequest { r#ref: Some(rig::target("ours-0")), ..Default::default() };
    let get = async || drop(rpc.clone().get_endpoint(get.clone()).await.expect("a reply"));
    let ensure = async || {
        drop(rpc.clone().ensure_load_balancer(rig::ensure("ours-0")).await.expect("a reply"));
    };
    // An administrator's GET is the API server's cheapest: no audit, no RBAC, no queue.
    let (admin, service) = (rig.infra.plane.kube(), path("services", "lab", "ours-0"));
    let bare = rate(async || drop(admin.text(&service).await.expect("a Service"))).await;

    tokio::join!(get(), ensure());
    let mut rates = [0.0; 2];
    let requests =
        rig.requests_during(async { rates = [rate(get).await, rate(ensure).await] }).await;
    let how = if guarded { ", with TLS and authentication" } else { "" };
    for (call, rate) in ["Warm GetEndpoint", "Unchanged Ensure"].into_iter().zip(rates) {
        println!("| {call}{how} | {rate:.0}/s | {bare:.0}/s | {:.1}× |", rate / bare);
    }
    println!("| API requests during those two | {} | | |", tally(requests));
}

/// Calls a second, over three seconds with 64 in flight.
async fn rate(call: impl AsyncFn()) -> f64 {
    let started = Instant::now();
    let caller = async |_| {
        let mut calls = 0u32;
        while started.elapsed() < Duration::from_secs(3) {
            call().await;
            calls += 1;
        }
        calls
    };
    let calls: u32 = futures::future::join_all((0..64).map(caller)).await.into_iter().sum();
    f64::from(calls) / started.elapsed().as_secs_f64()
}
