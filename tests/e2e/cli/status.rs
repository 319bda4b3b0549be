//! `infralb status`.

use insta::assert_snapshot;
use serde_json::{Value, json};
use testbed::{
    ControlPlane, Link, Process, Scratch, Setup, crds,
    fixtures::{kubevirt_cluster, rule},
    free_port, path,
};

use super::*;

/// A load balancer with an address, as the tenant controller makes one for `default/NAME`.
async fn tenant_balancer(lab: &Lab, cluster: &str, name: &str, ip: &str) {
    let infra_name = format!("a1b2-{name}");
    let edit = |request: &mut infralb::v1::EnsureLoadBalancerRequest| {
        let owner = target(request).owner.as_mut().unwrap();
        owner.kind = "TenantServices".into();
        owner.name = cluster.into();
        spec(request).labels = serde_json::from_value(tenant_labels(cluster, name)).unwrap();
    };
    lab.try_ensure(&infra_name, edit).await.unwrap();
    lab.infra.assign(&lab.service(&infra_name), json!([{"ip": ip}])).await;
}

/// One as cloud-provider-kubevirt makes it, for `default/blog`.
async fn upstreams_balancer(lab: &Lab, cluster: &str) {
    let mut service = capk::service(lab.ns, cluster);
    service["metadata"] =
        json!({"name": "a3c4", "namespace": lab.ns, "labels": tenant_labels(cluster, "blog")});
    lab.infra.create(service).await;
    lab.infra.assign(&lab.service("a3c4"), json!([{"ip": "192.0.2.22"}])).await;
    has_backend(lab, "a3c4").await;
}

fn tenant_labels(cluster: &str, name: &str) -> Value {
    json!({
        "cluster.x-k8s.io/cluster-name": cluster,
        "cluster.x-k8s.io/tenant-service-namespace": "default",
        "cluster.x-k8s.io/tenant-service-name": name,
    })
}

fn on_secret(mut object: Value, secret: &str) -> Value {
    object["spec"]["infraClusterSecretRef"] = json!({"name": secret});
    object
}

/// Each row as `NAMESPACE/CLUSTER MANAGER STATE`.
async fn rows(command: std::process::Command) -> (i32, Vec<String>) {
    let (code, output, error) = run(command).await;
    let report: Value = serde_json::from_str(&output).expect(&error);
    assert_eq!(report["problems"], json!([]));
    let row = |row: &Value| {
        let [namespace, cluster, manager, state] =
            ["namespace", "cluster", "manager", "state"].map(|key| row[key].as_str().unwrap());
        format!("{namespace}/{cluster} {manager} {state}")
    };
    (code, report["rows"].as_array().unwrap().iter().map(row).collect())
}

