//! The commands of the README and of the manual, run as they stand.

use k8s_openapi::ByteString;
use regex_lite::Regex;
use serde_json::json;
use testbed::{
    ControlPlane, Kube, Setup, StandIn, crds, documents, eventually,
    fixtures::{condition, kubevirt_cluster, text},
    path,
};

use super::{
    Kubelet, SYSTEM,
    home::{Home, blocks},
};
use crate::support::lab::*;

/// `readme` has those that start with `grpcurl`, and the demo.
#[tokio::test]
async fn the_readmes_commands_work() {
    let plane = ControlPlane::start(Setup { controllers: true, ..Setup::default() }).await;
    let (kube, home) = (plane.kube(), Home::new(&plane));
    crds::install_usual(&kube).await;
    crds::install(&kube, &[crds::vmi()]).await;
    let _stand_in = StandIn::start(kube.clone());
    let object = json!({"kind": "KubevirtCluster", "metadata": {"name": "prod", "namespace": "default"}, "spec": {}});
    let object = kube.owned(object, "KubeadmControlPlane").await;

    let readme = include_str!("../../../README.md");
    home.shell(blocks(readme, "sh")[0]).await;
    let mut kubelet = Kubelet::new(&plane, SYSTEM);
    kubelet.run_job("infralb-init-tls").await;
    let servers = [kubelet.run("server", &[]).await];
    let _controller = kubelet.run("controller", &servers).await;
    let selector =
        kube.appears(&path("services", "default", "prod-lb")).await["spec"]["selector"].take();
    kube.node("host", &[]).await;
    kube.vm_pod("default", "vm", selector, "10.244.0.9", true).await;
    kube.until(&object, |object| condition(object, "EndpointServing")["status"] == "True").await;

    // A span of two words only names a command.
    let quoted = Regex::new(r"(?m)(?:`|^\$ )((?:infralb|kubectl) \S+ [^`\n]+)").unwrap();
    let pages = [readme, include_str!("../../../docs/troubleshooting.md")].concat();
    let lines: Vec<_> = quoted
        .captures_iter(&pages)
        .map(|found| found[1].replace("NAME", "prod"))
        .filter(|line| !line.contains('`'))
        .collect();
    assert!(lines.len() >= 6, "{lines:?}");
    for line in lines {
        home.shell(&line).await;
    }
}

/// `real::install` follows the rest of that walk, which needs clusterctl.
#[tokio::test]
async fn the_infra_account_serves_a_cluster() {
    let (lab, home) = (Lab::new("walk").await, Home::new(&MANAGEMENT));
    let awkward = "it's $(false).yaml";
    home.files.write(awkward, INFRA.admin_config());
    let walk = blocks(include_str!("../../../docs/first-cluster.md"), "sh");
    let line = walk.iter().find(|block| block.starts_with("infralb infra-account")).unwrap();
    let line = line
        .replace(" lab ", " walk --secret made --infra-namespace walk-vms ")
        .replace("infra-admin.yaml", &shell_words::quote(awkward));
    let said = home.shell(&line).await;

    let secret = lab.management.get(&path("secrets", lab.ns, "made")).await;
    let config: ByteString = serde_json::from_value(secret["data"]["kubeconfig"].clone()).unwrap();
    let config = String::from_utf8(config.0).unwrap();
    assert!(!said.contains(text(&documents(&config)[0], "/users/0/user/token")), "{said}");
    for resource in ["services", "virtualmachines.kubevirt.io"] {
        lab.infra.granted(("walk-vms", "infralb-infra"), "walk-vms", "create", resource).await;
    }
    let account = Kube::new(&config);
    eventually(async || account.text(&path("services", "walk-vms", "")).await).await;
    let refusal = account.text(&path("services", "default", "")).await.unwrap_err();
    assert_says(&refusal, &["forbidden", "walk-vms:infralb-infra"]);

    let _controller = lab.start("controller").await;
    let mut object = kubevirt_cluster(lab.ns, "prod");
    object["spec"]["infraClusterSecretRef"]["name"] = "made".into();
    let object = lab.management.owned(object, KUBEADM).await;
    lab.infra.assign(&path("services", "walk-vms", "prod-lb"), json!([{"ip": "192.0.2.93"}])).await;
    lab.cause(&object, "Available").await;

    assert_says(&home.shell(&line).await, &["Kept the Secret walk/made"]);
    assert_eq!(lab.management.get(&path("secrets", lab.ns, "made")).await, secret);
}

#[tokio::test]
async fn the_infra_account_needs_an_infra_cluster() {
    let (code, _, error) = Home::new(&MANAGEMENT).try_shell("infralb infra-account -n lab").await;
    assert_eq!(code, 2);
    assert_says(&error, &["--infra-kubeconfig", "--infra-context"]);
}
