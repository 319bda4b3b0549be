//! Cluster API's life cycle, and an address that survives edits, accidents and outages.

use std::time::Duration;

use serde_json::{Value, json};
use testbed::{
    ControlPlane, Daemon, Link, Proxy, Scratch, Setup, Webhook, crds,
    fixtures::{condition, kubevirt_cluster, rule, text},
    path, until,
};

use crate::{
    management::{IP, manages},
    support::lab::*,
};

/// Pauses a Cluster, and returns it once that has given its KubevirtCluster a pass.
async fn pause(lab: &Lab, controller: &Daemon, name: &str) -> Value {
    lab.touch(controller, &path("kubevirtclusters", lab.ns, name)).await;
    let count = || passes(controller, lab.ns, name).len();
    let before = count();
    let cluster = path("clusters", lab.ns, name);
    let paused = lab.management.patch(&cluster, json!({"spec": {"paused": true}})).await;
    until("the pause is seen", async || count() > before).await;
    paused
}

#[tokio::test]
async fn only_managed_objects_are_touched() {
    let lab = Lab::new("untouched").await;
    let controller = lab.start_verbose("controller").await;
    let named = |name: &str, manager: &str| {
        let mut object = kubevirt_cluster(lab.ns, name);
        object["metadata"]["annotations"]["cluster.x-k8s.io/managed-by"] = manager.into();
        object
    };
    lab.management.owned(named("kamaji", "kamaji"), KUBEADM).await;
    lab.management.owned(named("shouting", "INFRALB"), KUBEADM).await;
    lab.management.create(named("orphan", "infralb")).await;
    let mut paused = named("paused", "infralb");
    paused["metadata"]["annotations"]["cluster.x-k8s.io/paused"] = "".into();
    let paused = lab.management.owned(paused, KUBEADM).await;
    let before = lab.management.list(&path("kubevirtclusters", lab.ns, "")).await;
    for object in &before {
        if object["metadata"]["annotations"]["cluster.x-k8s.io/managed-by"] == "infralb" {
            lab.reconciled(&controller, object).await;
        }
        assert!(object["metadata"]["finalizers"].is_null() && object["status"].is_null());
    }
    // These were made first, and get no pass at all.
    for name in ["kamaji", "shouting"] {
        assert_eq!(passes(&controller, lab.ns, name), [0; 0]);
    }
    assert_eq!(lab.management.list(&path("kubevirtclusters", lab.ns, "")).await, before);
    assert_eq!(lab.infra.list(&lab.service("")).await, [Value::Null; 0]);

    lab.management.annotate(&paused, json!({"cluster.x-k8s.io/paused": null})).await;
    lab.infra.appears(&lab.service("paused-lb")).await;
}

#[tokio::test]
async fn a_pause_holds_every_change() {
    let lab = Lab::new("pause").await;
    let mut controller = lab.start_verbose("controller").await;
    let (object, service, cluster) = (
        lab.ready_cluster("prod", "192.0.2.20").await,
        lab.service("prod-lb"),
        path("clusters", lab.ns, "prod"),
    );
    lab.age(&object).await;
    let is_paused = async |status: &str| {
        lab.management
            .until(&object, |object| condition(object, "Paused")["status"] == status)
            .await;
    };
    is_paused("False").await;
    pause(&lab, &controller, "prod").await;
    is_paused("True").await;
    let before = lab.infra.get(&service).await;
    let edited = lab.management.annotate(&object, json!({"infralb.io/extra-ports": "22"})).await;
    lab.reconciled(&controller, &edited).await;
    assert_eq!(lab.infra.get(&service).await, before);
    lab.management.patch(&cluster, json!({"spec": {"paused": false}})).await;
    lab.infra.until(&service, |service| service["spec"]["ports"][1]["port"] == 22).await;
    is_paused("False").await;

    controller.process.kill();
    lab.management.patch(&cluster, json!({"spec": {"paused": true}})).await;
    lab.management.delete(&object).await;
    let deleting = lab.management.get(&object).await;
    controller.restart().await;
    lab.reconciled(&controller, &deleting).await;
    assert!(!lab.infra.get(&service).await.is_null());
    lab.management.delete(&cluster).await;
    lab.management.vanishes(&object).await;
    assert!(lab.infra.get(&service).await.is_null());
}

