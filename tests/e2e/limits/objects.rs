//! Objects that are huge, cannot be decoded, or are another's.

use infralb::v1;
use serde_json::{Value, json};
use testbed::{
    ControlPlane, Setup, crds, eventually,
    fixtures::{kubevirt_cluster, text},
    path,
};
use tonic::Code;

use super::capped::{DESCRIPTORS, cap, capped, resident_mib};
use crate::support::lab::*;

fn service(namespace: &str, name: &str) -> Value {
    json!({"kind": "Service", "metadata": {"name": name, "namespace": namespace}, "spec": {"ports": [{"port": 80}]}})
}

/// It has the server watch the whole infra cluster.
async fn list_everywhere(lab: &Lab) -> Vec<String> {
    let request = v1::ListLoadBalancersRequest {
        owner: lab.target("").owner,
        kubeconfig_secret: lab.target("").kubeconfig_secret,
        ..Default::default()
    };
    let page = lab.rpc.clone().list_load_balancers(request).await.unwrap().into_inner();
    page.load_balancers.into_iter().map(|balancer| balancer.service_name).collect()
}

/// Kubernetes keeps whatever time a user writes into `managedFields`.
async fn set_time(lab: &Lab, service: &str, time: &str) {
    let mut managers = lab.infra.get(service).await["metadata"]["managedFields"].take();
    for (index, manager) in managers.as_array_mut().unwrap().iter_mut().enumerate() {
        // Under this test's own name, the time would become that of this write.
        manager["manager"] = format!("other-{index}").into();
        manager["time"] = time.into();
    }
    // A write that changes nothing else is dropped.
    let metadata =
        json!({"managedFields": managers, "annotations": {"example.net/at": &time[..4]}});
    let written = lab.infra.patch(service, json!({"metadata": metadata})).await;
    assert!(written.to_string().contains(time));
}

#[tokio::test]
async fn an_undecodable_service_fails_alone() {
    const END_OF_TIME: &str = "9999-12-31T23:59:59Z";
    let infra = Spare::take().await;
    let mut lab = cap(Lab::on(&MANAGEMENT, &infra, "odd", "").await, "", DESCRIPTORS).await;
    lab.ensure("healthy", |_| ()).await;
    let as_neighbour = |request: &mut v1::EnsureLoadBalancerRequest| {
        target(request).owner.as_mut().unwrap().name = "neighbour".into();
    };
    lab.try_ensure("odd", as_neighbour).await.unwrap();
    lab.infra.create(service("default", "foreign")).await;
    assert_eq!(list_everywhere(&lab).await, ["healthy"]);
    let mut watch = lab.watch("odd").await;
    for service in [lab.service("odd"), path("services", "default", "foreign")] {
        set_time(&lab, &service, END_OF_TIME).await;
    }
    assert_says(watch.end().await.message(), &["odd/odd cannot be decoded"]);

    // First through the watch, then through a new list.
    for port_number in [81, 82] {
        lab.server.process.says("default/foreign cannot be decoded").await;
        lab.ensure("healthy", |spec| spec.ports = vec![port(port_number)]).await;
        let words = ["odd/odd cannot be decoded", "timestamp", "--show-managed-fields"];
        let refused = lab.try_ensure("odd", as_neighbour).await;
        assert_error(refused, Code::InvalidArgument, "INFRA_REJECTED", &words);
        lab.server.restart().await;
        lab.rpc = connect(&lab.server);
        assert_eq!(list_everywhere(&lab).await, ["healthy"]);
    }
    let prune = async |owner: &str| {
        let mut request = v1::PruneLoadBalancersRequest {
            owner: lab.target("").owner,
            kubeconfig_secret: lab.target("").kubeconfig_secret,
            ..Default::default()
        };
        request.owner.as_mut().unwrap().name = owner.into();
        lab.rpc.clone().prune_load_balancers(request).await
    };
    prune("owner").await.unwrap();
    lab.infra.vanishes(&lab.service("healthy")).await;
    assert_error(prune("neighbour").await, Code::InvalidArgument, "INFRA_REJECTED", &["odd/odd"]);

    set_time(&lab, &lab.service("odd"), "2026-01-01T00:00:00Z").await;
    lab.try_ensure("odd", as_neighbour).await.unwrap();
}

