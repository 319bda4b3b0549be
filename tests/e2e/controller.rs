//! The controller of KubevirtClusters and VirtinkClusters. This file has the cases from bug
//! reports, the options and the examples.

mod blocked;
mod events;
mod hand_back;
mod leader;
mod lifecycle;
mod objects;
mod replicas;
mod rivals;
mod takeover;

use serde_json::{Value, json};
use testbed::{
    documents,
    fixtures::{condition, kubevirt_cluster, rule, text},
    path,
};

use crate::support::lab::*;

fn ports(service: &Value) -> Vec<u64> {
    service["spec"]["ports"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|port| port["port"].as_u64())
        .collect()
}

#[tokio::test]
async fn a_missing_namespace_is_created() {
    let lab = Lab::new("platform").await;
    let _controller = lab.start("controller").await;
    lab.infra.namespace("platform-accounts").await;
    let account = ("platform-accounts", "capk");
    lab.infra.account(account.0, account.1).await;
    lab.infra.grant(account, "", &[rule("get list watch create patch", "services events")]).await;
    lab.use_kubeconfig(&INFRA.config(
        INFRA.port,
        &json!({"token": lab.infra.token(account.0, account.1, &[]).await}),
        "default",
    ))
    .await;

    let object = lab
        .management
        .owned(documents(include_str!("../cases/missing-namespace.yaml")).remove(0), KUBEADM)
        .await;
    let stuck = lab.cause(&object, "NamespaceMissing").await;
    assert_says(text(available(&stuck), "/message"), &["\"platform\"", "`create` on `namespaces`"]);
    assert_eq!(
        (&condition(&stuck, "Ready")["status"], &stuck["spec"]["controlPlaneEndpoint"]),
        (&json!("False"), &Value::Null)
    );

    lab.infra.grant(account, "", &[rule("create", "namespaces")]).await;
    lab.infra.assign(&lab.service("edge-2-lb"), json!([{"ip": "192.0.2.10"}])).await;
    let ready = lab.cause(&object, "Available").await;
    assert_eq!(
        (
            published(&ready).as_str(),
            &ready["status"]["ready"],
            &condition(&ready, "Ready")["status"]
        ),
        ("192.0.2.10:6443", &json!(true), &json!("True"))
    );
    let namespace = lab.infra.get(&path("namespaces", "", "platform")).await;
    assert_eq!(
        namespace["metadata"]["annotations"]["infralb.io/owner"],
        "KubevirtCluster/platform/edge-2"
    );
    let selector = json!({"cluster.x-k8s.io/cluster-name": "edge-2", "cluster.x-k8s.io/role": "control-plane"});
    assert_eq!(lab.infra.get(&lab.service("edge-2-lb")).await["spec"]["selector"], selector);
    lab.management.event(lab.ns, "edge-2", "NamespaceMissing").await;
}

#[tokio::test]
async fn a_static_endpoint_is_kept() {
    let lab = Lab::new("static").await;
    let _controller = lab.start("controller").await;
    let case = lab.case(include_str!("../cases/static-endpoint.yaml")).remove(0);
    let fixed = lab.management.owned(case.clone(), KUBEADM).await;
    assert_eq!(
        published(&lab.management.until(&fixed, |object| object["status"]["ready"] == true).await),
        "192.0.2.29:30043"
    );
    assert_eq!(lab.infra.get(&lab.service("fixed-lb")).await["spec"]["type"], "ClusterIP");

    // The second finds the node port taken, gets its Service all the same, and is told.
    for (name, gets_it) in [("first", true), ("second", false)] {
        let mut object = case.clone();
        object["metadata"]["name"] = name.into();
        object["spec"]["controlPlaneServiceTemplate"] = json!({"spec": {"type": "NodePort"}});
        let object = lab.management.owned(object, KUBEADM).await;
        assert_eq!(
            published(
                &lab.management.until(&object, |object| object["status"]["ready"] == true).await
            ),
            "192.0.2.29:30043"
        );
        assert_eq!(
            lab.infra.get(&lab.service(&format!("{name}-lb"))).await["spec"]["ports"][0]["nodePort"]
                == 30043,
            gets_it
        );
    }
    let told = lab.management.event(lab.ns, "second", "InfraWarning").await;
    assert_says(&told, &["static/second-lb", "30043", "already allocated"]);

    let first = path("kubevirtclusters", lab.ns, "first");
    lab.management.event(lab.ns, "first", "also if clients already use one").await;
    lab.management.annotate(&first, json!({"infralb.io/advertise-host": "192.0.2.29"})).await;
    let message = available(&lab.cause(&first, "Available").await)["message"].to_string();
    assert_says(&message, &["192.0.2.29:30043"]);
}

