//! Cluster API's core, its kubeadm providers and CAPK, with their webhooks on loopback.

use std::{fs, process::Command};

use k8s_openapi::ByteString;
use serde_json::{Value, json};

use super::{file, manifest, program};
use crate::{ControlPlane, Process, Scratch, crds, fixtures::text, free_port, path, until};

/// Each is a program, and with `.yaml` its manifest.
const PROVIDERS: [&str; 4] =
    ["capi", "capi-kubeadm-bootstrap", "capi-kubeadm-control-plane", "capk"];

/// The running controllers of one management cluster. They are killed when dropped.
pub struct ClusterApi {
    /// The programs, for their logs.
    pub processes: Vec<Process>,
    scratch: Scratch,
}

impl ClusterApi {
    /// Installs the CRDs and webhooks, and returns once the controllers run.
    pub async fn start(plane: &ControlPlane) -> Self {
        Self::with_capk_flags(plane, &[]).await
    }

    /// The same, with further `flags` for CAPK.
    pub async fn with_capk_flags(plane: &ControlPlane, flags: &[&str]) -> Self {
        let scratch = Scratch::default();
        plane.authority.serve_from(&scratch);
        let mut processes = Vec::new();
        let mut commands = Vec::new();
        for name in PROVIDERS {
            let mut command = program(name);
            let webhook_port = free_port();
            command.args([
                &format!("--kubeconfig={}", plane.kubeconfig()),
                &format!("--webhook-port={webhook_port}"),
                &format!("--webhook-cert-dir={}", scratch.path("")),
                &format!("--health-addr=127.0.0.1:{}", free_port()),
                "--diagnostics-address=0",
                "--feature-gates=ClusterTopology=true",
            ]);
            if name == "capk" {
                command.args(flags);
            }
            install(plane, name, webhook_port).await;
            commands.push((name, command));
        }
        for (name, mut command) in commands {
            let mut process = Process::start(&mut command, scratch.path(&format!("{name}.log")));
            process.says("Serving webhook server").await;
            process.says("Starting workers").await;
            processes.push(process);
        }
        Self { processes, scratch }
    }

    /// `clusterctl`, with none of the user's settings.
    pub fn clusterctl(&self) -> Command {
        let mut command = program("clusterctl");
        command.env("HOME", self.scratch.path("")).env("CLUSTERCTL_DISABLE_VERSIONCHECK", "true");
        command
    }

    /// Writes local repositories for the core provider and CAPK, and returns their entries for
    /// clusterctl's `providers`. Their controllers run already, so each installs only a namespace.
    pub fn repositories(&self) -> Vec<Value> {
        let metadata = json!({
            "apiVersion": "clusterctl.cluster.x-k8s.io/v1alpha3",
            "kind": "Metadata",
            "releaseSeries": [{"major": 1, "minor": 0, "contract": "v1beta2"}],
        });
        let repository = |name: &str, kind: &str, label: &str| {
            let folder = format!("{label}/v1.0.0");
            fs::create_dir_all(self.scratch.path(&folder)).expect("a writable folder");
            self.scratch.write(&format!("{folder}/metadata.yaml"), metadata.to_string());
            let namespace =
                json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": label}});
            let url =
                self.scratch.write(&format!("{folder}/components.yaml"), namespace.to_string());
            json!({"name": name, "type": kind, "url": url})
        };
        let entries = vec![
            repository("cluster-api", "CoreProvider", "cluster-api"),
            repository("kubevirt", "InfrastructureProvider", "infrastructure-kubevirt"),
        ];
        let template = self.scratch.path("infrastructure-kubevirt/v1.0.0/cluster-template-lb.yaml");
        fs::copy(file("cluster-template-lb.yaml"), template).expect("a readable template");
        entries
    }
}

/// Installs a provider's CRDs and webhook configurations. Its Deployment and roles are left out.
async fn install(plane: &ControlPlane, name: &str, webhook_port: u16) {
    let kube = plane.kube();
    let to_loopback = |config: &mut Value| {
        let url = format!("https://127.0.0.1:{webhook_port}{}", text(config, "/service/path"));
        *config = json!({"url": url, "caBundle": ByteString(plane.authority.pem().into())});
    };
    let mut definitions = Vec::new();
    for mut object in manifest(&format!("{name}.yaml")) {
        if object["kind"] == "CustomResourceDefinition" {
            if let Some(config) = object.pointer_mut("/spec/conversion/webhook/clientConfig") {
                to_loopback(config);
            }
            definitions.push(object);
        } else if let Some(Value::Array(webhooks)) = object.get_mut("webhooks") {
            for webhook in webhooks {
                to_loopback(&mut webhook["clientConfig"]);
            }
            kube.create(object).await;
        }
    }
    crds::install(&kube, &definitions).await;
    for crd in &definitions {
        // Core finds a provider's contract by the labels, and a move takes only the kinds that
        // `clusterctl init` has marked.
        let mut labels = crd["metadata"]["labels"].clone();
        labels["clusterctl.cluster.x-k8s.io"] = "".into();
        let at = path("customresourcedefinitions", "", text(crd, "/metadata/name"));
        kube.patch(&at, json!({"metadata": {"labels": labels}})).await;

        let version = text(crd, "/spec/versions/0/name");
        let discovery = format!("/apis/{}/{version}", text(crd, "/spec/group"));
        let plural = crd["spec"]["names"]["plural"].to_string();
        until(&format!("{discovery} lists {plural}"), async || {
            kube.text(&discovery).await.is_ok_and(|resources| resources.contains(&plural))
        })
        .await;
    }
}