#[tokio::test]
async fn a_deleting_cluster_is_not_ready() {
    let lab = Lab::new("not-ready").await;
    let _controller = lab.start("controller").await;
    let (object, service) = (lab.ready_cluster("prod", "192.0.2.20").await, lab.service("prod-lb"));
    lab.age(&object).await;
    lab.infra.patch(&service, json!({"metadata": {"finalizers": ["example.net/hold"]}})).await;
    lab.management
        .patch(
            &object,
            json!({"metadata": {"finalizers": ["infralb.io/load-balancer", "example.net/hold"]}}),
        )
        .await;
    lab.management.delete(&object).await;
    let blocked = lab.cause(&object, "FinalizerPending").await;
    let ready = condition(&blocked, "Ready");
    assert_eq!((&ready["status"], &ready["reason"]), (&json!("False"), &json!("Deleting")));

    lab.infra.patch(&service, json!({"metadata": {"finalizers": null}})).await;
    let outlived = lab.cause(&object, "Deleting").await;
    assert_eq!(condition(&outlived, "EndpointServing")["status"], "False");
}

#[tokio::test]
async fn clusterctl_move_keeps_the_service() {
    let (source, target) = (Lab::new("move").await, Lab::on(&SECOND, &INFRA, "move", "").await);
    let controller = source.start_verbose("controller").await;
    let _successor = target.start("controller").await;
    let (object, cluster) =
        (source.ready_cluster("prod", IP).await, path("clusters", "move", "prod"));
    let before = source.infra.get(&source.service("prod-lb")).await;

    let paused = pause(&source, &controller, "prod").await;
    let copy = |object: &Value| {
        let meta = &object["metadata"];
        let metadata = json!({"name": meta["name"], "namespace": meta["namespace"], "annotations": meta["annotations"], "finalizers": meta["finalizers"]});
        json!({"apiVersion": object["apiVersion"], "kind": object["kind"], "metadata": metadata, "spec": object["spec"]})
    };
    let original = source.management.get(&object).await;
    let mut moved = copy(&original);
    moved["metadata"]["ownerReferences"] = original["metadata"]["ownerReferences"].clone();
    moved["metadata"]["ownerReferences"][0]["uid"] =
        target.management.create(copy(&paused)).await["metadata"]["uid"].take();
    target.management.create(moved).await;
    source
        .management
        .annotate(&object, json!({"clusterctl.cluster.x-k8s.io/delete-for-move": ""}))
        .await;
    source.management.delete(&object).await;
    source.management.delete(&cluster).await;
    source.touch(&controller, &object).await;
    source.management.patch(&object, json!({"metadata": {"finalizers": null}})).await;
    target.management.patch(&cluster, json!({"spec": {"paused": false}})).await;

    let arrived = target.cause(&object, "Available").await;
    assert_eq!(
        (published(&arrived), &arrived["status"]["ready"]),
        (format!("{IP}:6443"), &json!(true))
    );
    assert_runs_as_before(&source.infra.get(&source.service("prod-lb")).await, &before);
    manages(&target, &object, 1).await;

    let home = source.management.cluster(source.ns, "prod", KUBEADM).await;
    target.management.move_to(&object, &source.management, &home).await;
    manages(&source, &object, 2).await;
    let after = source.infra.get(&source.service("prod-lb")).await;
    assert_eq!(after["metadata"]["uid"], before["metadata"]["uid"]);

    // Whichever has it last deletes it.
    let abroad = arrived["metadata"]["ownerReferences"][0].clone();
    source.management.move_to(&object, &target.management, &abroad).await;
    manages(&target, &object, 3).await;
    target.remove(&object).await;
    assert_eq!(source.infra.list(&source.service("")).await, [Value::Null; 0]);
}

