//! The CLI's output, as transcripts in `snapshots/`.

mod check;
mod kubectl;
mod status;
mod tenants;

use std::{fmt::Write, process::Command};

use insta::assert_snapshot;
use regex_lite::Regex;
use serde_json::{Value, json};
use testbed::{
    Process, Scratch,
    fixtures::{condition, kubevirt_cluster, rule},
    free_port, path, until,
};

use crate::support::{capk, lab::*};

/// The CLI with only the test's kubeconfig and namespace.
fn local(lab: &Lab, line: &str) -> Command {
    let mut command = lab.cli(line);
    command.env_remove("INFRALB_SERVER");
    command
}

async fn transcript(lab: &Lab, lines: &[&str]) -> String {
    record(lines, |line| lab.cli(line)).await
}

async fn local_transcript(lab: &Lab, lines: &[&str]) -> String {
    record(lines, |line| local(lab, line)).await
}

/// Runs each line, and masks what depends on chance or on time.
async fn record(lines: &[&str], command: impl Fn(&str) -> Command) -> String {
    let mut text = String::new();
    for line in lines {
        let (code, output, error) = run(command(line)).await;
        writeln!(text, "$ infralb {line}\n{error}{output}[exit {code}]\n").unwrap();
    }
    for (pattern, mask) in [
        (r"127\.0\.0\.1:\d+", "127.0.0.1:[port]"),
        (
            r"10\.96\.\d+\.\d+|\b\d+\.0\.0\.0\.\d+|\b3[0-2]\d{3}\b|\b[0-9a-f]{10}(\.[0-9a-f]{10})?\b",
            "[random]",
        ),
        (r"(?m)   \d+[sm]( +|$)", "   [age]   "),
        (r"(?m) +$", ""),
        (r"waiting: .* done, not yet .*\n", ""),
    ] {
        text = Regex::new(pattern).unwrap().replace_all(&text, mask).into_owned();
    }
    text
}

/// A running cluster as CAPK leaves it. Returns its KubevirtCluster's path.
async fn capk_cluster(lab: &Lab, name: &str, ip: &str) -> String {
    if lab.infra.get(&path("namespaces", "", lab.ns)).await.is_null() {
        lab.infra.namespace(lab.ns).await;
    }
    lab.infra.create(capk::service(lab.ns, name)).await;
    lab.infra.assign(&lab.service(&format!("{name}-lb")), json!([{"ip": ip}])).await;
    lab.management.owned(capk::object(lab.ns, name, ip), "KubeadmControlPlane").await
}

/// Starts a control plane VM, and waits until the cluster's Service has it.
async fn start_vm(lab: &Lab, cluster: &str) {
    let mut labels = capk::service(lab.ns, cluster)["spec"]["selector"].take();
    labels["capk.cluster.x-k8s.io/kubevirt-machine-namespace"] = lab.ns.into();
    lab.infra.vm_pod(lab.ns, &format!("{cluster}-vm"), labels, "10.244.0.9", true).await;
    has_backend(lab, &format!("{cluster}-lb")).await;
}

async fn has_backend(lab: &Lab, service: &str) {
    let slices = path("endpointslices", lab.ns, "");
    let slices = format!("{slices}?labelSelector=kubernetes.io/service-name%3D{service}");
    lab.infra.until(&slices, |list| list.to_string().contains(r#""ready":true"#)).await;
}

fn new_condition(kind: &str, status: &str) -> Value {
    json!({"type": kind, "status": status, "reason": "Seen", "message": "Seen.", "lastTransitionTime": "2026-01-01T00:00:00Z"})
}

/// Sets a Cluster's conditions, each given by its type and its status.
async fn set_conditions(lab: &Lab, cluster: &str, conditions: &[(&str, &str)]) {
    let conditions: Vec<_> =
        conditions.iter().map(|(kind, status)| new_condition(kind, status)).collect();
    let status = format!("{}/status", path("clusters", lab.ns, cluster));
    lab.management.patch(&status, json!({"status": {"conditions": conditions}})).await;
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
            "ensure api --port 6443 --app-protocol 443=https",
            "delete api",
            "prune --owner kubevirtcluster/prod --keep api",
            "prune --owner kubevirtcluster/prod",
            "delete web --dry-run",
            "delete web --wait",
            "get web",
        ],
    )
    .await;
    assert_snapshot!(text);
}

