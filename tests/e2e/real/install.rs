//! The release's provider folder, installed by the real clusterctl.

use std::{path::Path, time::Duration};

use serde_json::{Value, json};
use testbed::{
    ControlPlane, Daemon, Kube, Setup, crds, documents,
    fixtures::{kubevirt_cluster, text},
    path,
    real::{ClusterApi, folder},
    tool,
};

use super::rig::*;
use crate::{
    deploy::{
        cert_manager,
        home::{Home, blocks},
        kubelet::Kubelet,
        new_clusters::{api_server_flags, until_marking},
    },
    support::lab::*,
};

const WALK: &str = include_str!("../../../docs/first-cluster.md");
const MANUAL: &str = include_str!("../../../docs/install.md");
const VERSION: &str = env!("CARGO_PKG_VERSION");
const IMAGE: &str = "registry.example.net/infralb";

/// What the walk starts from: a management cluster that clusterctl has set up, and a release.
struct Reader {
    home: Home,
    kube: Kube,
    management: Management,
}

impl Reader {
    /// `settings` is the reader's `clusterctl.yaml`.
    async fn new(flags: Vec<String>, mut settings: Value) -> Self {
        folder();
        // It cannot be fetched from inside the network namespace.
        tool("helm");
        SITE.net.enter();
        let plane =
            ControlPlane::start(Setup { controllers: true, flags, ..Setup::default() }).await;
        let (home, kube) = (Home::new(&plane), plane.kube());
        // With these, clusterctl takes cert-manager for installed.
        crds::install(&kube, &cert_manager()).await;
        let cluster_api = ClusterApi::start(&plane).await;
        home.link(Path::new(cluster_api.clusterctl().get_program()));
        home.files.write("infra-admin.yaml", SITE.infra.admin_config());
        settings["providers"].as_array_mut().unwrap().extend(cluster_api.repositories());
        home.shell("mkdir -p .config/cluster-api").await;
        home.files.write(".config/cluster-api/clusterctl.yaml", settings.to_string());

        let reader = Self { home, kube, management: Management { cluster_api, plane } };
        reader.release(VERSION).await;
        reader
            .run("clusterctl init --bootstrap - --control-plane - --infrastructure kubevirt")
            .await;
        reader
    }

    /// The step of `deploy/release` that writes the provider.
    async fn release(&self, version: &str) {
        self.run(&format!("deploy/provider/write infralb-release {IMAGE} {version}")).await;
    }

    async fn run(&self, script: &str) -> String {
        if script.contains("clusterctl init") {
            // While the last run's probe is being deleted, clusterctl would fetch cert-manager.
            self.kube.vanishes(&path("namespaces", "", "cert-manager-test")).await;
        }
        let done = tokio::time::timeout(Duration::from_mins(2), self.home.shell(script)).await;
        done.unwrap_or_else(|_| panic!("{script} does not end"))
    }

    /// Runs a pod of each of the provider's Deployments, the server's first.
    async fn start_pods(&self, namespace: &'static str) -> (Vec<Daemon>, Kubelet<'_>) {
        let mut kubelet = Kubelet::new(&self.management.plane, namespace);
        if self.kube.get(&path("secrets", namespace, "infralb-tls")).await.is_null() {
            kubelet.issue_certificate().await;
        }
        let mut pods = vec![kubelet.run("server", &[]).await];
        for name in self.installed("deployments").await {
            let component = name.strip_prefix("infralb-").unwrap();
            if component != "server" {
                pods.push(kubelet.run(component, &pods[..1]).await);
            }
        }
        (pods, kubelet)
    }

    /// The names of the provider's objects of some kinds.
    async fn installed(&self, kinds: &str) -> Vec<String> {
        let selector = "-l cluster.x-k8s.io/provider=addon-infralb";
        let line =
            format!("kubectl get {kinds} -A {selector} -o 'jsonpath={{.items[*].metadata.name}}'");
        self.run(&line).await.split_whitespace().map(Into::into).collect()
    }
}