#[tokio::test]
async fn rows_show_worst_first() {
    let lab = Lab::new("fleet").await;
    let mut text = local_transcript(&lab, &["status"]).await;
    let mut controller = lab.start("controller").await;
    let prod = lab.ready_cluster("prod", "192.0.2.10").await;
    let edited = lab.ready_cluster("edited", "192.0.2.11").await;
    let gone = lab.ready_cluster("gone", "192.0.2.12").await;
    let no_vms = lab.ready_cluster("no-vms", "192.0.2.13").await;
    let young = lab.ready_cluster("young", "192.0.2.14").await;
    set_conditions(&lab, "no-vms", &[("ControlPlaneInitialized", "True")]).await;
    capk_cluster(&lab, "legacy", "192.0.2.15").await;
    lab.management
        .patch(&path("clusters", lab.ns, "legacy"), json!({"spec": {"paused": true}}))
        .await;
    for cluster in ["prod", "edited", "legacy"] {
        start_vm(&lab, cluster).await;
    }
    lab.management.annotate(&edited, json!({"infralb.io/port": "443"})).await;
    lab.cause(&edited, "WouldDisrupt").await;
    for (object, reason) in [(&prod, "Serving"), (&no_vms, "NoBackends"), (&young, "NoBackends")] {
        lab.management
            .until(object, |object| condition(object, "EndpointServing")["reason"] == reason)
            .await;
    }
    controller.process.kill();

    let mut hosted = kubevirt_cluster(lab.ns, "hosted");
    hosted["metadata"]["annotations"][capk::MANAGED_BY] = "kamaji".into();
    lab.management.owned(hosted, "KamajiControlPlane").await;
    lab.management
        .secret(lab.ns, "dead", &[("kubeconfig", &INFRA.admin_config_via(free_port()))])
        .await;
    for name in ["far-1", "far-2"] {
        lab.management
            .owned(
                on_secret(capk::object(lab.ns, name, "192.0.2.16"), "dead"),
                "KubeadmControlPlane",
            )
            .await;
    }
    tenant_balancer(&lab, "prod", "web", "192.0.2.20").await;
    tenant_balancer(&lab, "gone", "shop", "192.0.2.21").await;
    upstreams_balancer(&lab, "legacy").await;
    lab.management.patch(&gone, json!({"metadata": {"finalizers": null}})).await;
    lab.management.delete(&gone).await;

    let status = local_transcript(&lab, &["status"]).await;
    assert_eq!(
        transcript(&lab, &["status"]).await.replace(" --local", ""),
        status.replace(" --local", "")
    );
    let removals: Vec<_> =
        status.lines().filter_map(|line| line.strip_prefix("  infralb ")).collect();
    text += &status;
    text += &local_transcript(&lab, &["prune --owner kubevirtcluster/prod --secret infra --local"])
        .await;
    text += &local_transcript(&lab, &[&format!("{} --dry-run", removals[0])]).await;
    text += &local_transcript(&lab, &removals).await;
    lab.infra.vanishes(&lab.service("gone-lb")).await;
    assert_eq!(lab.infra.list(&lab.service("")).await.len(), 7);
    assert_snapshot!(text);
}

#[tokio::test]
async fn all_namespaces_take_few_calls() {
    const EACH: usize = 16;
    let plane = ControlPlane::start(Setup::default()).await;
    crds::install_usual(&plane.kube()).await;
    let lab = Lab::on(&plane, &INFRA, "external", "").await;
    lab.use_account(lab.ns, &[rule("get list watch", "services endpointslices pods")]).await;
    lab.management.namespace("internal").await;
    for index in 0..EACH {
        let name = format!("c{index:02}");
        capk_cluster(&lab, &name, "192.0.2.30").await;
        let mut object = capk::object("internal", &name, "192.0.2.31");
        object["spec"].as_object_mut().unwrap().remove("infraClusterSecretRef");
        lab.management.owned(object, "KubeadmControlPlane").await;
        lab.management.create(capk::service("internal", &name)).await;
    }
    let (code, shown) = rows(lab.cli("status -A -o json")).await;
    let expected = ["internal/c{} upstream Broken", "external/c{} upstream Starting"]
        .map(|row| (0..EACH).map(move |index| row.replace("{}", &format!("{index:02}"))));
    assert_eq!((code, shown), (4, expected.into_iter().flatten().collect()));
    assert_eq!(answered(&lab.server, "ListLoadBalancers").await, 2);
    assert_eq!(answered(&lab.server, "GetEndpoint").await, 1);
    let (_, _, hint) = run(lab.cli("list -A")).await;
    assert_says(&hint, &["only one infra cluster", "`infralb status -A`"]);
}

#[tokio::test]
async fn many_secrets_show_each_row_once() {
    let lab = Lab::new("crowded").await;
    lab.infra.namespace(lab.ns).await;
    let mut expected = Vec::new();
    for index in 0..6 {
        let name = format!("crowd-{index}");
        lab.add_secret(&name, &INFRA.admin_config()).await;
        let object = capk_cluster(&lab, &name, &format!("192.0.2.{}", 100 + index)).await;
        lab.management.patch(&object, on_secret(json!({}), &name)).await;
        start_vm(&lab, &name).await;
        expected.push(format!("crowded/{name} upstream Serving"));
    }
    tenant_balancer(&lab, "crowd-5", "web", "192.0.2.110").await;
    tenant_balancer(&lab, "gone", "shop", "192.0.2.111").await;
    upstreams_balancer(&lab, "crowd-5").await;
    expected.insert(0, "crowded/crowd-5 infralb Broken".into());
    expected.insert(1, "crowded/gone none Orphan".into());
    expected.push("crowded/crowd-5 upstream Serving".into());
    assert_eq!(rows(local(&lab, "status -o json")).await, (4, expected));
}

