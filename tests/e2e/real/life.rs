//! A cluster that is infralb's from the start.

use k8s_openapi::ByteString;
use serde_json::{Value, json};
use testbed::{
    fixtures::{condition, text},
    path,
};

use super::rig::*;
use crate::support::{
    lab::*,
    tenancy::{REPAIR, Tenant},
};

fn is_running(machine: &Value) -> bool {
    machine["status"]["phase"] == "Running"
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn a_kubeadm_cluster_leaves_nothing() {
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
async fn a_repaired_machine_gets_running() {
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
async fn clusterctl_move_keeps_the_service() {
    let source = Rig::new("moving").await;
    let tenant = Tenant::start().await;
    source.plain_cluster(json!({MANAGED_BY: "infralb"})).await;
    let (object, before) = source.provisioned().await;
    let machine = source.machine(&tenant, "vm-1", "kubevirt://vm-1").await;

    let second = Management::start().await;
    let target = Rig::on(&second, source.ns, "").await;
    // The Secrets must come with the move.
    let secret = path("secrets", source.ns, "infra");
    target.management.delete(&secret).await;
    let label = json!({"metadata": {"labels": {"clusterctl.cluster.x-k8s.io/move": ""}}});
    for secret in [secret, path("secrets", source.ns, "boot")] {
        source.management.patch(&secret, label.clone()).await;
    }

    let homes = [(&source, &SITE.management), (&target, &second)];
    for (port, [(from, origin), (to, destination)]) in [(9345, homes), (9346, [homes[1], homes[0]])]
    {
        // clusterctl refuses a cluster that is not up.
        from.management.until(&machine, is_running).await;
        let initialized =
            |cluster: &Value| condition(cluster, "ControlPlaneInitialized")["status"] == "True";
        from.management.until(&from.cluster(), initialized).await;
        let mut clusterctl = second.cluster_api.clusterctl();
        clusterctl.args(["move", "--namespace", from.ns]);
        clusterctl.args(["--kubeconfig", &origin.plane.kubeconfig()]);
        clusterctl.args(["--to-kubeconfig", &destination.plane.kubeconfig()]);
        let (code, _, log) = run(clusterctl).await;
        assert_eq!(code, 0, "{log}");

        from.management.vanishes(&object).await;
        let moved = to.cause(&object, "Available").await;
        assert_eq!(text(&moved, "/spec/controlPlaneEndpoint/host"), address(&before));
        to.provisioned().await;
        to.management.annotate(&object, json!({"infralb.io/extra-ports": port.to_string()})).await;
        to.infra
            .until(&to.service("prod-lb"), |service| service["spec"]["ports"][1]["port"] == port)
            .await;
        to.assert_kept(&before).await;
    }
    source.delete_cluster().await;
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn a_namesake_elsewhere_does_no_harm() {
    let first = Rig::new("two-managers").await;
    first.plain_cluster(json!({MANAGED_BY: "infralb"})).await;
    let (object, before) = first.provisioned().await;

    let management = Management::start().await;
    let second = Rig::on(&management, first.ns, "").await;
    second.plain_cluster(json!({MANAGED_BY: "infralb"})).await;
    second.cause(&object, "OwnedElsewhere").await;
    assert_eq!(
        text(&second.management.get(&second.cluster()).await, "/spec/controlPlaneEndpoint/host"),
        ""
    );
    second.management.delete(&second.cluster()).await;
    second.management.vanishes(&second.cluster()).await;
    first.assert_kept(&before).await;
    first.delete_cluster().await;
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn a_copy_gets_its_own_address() {
    let rig = Rig::new("copied").await;
    rig.plain_cluster(json!({MANAGED_BY: "infralb"})).await;
    let (object, before) = rig.provisioned().await;
    let copy = Rig::new("copied-here").await;
    copy.plain_cluster(rig.management.get(&object).await["metadata"]["annotations"].take()).await;
    assert_ne!(address(&copy.provisioned().await.1), address(&before));
    copy.delete_cluster().await;
    rig.assert_kept(&before).await;
}
