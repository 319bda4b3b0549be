//! A rolling upgrade from the last release, whose program `INFRALB_TEST_RELEASE` names.

use serde_json::{Value, json};
use testbed::{
    Daemon,
    fixtures::{kubevirt_cluster, text},
    path, until,
};

use crate::support::{capk, lab::*, tenancy::*};

const CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";

fn release() -> String {
    std::env::var("INFRALB_TEST_RELEASE").expect("INFRALB_TEST_RELEASE names the last release")
}

async fn serve(lab: &mut Lab, program: &str) {
    let server = Daemon::start(lab.command(program, "serve")).await;
    lab.use_server(server);
}

async fn lab_served_by(ns: &'static str, program: &str) -> Lab {
    let mut lab = Lab::new(ns).await;
    lab.infra.namespace(ns).await;
    serve(&mut lab, program).await;
    lab
}

async fn tenant_of(lab: &Lab) -> Tenant {
    let tenant = Tenant::start().await;
    worker_pod(lab).await;
    tenant.register(lab, "prod").await;
    tenant
}

/// A Service as upstream leaves it, with the address 192.0.2.81.
async fn upstreams(lab: &Lab, name: &str, labels: Value, selector: Value, port: Value) -> Value {
    let service = json!({
        "kind": "Service",
        "metadata": {"name": name, "namespace": lab.ns, "labels": labels},
        "spec": {"type": "LoadBalancer", "selector": selector, "ports": [port]},
        "status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.81"}]}},
    });
    lab.infra.create(service).await
}

async fn is_taken_over_in_place(lab: &Lab, before: &Value) {
    let after = lab.infra.get(&lab.service(text(before, "/metadata/name"))).await;
    assert_eq!(after["metadata"]["labels"]["app.kubernetes.io/managed-by"], "infralb");
    for kept in ["/metadata/uid", "/spec/ports", "/status"] {
        assert_eq!(after.pointer(kept), before.pointer(kept));
    }
}

/// Makes the cluster `new`, and takes `old` over from CAPK.
async fn start_clusters(lab: &Lab) {
    lab.ready_cluster("new", "192.0.2.80").await;

    let selector = json!({CLUSTER_NAME: "old", "cluster.x-k8s.io/role": "control-plane"});
    let labels = json!({CLUSTER_NAME: "old"});
    let before = upstreams(lab, "old-lb", labels, selector, json!({"port": 6443})).await;
    let mut object = kubevirt_cluster(lab.ns, "old");
    object["metadata"]["finalizers"] = json!(["kubevirtcluster.infrastructure.cluster.x-k8s.io"]);
    object["spec"]["controlPlaneEndpoint"] = json!({"host": "192.0.2.81", "port": 6443});
    lab.cause(&lab.management.owned(object, "KubeadmControlPlane").await, "Available").await;
    let is_published =
        |service: &Value| service["metadata"]["annotations"]["infralb.io/published"].is_string();
    lab.infra.until(&lab.service("old-lb"), is_published).await;
    is_taken_over_in_place(lab, &before).await;
}

async fn edit_and_delete_clusters(lab: &Lab) {
    let clusters = [("new", "192.0.2.80:6443"), ("old", "192.0.2.81:6443")];
    for (name, endpoint) in clusters {
        let object = path("kubevirtclusters", lab.ns, name);
        lab.management.annotate(&object, json!({"infralb.io/extra-ports": "22"})).await;
        let service = lab.service(&format!("{name}-lb"));
        lab.infra.until(&service, |service| service["spec"]["ports"][1]["port"] == 22).await;
        assert_eq!(published(&lab.cause(&object, "Available").await), endpoint);
        lab.management.delete(&object).await;
    }
    for (name, _) in clusters {
        lab.management.vanishes(&path("kubevirtclusters", lab.ns, name)).await;
    }
    assert_eq!(lab.infra.list(&lab.service("")).await, [Value::Null; 0]);
}

/// Starts `program`'s tenant controller, which serves `new` and takes `old` over.
async fn start_services(lab: &Lab, tenant: &Tenant, program: &str) -> Daemon {
    let old = tenant.service("old", json!({"ports": [{"port": 80, "nodePort": 30080}]})).await;
    let finalizers = ["service.kubernetes.io/load-balancer-cleanup"];
    tenant.kube.patch(&at("old"), json!({"metadata": {"finalizers": finalizers}})).await;
    let labels = json!({
        CLUSTER_NAME: "prod",
        "cluster.x-k8s.io/tenant-service-name": "old",
        "cluster.x-k8s.io/tenant-service-namespace": "default",
    });
    let selector = json!({CLUSTER_NAME: "prod", "cluster.x-k8s.io/role": "worker"});
    let port = json!({"port": 80, "targetPort": 30080});
    let before = upstreams(lab, &old, labels, selector, port).await;

    let controller = Daemon::start(lab.command(program, "tenant-controller")).await;
    let new = tenant.service("new", json!({})).await;
    lab.infra.assign(&lab.service(&new), json!([{"ip": "192.0.2.80"}])).await;
    for name in ["new", "old"] {
        tenant.cause(name, "Available").await;
    }
    is_taken_over_in_place(lab, &before).await;
    controller
}