#[tokio::test]
async fn a_stalled_cluster_costs_only_its_rows() {
    let (lab, files) = (Lab::new("stalled-status").await, Scratch::default());
    lab.infra.namespace(lab.ns).await;
    capk_cluster(&lab, "near", "192.0.2.40").await;
    start_vm(&lab, "near").await;
    let proxy = testbed::Proxy::start(INFRA.port).await;
    proxy.set(Link::Stalled);
    lab.management
        .secret(lab.ns, "slow", &[("kubeconfig", &INFRA.admin_config_via(proxy.port))])
        .await;
    lab.management
        .owned(on_secret(capk::object(lab.ns, "far", "192.0.2.41"), "slow"), "KubeadmControlPlane")
        .await;

    let mut status = Process::start(&mut local(&lab, "status"), files.path("log"));
    status.says("not yet Secret stalled-status/slow").await;
    assert_eq!(status.end().await.code(), Some(4));
    let log = status.log().split_whitespace().collect::<Vec<_>>().join(" ");
    let server = format!("API server at 127.0.0.1:{}", proxy.port);
    assert_says(
        &log,
        &["far control plane upstream Unknown", "near control plane upstream Serving", &server],
    );
}

#[tokio::test]
async fn the_secret_flag_finds_an_orphan() {
    let lab = Lab::new("last-orphan").await;
    tenant_balancer(&lab, "gone", "web", "192.0.2.45").await;
    lab.ensure("another-programs", |_| {}).await;
    assert_eq!(rows(local(&lab, "status -o json")).await, (0, vec![]));
    assert_snapshot!(local_transcript(&lab, &["status --secret infra -o yaml"]).await);
}

#[tokio::test]
async fn tenant_only_namespaces_are_searched() {
    let lab = Lab::new("apart").await;
    tenant_balancer(&lab, "hosted", "web", "192.0.2.42").await;
    tenant_balancer(&lab, "gone", "shop", "192.0.2.43").await;
    let placement = json!({"namespace": lab.ns, "secret": {"namespace": lab.ns, "name": "infra"}});
    let mut hosted = on_secret(kubevirt_cluster(lab.ns, "hosted"), "unused");
    hosted["metadata"]["annotations"] =
        json!({capk::MANAGED_BY: "kamaji", "infralb.io/tenant-placement": placement.to_string()});
    lab.management.owned(hosted, "KamajiControlPlane").await;
    let expected =
        ["apart/hosted infralb Broken", "apart/gone none Orphan", "apart/hosted kamaji Unchecked"];
    assert_eq!(rows(local(&lab, "status -o json")).await.1, expected);
    let controller = lab.start("controller --resync 200ms").await;
    until("the orphan is counted", async || controller.metric("infralb_orphans").await == 1).await;
}

#[tokio::test]
async fn it_works_as_a_kubectl_plugin() {
    let (lab, files) = (Lab::new("plugin").await, Scratch::default());
    tenant_balancer(&lab, "gone", "web", "192.0.2.46").await;
    capk_cluster(&lab, "prod", "192.0.2.47").await;
    let mut config = testbed::documents(&MANAGEMENT.admin_config()).remove(0);
    let context = json!({"cluster": "bed", "user": "bed", "namespace": lab.ns});
    config["contexts"].as_array_mut().unwrap().push(json!({"name": "my lab", "context": context}));
    let config = files.write("config", config.to_string());
    std::os::unix::fs::symlink(INFRALB, files.path("kubectl-infralb")).unwrap();
    let kubectl = async |line: &str| {
        let mut command = std::process::Command::new(testbed::tool("kubectl"));
        command
            .args(shell_words::split(line).unwrap())
            .env("KUBECONFIG", &config)
            .env("PATH", files.path(""));
        run(command).await
    };
    assert_says(&kubectl("infralb status --help").await.1, &["Usage: kubectl infralb status"]);
    assert_says(&kubectl("infralb status").await.1, &["No clusters in the namespace default"]);
    assert_says(&kubectl("infralb status --context typo").await.2, &["no context \"typo\""]);
    let (_, explained, _) =
        kubectl("infralb explain kubevirtcluster/prod --local --context 'my lab'").await;
    assert_says(&explained, &["✓ address      192.0.2.47:6443"]);

    let (code, output, _) = kubectl("infralb status --context 'my lab'").await;
    assert!(code == 4 && output.contains("192.0.2.47:6443"), "{output}");
    let removal = output.lines().find_map(|line| line.strip_prefix("  kubectl ")).unwrap();
    assert_says(removal, &["--context 'my lab'"]);
    assert_says(&kubectl(removal).await.1, &["a1b2-web deleted"]);
}