#[tokio::test]
async fn a_waiting_deletion_says_why() {
    let lab = Lab::new("leaving").await;
    let proxy = lab.use_proxy().await;
    let _controller = lab.start("controller").await;
    let mut objects = Vec::new();
    for name in ["outage", "secret", "abandoned", "held"] {
        objects.push(lab.ready_cluster(name, "192.0.2.22").await);
    }
    proxy.set(Link::Cut);
    lab.management.delete(&objects[0]).await;
    assert_says(
        text(available(&lab.cause(&objects[0], "InfraUnreachable").await), "/message"),
        &["Deletion waits", "infralb.io/abandon"],
    );
    proxy.set(Link::Up);
    lab.management.vanishes(&objects[0]).await;

    lab.management.delete(&path("secrets", lab.ns, "infra")).await;
    lab.cause(&objects[1], "SecretNotFound").await;
    for object in &objects[1..3] {
        lab.management.delete(object).await;
        lab.management
            .until(object, |object| {
                text(available(object), "/message")
                    .starts_with("Deletion waits: Secret leaving/infra")
            })
            .await;
    }
    lab.management.annotate(&objects[2], json!({"infralb.io/abandon": "true"})).await;
    lab.management.vanishes(&objects[2]).await;
    assert_says(
        &lab.management.event(lab.ns, "abandoned", "Abandoned").await,
        &["leaving/abandoned-lb"],
    );
    lab.management.secret(lab.ns, "infra", &[("kubeconfig", &INFRA.admin_config())]).await;
    lab.management.vanishes(&objects[1]).await;

    lab.infra
        .patch(&lab.service("held-lb"), json!({"metadata": {"finalizers": ["example.net/cloud"]}}))
        .await;
    lab.management.delete(&objects[3]).await;
    lab.cause(&objects[3], "FinalizerPending").await;
    lab.infra.patch(&lab.service("held-lb"), json!({"metadata": {"finalizers": null}})).await;
    lab.management.vanishes(&objects[3]).await;
    let left = lab.infra.list(&lab.service("")).await;
    assert_eq!(
        left.iter().map(|service| text(service, "/metadata/name")).collect::<Vec<_>>(),
        ["abandoned-lb"]
    );
}

#[tokio::test]
async fn a_late_create_is_deleted_too() {
    let lab = Lab::new("straggler").await;
    lab.infra.namespace(lab.ns).await;
    let admission = Webhook::start(&lab.infra, lab.ns, "CREATE", &["services"]).await;
    for name in ["unanswered", "restarted"] {
        let proxy = Proxy::start(lab.server.port).await;
        let line = format!("controller --server http://127.0.0.1:{}", proxy.port);
        let mut controller = lab.start(&line).await;
        let second = lab.replica().await;
        admission.hold(Duration::from_secs(9));
        let object = lab.management.owned(kubevirt_cluster(lab.ns, name), KUBEADM).await;
        until("the create is held", async || admission.held() == 1).await;

        // The Delete goes to a replica that knows nothing of the create.
        lab.management.delete(&object).await;
        proxy.redirect(second.port);
        if name == "restarted" {
            controller.restart().await;
        } else {
            proxy.set(Link::Cut);
            until("the Ensure is cut off", async || proxy.connections() == 0).await;
            proxy.set(Link::Up);
        }
        until("a Delete is answered", async || answered(&second, "DeleteLoadBalancer").await > 0)
            .await;
        admission.release();
        lab.management.vanishes(&object).await;
        assert!(lab.infra.get(&lab.service(&format!("{name}-lb"))).await.is_null(), "{name}");
        let late = |line: &str| line.contains("created the Service") && line.contains(name);
        assert!(lab.server.process.log().lines().any(late), "{name}: the create never arrived");
    }
}

