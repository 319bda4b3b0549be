//! A cluster that is infralb's from the start.

use k8s_openapi::ByteString;
use serde_json::{Value, json};
use testbed::{fixtures::text, path};

use super::rig::*;
use crate::{
    lab::*,
    tenancy::{REPAIR, Tenant},
};

fn is_running(machine: &Value) -> bool {
    machine["status"]["phase"] == "Running"
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn a_cluster_gets_its_endpoint_and_a_vm_and_leaves_nothing_behind() {
    let rig = Rig::new("whole-life").await;
    rig.kubeadm_cluster(json!({MANAGED_BY: "infralb"})).await;
    let (object, service) = rig.provisioned().await;
    assert_eq!(finalizers(&rig.cause(&object, "Available").await), [FINALIZER]);

    let vms = rig.infra.until(&rig.vms(), |list| list["items"][0].is_object()).await;
    let labels = &vms["items"][0]["spec"]["template"]["metadata"]["labels"];
    for (key, value) in service["spec"]["selector"].as_object().unwrap() {
        assert_eq!(&labels[key], value, "the Service does not select the VM");
    }
    let mut secrets = rig.infra.list(&path("secrets", rig.ns, "")).await;
    let user_data: ByteString =
        serde_json::from_value(secrets[0]["data"]["userdata"].take()).unwrap();
    let endpoint = format!("controlPlaneEndpoint: {}:6443", address(&service));
    assert!(
        String::from_utf8(user_data.0).unwrap().contains(&endpoint),
        "kubeadm lacks {endpoint}"
    );

    rig.delete_cluster().await;
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn the_provider_id_repair_gets_a_machine_to_running() {
    let rig = Rig::new("provider-id").await;
    let tenant = Tenant::start().await;
    let _tenant_controller = rig.start("tenant-controller").await;
    rig.plain_cluster(json!({MANAGED_BY: "infralb", "infralb.io/tenant-services": "true"})).await;
    let (object, _) = rig.provisioned().await;
    let machine = rig.machine(&tenant, "vm-1", "rke2://vm-1").await;
    rig.event(&object, "ProviderIDMismatch").await;
    let stuck =
        rig.management.until(&machine, |machine| machine["status"]["phase"] == "Provisioned").await;
    assert_eq!(stuck["spec"]["providerID"], "kubevirt://vm-1");

    rig.management.annotate(&object, json!({REPAIR: "true"})).await;
    let running = rig.management.until(&machine, is_running).await;
    assert_eq!(running["spec"]["providerID"], "rke2://vm-1");
    assert_eq!(running["status"]["nodeRef"]["name"], "vm-1");
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn clusterctl_move_keeps_the_service_and_the_target_manages_it() {
    let source = Rig::new("moving").await;
    let tenant = Tenant::start().await;
    source.plain_cluster(json!({MANAGED_BY: "infralb"})).await;
    let (object, before) = source.provisioned().await;
    let machine = source.machine(&tenant, "vm-1", "kubevirt://vm-1").await;

    let second = Management::start().await;
    let target = Rig::on(&second, source.ns, "").await;
    // The Secret must come with the move.
    let secret = path("secrets", source.ns, "infra");
    target.management.delete(&secret).await;
    let label = json!({"metadata": {"labels": {"clusterctl.cluster.x-k8s.io/move": ""}}});
    source.management.patch(&secret, label).await;

    // clusterctl refuses a cluster that is not up.
    source.management.until(&machine, is_running).await;
    let initialized = |cluster: &Value| {
        testbed::fixtures::condition(cluster, "ControlPlaneInitialized")["status"] == "True"
    };
    source.management.until(&source.cluster(), initialized).await;
    let mut clusterctl = second.cluster_api.clusterctl();
    clusterctl.args(["move", "--namespace", source.ns]);
    clusterctl.args(["--kubeconfig", &SITE.management.plane.kubeconfig()]);
    clusterctl.args(["--to-kubeconfig", &second.plane.kubeconfig()]);
    let (code, _, log) = run(clusterctl).await;
    assert_eq!(code, 0, "{log}");

    source.management.vanishes(&object).await;
    let moved = target.cause(&object, "Available").await;
    assert_eq!(text(&moved, "/spec/controlPlaneEndpoint/host"), address(&before));
    target.provisioned().await;
    target.management.annotate(&object, json!({"infralb.io/extra-ports": "9345"})).await;
    let has_port = |service: &Value| service["spec"]["ports"][1]["port"] == 9345;
    target.infra.until(&target.service("prod-lb"), has_port).await;
    target.assert_kept(&before).await;
    target.delete_cluster().await;
}
