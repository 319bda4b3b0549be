//! Beside an implementation that writes the address into the Service's own request.

use serde_json::json;
use testbed::fixtures::text;

use crate::support::{lab::*, tenancy::*};

#[tokio::test]
async fn an_overruled_request_is_reported() {
    let (lab, tenant, _controller) = served("overruled", "--pass-load-balancer-ip").await;
    let service = lab.service(&tenant.service("web", json!({})).await);
    lab.infra.appears(&service).await;
    let annotations = json!({"kube-vip.io/loadbalancerIPs": "192.0.2.20"});
    lab.infra.patch(&service, json!({"metadata": {"annotations": annotations}, "spec": {"loadBalancerIP": "192.0.2.20"}})).await;
    lab.infra.assign(&service, json!([{"ip": "192.0.2.20"}])).await;
    tenant.cause("web", "Available").await;

    tenant.kube.patch(&at("web"), json!({"spec": {"loadBalancerIP": "192.0.2.21"}})).await;
    let told = tenant.cause("web", "AddressUnavailable").await;
    assert_says(text(shown(&told), "/message"), &["192.0.2.21", "kube-vip.io/loadbalancerIPs"]);
    assert_eq!(shown_ip(&told), "192.0.2.20");
    let warnings = tenant.warnings().await;
    assert!(!warnings.concat().contains("from before"), "{warnings:?}");
}
