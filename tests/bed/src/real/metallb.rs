//! MetalLB's controller, which assigns addresses. No speaker announces them.

use serde_json::json;

use super::{manifest, program};
use crate::{ControlPlane, Process, Scratch, crds, free_port};

const NAMESPACE: &str = "metallb-system";

/// The running controller. It is killed when dropped.
pub struct MetalLb {
    /// The program, for its log.
    pub process: Process,
    _scratch: Scratch,
}

impl MetalLb {
    /// Installs the CRDs and the namespace `metallb-system`, where the caller makes its
    /// `IPAddressPool`s, and returns once the controller runs.
    pub async fn start(plane: &ControlPlane) -> Self {
        let mut command = program("metallb-controller");
        let kube = plane.kube();
        crds::install(&kube, &manifest("metallb.yaml")).await;
        kube.namespace(NAMESPACE).await;
        kube.account(NAMESPACE, "controller").await;
        // The controller reads its own Pod at start-up.
        kube.create(json!({
            "kind": "Pod",
            "metadata": {"name": "controller", "namespace": NAMESPACE},
            "spec": {
                "serviceAccountName": "controller",
                "containers": [{"name": "controller", "image": "none"}],
            },
        }))
        .await;
        let scratch = Scratch::default();
        command.env("KUBECONFIG", plane.kubeconfig()).args([
            &format!("--namespace={NAMESPACE}"),
            &format!("--port={}", free_port()),
            &format!("--health-probe-port={}", free_port()),
            &format!("--metrics-cert-dir={}", scratch.path("")),
            "--pod-name=controller",
            "--webhook-mode=disabled",
            "--disable-cert-rotation",
        ]);
        let mut process = Process::start(&mut command, scratch.path("metallb.log"));
        process.says("Starting workers").await;
        Self { process, _scratch: scratch }
    }
}
