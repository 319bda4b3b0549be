//! What the tests share: three control planes, and for each test a namespace and a server.

use std::{process::Command, sync::LazyLock};

use infralb::v1::{self, load_balancer_service_client::LoadBalancerServiceClient};
use serde_json::{Value, json};
use testbed::{
    ControlPlane, Daemon, Kube, Proxy, Scratch, Setup, crds, documents,
    fixtures::{condition, secret_data, text},
    path, until,
};
use tonic::{Code, Status, transport::Channel};
use tonic_types::StatusExt;

pub const INFRALB: &str = env!("CARGO_BIN_EXE_infralb");
pub const KUBEADM: &str = "KubeadmControlPlane";
pub const NODE_IP: &str = "192.0.2.200";
const MAX_MESSAGES: usize = 1000;

pub type Rpc = LoadBalancerServiceClient<Channel>;

pub static MANAGEMENT: LazyLock<ControlPlane> =
    LazyLock::new(|| shared(Setup::default(), async |kube| crds::install_usual(&kube).await));
pub static INFRA: LazyLock<ControlPlane> = LazyLock::new(|| {
    shared(Setup { controllers: true, ..Setup::default() }, async |kube| {
        crds::install(&kube, &[crds::vmi()]).await;
        kube.node("host", &[("InternalIP", NODE_IP), ("InternalIP", "2001:db8::200")]).await;
    })
});

/// A further management or infra cluster. It runs no controllers, and lets a Service's name start
/// with a digit.
pub static SECOND: LazyLock<ControlPlane> = LazyLock::new(|| {
    let flags = vec!["--feature-gates=RelaxedServiceNameValidation=true".into()];
    shared(Setup { flags, ..Setup::default() }, async |kube| {
        crds::install_usual(&kube).await;
        crds::install(&kube, &[crds::vmi()]).await;
    })
});

