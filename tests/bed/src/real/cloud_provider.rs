//! cloud-provider-kubevirt, tuned to be as quick as its settings allow.

use serde_json::json;

use super::program;
use crate::{ControlPlane, Process, Scratch};

/// The running program. It is killed when dropped.
pub struct CloudProvider {
    /// The program, for its log.
    pub process: Process,
    _scratch: Scratch,
}

impl CloudProvider {
    /// Serves `tenant`, which is the Cluster `prod`, from the namespace `namespace` of `infra`.
    pub async fn start(tenant: &ControlPlane, infra: &ControlPlane, namespace: &str) -> Self {
        let scratch = Scratch::default();
        let config = json!({"kubeconfig": infra.kubeconfig(), "namespace": namespace, "loadBalancer": {"enabled": true, "creationPollInterval": 1}});
        let mut command = program("cloud-provider-kubevirt");
        command.args([
            &format!("--cloud-config={}", scratch.write("config.yaml", config.to_string())),
            &format!("--kubeconfig={}", tenant.kubeconfig()),
            "--cloud-provider=kubevirt",
            "--cluster-name=prod",
            "--leader-elect=false",
            "--secure-port=0",
            "--authentication-skip-lookup",
            "--concurrent-service-syncs=20",
            "--kube-api-qps=1000",
            "--kube-api-burst=1000",
        ]);
        let mut process = Process::start(&mut command, scratch.path("cloud-provider.log"));
        process.says("Caches are synced").await;
        Self { process, _scratch: scratch }
    }
}
