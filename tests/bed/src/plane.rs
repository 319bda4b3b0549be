//! One etcd and one API server, and a controller manager where it is wanted.

use std::process::Command;

use k8s_openapi::ByteString;
use serde_json::{Value, json};

use crate::{Authority, Kube, Process, Scratch, eventually, free_port, tool};

const AUDIT_POLICY: &str = r#"{"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["ResponseStarted", "ResponseComplete"],
    "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}]}"#;

/// What a control plane has beside the usual.
#[derive(Clone, Default)]
pub struct Setup {
    /// Runs the controllers for namespaces, garbage, EndpointSlices and quotas.
    pub controllers: bool,
    /// Records the requests of ServiceAccounts, for [`ControlPlane::requests`].
    pub audit: bool,
    /// Further flags for the API server.
    pub flags: Vec<String>,
    /// Further names in the API server's certificate.
    pub names: Vec<String>,
}

/// A Kubernetes cluster without nodes, on loopback.
pub struct ControlPlane {
    /// The API server's port.
    pub port: u16,
    /// What signs its certificate and its clients'.
    pub authority: Authority,
    token: String,
    flags: Vec<String>,
    controllers: Option<Process>,
    server: Option<Process>,
    _etcd: Process,
    scratch: Scratch,
}

impl ControlPlane {
    /// Returns once it is ready.
    pub async fn start(setup: Setup) -> Self {
        let (scratch, authority, port) = (Scratch::default(), Authority::default(), free_port());
        let [clients, peers] = [(); 2].map(|()| format!("http://127.0.0.1:{}", free_port()));
        let etcd = Process::start(
            Command::new(tool("etcd")).env("ETCD_UNSUPPORTED_ARCH", "arm64").args([
                format!("--data-dir={}", scratch.path("etcd")),
                format!("--listen-client-urls={clients}"),
                format!("--advertise-client-urls={clients}"),
                format!("--listen-peer-urls={peers}"),
            ]),
            scratch.path("etcd.log"),
        );
        let serving = authority.issue_with_names("kube-apiserver", "test bed", setup.names);
        let token: String = std::iter::repeat_with(fastrand::alphanumeric).take(32).collect();
        let key = scratch.write("server.key", serving.key);
        let mut flags = vec![
            format!("--etcd-servers={clients}"),
            format!("--secure-port={port}"),
            format!("--tls-cert-file={}", scratch.write("server.crt", serving.cert)),
            format!("--tls-private-key-file={key}"),
            format!("--client-ca-file={}", scratch.write("ca.crt", authority.pem())),
            format!(
                "--token-auth-file={}",
                scratch.write("tokens.csv", format!("{token},admin,admin,system:masters\n"))
            ),
            format!("--service-account-key-file={}", scratch.path("server.crt")),
            format!("--service-account-signing-key-file={key}"),
        ];
        flags.extend(
            [
                "--service-account-issuer=https://kubernetes.default.svc",
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
                "--authorization-mode=RBAC",
                "--service-cluster-ip-range=10.96.0.0/16,fd00:10:96::/112",
            ]
            .map(String::from),
        );
        if setup.audit {
            flags
                .push(format!("--audit-policy-file={}", scratch.write("audit.json", AUDIT_POLICY)));
            flags.push(format!("--audit-log-path={}", scratch.path("audit.log")));
            flags.push("--audit-log-maxsize=10000".into());
        }
        flags.extend(setup.flags);
        let mut plane = Self {
            port,
            authority,
            token,
            flags,
            controllers: None,
            server: None,
            _etcd: etcd,
            scratch,
        };
        plane.scratch.write("kubeconfig", plane.admin_config());
        plane.resume().await;
        if setup.controllers {
            let mut manager = Command::new(tool("kube-controller-manager"));
            manager.args(["--kubeconfig", &plane.kubeconfig(), "--root-ca-file", &plane.scratch.path("ca.crt")]).args([
                "--controllers=namespace,garbagecollector,endpoint,endpointslice,endpointslicemirroring,resourcequota,serviceaccount,serviceaccount-token,root-ca-cert-publisher",
                &format!("--service-account-private-key-file={}", plane.scratch.path("server.key")),
                "--leader-elect=false",
                "--secure-port=0",
                "--kube-api-qps=500",
                "--kube-api-burst=500",
            ]);
            plane.controllers =
                Some(Process::start(&mut manager, plane.scratch.path("controllers.log")));
        }
        plane
    }

    /// Kills the API server. etcd keeps running.
    pub fn crash(&mut self) {
        self.server = None;
    }

    /// Starts the API server, and waits until it is ready.
    pub async fn resume(&mut self) {
        let mut server = Process::start(
            Command::new(tool("kube-apiserver")).args(&self.flags),
            self.scratch.path("server.log"),
        );
        let kube = self.kube();
        eventually(async || {
            assert!(server.ended().is_none(), "kube-apiserver ended");
            kube.text("/readyz").await?;
            kube.text("/api/v1/namespaces/default").await
        })
        .await;
        self.server = Some(server);
    }

    /// An administrator's client. Make one for each async runtime.
    pub fn kube(&self) -> Kube {
        Kube::new(&self.admin_config())
    }

    /// The path of an administrator's kubeconfig.
    pub fn kubeconfig(&self) -> String {
        self.scratch.path("kubeconfig")
    }

    /// The text of an administrator's kubeconfig.
    pub fn admin_config(&self) -> String {
        self.admin_config_via(self.port)
    }

    /// The same, through a proxy on `port`.
    pub fn admin_config_via(&self, port: u16) -> String {
        self.config(port, &json!({"token": self.token}), "default")
    }

    /// The text of a ServiceAccount's kubeconfig, whose default namespace is the account's.
    pub async fn account_config(&self, namespace: &str, name: &str) -> String {
        self.config(
            self.port,
            &json!({"token": self.kube().token(namespace, name, &[]).await}),
            namespace,
        )
    }

    /// The text of a kubeconfig for `user`, on `port`.
    pub fn config(&self, port: u16, user: &Value, namespace: &str) -> String {
        let cluster = json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority-data": ByteString(self.authority.pem().into())});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "bed",
            "contexts": [{"name": "bed", "context": {"cluster": "bed", "user": "bed", "namespace": namespace}}],
            "clusters": [{"name": "bed", "cluster": cluster}],
            "users": [{"name": "bed", "user": user}],
        });
        serde_saphyr::to_string(&config).expect("plain data")
    }

    /// Each request that has come from a ServiceAccount of `namespace`, as `VERB RESOURCE`.
    pub fn requests(&self, namespace: &str) -> Vec<String> {
        let log = std::fs::read_to_string(self.scratch.path("audit.log")).unwrap_or_default();
        let user = format!(r#""username":"system:serviceaccount:{namespace}:"#);
        let entries = log
            .lines()
            .filter(|line| line.contains(&user))
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let describe = |entry: Value| {
            let parts = ["resource", "subresource"]
                .iter()
                .filter_map(|part| entry["objectRef"][part].as_str());
            format!(
                "{} {}",
                entry["verb"].as_str().unwrap_or_default(),
                parts.collect::<Vec<_>>().join("/")
            )
        };
        entries.map(describe).collect()
    }
}