/// Held by each test that keeps a core busy. Several at once make the API servers miss deadlines.
pub static HEAVY: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// On a thread of its own, since it outlives the runtime of the test that needs it first.
pub fn shared(setup: Setup, prepare: impl AsyncFnOnce(Kube) + Send + 'static) -> ControlPlane {
    let start = async move || {
        let plane = ControlPlane::start(Setup { audit: true, ..setup }).await;
        prepare(plane.kube()).await;
        plane
    };
    std::thread::spawn(move || tokio::runtime::Runtime::new().unwrap().block_on(start()))
        .join()
        .unwrap()
}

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
        let files = Scratch::default();
        let flags = format!("--policy {}", files.write("policy.yaml", policy));
        let mut lab = Self::with_flags(ns, &flags).await;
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

    pub fn target(&self, name: &str) -> v1::LoadBalancerRef {
        v1::LoadBalancerRef {
            owner: Some(v1::Owner {
                kind: "Test".into(),
                namespace: self.ns.into(),
                name: "owner".into(),
            }),
            name: name.into(),
            namespace: String::new(),
            kubeconfig_secret: Some(v1::SecretRef {
                namespace: String::new(),
                name: "infra".into(),
            }),
        }
    }

    pub fn request(&self, name: &str) -> v1::EnsureLoadBalancerRequest {
        let spec = v1::LoadBalancerSpec {
            ports: vec![port(6443)],
            selector: [("app".into(), "vm".into())].into(),
            ..Default::default()
        };
        v1::EnsureLoadBalancerRequest {
            r#ref: Some(self.target(name)),
            spec: Some(spec),
            ..Default::default()
        }
    }

    pub async fn try_ensure(
        &self,
        name: &str,
        edit: impl FnOnce(&mut v1::EnsureLoadBalancerRequest),
    ) -> Result<v1::EnsureLoadBalancerResponse, Status> {
        let mut request = self.request(name);
        edit(&mut request);
        Ok(self.rpc.clone().ensure_load_balancer(request).await?.into_inner())
    }

    pub async fn ensure(
        &self,
        name: &str,
        edit: impl FnOnce(&mut v1::LoadBalancerSpec),
    ) -> v1::EnsureLoadBalancerResponse {
        self.try_ensure(name, |request| edit(spec(request))).await.unwrap()
    }

    /// Follows the recipe from `placement` on, and leaves the last one there.
    pub async fn ensure_placed(
        &self,
        name: &str,
        placement: &mut String,
        edit: impl Fn(&mut v1::EnsureLoadBalancerRequest),
    ) -> Result<v1::EnsureLoadBalancerResponse, Status> {
        let mut request = self.request(name);
        edit(&mut request);
        ensure_placed(&self.rpc, request, placement).await
    }

    pub async fn get(&self, name: &str, explain: bool) -> Result<v1::LoadBalancer, Status> {
        let request = v1::GetEndpointRequest {
            r#ref: Some(self.target(name)),
            explain,
            ..Default::default()
        };
        Ok(self.rpc.clone().get_endpoint(request).await?.into_inner().load_balancer.unwrap())
    }

    pub async fn try_delete(
        &self,
        name: &str,
        edit: impl FnOnce(&mut v1::DeleteLoadBalancerRequest),
    ) -> Result<v1::DeleteLoadBalancerResponse, Status> {
        let mut request =
            v1::DeleteLoadBalancerRequest { r#ref: Some(self.target(name)), ..Default::default() };
        edit(&mut request);
        Ok(self.rpc.clone().delete_load_balancer(request).await?.into_inner())
    }

    pub async fn delete(
        &self,
        name: &str,
        edit: impl FnOnce(&mut v1::DeleteLoadBalancerRequest),
    ) -> v1::DeleteLoadBalancerResponse {
        self.try_delete(name, edit).await.unwrap()
    }

    pub async fn watch(&self, name: &str) -> Watch {
        Watch(
            self.rpc
                .clone()
                .watch_endpoint(v1::WatchEndpointRequest {
                    r#ref: Some(self.target(name)),
                    backends: false,
                })
                .await
                .unwrap()
                .into_inner(),
        )
    }

    /// The path of a Service in this test's infra namespace.
    pub fn service(&self, name: &str) -> String {
        path("services", self.ns, name)
    }

    /// The objects of a file in `tests/cases`, moved from the namespace `lab` to this test's.
    pub fn case(&self, yaml: &str) -> Vec<Value> {
        documents(&yaml.replace("namespace: lab", &format!("namespace: {}", self.ns)))
    }

    /// Makes a KubevirtCluster, gives its Service an address, and waits until that is published and stored.
    pub async fn ready_cluster(&self, name: &str, ip: &str) -> String {
        let object = self
            .management
            .owned(testbed::fixtures::kubevirt_cluster(self.ns, name), KUBEADM)
            .await;
        let service = self.service(&format!("{name}-lb"));
        self.infra.assign(&service, json!([{"ip": ip}])).await;
        self.cause(&object, "Available").await;
        self.infra
            .until(&service, |service| {
                !service["metadata"]["annotations"]["infralb.io/published"].is_null()
            })
            .await;
        object
    }

    /// Makes `service` again once `deletion` has removed it, as a create that was held up would.
    pub async fn delete_and_straggle(&self, service: &str, deletion: impl Future) {
        let made = self.infra.get(service).await;
        deletion.await;
        self.infra.vanishes(service).await;
        let metadata: Value = ["name", "labels", "annotations"]
            .into_iter()
            .map(|key| (key, made["metadata"][key].clone()))
            .collect();
        let late = json!({"metadata": metadata, "spec": {"ports": [{"port": 80}]}});
        self.infra.post(&self.service(""), late).await;
    }

    /// Waits until an object's condition has `reason`, and returns the object.
    pub async fn cause(&self, object: &str, reason: &str) -> Value {
        self.management.until(object, |object| available(object)["reason"] == reason).await
    }

    /// Waits until a verbose controller has finished a pass over `object` as it is given, or as
    /// it was later. What that pass has not done, it was not going to do.
    pub async fn reconciled(&self, controller: &Daemon, object: &Value) {
        let name = text(object, "/metadata/name");
        let wanted: u64 = version(object).parse().unwrap();
        until(&format!("{name} is reconciled at version {wanted}"), async || {
            passes(controller, self.ns, name).iter().any(|seen| *seen >= wanted)
        })
        .await;
    }

    /// Gives an object a pass through an edit that means nothing, and waits for its end.
    pub async fn touch(&self, controller: &Daemon, object: &str) {
        let edit = json!({"example.net/touched": fastrand::u64(..).to_string()});
        self.reconciled(controller, &self.management.annotate(object, edit).await).await;
    }

    /// Shows that the controller works, with a new cluster. Objects have tasks of their own, so
    /// this says nothing of any other: [`Self::reconciled`] does.
    pub async fn barrier(&self, name: &str) {
        self.ready_cluster(name, "192.0.2.250").await;
    }
}

/// Calls until the placement stays the same. The outcome is that of the call which wrote, if one did.
pub async fn ensure_placed(
    rpc: &Rpc,
    mut request: v1::EnsureLoadBalancerRequest,
    placement: &mut String,
) -> Result<v1::EnsureLoadBalancerResponse, Status> {
    let mut first = None;
    for _ in 0..5 {
        request.placement = Some(placement.clone());
        let reply = rpc.clone().ensure_load_balancer(request.clone()).await?.into_inner();
        let next = reply.load_balancer.clone().unwrap().placement;
        if reply.outcome() != v1::EnsureOutcome::Deferred {
            first.get_or_insert(reply);
        }
        if std::mem::replace(placement, next) == *placement {
            return Ok(first.expect("a deferral changes the placement"));
        }
    }
    panic!("the placement does not settle: {placement}");
}

/// A placement such as any caller can make up.
pub fn forged(kind: &str, host: &str) -> String {
    json!({"published": {"kind": kind, "host": host, "port": 6443}}).to_string()
}

