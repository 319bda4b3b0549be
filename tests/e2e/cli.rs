//! The CLI's output, as transcripts in `snapshots/`.

use std::fmt::Write;

use insta::assert_snapshot;
use regex_lite::Regex;
use serde_json::json;
use testbed::{Process, Scratch, fixtures::kubevirt_cluster, free_port, path};

use crate::lab::*;

/// Runs each line, and masks what the API server chooses at random.
async fn transcript(lab: &Lab, lines: &[&str]) -> String {
    let mut text = String::new();
    for line in lines {
        let (code, output, error) = run(lab.cli(line)).await;
        writeln!(text, "$ infralb {line}\n{error}{output}[exit {code}]\n").unwrap();
    }
    let random = Regex::new(
        r"10\.96\.\d+\.\d+|\b\d+\.0\.0\.0\.\d+|\b3[0-2]\d{3}\b|\b[0-9a-f]{10}\.[0-9a-f]{10}\b",
    )
    .unwrap();
    random.replace_all(&text, "[random]").into_owned()
}

#[tokio::test]
async fn a_load_balancers_life() {
    let lab = Lab::new("cli").await;
    let mut text = transcript(
        &lab,
        &[
            "list",
            "ensure web --port 443:8443 -l app=web --dry-run",
            "ensure web --port 443:8443 -l app=web",
            "ensure web --port 443:8443,dns=53/udp -l app=web --wait=2s",
        ],
    )
    .await;
    lab.management.assign(&lab.service("web"), json!([{"ip": "192.0.2.50"}])).await;
    text += &transcript(
        &lab,
        &[
            "get web --wait -o json",
            "ensure api --port 6443 --owner kubevirtcluster/prod",
            "list",
            "list --owner web -o YAML",
            "ensure api --port 6443",
            "ensure API --port 80 --type clusterip --source-ranges 10.0.0.1",
            "ensure api --port http",
            "delete api",
            "delete web --dry-run",
            "delete web --wait",
            "get web",
        ],
    )
    .await;
    assert_snapshot!(text);
}

#[tokio::test]
async fn explain_marks_each_link_that_breaks() {
    let lab = Lab::new("explain").await;
    let _controller = lab.start("controller").await;
    let mut text = transcript(
        &lab,
        &[
            "explain prod-lb --secret absent",
            "explain prod-lb --infra-namespace default",
            "explain prod-lb --secret infra",
            "explain virtinkcluster/absent",
        ],
    )
    .await;
    let explain = ["explain kubevirtcluster/prod"];
    let object =
        lab.management.owned(kubevirt_cluster(lab.ns, "prod"), "KubeadmControlPlane").await;
    let service = lab.service("prod-lb");
    lab.infra.report(&service, "Warning", "AllocationFailed", "no available IPs").await;
    lab.cause(&object, "AddressPoolExhausted").await;
    text += &transcript(&lab, &explain).await;

    lab.infra.assign(&service, json!([{"ip": "192.0.2.51"}])).await;
    let selector = lab.infra.get(&service).await["spec"]["selector"].take();
    lab.infra.vm_pod(lab.ns, "vm", selector, "10.244.0.9", true).await;
    let slices = path("endpointslices", lab.ns, "");
    lab.infra.until(&slices, |list| list.to_string().contains("10.244.0.9")).await;
    lab.cause(&object, "Available").await;
    text += &transcript(&lab, &explain).await;

    lab.management.annotate(&object, json!({"infralb.io/port": "443"})).await;
    lab.cause(&object, "WouldDisrupt").await;
    text += &transcript(
        &lab,
        &[explain[0], "explain kubevirtcluster/prod -o json", "delete kubevirtcluster/prod"],
    )
    .await;
    assert_snapshot!(text);
}

#[tokio::test]
async fn watch_and_wait_show_each_cause_as_it_comes() {
    let (lab, files) = (Lab::new("live").await, Scratch::default());
    let mut watch = Process::start(&mut lab.cli("watch web"), files.path("watch"));
    watch.says("Absent").await;
    let mut wait = Process::start(&mut lab.cli("ensure web --port 80 --wait"), files.path("wait"));
    let service = lab.service("web");
    wait.says("NO_PROVIDER_RESPONSE").await;
    watch.says("NO_PROVIDER_RESPONSE").await;
    lab.management.report(&service, "Warning", "Odd", "\u{1b}[31mred\u{1b}[0m\nalert").await;
    wait.says("PROVIDER_ERROR").await;
    watch.says("PROVIDER_ERROR").await;
    lab.management.assign(&service, json!([{"hostname": "lb.example.net"}])).await;
    assert!(wait.end().await.success());
    watch.says("Ready").await;
    assert_snapshot!(format!("{}\n{}", wait.log(), watch.log()));
}

#[tokio::test]
async fn help_completions_and_a_missing_server() {
    let infralb = async |line: &str| {
        let mut command = std::process::Command::new(INFRALB);
        command.args(line.split(' '));
        run(command).await
    };
    assert_snapshot!(infralb("--help").await.1);
    assert_says(&infralb("ensure --help").await.1, &["Examples:", "INFRALB_SERVER"]);
    assert_says(&infralb("completion zsh").await.1, &["#compdef infralb", "--dry-run"]);
    let (code, _, error) =
        infralb(&format!("list -n a --server http://127.0.0.1:{}", free_port())).await;
    assert!(code == 5 && error.contains("Connection refused"), "{error}");
}