#[tokio::test]
async fn bulky_neighbours_are_not_cached() {
    const NEIGHBOURS: usize = 130;
    let _turn = HEAVY.lock().await;
    let plane = ControlPlane::start(Setup::default()).await;
    crds::install_usual(&plane.kube()).await;
    let lab = cap(Lab::on(&plane, &plane, "slim", "").await, "", DESCRIPTORS).await;
    let bulk = json!({"example.net/bulk": "x".repeat((256 << 10) - 100)});
    let create_neighbours = async |range: std::ops::Range<usize>| {
        for index in range {
            let mut object = service("default", &format!("bulky-{index}"));
            object["metadata"]["annotations"] = bulk.clone();
            object["spec"]["clusterIP"] = "None".into();
            lab.infra.create(object).await;
        }
    };
    create_neighbours(0..NEIGHBOURS).await;
    for index in 0..NEIGHBOURS {
        let mut object = kubevirt_cluster("default", &format!("bulky-{index}"));
        object["metadata"]["annotations"] = bulk.clone();
        lab.management.create(object).await;
    }
    assert_eq!(list_everywhere(&lab).await, [""; 0]);
    let mut everywhere = lab.cli("controller");
    everywhere.env_remove("INFRALB_NAMESPACE");
    let _controller = testbed::Daemon::start(everywhere).await;
    lab.ready_cluster("prod", "192.0.2.70").await;

    let before = resident_mib(&lab.server);
    create_neighbours(NEIGHBOURS..3 * NEIGHBOURS).await;
    // The same watch brings this one, after the others.
    lab.ready_cluster("last", "192.0.2.71").await;
    let grown = resident_mib(&lab.server).saturating_sub(before);
    assert!(grown < 20, "65 MiB of others' annotations took {grown} MiB");

    // One that is named is read whole: a take-over must know every annotation.
    let mut object = service(lab.ns, "adopted");
    object["metadata"]["annotations"] =
        json!({"example.net/bulk": "x".repeat(100 << 10), "example.net/kept": "as it is"});
    lab.infra.create(object).await;
    lab.ready_cluster("later", "192.0.2.72").await;
    let adopted = lab.try_ensure("adopted", |request| {
        request.adopt = true;
        spec(request).annotations = [("example.net/kept".into(), "as it is".into())].into();
    });
    let changed = adopted.await.unwrap().changed_fields;
    assert!(!changed.iter().any(|field| field.contains("example.net")), "{changed:?}");
}

#[tokio::test]
async fn a_neighbours_service_stays_hidden() {
    let flags = "--shared-secret-namespace curious-shared";
    let lab = cap(Lab::new("curious").await, flags, DESCRIPTORS).await;
    lab.management.namespace("curious-shared").await;
    let shared = [("kubeconfig", &*INFRA.admin_config()), ("namespace", lab.ns)];
    lab.management.secret("curious-shared", "infra", &shared).await;
    for name in ["vault", "clash-lb"] {
        let as_bank = |request: &mut v1::EnsureLoadBalancerRequest| {
            target(request).owner.as_mut().unwrap().namespace = "private-bank".into();
            target(request).kubeconfig_secret.as_mut().unwrap().namespace = "curious-shared".into();
        };
        lab.try_ensure(name, as_bank).await.unwrap();
        lab.infra.assign(&lab.service(name), json!([{"ip": "192.0.2.73"}])).await;
    }
    lab.ensure("own", |_| ()).await;
    lab.infra.assign(&lab.service("own"), json!([{"ip": "192.0.2.74"}])).await;
    let _controller = capped(&lab, "controller", DESCRIPTORS).await;

    let published = json!({"kind": "Ingress", "host": "192.0.2.1", "port": 6443});
    let forged = json!({"name": "vault", "namespace": lab.ns, "service": "vault", "existing": true, "published": published});
    let existing = |name: &str| json!({"infralb.io/existing-service": name});
    for (name, annotations, reason) in [
        ("peek", existing("vault"), "NameTaken"),
        ("forged", json!({"infralb.io/placement": forged.to_string()}), "WouldDisrupt"),
        ("clash", json!({}), "NameTaken"),
        ("friend", existing("own"), "Available"),
    ] {
        let mut object = kubevirt_cluster(lab.ns, name);
        object["spec"]["infraClusterSecretRef"]["namespace"] = "curious-shared".into();
        let held = object["metadata"]["annotations"].as_object_mut().unwrap();
        held.extend(annotations.as_object().unwrap().clone());
        let object = lab.management.owned(object, "KubeadmControlPlane").await;
        let object = lab.cause(&object, reason).await;
        let events = eventually(async || {
            let events = lab.management.events(lab.ns, name).await;
            if events.is_empty() { Err("no Event".into()) } else { Ok(events) }
        });
        let shown = format!("{object} {:?}", events.await);
        assert!(!shown.contains("private-bank") && !shown.contains("192.0.2.73"), "{shown}");
        let host = text(&object, "/spec/controlPlaneEndpoint/host");
        assert_eq!(host, if name == "friend" { "192.0.2.74" } else { "" });
    }
}
