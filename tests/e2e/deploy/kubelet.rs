//! Stands in for the kubelet, the Job controller and cert-manager.

use std::{collections::BTreeMap, process::Command};

use k8s_openapi::ByteString;
use serde_json::{Value, json};
use testbed::{Authority, ControlPlane, Daemon, Scratch, fixtures::text, path};

use crate::support::lab::*;

pub struct Kubelet<'a> {
    plane: &'a ControlPlane,
    namespace: &'static str,
    /// Each running pod's spec, with the folder that is its volume.
    pods: Vec<(Value, Scratch)>,
}

impl<'a> Kubelet<'a> {
    pub fn new(plane: &'a ControlPlane, namespace: &'static str) -> Self {
        Self { plane, namespace, pods: Vec::new() }
    }

    pub async fn issue_certificate(&self) {
        let authority = Authority::default();
        let pair = authority.issue("infralb", "");
        let data = [("ca.crt", &*authority.pem()), ("tls.crt", &pair.cert), ("tls.key", &pair.key)];
        self.plane.kube().secret(self.namespace, "infralb-tls", &data).await;
    }

    /// Runs a pod of the Deployment, with its arguments, its volume and its ServiceAccount.
    pub async fn run(&mut self, component: &str, servers: &[Daemon]) -> Daemon {
        let deployment =
            format!("/apis/apps/v1/namespaces/{}/deployments/infralb-{component}", self.namespace);
        let pod = self.plane.kube().get(&deployment).await["spec"]["template"]["spec"].take();
        let files = Scratch::default();
        let daemon = Daemon::start(self.command(&pod, &files, servers).await).await;
        for probe in ["livenessProbe", "readinessProbe"] {
            let probe = text(&pod, &format!("/containers/0/{probe}/httpGet/path")).to_owned();
            assert_says(&daemon.probe(&probe).await, &["200 OK"]);
        }
        self.pods.push((pod, files));
        daemon
    }

    /// Waits for a Job whose name starts with `name`, runs it, and returns its exit code and output.
    pub async fn run_job(&self, name: &str) -> (i32, String) {
        let kube = self.plane.kube();
        let jobs = format!("/apis/batch/v1/namespaces/{}/jobs", self.namespace);
        let find = |list: &Value| {
            let mut jobs = list["items"].as_array()?.iter();
            let is_new = |job: &Value| job["status"]["startTime"].is_null();
            jobs.find(|job| text(job, "/metadata/name").starts_with(name) && is_new(job)).cloned()
        };
        let job = find(&kube.until(&jobs, |list| find(list).is_some()).await).unwrap();
        let files = Scratch::default();
        let (code, output, error) =
            run(self.command(&job["spec"]["template"]["spec"], &files, &[]).await).await;

        let now = &job["metadata"]["creationTimestamp"];
        let ended = |kinds: [&str; 2]| kinds.map(|kind| json!({"type": kind, "status": "True"}));
        let status = if code == 0 {
            let conditions = ended(["SuccessCriteriaMet", "Complete"]);
            json!({"startTime": now, "completionTime": now, "succeeded": 1, "conditions": conditions})
        } else {
            json!({"startTime": now, "failed": 1, "conditions": ended(["FailureTarget", "Failed"])})
        };
        let path = format!("{jobs}/{}/status", text(&job, "/metadata/name"));
        kube.patch(&path, json!({"status": status})).await;
        (code, output + &error)
    }

    /// Brings the volumes of the running pods up to date.
    pub async fn sync(&self) {
        for (pod, files) in &self.pods {
            self.project(pod, files).await;
        }
    }

    async fn command(&self, pod: &Value, files: &Scratch, servers: &[Daemon]) -> Command {
        // A namespace enforces the restricted level on pods, not on what makes them.
        let metadata = json!({"generateName": "pod-", "namespace": self.namespace});
        self.plane.kube().create(json!({"kind": "Pod", "metadata": metadata, "spec": pod})).await;
        self.project(pod, files).await;

        let urls = servers.iter().map(Daemon::tls_url).collect::<Vec<_>>().join(",");
        let mut command = Command::new(INFRALB);
        for argument in pod["containers"][0]["args"].as_array().unwrap() {
            let argument = argument.as_str().unwrap();
            // Only what is a pod's own changes: its ports, its volume and the Service's name.
            if !argument.contains("listen=") {
                let argument = argument.replace("/etc/infralb", &files.path(""));
                command.arg(argument.replace("https://infralb:50051", &urls));
            }
        }
        for source in pod["containers"][0]["envFrom"].as_array().into_iter().flatten() {
            for (name, value) in self.config_map(&source["configMapRef"]).await {
                command.env(name, value.replace("/etc/infralb", &files.path("")));
            }
        }
        let config = self.plane.account_config(self.namespace, text(pod, "/serviceAccountName"));
        command.env("KUBECONFIG", files.write("kubeconfig", config.await));
        command
    }

    async fn project(&self, pod: &Value, files: &Scratch) {
        let kube = self.plane.kube();
        let write = |name: &str, content: &[u8]| {
            std::fs::rename(files.write("next", content), files.path(name)).unwrap();
        };
        for source in pod["volumes"][0]["projected"]["sources"].as_array().into_iter().flatten() {
            if let Some(token) = source.get("serviceAccountToken") {
                let account = text(pod, "/serviceAccountName");
                let issued = kube.token(self.namespace, account, &[text(token, "/audience")]).await;
                write(text(token, "/path"), issued.as_bytes());
            } else if let Some(secret) = source.get("secret") {
                let stored =
                    kube.get(&path("secrets", self.namespace, text(secret, "/name"))).await;
                for item in secret["items"].as_array().unwrap() {
                    let value = stored["data"][text(item, "/key")].clone();
                    let ByteString(content) = serde_json::from_value(value).unwrap();
                    write(text(item, "/path"), &content);
                }
            } else {
                for (key, content) in self.config_map(&source["configMap"]).await {
                    write(&key, content.as_bytes());
                }
            }
        }
    }

    async fn config_map(&self, reference: &Value) -> BTreeMap<String, String> {
        let at = path("configmaps", self.namespace, text(reference, "/name"));
        let mut stored = self.plane.kube().get(&at).await;
        if stored.is_null() && reference["optional"] == true {
            return BTreeMap::new();
        }
        serde_json::from_value(stored["data"].take()).unwrap()
    }
}
