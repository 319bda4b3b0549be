//! Edits to annotations that a cloud reads.

use serde_json::{Value, json};
use testbed::fixtures::text;
use tonic::Code;

use crate::support::lab::*;

const BETA: &str = "service.beta.kubernetes.io";

#[tokio::test]
async fn an_unknown_cloud_key_is_refused() {
    let lab = Lab::new("in-doubt").await;
    let target_type = format!("{BETA}/aws-load-balancer-nlb-target-type");
    let namespaces = "lbipam.cilium.io/sharing-cross-namespace";
    let ensure = async |key: &str, value: Option<&str>, is_allowed: bool| {
        let edit = lab.try_ensure("lb", |request| {
            let spec = spec(request);
            let usual = [
                (&*target_type, "instance"),
                ("lbipam.cilium.io/sharing-key", "k"),
                (namespaces, "a"),
            ];
            spec.annotations = usual.map(|(key, value)| (key.into(), value.into())).into();
            spec.annotations.remove(key);
            spec.annotations.extend(value.map(|value| (key.into(), value.into())));
            spec.allowed_edits.extend(is_allowed.then(|| key.into()));
            request.dry_run = !key.is_empty();
        });
        edit.await
    };
    ensure("", None, false).await.unwrap();
    lab.infra.assign(&lab.service("lb"), json!([{"ip": "192.0.2.1"}])).await;
    lab.watch("lb").await.until(|balancer| balancer.endpoint.is_some()).await;

    for (key, value, is_known) in [
        ("networking.gke.io/load-balancer-ip-addresses", Some("a"), true),
        (&format!("{BETA}/azure-pip-prefix-id"), Some("a"), true),
        ("load-balancer.hetzner.cloud/private-ipv4", Some("10.0.0.1"), true),
        (&format!("{BETA}/openstack-internal-load-balancer"), Some("true"), true),
        (&target_type, None, true),
        ("loadbalancer.openstack.org/class", Some("a"), false),
        ("cloudprovider.harvesterhci.io/network", Some("a"), false),
    ] {
        assert_error(
            ensure(key, value, false).await,
            Code::FailedPrecondition,
            "WOULD_DISRUPT",
            &[key],
        );
        assert_eq!(ensure(key, value, true).await.is_err(), is_known, "{key}");
    }
    for (key, value) in [
        (namespaces, "a,b"),
        (&format!("{BETA}/azure-load-balancer-internal"), "false"),
        (&format!("{BETA}/cloudstack-load-balancer-proxy-protocol"), "true"),
        ("loadbalancer.openstack.org/timeout-client-data", "1"),
        ("example.net/note", "a"),
    ] {
        ensure(key, Some(value), false).await.unwrap();
    }
}

#[tokio::test]
async fn allow_edits_lifts_a_refusal() {
    const KEY: &str = "loadbalancer.openstack.org/class";
    let lab = Lab::new("allow-edits").await;
    let _controller = lab.start("controller").await;
    let object = lab.ready_cluster("prod", "192.0.2.2").await;
    let template = json!({"metadata": {"annotations": {KEY: "a"}}});
    lab.management.patch(&object, json!({"spec": {"controlPlaneServiceTemplate": template}})).await;
    let refused = lab.cause(&object, "WouldDisrupt").await;
    assert_says(text(available(&refused), "/message"), &[KEY, "infralb.io/allow-edits"]);
    let (code, shown, _) = run(lab.cli("check")).await;
    assert!(code == 4 && shown.contains(KEY), "{shown}");

    lab.management
        .annotate(&object, json!({"infralb.io/allow-edits": format!(" a.example/b, {KEY}")}))
        .await;
    lab.infra
        .until(&lab.service("prod-lb"), |service: &Value| {
            service["metadata"]["annotations"][KEY] == "a"
        })
        .await;
}