/// Deletes one Service by itself, and the other with its cluster.
async fn edit_and_delete_services(lab: &Lab, tenant: &Tenant) {
    for (name, ip) in [("new", "192.0.2.80"), ("old", "192.0.2.81")] {
        let edit = json!({"spec": {"sessionAffinity": "ClientIP"}});
        let ours = lab.service(&infra_name(&tenant.kube.patch(&at(name), edit).await));
        lab.infra.until(&ours, |service| service["spec"]["sessionAffinity"] == "ClientIP").await;
        let theirs = tenant.cause(name, "Available").await;
        assert_eq!(text(&theirs, "/status/loadBalancer/ingress/0/ip"), ip);
    }
    tenant.kube.delete(&at("new")).await;
    tenant.kube.vanishes(&at("new")).await;
    assert_eq!(lab.infra.list(&lab.service("")).await.len(), 1);

    let object = path("kubevirtclusters", lab.ns, "prod");
    lab.management.delete(&object).await;
    lab.management.vanishes(&object).await;
    assert_eq!(lab.infra.list(&lab.service("")).await, [Value::Null; 0]);
}

/// The Services but for what this release records on them.
async fn services(lab: &Lab) -> Vec<Value> {
    let mut services = lab.infra.list(&lab.service("")).await;
    for metadata in services.iter_mut().map(|service| &mut service["metadata"]) {
        let annotations = metadata["annotations"].as_object_mut().unwrap();
        annotations.retain(|key, _| {
            !["infralb.io/management", "infralb.io/revision", "infralb.io/published"]
                .contains(&key.as_str())
        });
        metadata["managedFields"].take();
        metadata["resourceVersion"].take();
    }
    services
}

/// Replaces the release by the new programs, which must change neither of the two Services.
async fn upgrade(lab: &mut Lab, old: Daemon, command: &str) -> Daemon {
    drop(old);
    serve(lab, INFRALB).await;
    let before = services(lab).await;
    // Later passes start from whatever the new controller has stored in its first.
    let line = format!("{command} --resync 200ms");
    let new = lab.start(&line).await;
    until("both Services are ensured again and again", async || {
        lab.server.metric("infralb_streams").await == 2
            && answered(&lab.server, "EnsureLoadBalancer").await >= 10
    })
    .await;
    assert_eq!(services(lab).await, before);
    new
}

/// An edit stands refused, and then `controller` meets `server` while one cluster comes and one goes.
async fn clusters_wait(ns: &'static str, controller: &str, server: &str, why: &str) {
    let mut lab = lab_served_by(ns, &release()).await;
    let old = Daemon::start(lab.command(&release(), "controller")).await;
    start_clusters(&lab).await;
    let [new, going] = ["new", "old"].map(|name| path("kubevirtclusters", lab.ns, name));
    lab.management.annotate(&new, json!({"infralb.io/load-balancer-ip": "192.0.2.99"})).await;
    lab.cause(&new, "WouldDisrupt").await;
    drop(old);
    serve(&mut lab, server).await;
    let before = lab.infra.get(&lab.service("new-lb")).await;
    let coming =
        lab.management.owned(kubevirt_cluster(lab.ns, "coming"), "KubeadmControlPlane").await;
    lab.management.delete(&going).await;

    let mixed = Daemon::start(lab.command(controller, "controller --outage-grace 1s")).await;
    for object in [&new, &coming] {
        lab.management
            .until(object, |object| text(available(object), "/message").contains(why))
            .await;
    }
    assert_eq!(lab.infra.get(&lab.service("new-lb")).await, before);
    assert!(lab.infra.get(&lab.service("coming-lb")).await.is_null());

    drop(mixed);
    serve(&mut lab, INFRALB).await;
    let _new = lab.start("controller").await;
    lab.cause(&new, "WouldDisrupt").await;
    lab.infra.appears(&lab.service("coming-lb")).await;
    lab.management.vanishes(&going).await;
    assert!(lab.infra.get(&lab.service("old-lb")).await.is_null());
    assert_eq!(lab.infra.get(&lab.service("new-lb")).await["spec"], before["spec"]);
}

