//! Traces, metrics, logs and shutdown.

use std::{collections::HashSet, process::Command, sync::Arc};

use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    trace::v1::Span,
};
use parking_lot::Mutex;
use prost::Message;
use serde_json::{Value, json};
use testbed::{Daemon, eventually, free_port};
use tonic::{Code, Request, Response, Status};

use crate::support::lab::*;

#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<Span>>>);

impl Collector {
    fn keep(&self, request: ExportTraceServiceRequest) {
        let scopes = request.resource_spans.into_iter().flat_map(|resource| resource.scope_spans);
        self.0.lock().extend(scopes.flat_map(|scope| scope.spans));
    }

    /// Serves OTLP over gRPC and over HTTP, and returns the two ports.
    async fn start(&self) -> (u16, u16) {
        let (grpc, http, collector) = (free_port(), free_port(), self.clone());
        tokio::spawn(
            tonic::transport::Server::builder()
                .serve(([127, 0, 0, 1], grpc).into(), TraceServiceServer::new(self.clone())),
        );
        let receive = move |body: bytes::Bytes| async move {
            collector.keep(Message::decode(body).unwrap());
        };
        let routes = axum::Router::new().route("/v1/traces", axum::routing::post(receive));
        let listener = tokio::net::TcpListener::bind(("127.0.0.1", http)).await.unwrap();
        tokio::spawn(axum::serve(listener, routes).into_future());
        (grpc, http)
    }

    /// Each span with those above it, as `root > … > span`.
    fn chains(&self) -> HashSet<String> {
        let spans = self.0.lock();
        let parent = |child: &&Span| {
            let id = (&child.trace_id, &child.parent_span_id);
            spans.iter().find(|span| (&span.trace_id, &span.span_id) == id)
        };
        let chain = |span| {
            let mut names: Vec<_> =
                std::iter::successors(Some(span), parent).map(|span| &*span.name).collect();
            names.reverse();
            names.join(" > ")
        };
        spans.iter().map(chain).collect()
    }
}

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        self.keep(request.into_inner());
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

#[tokio::test]
async fn one_trace_spans_the_whole_reconcile() {
    let (lab, collector) = (Lab::new("traces").await, Collector::default());
    let (grpc, http) = collector.start().await;
    let traced = async |line: &str, protocol: &str, port: u16| {
        let mut command = Command::new(INFRALB);
        command.args(line.split(' ')).envs([
            ("INFRALB_KUBECONFIG", MANAGEMENT.kubeconfig()),
            ("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://127.0.0.1:{port}")),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol.into()),
            ("OTEL_BSP_SCHEDULE_DELAY", "50".into()),
        ]);
        Daemon::start(command).await
    };
    let server = traced("serve", "grpc", grpc).await;
    let line = format!("controller --namespace traces --server {}", server.url());
    let _controller = traced(&line, "http/protobuf", http).await;
    lab.barrier("prod").await;
    eventually(async || {
        let chains = collector.chains();
        let whole = "reconcile > infralb.v1.LoadBalancerService/EnsureLoadBalancer > POST";
        let found = chains.contains(whole) && chains.contains("reconcile > PATCH");
        found.then_some(()).ok_or_else(|| format!("{chains:#?}"))
    })
    .await;
    let token = INFRA.admin_config().split("token: ").nth(1).unwrap()[..16].to_owned();
    assert!(!format!("{:?}", collector.0.lock()).contains(&token));
}

#[tokio::test]
async fn metrics_count_what_happens() {
    let plane = Spare::take().await;
    let lab = Lab::on(&MANAGEMENT, &plane, "metrics", "").await;
    let controller = lab.start("controller").await;
    lab.ensure("pending", |_| ()).await;
    lab.barrier("ready").await;
    lab.get("user-text", false).await.unwrap_err();
    lab.try_ensure("User text", |_| ()).await.unwrap_err();
    let metrics = lab.server.probe("/metrics").await + &controller.probe("/metrics").await;
    assert_says(
        &metrics,
        &[
            r#"method="EnsureLoadBalancer",code="INVALID_ARGUMENT",reason="INVALID_FIELD"} 1"#,
            r#"infralb_call_duration_seconds_count{method="GetEndpoint"}"#,
            r#"infralb_load_balancers{state="pending"} 1"#,
            r#"infralb_load_balancers{state="ready"} 1"#,
            "infralb_time_to_address_seconds_count 1",
            r#"infralb_reconciles_total{kind="KubevirtCluster",result="ok"}"#,
            "infralb_leader 1",
        ],
    );
    assert!(!metrics.to_lowercase().contains("user"));
}

#[tokio::test]
async fn each_change_logs_one_json_line() {
    let lab = Lab::with_flags("logs", "--log-format JSON").await;
    for number in [80, 80, 81] {
        lab.ensure("lb", |spec| spec.ports = vec![port(number)]).await;
    }
    lab.delete("lb", |_| ()).await;
    let log = lab.server.process.log();
    let lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let changes: Vec<_> = lines
        .filter(|line| line["caller"] == "anonymous" && line["owner"] == "Test/logs/owner")
        .map(|line| line["message"].clone())
        .collect();
    let expected = [
        "created the namespace",
        "created the Service",
        "updated the Service",
        "deleted the Service",
    ];
    assert_eq!(json!(changes), json!(expected));
}

#[tokio::test]
async fn sigterm_drains_the_server() {
    let mut lab = Lab::new("sigterm").await;
    assert_says(&lab.server.probe("/readyz").await, &["200 OK"]);
    let proxy = testbed::Proxy::start(lab.server.port).await;
    let mut silent = lab.cli(&format!("watch lb --server http://127.0.0.1:{}", proxy.port));
    let files = testbed::Scratch::default();
    let mut silent = testbed::Process::start(&mut silent, files.path("log"));
    silent.says("Absent").await;
    proxy.set(testbed::Link::Stalled);

    let (mut watch, mut rpc) = (lab.watch("lb").await, lab.rpc.clone());
    let request =
        infralb::v1::EnsureLoadBalancerRequest { wait: Some(seconds(600)), ..lab.request("lb") };
    let waiting = tokio::spawn(async move { rpc.ensure_load_balancer(request).await });
    watch.finding("NO_PROVIDER_RESPONSE", "").await;
    assert!(lab.server.process.terminate().await.success());
    let answer = waiting.await.unwrap().unwrap().into_inner().load_balancer.unwrap();
    assert_eq!(reasons(&answer.findings), ["NO_PROVIDER_RESPONSE"]);
    assert_error(
        Err::<(), _>(watch.end().await),
        Code::Unavailable,
        "WATCH_ENDED",
        &["shutting down"],
    );
}