#[tokio::test]
async fn a_hostname_ingress_is_published() {
    let lab = Lab::new("hostname").await;
    let _controller = lab.start("controller").await;
    let object = lab
        .management
        .owned(lab.case(include_str!("../cases/hostname-only.yaml")).remove(0), KUBEADM)
        .await;
    assert_eq!(published(&lab.cause(&object, "NoProviderResponse").await), ":0");
    let service = lab.management.list(&lab.service("")).await.remove(0);
    assert_eq!(service["metadata"]["annotations"]["infralb.io/name"], "2team.prod-lb");
    lab.management
        .assign(
            &lab.service(text(&service, "/metadata/name")),
            json!([{"hostname": "lb-7.example.net"}]),
        )
        .await;
    assert_eq!(published(&lab.cause(&object, "Available").await), "lb-7.example.net:6443");
}

#[tokio::test]
async fn a_namesake_cannot_take_a_service() {
    let (a, b) = (Lab::new("team-a").await, Lab::new("team-b").await);
    let _controllers = (a.start("controller").await, b.start("controller").await);
    let mut case = documents(include_str!("../cases/same-name.yaml"));
    let first = a.management.owned(case.remove(0), KUBEADM).await;
    a.cause(&first, "Available").await;
    let service = path("services", "vms", "prod-lb");
    let before = a
        .infra
        .until(&service, |service| {
            !service["metadata"]["annotations"]["infralb.io/published"].is_null()
        })
        .await;

    let second = b.management.owned(case.remove(0), KUBEADM).await;
    let refused = b.cause(&second, "NameTaken").await;
    assert_says(text(available(&refused), "/message"), &["KubevirtCluster/team-a/prod"]);
    assert!(refused["spec"]["controlPlaneEndpoint"].is_null());
    b.management.delete(&second).await;
    b.management.vanishes(&second).await;
    assert_eq!(a.infra.get(&service).await, before);
}

#[tokio::test]
async fn a_node_port_is_published() {
    let lab = Lab::new("node-port").await;
    let _controller = lab.start("controller").await;
    let object = lab
        .management
        .owned(lab.case(include_str!("../cases/node-port.yaml")).remove(0), "RKE2ControlPlane")
        .await;
    let ready = lab.cause(&object, "Available").await;
    let service = lab.management.get(&lab.service("metal-lb")).await;
    assert_eq!(
        published(&ready),
        format!("api.example.net:{}", service["spec"]["ports"][0]["nodePort"])
    );
    assert_eq!(ports(&service), [6443, 9345]);
}

#[tokio::test]
async fn a_virtink_cluster_gets_its_endpoint() {
    const LOCATION: &str = "load-balancer.hetzner.cloud/location";
    let lab = Lab::new("virtink").await;
    let _controller = lab.start("controller").await;
    let (kube, mut case) = (&lab.management, lab.case(include_str!("../cases/virtink.yaml")));
    let cloud = kube.owned(case.remove(0), KUBEADM).await;
    let service = kube.appears(&lab.service("cloud")).await;
    assert_eq!(service["metadata"]["annotations"][LOCATION], "nbg1");
    assert_eq!(
        service["spec"]["selector"],
        json!({"cluster.x-k8s.io/cluster-name": "cloud", "cluster.x-k8s.io/control-plane": ""})
    );
    for value in [json!("hel1"), Value::Null] {
        kube.patch(&cloud, json!({"spec": {"controlPlaneServiceTemplate": {"metadata": {"annotations": {LOCATION: value}}}}})).await;
        kube.until(&lab.service("cloud"), |service| {
            service["metadata"]["annotations"][LOCATION] == value
        })
        .await;
    }
    kube.event(lab.ns, "cloud", "NoProviderResponse").await;
    kube.assign(&lab.service("cloud"), json!([{"ip": "192.0.2.11"}])).await;
    assert_eq!(
        published(&kube.until(&cloud, |object| object["status"]["ready"] == true).await),
        "192.0.2.11:6443"
    );

    let reuse = kube.owned(case.remove(0), KUBEADM).await;
    kube.event(lab.ns, "reuse", "ServiceNotFound").await;
    let own = kube.create(json!({"kind": "Service", "metadata": {"name": "my-lb", "namespace": lab.ns}, "spec": {"ports": [{"port": 8443}]}})).await;
    assert_eq!(
        published(&kube.until(&reuse, |object| object["status"]["ready"] == true).await),
        format!("{}:8443", text(&own, "/spec/clusterIP"))
    );
    kube.delete(&reuse).await;
    kube.vanishes(&reuse).await;
    assert_eq!(kube.get(&lab.service("my-lb")).await, own);
}

