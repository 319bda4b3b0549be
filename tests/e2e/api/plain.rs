//! A caller that sends only refs and specs.

use infralb::v1::{self, EnsureOutcome, ServiceType, State};
use serde_json::json;
use testbed::fixtures::text;
use tonic::Code;

use crate::support::{
    lab::*,
    tenancy::{backends, vmi},
};

const IP: &str = "192.0.2.20";
const EDITS: [fn(&mut v1::LoadBalancerSpec); 3] = [
    |spec| spec.annotations = [("metallb.io/address-pool".into(), "other".into())].into(),
    |spec| spec.load_balancer_ip = "192.0.2.21".into(),
    |spec| spec.set_type(ServiceType::ClusterIp),
];

/// One Ensure has made `name`, and the address has come after it.
async fn running(lab: &Lab, name: &str) {
    lab.ensure(name, |_| ()).await;
    lab.infra.assign(&lab.service(name), json!([{"ip": IP}])).await;
}

#[tokio::test]
async fn a_moving_edit_needs_prefer() {
    let lab = Lab::new("plain-keep").await;
    for (index, edit) in EDITS.into_iter().enumerate() {
        let name = &format!("lb-{index}");
        running(&lab, name).await;
        let refused = lab.try_ensure(name, |request| edit(spec(request))).await;
        assert_error(refused, Code::FailedPrecondition, "WOULD_DISRUPT", &[IP]);
        let preferred = lab.ensure(name, |spec| {
            prefer(spec);
            edit(spec);
        });
        assert_eq!(preferred.await.outcome(), EnsureOutcome::Updated);
    }
}

#[tokio::test]
async fn a_lost_address_is_asked_for_again() {
    // No other test has it, since a holder would keep it from being asked for.
    const OWN: &str = "198.51.100.220";
    let lab = Lab::new("plain-loss").await;
    lab.ensure("lb", |_| ()).await;
    let service = lab.service("lb");
    lab.infra.assign(&service, json!([{"ip": OWN}])).await;
    lab.infra
        .until(&service, |service| {
            service["metadata"]["annotations"]["infralb.io/published"].is_string()
        })
        .await;
    lab.infra.assign(&service, json!([{"ip": "192.0.2.21"}])).await;
    lab.watch("lb").await.finding("ADDRESS_CHANGED", OWN).await;
    lab.ensure("lb", |_| ()).await;
    assert_eq!(text(&lab.infra.get(&service).await, "/spec/loadBalancerIP"), OWN);
}

#[tokio::test]
async fn the_cli_spares_a_running_cluster() {
    let lab = Lab::new("plain-cli").await;
    let _controller = lab.start("controller").await;
    lab.ready_cluster("prod", IP).await;
    let line =
        "ensure prod-lb --owner KubevirtCluster/prod --secret infra --port 6443 --type ClusterIP";
    let (code, _, error) = run(lab.cli(line)).await;
    assert!(code == 1 && error.contains("WOULD_DISRUPT"), "{error}");
    let (code, shown, _) = run(lab.cli(&format!("{line} --dry-run --address-policy Prefer"))).await;
    assert!(code == 0 && shown.contains("spec.type"), "{shown}");
}

#[tokio::test]
async fn a_stream_alone_keeps_backends_current() {
    let mut lab = Lab::new("plain-replicas").await;
    lab.infra.namespace(lab.ns).await;
    let vm = lab.infra.create(vmi(lab.ns, "prod", "vm", "10.244.5.1")).await;
    lab.ensure("lb", |spec| {
        spec.selector = [("cluster.x-k8s.io/cluster-name".into(), "prod".into())].into();
        spec.vm_backends = Some(v1::VmBackends { all: true, ..Default::default() });
    })
    .await;
    backends(&lab, &["10.244.5.1"]).await;

    let other = lab.replica().await;
    lab.rpc = connect(&other);
    let mut watch = lab.watch("lb").await;
    assert_eq!(watch.next().await.unwrap().state(), State::Pending);
    lab.server.restart().await;
    let status =
        json!({"status": {"interfaces": [{"name": "default", "ipAddress": "10.244.5.2"}]}});
    let at = testbed::path("virtualmachineinstances", lab.ns, text(&vm, "/metadata/name"));
    lab.infra.patch(&format!("{at}/status"), status).await;
    backends(&lab, &["10.244.5.2"]).await;
}
