//! `infralb check`, and the migration guide that is built on it.

use insta::assert_snapshot;
use serde_json::{Value, json};
use testbed::{
    Scratch,
    fixtures::{kubevirt_cluster, rule},
    path, tool, until,
};

use super::*;

async fn kubectl(kubeconfig: &str, line: &str) -> (i32, String, String) {
    let mut command = std::process::Command::new(tool("kubectl"));
    command.args(["--kubeconfig", kubeconfig]).args(shell_words::split(line).unwrap());
    run(command).await
}

/// The Services and the KubevirtClusters, with their versions.
async fn everything(lab: &Lab) -> [Vec<Value>; 2] {
    [
        lab.infra.list(&lab.service("")).await,
        lab.management.list(&path("kubevirtclusters", lab.ns, "")).await,
    ]
}

#[tokio::test]
async fn the_printed_rbac_completes_capks_role() {
    let (lab, files) = (Lab::new("capk-role").await, Scratch::default());
    let role = [
        json!({"apiGroups": [""], "resources": ["secrets", "services"], "verbs": ["*"]}),
        json!({"apiGroups": ["kubevirt.io"], "resources": ["virtualmachines", "virtualmachineinstances"], "verbs": ["*"]}),
        json!({"apiGroups": ["cdi.kubevirt.io"], "resources": ["datavolumes"], "verbs": ["get", "list", "watch"]}),
    ];
    lab.use_account(lab.ns, &role).await;
    capk_cluster(&lab, "prod", "192.0.2.60").await;
    start_vm(&lab, "prod").await;
    let lines = ["check", "status", "explain kubevirtcluster/prod --local", "check --rbac"];
    let mut text = local_transcript(&lab, &lines).await;

    for (flag, credentials) in [("--rbac", "sufficient"), ("--rbac=all", "complete")] {
        let (_, rbac, _) = run(local(&lab, &format!("check {flag}"))).await;
        let line = rbac.lines().next().unwrap().split_once("kubectl ").unwrap().1;
        let (code, _, error) =
            kubectl(&INFRA.kubeconfig(), &line.replace("FILE", &files.write("rbac", &rbac))).await;
        assert_eq!(code, 0, "{error}");
        until(credentials, async || run(local(&lab, "check")).await.1.contains(credentials)).await;
    }
    text += &local_transcript(&lab, &["check", "check --rbac", "status"]).await;
    assert_snapshot!(text);
}

#[tokio::test]
async fn a_missing_verb_fails_the_check() {
    let lab = Lab::new("no-delete").await;
    lab.use_account(lab.ns, &[rule("get list watch create patch", "services")]).await;
    capk_cluster(&lab, "prod", "192.0.2.61").await;
    let mut stranger = kubevirt_cluster(lab.ns, "stranger");
    stranger["spec"]["controlPlaneServiceTemplate"]["metadata"] = json!({"namespace": "default"});
    lab.management.owned(stranger, "KubeadmControlPlane").await;
    let (_, rbac, _) = run(lab.cli("check --rbac")).await;
    assert_says(&rbac, &["# Left out: Secret no-delete/infra", "namespace: no-delete"]);
    assert!(!rbac.contains("namespace: default"), "{rbac}");

    let (code, output, _) = run(lab.cli("check -o json")).await;
    let row = &serde_json::from_str::<Value>(&output).unwrap()["rows"][0];
    assert_eq!((code, &row["outcome"]), (4, &json!("Refused")), "{output}");
    assert_eq!(row["cluster"], "prod");
    let first = &row["credentials"][0]["missing"][0];
    assert_eq!((&first["need"], &first["verbs"]), (&json!("required"), &json!(["delete"])));
}