/// The manual's shell block that has `words`.
fn manual(words: &str) -> &'static str {
    blocks(MANUAL, "sh").into_iter().find(|block| block.contains(words)).unwrap()
}

fn assert_permitted(pods: &[Daemon]) {
    for pod in pods {
        assert!(!pod.process.log().contains("forbidden"), "{}", pod.process.log());
    }
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn the_first_walk_ends_with_a_vm() {
    let mut settings = documents(blocks(WALK, "yaml")[0]).remove(0);
    // As the walk says for Kubernetes 1.34.
    settings["INFRALB_ADMISSION_POLICY_VERSION"] = "v1beta1".into();
    let reader = Reader::new(api_server_flags(), settings).await;
    let (kube, infra) = (&reader.kube, SITE.infra.kube());
    let steps = blocks(WALK, "sh");
    let [install, account, create, see, delete] = steps[..] else { panic!("{steps:?}") };

    reader.run(install).await;
    let pods = reader.start_pods("infralb-system").await;
    assert_eq!(pods.0.len(), 2);
    reader.run(account).await;
    until_marking(kube, "lab").await;
    reader.run(create).await;
    let seen = reader.run(see).await;

    let service = infra.get(&path("services", "lab", "first-lb")).await;
    let endpoint = format!("{}:6443", address(&service));
    assert_says(&seen, &["virtualmachine.kubevirt.io/first-control-plane-", "infralb", &endpoint]);
    assert_eq!(published(&kube.get(&path("clusters", "lab", "first")).await), endpoint);
    let object = path("kubevirtclusters", "lab", "first");
    assert_eq!(finalizers(&kube.get(&object).await), [FINALIZER]);
    assert_permitted(&pods.0);
    drop(pods);

    let (series, patch) = VERSION.rsplit_once('.').unwrap();
    let next = format!("{series}.{}", patch.parse::<u32>().unwrap() + 1);
    reader.release(&next).await;
    let upgrade = manual("clusterctl upgrade").replace("VERSION", &next);
    reader.run(&format!("export INFRALB_TENANT_CONTROLLER=true\n{upgrade}")).await;
    let server =
        kube.get("/apis/apps/v1/namespaces/infralb-system/deployments/infralb-server").await;
    assert_eq!(text(&server, "/spec/template/spec/containers/0/image"), format!("{IMAGE}:{next}"));
    let (pods, _kubelet) = reader.start_pods("infralb-system").await;
    assert_eq!(pods.len(), 3);
    until_marking(kube, "lab").await;
    kube.annotate(&object, json!({"infralb.io/extra-ports": "9345"})).await;
    let edited = |service: &Value| service["spec"]["ports"][1].is_object();
    let after = infra.until(&path("services", "lab", "first-lb"), edited).await;
    assert_eq!(after["metadata"]["uid"], service["metadata"]["uid"]);
    assert_eq!(address(&after), address(&service));

    let (code, refusal, _) = reader.home.try_shell(manual("clusterctl delete")).await;
    assert_eq!(code, 4, "{refusal}");
    assert_says(&refusal, &["KubevirtCluster lab/first"]);
    reader.run(delete).await;
    for list in
        [&path("services", "lab", ""), "/apis/kubevirt.io/v1/namespaces/lab/virtualmachines"]
    {
        infra.until(list, |list| list["items"] == json!([])).await;
    }
    assert_permitted(&pods);
    reader.run(manual("clusterctl delete")).await;
    let kinds =
        "deployments,clusterrolebindings,mutatingadmissionpolicies,mutatingadmissionpolicybindings";
    assert_eq!(reader.installed(kinds).await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn the_provider_works_in_any_namespace() {
    let providers = documents(blocks(WALK, "yaml")[0])[0]["providers"].take();
    let reader = Reader::new(Vec::new(), json!({"providers": providers})).await;
    let kube = &reader.kube;
    let init = "clusterctl init --addon infralb --target-namespace platform";
    let described = reader.run("clusterctl generate provider --addon infralb --describe").await;
    assert_says(&described, &[IMAGE, "INFRALB_TENANT_CONTROLLER"]);
    for (variable, words) in [
        ("INFRALB_TENANT_CONTROLLER=yes", "INFRALB_TENANT_CONTROLLER must be true or false"),
        (
            "INFRALB_DEFAULT_FOR_NEW_CLUSTERS=true",
            r#"no matches for kind "MutatingAdmissionPolicy""#,
        ),
    ] {
        assert_says(&reader.run(&format!("! {variable} {init} 2>&1")).await, &[words]);
        assert_eq!(reader.installed("deployments").await, [""; 0]);
    }

    reader.run(&format!("INFRALB_TENANT_CONTROLLER=false {init}")).await;
    let certificate =
        kube.get("/apis/cert-manager.io/v1/namespaces/platform/certificates/infralb").await;
    assert_eq!(
        certificate["spec"]["dnsNames"],
        json!(["infralb", "infralb.platform.svc", "localhost"])
    );
    let policy = json!({"rules": [{"annotations": {"set": {"example.net/team": "a"}}}]});
    reader.home.files.write("policy.yaml", policy.to_string());
    reader
        .run(&manual("create configmap infralb-server").replace("infralb-system", "platform"))
        .await;
    let (pods, _kubelet) = reader.start_pods("platform").await;
    assert_eq!(pods.len(), 2);

    // As in CAPK's template for an external infra cluster.
    for namespace in ["capk-system", "any-namespace"] {
        kube.namespace(namespace).await;
    }
    let data = [("kubeconfig", &*SITE.infra.admin_config()), ("namespace", "any-namespace")];
    kube.secret("capk-system", "infra", &data).await;
    let mut object = kubevirt_cluster("any-namespace", "prod");
    object["spec"]["infraClusterSecretRef"]["namespace"] = "capk-system".into();
    let object = kube.owned(object, KUBEADM).await;
    kube.until(&object, |object| object["status"]["ready"] == true).await;
    let service = SITE.infra.kube().get(&path("services", "any-namespace", "prod-lb")).await;
    assert_eq!(service["metadata"]["annotations"]["example.net/team"], "a");
    kube.delete(&object).await;
    kube.vanishes(&object).await;
    assert_permitted(&pods);

    reader.run(manual("clusterctl delete")).await;
    reader.run(manual("kubectl delete clusterrole")).await;
    assert_eq!(reader.installed("deployments,clusterroles,clusterrolebindings").await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn a_class_gets_the_default() {
    folder();
    tool("helm");
    SITE.net.enter();
    let setup = Setup { controllers: true, flags: api_server_flags(), ..Setup::default() };
    let plane = ControlPlane::start(setup).await;
    let management = Management { cluster_api: ClusterApi::start(&plane).await, plane };
    let install = "helm install infralb deploy/chart --set tls.source=existing --set defaultForNewClusters.enabled=true";
    Home::new(&management.plane).shell(install).await;
    let rig = Rig::on(&management, "class-default", "").await;
    until_marking(&rig.management, rig.ns).await;
    rig.class_cluster(json!({})).await;
    let (object, service) = rig.provisioned().await;
    assert_eq!(finalizers(&rig.management.get(&object).await), [FINALIZER]);

    // The topology controller applies the object again, and that neither drops nor restores the mark.
    let apply = async |name: &str| {
        rig.change_class(name, json!({"example.net/class": name})).await;
        let is_applied = |now: &Value| now["metadata"]["annotations"]["example.net/class"] == name;
        rig.management.until(&object, is_applied).await["metadata"]["annotations"][MANAGED_BY]
            .take()
    };
    assert_eq!(apply("second").await, "infralb");
    rig.management.annotate(&object, json!({HAND_BACK: "true"})).await;
    rig.event(&object, "HandedBack").await;
    assert_eq!(apply("third").await, Value::Null);
    rig.assert_kept(&service).await;
}