#[tokio::test]
async fn a_refused_field_names_its_option() {
    let lab = Lab::new("traced").await;
    let _controller = lab.start("controller").await;
    let mut object = kubevirt_cluster(lab.ns, "prod");
    object["metadata"]["annotations"]["infralb.io/extra-ports"] = "6443".into();
    object["metadata"]["annotations"]["infralb.io/source-ranges"] = "192.0.2.0/24".into();
    object["spec"]["controlPlaneServiceTemplate"] = json!({"metadata": {"labels": {"a b": "c"}}});
    let object = lab.management.owned(object, KUBEADM).await;
    assert_says(
        text(available(&lab.cause(&object, "InvalidField").await), "/message"),
        &["infralb.io/extra-ports", "infralb.io/source-ranges", "controlPlaneServiceTemplate"],
    );
}

#[tokio::test]
async fn every_option_reaches_the_service() {
    let lab = Lab::new("options").await;
    let _controller = lab.start("controller").await;
    let mut object = kubevirt_cluster(lab.ns, "all");
    for (option, value) in [
        ("port", "443"),
        ("extra-ports", "9345, konnectivity=8132, 53/UDP"),
        // kubeadm accepts a host only in lower case and without the final dot.
        ("advertise-host", "API.Example.net."),
        ("load-balancer-class", "example.net/lb"),
        ("load-balancer-ip", "2001:db8::5"),
        ("source-ranges", "192.0.2.0/24, 2001:db8::/32"),
        ("ip-families", "ipv6, IPv4"),
        ("external-traffic-policy", "local"),
    ] {
        object["metadata"]["annotations"][format!("infralb.io/{option}")] = value.into();
    }
    object["spec"]["controlPlaneServiceTemplate"]["metadata"] = json!({"labels": {"tier": "a"}});
    let (object, service) =
        (lab.management.owned(object, "RKE2ControlPlane").await, lab.service("all-lb"));
    lab.infra.assign(&service, json!([{"ip": "2001:db8::5"}])).await;
    assert_eq!(published(&lab.cause(&object, "Available").await), "api.example.net:443");
    let before = lab
        .infra
        .until(&service, |service| {
            !service["metadata"]["annotations"]["infralb.io/published"].is_null()
        })
        .await;
    let fields = [
        "loadBalancerClass",
        "loadBalancerIP",
        "loadBalancerSourceRanges",
        "ipFamilies",
        "externalTrafficPolicy",
    ];
    assert_eq!(
        json!(fields.map(|field| &before["spec"][field])),
        json!([
            "example.net/lb",
            "2001:db8::5",
            ["192.0.2.0/24", "2001:db8::/32"],
            ["IPv6", "IPv4"],
            "Local"
        ])
    );
    assert_eq!(
        (ports(&before), &before["spec"]["ports"][0]["targetPort"]),
        (vec![443, 9345, 8132, 53], &json!(6443))
    );
    assert_eq!(
        (&before["spec"]["ports"][2]["name"], &before["metadata"]["labels"]["tier"]),
        (&json!("konnectivity"), &json!("a"))
    );

    lab.management
        .annotate(
            &object,
            json!({"infralb.io/source-range": "10.0.0.0/8", "infralb.io/source-ranges": null}),
        )
        .await;
    let refused = lab.cause(&object, "InvalidOption").await;
    assert_says(
        text(available(&refused), "/message"),
        &["infralb.io/source-range:", "did you mean infralb.io/source-ranges"],
    );
    assert_eq!(
        (&condition(&refused, "Ready")["status"], &lab.infra.get(&service).await),
        (&json!("True"), &before)
    );

    let template = json!({"controlPlaneServiceTemplate": {"metadata": {"labels": {"tier": null}}}});
    lab.management.patch(&object, json!({"metadata": {"annotations": {"infralb.io/source-range": null, "infralb.io/extra-ports": ""}}, "spec": template})).await;
    let after = lab.infra.until(&service, |service| ports(service) == [443]).await;
    assert!(
        after["spec"]["loadBalancerSourceRanges"].is_null()
            && after["metadata"]["labels"]["tier"].is_null()
    );
}