async fn tenants_wait(ns: &'static str, controller: &str, server: &str, why: &str) {
    let mut lab = lab_served_by(ns, &release()).await;
    let tenant = tenant_of(&lab).await;
    drop(start_services(&lab, &tenant, &release()).await);
    serve(&mut lab, server).await;
    let before = lab.infra.list(&lab.service("")).await;
    let mixed = Daemon::start(lab.command(controller, "tenant-controller --outage-grace 1s")).await;
    lab.management.event(lab.ns, "prod", why).await;
    assert_eq!(lab.infra.list(&lab.service("")).await, before);

    let _new = upgrade(&mut lab, mixed, "tenant-controller").await;
    edit_and_delete_services(&lab, &tenant).await;
}

#[tokio::test]
#[ignore = "needs INFRALB_TEST_RELEASE"]
async fn an_old_controller_waits() {
    clusters_wait("old-controller", &release(), INFRALB, "pgrade").await;
}

#[tokio::test]
#[ignore = "needs INFRALB_TEST_RELEASE"]
async fn a_new_controller_waits() {
    clusters_wait("old-server", INFRALB, &release(), "server is older").await;
}

#[tokio::test]
#[ignore = "needs INFRALB_TEST_RELEASE"]
async fn an_old_tenant_controller_waits() {
    tenants_wait("old-tenants", &release(), INFRALB, "pgrade").await;
}

#[tokio::test]
#[ignore = "needs INFRALB_TEST_RELEASE"]
async fn a_new_tenant_controller_waits() {
    tenants_wait("new-tenants", INFRALB, &release(), "server is older").await;
}

#[tokio::test]
async fn format_1_is_still_read() {
    let lab = Lab::new("format-1").await;
    lab.infra.namespace(lab.ns).await;
    let published = json!({"kind": "Ingress", "host": "192.0.2.81", "port": 6443});
    let mut service = capk::service(lab.ns, "prod");
    service["metadata"]["labels"]["app.kubernetes.io/managed-by"] = "infralb".into();
    service["metadata"]["annotations"] = json!({
        "infralb.io/owner": format!("KubevirtCluster/{}/prod", lab.ns),
        "infralb.io/published": published.to_string(),
    });
    service["status"] = json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.81"}]}});
    let before = lab.infra.create(service).await;
    let placement = json!({"name": "prod-lb", "service": "prod-lb", "namespace": lab.ns, "published": published});
    let mut object = capk::object(lab.ns, "prod", "192.0.2.81");
    object["metadata"]["finalizers"] = json!(["infralb.io/load-balancer"]);
    object["metadata"]["annotations"] =
        json!({capk::MANAGED_BY: "infralb", "infralb.io/placement": placement.to_string()});
    // The placement, and not the template, says where the Service is.
    object["spec"]["controlPlaneServiceTemplate"]["metadata"] =
        json!({"namespace": "format-1-edited"});
    let object = lab.management.owned(object, "KubeadmControlPlane").await;

    let _controller = lab.start("controller").await;
    lab.cause(&object, "Available").await;
    is_taken_over_in_place(&lab, &before).await;
    lab.management.delete(&object).await;
    lab.management.vanishes(&object).await;
    assert_eq!(lab.infra.list(&lab.service("")).await, [Value::Null; 0]);
}

#[tokio::test]
#[ignore = "needs INFRALB_TEST_RELEASE"]
async fn clusters_survive_the_upgrade() {
    let mut lab = lab_served_by("stored-clusters", &release()).await;
    let old = Daemon::start(lab.command(&release(), "controller")).await;
    start_clusters(&lab).await;
    let _new = upgrade(&mut lab, old, "controller").await;
    edit_and_delete_clusters(&lab).await;
}

#[tokio::test]
#[ignore = "needs INFRALB_TEST_RELEASE"]
async fn tenant_services_survive_the_upgrade() {
    let mut lab = lab_served_by("stored-tenants", &release()).await;
    let tenant = tenant_of(&lab).await;
    let old = start_services(&lab, &tenant, &release()).await;
    let _new = upgrade(&mut lab, old, "tenant-controller").await;
    edit_and_delete_services(&lab, &tenant).await;
}

#[tokio::test]
#[ignore = "needs INFRALB_TEST_RELEASE"]
async fn a_new_cli_refuses_an_old_server() {
    let lab = lab_served_by("new-cli", &release()).await;
    assert_eq!(run(lab.command(&release(), "ensure web --port 80 --secret infra")).await.0, 0);
    let before = lab.infra.list(&lab.service("")).await;
    for line in ["prune --owner web", "delete web", "ensure web --port 81"] {
        let (exit, _, error) = run(lab.cli(&format!("{line} --secret infra"))).await;
        assert!(exit == 5 && error.contains("server is older"), "{line}: {exit} {error}");
    }
    assert_eq!(lab.infra.list(&lab.service("")).await, before);
}
