//! A fresh management and infra cluster. infralb and the baseline have a ServiceAccount each,
//! so that the API servers do the same work for both.

use infralb::v1;
use serde_json::{Value, json};
use testbed::{
    Authority, ControlPlane, Daemon, Kube, Scratch, Setup, crds,
    fixtures::{kubevirt_cluster, rule},
};

/// This build, or another to measure in its place, such as the last release.
fn program() -> String {
    std::env::var("INFRALB_TEST_PROGRAM").unwrap_or_else(|_| env!("CARGO_BIN_EXE_infralb").into())
}

pub struct Cluster {
    pub plane: ControlPlane,
    /// The baseline's client.
    pub bare: Kube,
}

impl Cluster {
    pub async fn start() -> Self {
        let flags = vec!["--service-node-port-range=10000-32767".into()];
        let plane = ControlPlane::start(Setup { audit: true, flags, ..Setup::default() }).await;
        let kube = plane.kube();
        for name in ["infralb", "bare"] {
            kube.namespace(name).await;
            kube.account(name, name).await;
            kube.grant((name, name), "", &[rule("*", "*")]).await;
        }
        Self { bare: Kube::new(&plane.account_config("bare", "bare").await), plane }
    }

    /// A kubeconfig for infralb, with a new token each time.
    pub async fn config(&self) -> String {
        self.plane.account_config("infralb", "infralb").await
    }
}

pub struct Rig {
    pub management: Cluster,
    pub infra: Cluster,
    pub authority: Authority,
    pub token: String,
    infra_config: String,
    files: Scratch,
}

impl Rig {
    /// Its namespace `lab` has the Secret `infra`.
    pub async fn start() -> Self {
        let (management, infra) = tokio::join!(Cluster::start(), Cluster::start());
        crds::install_usual(&management.plane.kube()).await;
        Self::on(management, infra).await
    }

    /// The same, where `management` has its CRDs.
    pub async fn on(management: Cluster, infra: Cluster) -> Self {
        let (files, token) =
            (Scratch::default(), management.bare.token("infralb", "infralb", &["infralb"]).await);
        files.write("kubeconfig", management.config().await);
        files.write("token", &token);
        let infra_config = infra.config().await;
        let rig =
            Self { management, infra, authority: Authority::default(), token, infra_config, files };
        rig.home("lab", None).await;
        rig.infra.bare.namespace("lab").await;
        rig
    }

    /// Makes a namespace with the Secret `infra`, whose default infra namespace has the same name.
    pub async fn home(&self, namespace: &str, config: Option<&str>) {
        let data = [("kubeconfig", config.unwrap_or(&self.infra_config)), ("namespace", namespace)];
        self.management.bare.namespace(namespace).await;
        self.management.bare.secret(namespace, "infra", &data).await;
    }

    /// Makes a KubevirtCluster and its Cluster, and returns the path of the first.
    pub async fn cluster(&self, namespace: &str, name: &str) -> String {
        self.management.bare.owned(kubevirt_cluster(namespace, name), "KubeadmControlPlane").await
    }

    /// `guarded` turns TLS and authentication on.
    pub async fn server(&self, guarded: bool) -> Daemon {
        let guard = format!("{} --auth kubernetes", self.authority.serve_from(&self.files));
        self.run(&format!("serve {}", if guarded { &guard } else { "" })).await
    }

    pub async fn controller(&self, command: &str, servers: &[Daemon], guarded: bool) -> Daemon {
        let urls: Vec<_> =
            servers.iter().map(if guarded { Daemon::tls_url } else { Daemon::url }).collect();
        let (ca, token) = (self.files.path("ca.crt"), self.files.path("token"));
        let guard = format!("--server-ca {ca} --token-file {token} --leader-elect");
        self.run(&format!(
            "{command} --server {} {}",
            urls.join(","),
            if guarded { &guard } else { "" }
        ))
        .await
    }

    /// What a command of the CLI prints.
    pub async fn cli(&self, line: &str) -> String {
        let mut command = tokio::process::Command::new(program());
        command.args(line.split(' ')).args(["--kubeconfig", &self.files.path("kubeconfig")]);
        String::from_utf8(command.output().await.expect("it runs").stdout).expect("text")
    }

    pub async fn run(&self, line: &str) -> Daemon {
        Daemon::run(&program(), &format!("{line} --kubeconfig {}", self.files.path("kubeconfig")))
            .await
    }

    /// What infralb asks of either cluster during `work`, but for watches.
    pub async fn requests_during(&self, work: impl Future) -> Vec<String> {
        let logs =
            || [&self.management, &self.infra].map(|cluster| cluster.plane.requests("infralb"));
        let before = logs().map(|log| log.len());
        work.await;
        let new =
            logs().into_iter().zip(before).flat_map(|(log, before)| log.into_iter().skip(before));
        new.filter(|request| !request.starts_with("watch")).collect()
    }
}

pub fn target(name: &str) -> v1::LoadBalancerRef {
    v1::LoadBalancerRef {
        owner: Some(v1::Owner {
            kind: "KubevirtCluster".into(),
            namespace: "lab".into(),
            name: name.into(),
        }),
        name: name.into(),
        namespace: String::new(),
        kubeconfig_secret: Some(v1::SecretRef { namespace: String::new(), name: "infra".into() }),
    }
}

pub fn ensure(name: &str) -> v1::EnsureLoadBalancerRequest {
    let spec = v1::LoadBalancerSpec {
        ports: vec![v1::Port { port: 6443, ..Default::default() }],
        selector: [("cluster.x-k8s.io/cluster-name".into(), name.into())].into(),
        ..Default::default()
    };
    v1::EnsureLoadBalancerRequest {
        r#ref: Some(target(name)),
        spec: Some(spec),
        ..Default::default()
    }
}

/// The Service that [`ensure`] asks for, with the design's marks of ownership.
pub fn service(name: &str) -> Value {
    let annotations =
        json!({"infralb.io/owner": format!("KubevirtCluster/lab/{name}"), "infralb.io/name": name});
    json!({
        "metadata": {"name": name, "labels": {"app.kubernetes.io/managed-by": "infralb"}, "annotations": annotations},
        "spec": {"type": "LoadBalancer", "ports": [{"port": 6443}], "selector": {"cluster.x-k8s.io/cluster-name": name}},
    })
}

/// A Service's ports, with the names that several need.
pub fn ports(numbers: &[u16]) -> Value {
    numbers.iter().map(|port| json!({"name": format!("tcp-{port}"), "port": port})).collect()
}

/// Gives a Service an address, in one write.
pub async fn assign(kube: &Kube, service: &str, ip: &str) {
    kube.patch(
        &format!("{service}/status"),
        json!({"status": {"loadBalancer": {"ingress": [{"ip": ip}]}}}),
    )
    .await;
}