#[tokio::test]
async fn a_bypassed_finalizer_leaks_nothing() {
    let lab = Lab::new("bypassed").await;
    let _controller = lab.start("controller").await;
    let mut manifest = kubevirt_cluster(lab.ns, "prod");
    let annotations = manifest["metadata"]["annotations"].take();
    let object = lab.management.owned(manifest, KUBEADM).await;

    // Admission holds the deletion after it has seen no finalizer.
    let admission = Webhook::start(&lab.management, lab.ns, "DELETE", &["kubevirtclusters"]).await;
    admission.hold(Duration::from_secs(25));
    let service = lab.service("prod-lb");
    tokio::join!(lab.management.delete(&object), async {
        until("the deletion is held", async || admission.held() == 1).await;
        lab.management.annotate(&object, annotations).await;
        lab.infra.appears(&service).await;
        admission.release();
    });
    assert!(lab.management.get(&object).await.is_null());
    lab.infra.vanishes(&service).await;
}

#[tokio::test]
async fn a_disruptive_edit_is_refused() {
    let lab = Lab::new("disrupt").await;
    let _controller = lab.start("controller").await;
    let (object, service) = (lab.ready_cluster("prod", "192.0.2.23").await, lab.service("prod-lb"));
    let before = lab.infra.get(&service).await;
    let retype = |service_type| json!({"spec": {"controlPlaneServiceTemplate": {"spec": {"type": service_type}}}});
    let option = |key: &str, value: Value| json!({"metadata": {"annotations": {format!("infralb.io/{key}"): value}}});
    for (edit, undo) in [
        (retype("NodePort"), retype("LoadBalancer")),
        (option("port", json!("443")), option("port", Value::Null)),
        (option("load-balancer-ip", json!("192.0.2.99")), option("load-balancer-ip", Value::Null)),
        (option("existing-service", json!("other")), option("existing-service", Value::Null)),
    ] {
        lab.management.patch(&object, edit).await;
        let refused = lab.cause(&object, "WouldDisrupt").await;
        assert_eq!(
            (&refused["status"]["ready"], &lab.infra.get(&service).await),
            (&json!(true), &before)
        );
        lab.management.patch(&object, undo).await;
        lab.cause(&object, "Available").await;
    }
    lab.infra
        .patch(&service, json!({"spec": {"selector": {"cluster.x-k8s.io/role": "worker"}}}))
        .await;
    lab.infra.until(&service, |service| service["spec"] == before["spec"]).await;
    lab.management.patch(&object, json!({"spec": {"controlPlaneEndpoint": null}})).await;
    lab.management.until(&object, |object| published(object) == "192.0.2.23:6443").await;
}

#[tokio::test]
async fn a_deleted_service_asks_for_its_address() {
    let lab = Lab::new("accident").await;
    let mut controller = lab.start("controller").await;
    for (name, service_type, reason, pointer) in [
        ("inside", "ClusterIP", "Available", "/spec/clusterIP"),
        ("on-node", "NodePort", "NodeAddressUnstable", "/spec/ports/0/nodePort"),
    ] {
        let mut object = kubevirt_cluster(lab.ns, name);
        object["spec"]["controlPlaneServiceTemplate"]["spec"]["type"] = service_type.into();
        lab.cause(&lab.management.owned(object, KUBEADM).await, reason).await;
        let service = lab.service(&format!("{name}-lb"));
        let before = lab.infra.get(&service).await;
        lab.infra.delete(&service).await;
        let after = lab
            .infra
            .until(&service, |service| {
                !service.is_null() && service["metadata"]["uid"] != before["metadata"]["uid"]
            })
            .await;
        assert_eq!(after.pointer(pointer), before.pointer(pointer));
    }

    let (object, service) =
        (lab.ready_cluster("cloud", "192.0.2.24").await, lab.service("cloud-lb"));
    lab.infra.delete(&service).await;
    lab.infra.until(&service, |service| service["spec"]["loadBalancerIP"] == "192.0.2.24").await;
    lab.infra.assign(&service, json!([{"ip": "192.0.2.25"}])).await;
    let moved = lab.cause(&object, "AddressChanged").await;
    assert_says(text(available(&moved), "/message"), &["192.0.2.24:6443", "192.0.2.25:6443"]);
    assert_eq!(
        (published(&moved).as_str(), &available(&moved)["status"], &moved["status"]["ready"]),
        ("192.0.2.24:6443", &json!("False"), &json!(true))
    );

    controller.process.kill();
    let ip = lab.infra.get(&lab.service("inside-lb")).await["spec"]["clusterIP"].take();
    lab.infra.delete(&lab.service("inside-lb")).await;
    lab.infra.create(json!({"kind": "Service", "metadata": {"name": "thief", "namespace": lab.ns}, "spec": {"clusterIP": ip, "ports": [{"port": 80}]}})).await;
    controller.restart().await;
    lab.cause(&path("kubevirtclusters", lab.ns, "inside"), "AddressChanged").await;
}

