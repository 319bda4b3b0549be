//! The commands of `docs/first-cluster.md`, run as they stand.

use std::{os::unix::fs::symlink, process::Command};

use serde_json::{Value, json};
use testbed::{ControlPlane, Scratch, Setup, StandIn, crds, path, tool};

use super::{Kubelet, SYSTEM};
use crate::lab::*;

#[tokio::test]
async fn the_walk_leads_from_nothing_to_an_endpoint() {
    let with_controllers = Setup { controllers: true, ..Setup::default() };
    let (management, infra) =
        tokio::join!(ControlPlane::start(Setup::default()), ControlPlane::start(with_controllers));
    let kube = management.kube();
    crds::install_usual(&kube).await;
    let _stand_in = StandIn::start(infra.kube());

    let files = Scratch::default();
    files.write("infra-admin.yaml", infra.admin_config());
    for folder in ["deploy", "examples"] {
        symlink(std::path::absolute(folder).unwrap(), files.path(folder)).unwrap();
    }
    for program in [tool("helm"), tool("kubectl"), INFRALB.into()] {
        symlink(&program, files.path(program.file_name().unwrap().to_str().unwrap())).unwrap();
    }
    let page = include_str!("../../../docs/first-cluster.md");
    let mut blocks = page.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let mut next = async || {
        let block = blocks.next().unwrap();
        let mut shell = Command::new("/bin/sh");
        shell.args(["-ec", block]).current_dir(files.path(""));
        shell.envs(["PATH", "HOME"].map(|name| (name, files.path(""))));
        shell.env("KUBECONFIG", management.kubeconfig());
        let (code, output, error) = run(shell).await;
        assert_eq!(code, 0, "{block}{output}{error}");
        output
    };

    next().await;
    let mut kubelet = Kubelet::new(&management, SYSTEM);
    kubelet.run_job("infralb-init-tls").await;
    let servers = [kubelet.run("server", &[]).await];
    let _controller = kubelet.run("controller", &servers).await;
    next().await;
    next().await;

    // Cluster API's part.
    let uid = kube.get(&path("clusters", "lab", "kubeadm")).await["metadata"]["uid"].take();
    let owner = json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "name": "kubeadm", "uid": uid});
    let owned = json!({"metadata": {"ownerReferences": [owner]}});
    kube.patch(&path("kubevirtclusters", "lab", "kubeadm"), owned).await;
    assert_says(&next().await, &[r#"{"host":"198.18.0.1","port":6443}"#, "198.18.0.1:6443"]);

    next().await;
    assert_eq!(infra.kube().list(&path("services", "vms", "")).await, [Value::Null; 0]);
    assert_eq!(blocks.next(), None);
}