#[tokio::test]
async fn nodes_get_their_join_ports() {
    let lab = Lab::new("joins").await;
    let _controller = lab.start("controller").await;
    for (name, kind, expected) in [
        ("k0s", "K0sControlPlane", vec![6443, 8132, 9443]),
        ("talos", "TalosControlPlane", vec![6443, 50001]),
        ("kubeadm", KUBEADM, vec![6443]),
    ] {
        lab.management.owned(kubevirt_cluster(lab.ns, name), kind).await;
        assert_eq!(ports(&lab.infra.appears(&lab.service(&format!("{name}-lb"))).await), expected);
    }
}

#[tokio::test]
async fn an_undecodable_object_stops_no_other() {
    let lab = Lab::new("undecodable").await;
    let mut odd = kubevirt_cluster(lab.ns, "odd");
    odd["spec"]["controlPlaneServiceTemplate"]["metadata"] =
        json!({"annotations": {"example.net/internal": true}});
    let odd = lab.management.owned(odd, KUBEADM).await;
    let _controller = lab.start("controller").await;
    lab.barrier("sound").await;
    assert_says(
        text(available(&lab.cause(&odd, "InvalidOption").await), "/message"),
        &["example.net/internal", "in quotes"],
    );
    lab.management.delete(&odd).await;
    lab.management.vanishes(&odd).await;
}

#[tokio::test]
async fn the_namespace_is_fixed_once_in_use() {
    let lab = Lab::new("placement").await;
    let _controller = lab.start("controller").await;
    let template = |namespace: &str| json!({"spec": {"controlPlaneServiceTemplate": {"metadata": {"namespace": namespace}}}});
    let mut object = kubevirt_cluster(lab.ns, "prod");
    object["spec"]["controlPlaneServiceTemplate"]["metadata"] = json!({"namespace": "kube-public"});
    let object = lab.management.owned(object, KUBEADM).await;
    lab.cause(&object, "PolicyDenied").await;
    lab.management.patch(&object, template(lab.ns)).await;
    lab.cause(&object, "NoProviderResponse").await;

    lab.management.patch(&object, template("placement-elsewhere")).await;
    lab.infra.assign(&lab.service("prod-lb"), json!([{"ip": "192.0.2.12"}])).await;
    lab.cause(&object, "Available").await;
    lab.management.annotate(&object, json!({"infralb.io/delete-namespace": "true"})).await;
    lab.remove(&object).await;
    assert!(lab.infra.get(&lab.service("prod-lb")).await.is_null());
    assert_ne!(lab.infra.get(&path("namespaces", "", lab.ns)).await["status"]["phase"], "Active");
    assert!(lab.infra.get(&path("namespaces", "", "placement-elsewhere")).await.is_null());
}

#[tokio::test]
async fn the_examples_get_their_endpoints() {
    let lab = Lab::new("examples").await;
    let _controller = lab.start("controller").await;
    for (yaml, service, expected) in [
        (include_str!("../../examples/kubeadm.yaml"), "kubeadm-lb", vec![6443]),
        (include_str!("../../examples/rke2.yaml"), "rke2-lb", vec![6443, 9345]),
        (include_str!("../../examples/cluster-class.yaml"), "classy-lb", vec![6443]),
        (include_str!("../../examples/virtink.yaml"), "virtink", vec![6443]),
    ] {
        let mut created = Vec::new();
        for mut object in documents(yaml) {
            object["metadata"]["namespace"] = lab.ns.into();
            created.push(lab.management.create(object).await);
        }
        // What Cluster API would do: stamp a template out under a generated name, and set the owner.
        let (mut object, cluster) = (created.remove(0), created.remove(0));
        if let Some(template) = object["spec"].get("template") {
            let metadata = json!({"generateName": "classy-", "namespace": lab.ns, "annotations": template["metadata"]["annotations"]});
            object = lab.management.create(json!({"kind": "KubevirtCluster", "metadata": metadata, "spec": template["spec"]})).await;
        }
        let object = path(
            &format!("{}s", text(&object, "/kind").to_lowercase()),
            lab.ns,
            text(&object, "/metadata/name"),
        );
        let owner = json!({"apiVersion": cluster["apiVersion"], "kind": "Cluster", "name": cluster["metadata"]["name"], "uid": cluster["metadata"]["uid"]});
        lab.management.patch(&object, json!({"metadata": {"ownerReferences": [owner]}})).await;
        lab.infra.assign(&lab.service(service), json!([{"ip": "192.0.2.13"}])).await;
        assert_eq!(
            published(
                &lab.management.until(&object, |object| object["status"]["ready"] == true).await
            ),
            "192.0.2.13:6443"
        );
        assert_eq!(ports(&lab.infra.get(&lab.service(service)).await), expected);
    }
}