#[tokio::test]
async fn an_outage_never_turns_ready_false() {
    let mut lab = Lab::new("outage").await;
    let proxy = lab.use_proxy().await;
    let _controller = lab.start("controller --outage-grace 200ms").await;
    let object = lab.ready_cluster("prod", "192.0.2.26").await;
    let since =
        condition(&lab.management.get(&object).await, "Ready")["lastTransitionTime"].clone();
    let still_ready = |object: Value| {
        let ready = condition(&object, "Ready");
        assert_eq!((&ready["status"], &ready["lastTransitionTime"]), (&json!("True"), &since));
        assert_eq!(object["status"]["ready"], true);
    };

    proxy.set(Link::Cut);
    still_ready(lab.cause(&object, "InfraUnreachable").await);
    proxy.set(Link::Up);
    still_ready(lab.cause(&object, "Available").await);
    lab.server.process.kill();
    still_ready(lab.cause(&object, "ServerUnreachable").await);
    lab.server.restart().await;
    still_ready(lab.cause(&object, "Available").await);
}

#[tokio::test]
async fn every_crd_release_settles() {
    let plane = ControlPlane::start(Setup { audit: true, ..Setup::default() }).await;
    let (lab, scratch) = (Lab::on(&plane, &INFRA, "releases", "").await, Scratch::default());
    let kube = &lab.management;
    kube.account(lab.ns, "controller").await;
    kube.grant((lab.ns, "controller"), "", &[rule("*", "*")]).await;
    let config = scratch.write(
        "kubeconfig",
        plane.config(
            plane.port,
            &json!({"token": kube.token(lab.ns, "controller", &[]).await}),
            lab.ns,
        ),
    );
    let mut controller = Daemon::run(
        INFRALB,
        &format!("controller --kubeconfig {config} --server {}", lab.server.url()),
    )
    .await;
    controller.process.says("waiting for the CRD kubevirtclusters").await;

    let writes =
        || plane.requests(lab.ns).iter().filter(|request| request.starts_with("patch")).count();
    let mut round = 0;
    for core in crds::releases("capi") {
        crds::install(kube, &core.crds).await;
        for release in crds::releases("capk").into_iter().chain(crds::releases("virtink")) {
            let crd = release
                .crds
                .iter()
                .find(|crd| text(crd, "/spec/names/kind").ends_with("Cluster"))
                .unwrap();
            crds::install(kube, std::slice::from_ref(crd)).await;
            round += 1;
            let (name, kind) = (format!("round-{round}"), &crd["spec"]["names"]["kind"]);
            let metadata = json!({"name": name, "namespace": lab.ns, "annotations": {"cluster.x-k8s.io/managed-by": "infralb"}});
            let before = writes();
            let object =
                kube.owned(json!({"kind": kind, "metadata": metadata, "spec": {}}), KUBEADM).await;
            let ready = kube.until(&object, |object| object["status"]["ready"] == true).await;
            let schema = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"]
                ["properties"];
            let keeps_it = schema.is_null() || !schema["initialization"].is_null();
            assert_eq!(
                ready["status"]["initialization"]["provisioned"] == true,
                keeps_it,
                "{}",
                release.name
            );

            // A restart makes it compare its wishes with what the CRD has kept.
            controller.restart().await;
            until("a pass", async || controller.metric("infralb_reconciles_total").await > 0).await;
            assert_eq!(
                writes() - before,
                3,
                "{} with {}: the finalizer, the endpoint and the status",
                release.name,
                core.name
            );
            lab.remove(&object).await;
            crds::uninstall(kube, std::slice::from_ref(crd)).await;
        }
        crds::uninstall(kube, &core.crds).await;
    }
}