#[tokio::test]
async fn a_forbidden_list_makes_no_orphan() {
    let (lab, files) = (Lab::new("half-blind").await, Scratch::default());
    tenant_balancer(&lab, "prod", "web", "192.0.2.48").await;
    capk_cluster(&lab, "prod", "192.0.2.49").await;
    lab.management.account(lab.ns, "user").await;
    lab.management
        .grant((lab.ns, "user"), lab.ns, &[rule("get list", "secrets virtinkclusters")])
        .await;
    let config = files.write("config", MANAGEMENT.account_config(lab.ns, "user").await);
    let (code, output, error) =
        run(local(&lab, &format!("status --secret infra --kubeconfig {config}"))).await;
    assert!(code == 4 && !output.contains("OWNER_GONE"), "{output}{error}");
    assert_says(&output, &["Cannot list the KubevirtClusters", "Cannot tell which", "incomplete"]);
}

#[tokio::test]
async fn older_cluster_kinds_are_read_too() {
    let mut plane = ControlPlane::start(Setup::default()).await;
    let lab = Lab::on(&plane, &INFRA, "older", "").await;
    let (code, _, error) = run(local(&lab, "status")).await;
    assert!(code == 1 && error.contains("no management cluster"), "{error}");

    let releases = crds::releases("capi");
    let is_older = |release: &&crds::Release| {
        let versions = release.crds[0]["spec"]["versions"].as_array().unwrap();
        versions.iter().all(|version| version["name"] != "v1beta2")
    };
    crds::install(&lab.management, &releases.iter().find(is_older).unwrap().crds).await;
    crds::install(&lab.management, &crds::releases("virtink")[0].crds).await;
    let _controller = lab.start("controller").await;
    lab.infra.namespace(lab.ns).await;
    let spec = json!({"ports": [{"port": 6443}], "selector": {"app": "own"}});
    lab.infra.create(json!({"kind": "Service", "metadata": {"name": "own", "namespace": lab.ns}, "spec": spec})).await;
    lab.infra.vm_pod(lab.ns, "vm", json!({"app": "own"}), "10.244.0.9", true).await;
    has_backend(&lab, "own").await;
    let annotations = json!({capk::MANAGED_BY: "infralb", "infralb.io/existing-service": "own"});
    let metadata = json!({"name": "edge", "namespace": lab.ns, "annotations": annotations});
    let spec = json!({"infraClusterSecretRef": {"name": "infra"}});
    let object = json!({"kind": "VirtinkCluster", "metadata": metadata, "spec": spec});
    let object = lab.management.owned(object, "KubeadmControlPlane").await;
    lab.management.until(&object, |object| object["status"]["ready"] == true).await;
    let cluster = "/apis/cluster.x-k8s.io/v1beta1/namespaces/older/clusters/edge";
    let reference = json!({"kind": "VirtinkCluster", "name": "edge"});
    lab.management
        .patch(cluster, json!({"spec": {"paused": true, "infrastructureRef": reference}}))
        .await;
    for (line, words) in [
        ("status", "infralb (paused)   Serving"),
        ("check", "follows your Service own"),
        ("explain cluster/edge --local", "1 of 1 ready"),
    ] {
        let (code, output, error) = run(local(&lab, line)).await;
        assert!(code == 0 && output.contains(words), "{line}: {code} {output}{error}");
    }

    // A VirtinkCluster has no condition that would say this.
    lab.management.annotate(&object, json!({"infralb.io/prot": "443"})).await;
    let blocked = vec!["older/edge infralb Blocked".to_owned()];
    assert_eq!(rows(local(&lab, "status -o json")).await, (4, blocked));
    plane.crash();
    assert_eq!(run(local(&lab, "status")).await.0, 5);
}