#[tokio::test]
async fn check_predicts_without_writing() {
    let (lab, files) = (Lab::new("foresee").await, Scratch::default());
    let mut controller = lab.start("controller").await;
    lab.ready_cluster("managed", "192.0.2.62").await;
    controller.process.kill();
    capk_cluster(&lab, "plain", "192.0.2.63").await;
    let paused = capk_cluster(&lab, "paused", "192.0.2.64").await;
    let options =
        json!({"cluster.x-k8s.io/paused": "", "infralb.io/source-ranges": "192.0.2.0/24"});
    lab.management.annotate(&paused, options).await;
    let retyped = capk_cluster(&lab, "retyped", "192.0.2.65").await;
    let template = json!({"controlPlaneServiceTemplate": {"spec": {"type": "ClusterIP"}}});
    lab.management.patch(&retyped, json!({"spec": template})).await;
    let typo = capk_cluster(&lab, "typo", "192.0.2.66").await;
    lab.management.annotate(&typo, json!({"infralb.io/prot": "443"})).await;
    lab.management.owned(kubevirt_cluster(lab.ns, "new"), "KubeadmControlPlane").await;
    let mut hosted = kubevirt_cluster(lab.ns, "hosted");
    hosted["metadata"]["annotations"][capk::MANAGED_BY] = "kamaji".into();
    lab.management.owned(hosted, "KamajiControlPlane").await;

    let before = everything(&lab).await;
    let policy = "annotations: {set: {metallb.io/address-pool: gold, example.net/team: '{owner}'}}";
    let with_policy = format!("check --policy {}", files.write("policy.yaml", policy));
    let broken = format!("check --policy {}", files.write("broken.yaml", "annotation: {}"));
    let (code, _, error) = run(local(&lab, &broken)).await;
    assert!(code == 1 && error.contains("broken.yaml") && error.contains("line 1"), "{error}");
    let text = local_transcript(&lab, &["check", &with_policy]).await;
    assert_eq!(everything(&lab).await, before);
    let text = text.replace(&files.path(""), "");
    assert_snapshot!(text);
}

#[tokio::test]
async fn an_unshared_secret_is_refused() {
    let lab = Lab::new("lent").await;
    lab.infra.namespace(lab.ns).await;
    lab.management.namespace("lent-system").await;
    lab.management
        .secret(
            "lent-system",
            "shared",
            &[("kubeconfig", &INFRA.admin_config()), ("namespace", lab.ns)],
        )
        .await;
    let object = capk_cluster(&lab, "lent", "192.0.2.67").await;
    let secret = json!({"name": "shared", "namespace": "lent-system"});
    lab.management.patch(&object, json!({"spec": {"infraClusterSecretRef": secret}})).await;
    for (line, code, words) in [
        ("check", 4, "--shared-secret-namespace lent-system"),
        ("check --shared-secret-namespace lent-system", 0, "TakeOver"),
        ("status", 0, "Starting"),
        ("get kubevirtcluster/lent --local", 0, "192.0.2.67"),
    ] {
        let (exit, output, error) = run(local(&lab, line)).await;
        assert!(exit == code && output.contains(words), "{line}: {exit} {output}{error}");
    }
}

#[tokio::test]
async fn the_migration_guides_checks_work() {
    let lab = Lab::new("guide").await;
    lab.infra.namespace(lab.ns).await;
    let object = capk_cluster(&lab, "prod", "192.0.2.68").await;
    start_vm(&lab, "prod").await;
    let capks = ["Ready", "LoadBalancerAvailable"].map(|kind| new_condition(kind, "True"));
    lab.management
        .patch(&format!("{object}/status"), json!({"status": {"conditions": capks}}))
        .await;
    let guide = |start: &str| {
        let mut lines = include_str!("../../../docs/migration.md").lines();
        let line = lines.find(|line| line.starts_with(start)).expect(start);
        line.split_once(' ').unwrap().1.replace("-n lab", "-n guide")
    };
    let config = MANAGEMENT.kubeconfig();
    let passes = async |timeout: &str| {
        let waited =
            kubectl(&config, &format!("{} --timeout {timeout}", guide("kubectl wait"))).await;
        let (code, output, _) = run(local(&lab, &guide("infralb status -n"))).await;
        (waited.0 == 0, code == 0 && output.contains("(1 with infralb)"), output)
    };
    assert_eq!(run(local(&lab, &guide("infralb check -n"))).await.0, 0);
    assert!(matches!(passes("0").await, (false, false, _)));

    assert_eq!(kubectl(&config, &guide("kubectl annotate kubevirtcluster prod")).await.0, 0);
    let (waited, is_complete, output) = passes("0").await;
    assert!(!waited && !is_complete, "{output}");
    assert_says(&output, &["NOT_TAKEN_OVER", "1 not taken over", "1 needs attention"]);

    let _controller = lab.start("controller").await;
    let (waited, is_complete, output) = passes("90s").await;
    assert!(waited && is_complete, "{output}");
}
