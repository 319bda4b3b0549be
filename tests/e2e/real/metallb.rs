//! The guard around the real programs, and MetalLB alone.

use serde_json::json;
use testbed::{
    ControlPlane, Setup,
    real::{MetalLb, enter_network},
};

use crate::lab::*;

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
#[should_panic(expected = "runs only in a network namespace")]
async fn a_real_controller_does_not_start_on_the_hosts_network() {
    MetalLb::start(&ControlPlane::start(Setup::default()).await).await;
}

#[tokio::test]
#[ignore = "needs root and INFRALB_TEST_REAL"]
async fn a_load_balancer_gets_an_address_from_a_pool() {
    enter_network();
    let plane = ControlPlane::start(Setup::default()).await;
    let _metallb = MetalLb::start(&plane).await;
    let lab = Lab::on(&plane, &plane, "pool", "").await;
    lab.infra
        .create(json!({
            "apiVersion": "metallb.io/v1beta1",
            "kind": "IPAddressPool",
            "metadata": {"name": "default", "namespace": "metallb-system"},
            "spec": {"addresses": ["192.0.2.10-192.0.2.20"]},
        }))
        .await;
    lab.ensure("web", |_| ()).await;
    let balancer = lab.watch("web").await.until(|balancer| balancer.endpoint.is_some()).await;
    assert_eq!(endpoint(&balancer), "192.0.2.10:6443");
}