#[tokio::test]
async fn explain_marks_each_broken_link() {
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
    start_vm(&lab, "prod").await;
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
async fn explain_names_what_stops_the_probe() {
    let lab = Lab::new("suspects").await;
    let _controller = lab.start("controller").await;
    let owner = lab.management.cluster(lab.ns, "prod", "KubeadmControlPlane").await;
    let mut text = local_transcript(&lab, &["explain cluster/prod --local"]).await;
    let reference = json!({"apiGroup": "infrastructure.cluster.x-k8s.io", "kind": "KubevirtCluster", "name": "prod-x7k2p"});
    lab.management
        .patch(&path("clusters", lab.ns, "prod"), json!({"spec": {"infrastructureRef": reference}}))
        .await;
    let mut object = kubevirt_cluster(lab.ns, "prod-x7k2p");
    object["metadata"]["ownerReferences"] = json!([owner]);
    object["spec"]["controlPlaneServiceTemplate"]["spec"]["type"] = "ClusterIP".into();
    lab.management.create(object).await;
    lab.cause(&path("kubevirtclusters", lab.ns, "prod-x7k2p"), "Available").await;
    start_vm(&lab, "prod").await;
    text += &local_transcript(
        &lab,
        &["explain cluster/prod --local", "explain cluster/absent --local", "explain prod --local"],
    )
    .await;

    let fenced = lab.ready_cluster("fenced", "192.0.2.52").await;
    lab.management.annotate(&fenced, json!({"infralb.io/source-ranges": "203.0.113.0/24"})).await;
    lab.infra
        .until(&lab.service("fenced-lb"), |service| service.to_string().contains("203.0.113.0"))
        .await;
    start_vm(&lab, "fenced").await;
    for status in ["False", "True"] {
        set_conditions(&lab, "fenced", &[("RemoteConnectionProbe", status)]).await;
        text += &local_transcript(&lab, &["explain kubevirtcluster/fenced --local"]).await;
    }
    assert_snapshot!(text);
}

#[tokio::test]
async fn explain_blames_revoked_credentials() {
    let lab = Lab::new("revoked-cli").await;
    lab.use_account(lab.ns, &[rule("*", "services events pods endpointslices")]).await;
    assert_eq!(run(lab.cli("ensure web --port 80 --type ClusterIP --secret infra")).await.0, 0);
    let explain = async || run(lab.cli("explain web --secret infra")).await;
    assert_says(
        &explain().await.1,
        &["✓ credentials  Secret infra, as system:serviceaccount:revoked-cli:limited"],
    );

    // The server's watches stay open, and the API server remembers a token for some seconds.
    lab.infra.delete(&path("serviceaccounts", lab.ns, "limited")).await;
    until("the credentials are blamed", async || explain().await.1.contains("✗ credentials")).await;
    assert_snapshot!(transcript(&lab, &["explain web --secret infra"]).await);
}

#[tokio::test]
async fn each_call_works_without_a_server() {
    let mut lab = Lab::new("serverless").await;
    lab.server.process.kill();
    let call = async |line: &str| {
        let (code, output, error) = run(lab.cli(&format!("{line} --secret infra --local"))).await;
        assert_eq!(code, 0, "{line}: {error}");
        output
    };
    call("ensure web --port https=443,80 --app-protocol https=https,80=http --allocate-node-ports=false --ip-family-policy PreferDualStack --client-ip-affinity --client-ip-affinity-seconds 60").await;
    let spec = lab.infra.get(&lab.service("web")).await["spec"].take();
    for (pointer, expected) in [
        ("/ports/0/appProtocol", json!("https")),
        ("/ports/1/appProtocol", json!("http")),
        ("/allocateLoadBalancerNodePorts", json!(false)),
        ("/ipFamilyPolicy", json!("PreferDualStack")),
        ("/sessionAffinityConfig/clientIP/timeoutSeconds", json!(60)),
    ] {
        assert_eq!(spec.pointer(pointer), Some(&expected), "{pointer}");
    }
    let service = lab.service("web");
    let assigned = lab.infra.assign(&service, json!([{"ip": "192.0.2.53"}]));
    assert_says(&tokio::join!(call("get web --wait"), assigned).0, &["192.0.2.53:443"]);
    assert_says(&call("list").await, &["serverless/web"]);
    assert_says(&call("delete web --wait").await, &["deleted"]);
    let (code, _, error) = run(lab.cli("status")).await;
    assert!(code == 5 && error.contains("With --local"), "{error}");
}

#[tokio::test]
async fn watch_shows_each_cause_as_it_comes() {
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
async fn help_needs_no_server() {
    let infralb = async |line: &str| {
        let mut command = Command::new(INFRALB);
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
