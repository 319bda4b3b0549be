//! The fixture: for each test a namespace and a server.

mod calls;
mod clusters;

use std::process::Command;

use serde_json::{Value, json};
use testbed::{ControlPlane, Daemon, Kube, Proxy, Scratch, fixtures::secret_data, path, until};

pub use self::{calls::*, clusters::*};
pub use super::planes::*;

pub const INFRALB: &str = env!("CARGO_BIN_EXE_infralb");

pub struct Lab {
    /// The test's namespace in the management cluster, and the default one of its Secret `infra`.
    pub ns: &'static str,
    pub management: Kube,
    pub infra: Kube,
    pub server: Daemon,
    pub rpc: Rpc,
    pub files: Scratch,
    kubeconfig: String,
}

impl Lab {
    pub async fn new(ns: &'static str) -> Self {
        Self::with_flags(ns, "").await
    }

    pub async fn with_flags(ns: &'static str, flags: &str) -> Self {
        Self::on(&MANAGEMENT, &INFRA, ns, flags).await
    }

    /// A lab whose server follows the file `policy.yaml` in [`Self::files`].
    pub async fn with_policy(ns: &'static str, policy: &str) -> Self {
        Self::with_policy_on(&MANAGEMENT, &INFRA, ns, policy).await
    }

    pub async fn with_policy_on(
        management: &ControlPlane,
        infra: &ControlPlane,
        ns: &'static str,
        policy: &str,
    ) -> Self {
        let files = Scratch::default();
        let flags = format!("--policy {}", files.write("policy.yaml", policy));
        let mut lab = Self::on(management, infra, ns, &flags).await;
        lab.files = files;
        lab.server.process.says("the policy is in force").await;
        lab
    }

    pub async fn on(
        management: &ControlPlane,
        infra: &ControlPlane,
        ns: &'static str,
        flags: &str,
    ) -> Self {
        let (kube, kubeconfig) = (management.kube(), management.kubeconfig());
        kube.namespace(ns).await;
        kube.secret(ns, "infra", &[("kubeconfig", &infra.admin_config()), ("namespace", ns)]).await;
        let server =
            Daemon::run(INFRALB, &format!("serve --kubeconfig {kubeconfig} {flags}")).await;
        Self {
            ns,
            management: kube,
            infra: infra.kube(),
            rpc: connect(&server),
            server,
            files: Scratch::default(),
            kubeconfig,
        }
    }

    /// Runs `controller` or `tenant-controller`, with any further flags, for this test's namespace.
    pub async fn start(&self, command: &str) -> Daemon {
        Daemon::start(self.cli(command)).await
    }

    /// Like [`Self::start`], with the log that [`Self::reconciled`] and [`passes`] read.
    pub async fn start_verbose(&self, command: &str) -> Daemon {
        let mut command = self.cli(command);
        command.env("RUST_LOG", "infralb=debug");
        Daemon::start(command).await
    }

    /// A verbose controller whose ServiceAccount, `controller`, has only `rules`.
    pub async fn controller_with(&self, rules: &[Value]) -> Daemon {
        self.management.account(self.ns, "controller").await;
        self.management.grant((self.ns, "controller"), "", rules).await;
        let config = MANAGEMENT.account_config(self.ns, "controller").await;
        let config = self.files.write("kubeconfig", config);
        self.start_verbose(&format!("controller --kubeconfig {config}")).await
    }

    /// Ends the lab's server, and calls `server` from now on.
    pub fn use_server(&mut self, server: Daemon) {
        self.rpc = connect(&server);
        self.server = server;
    }

    /// Replaces the policy of [`Self::with_policy`], and waits until the server has it.
    pub async fn use_policy(&self, policy: &str) {
        let loads = || self.server.process.log().matches("the policy is in force").count();
        let before = loads();
        self.files.write("policy.yaml", policy);
        until("the policy is loaded", async || loads() > before).await;
    }

    /// Another replica of the server, without this one's flags.
    pub async fn replica(&self) -> Daemon {
        Daemon::run(INFRALB, &format!("serve --kubeconfig {}", self.kubeconfig)).await
    }

    /// The CLI, pointed at this test's server and namespace.
    pub fn cli(&self, line: &str) -> Command {
        self.command(INFRALB, line)
    }

    /// The same for `program`, which is another build of infralb.
    pub fn command(&self, program: &str, line: &str) -> Command {
        let mut command = Command::new(program);
        command.args(shell_words::split(line).unwrap());
        command
            .env("INFRALB_SERVER", self.server.url())
            .env("INFRALB_NAMESPACE", self.ns)
            .env("INFRALB_KUBECONFIG", &self.kubeconfig);
        command
    }

    /// Makes a further Secret, whose default namespace is the test's.
    pub async fn add_secret(&self, name: &str, kubeconfig: &str) {
        let data = [("kubeconfig", kubeconfig), ("namespace", self.ns)];
        self.management.secret(self.ns, name, &data).await;
    }

    pub async fn use_kubeconfig(&self, kubeconfig: &str) {
        self.management
            .patch(
                &path("secrets", self.ns, "infra"),
                json!({"data": secret_data(&[("kubeconfig", kubeconfig)])}),
            )
            .await;
    }

    /// Puts a proxy between the server and the infra cluster.
    pub async fn use_proxy(&self) -> Proxy {
        let proxy = Proxy::start(INFRA.port).await;
        self.use_kubeconfig(&INFRA.admin_config_via(proxy.port)).await;
        proxy
    }

    /// Makes the Secret hold a ServiceAccount with `rules` in `scope`. Call it before the first call.
    pub async fn use_account(&self, scope: &str, rules: &[Value]) {
        self.infra.namespace(self.ns).await;
        self.infra.account(self.ns, "limited").await;
        self.infra.grant((self.ns, "limited"), scope, rules).await;
        self.use_kubeconfig(&INFRA.account_config(self.ns, "limited").await).await;
    }

    /// The path of a Service in this test's infra namespace.
    pub fn service(&self, name: &str) -> String {
        path("services", self.ns, name)
    }
}

#[track_caller]
pub fn assert_says(text: &str, words: &[&str]) {
    assert!(words.iter().all(|words| text.contains(words)), "expected {words:?} in: {text}");
}

/// The exit code, the output and the error output of `command`.
pub async fn run(command: Command) -> (i32, String, String) {
    let output = tokio::process::Command::from(command).kill_on_drop(true).output().await.unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}