pub fn prefer(spec: &mut v1::LoadBalancerSpec) {
    spec.set_address_policy(v1::AddressPolicy::Prefer);
}

pub struct Watch(pub tonic::Streaming<v1::WatchEndpointResponse>);

impl Watch {
    pub async fn next(&mut self) -> Result<v1::LoadBalancer, Status> {
        let message = tokio::time::timeout(std::time::Duration::from_secs(90), self.0.message())
            .await
            .expect("the stream is silent");
        Ok(message?.expect("a stream ends only with an error").load_balancer.unwrap())
    }

    pub async fn until(&mut self, holds: impl Fn(&v1::LoadBalancer) -> bool) -> v1::LoadBalancer {
        for _ in 0..MAX_MESSAGES {
            let balancer = self.next().await.unwrap();
            if holds(&balancer) {
                return balancer;
            }
        }
        panic!("none of {MAX_MESSAGES} messages fits");
    }

    /// Waits until the first finding has `reason` and `words`.
    pub async fn finding(&mut self, reason: &str, words: &str) -> v1::Finding {
        let fits =
            |finding: &v1::Finding| finding.reason == reason && finding.message.contains(words);
        self.until(|balancer| balancer.findings.first().is_some_and(fits)).await.findings.remove(0)
    }

    pub async fn end(&mut self) -> Status {
        for _ in 0..MAX_MESSAGES {
            if let Err(status) = self.next().await {
                return status;
            }
        }
        panic!("the stream goes on after {MAX_MESSAGES} messages");
    }
}

/// The resourceVersion that an object had at each pass of a verbose controller.
pub fn passes(controller: &Daemon, namespace: &str, name: &str) -> Vec<u64> {
    let log = controller.process.log().replace('"', "");
    let object = format!("object={namespace}/{name}");
    log.lines()
        .filter(|line| line.contains("reconciled") && line.split(' ').any(|word| word == object))
        .filter_map(|line| line.split(' ').find_map(|word| word.strip_prefix("version=")))
        .filter_map(|version| version.parse().ok())
        .collect()
}

/// How many calls of `method` a server has answered without an error.
pub async fn answered(server: &Daemon, method: &str) -> u64 {
    server.metric_with("infralb_calls_total", &format!(r#"method="{method}",code="OK""#)).await
}

pub fn connect(server: &Daemon) -> Rpc {
    Rpc::new(Channel::from_shared(server.url()).unwrap().connect_lazy())
}

pub fn port(port: i32) -> v1::Port {
    v1::Port { port, ..Default::default() }
}

pub fn seconds(seconds: i64) -> prost_types::Duration {
    prost_types::Duration { seconds, nanos: 0 }
}

pub fn spec(request: &mut v1::EnsureLoadBalancerRequest) -> &mut v1::LoadBalancerSpec {
    request.spec.as_mut().unwrap()
}

pub fn target(request: &mut v1::EnsureLoadBalancerRequest) -> &mut v1::LoadBalancerRef {
    request.r#ref.as_mut().unwrap()
}

pub fn endpoint(balancer: &v1::LoadBalancer) -> String {
    balancer
        .endpoint
        .as_ref()
        .map(|endpoint| format!("{}:{}", endpoint.host, endpoint.port))
        .unwrap_or_default()
}

pub fn reasons(findings: &[v1::Finding]) -> Vec<&str> {
    findings.iter().map(|finding| finding.reason.as_str()).collect()
}

pub fn available(object: &Value) -> &Value {
    condition(object, "LoadBalancerAvailable")
}

pub fn published(object: &Value) -> String {
    format!(
        "{}:{}",
        text(object, "/spec/controlPlaneEndpoint/host"),
        object["spec"]["controlPlaneEndpoint"]["port"]
    )
}

pub fn version(object: &Value) -> &str {
    text(object, "/metadata/resourceVersion")
}

pub fn reason(status: &Status) -> String {
    status
        .get_details_error_info()
        .filter(|info| info.domain == "infralb.io")
        .map(|info| info.reason)
        .unwrap_or_default()
}

/// For a Service whose management record may have changed.
#[track_caller]
pub fn assert_runs_as_before(after: &Value, before: &Value) {
    for kept in ["/metadata/uid", "/metadata/labels", "/spec", "/status"] {
        assert_eq!(after.pointer(kept), before.pointer(kept), "{kept}");
    }
}

#[track_caller]
pub fn assert_says(text: &str, words: &[&str]) {
    assert!(words.iter().all(|words| text.contains(words)), "expected {words:?} in: {text}");
}

#[track_caller]
pub fn assert_error<T: std::fmt::Debug>(
    result: Result<T, Status>,
    code: Code,
    expected: &str,
    words: &[&str],
) -> Status {
    let status = result.unwrap_err();
    assert_eq!((status.code(), reason(&status).as_str()), (code, expected), "{}", status.message());
    assert_says(status.message(), words);
    status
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
