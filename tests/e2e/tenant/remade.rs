//! A Service that is deleted and made again under its name.

use serde_json::{Value, json};
use testbed::fixtures::text;

use crate::support::{lab::*, tenancy::*};

/// Replaces the Service `web`, and returns the path of the new one's load balancer, and that.
async fn replace(lab: &Lab, tenant: &Tenant, spec: Value) -> (String, Value) {
    tenant.kube.delete(&at("web")).await;
    tenant.kube.vanishes(&at("web")).await;
    assert!(lab.infra.list(&lab.service("")).await.is_empty());
    let ours = lab.service(&tenant.service("web", spec).await);
    let made = lab.infra.appears(&ours).await;
    (ours, made)
}

async fn assign(lab: &Lab, tenant: &Tenant, service: &str, ip: &str) {
    lab.infra.assign(service, json!([{"ip": ip}])).await;
    tenant
        .kube
        .until(&at("web"), |web| shown_ip(web) == ip && shown(web)["status"] == "True")
        .await;
}

#[tokio::test]
async fn it_asks_for_the_old_address() {
    let (lab, tenant, _controller) = served("reinstalled", "--pass-load-balancer-ip").await;
    let ranges = json!({"loadBalancerSourceRanges": ["10.0.0.0/8"]});
    let first = lab.service(&tenant.service("web", ranges).await);
    assign(&lab, &tenant, &first, "192.0.2.40").await;

    let (second, made) = replace(&lab, &tenant, json!({"ports": [{"port": 443}]})).await;
    assert_eq!(text(&made, "/spec/loadBalancerIP"), "192.0.2.40");
    assert!(made["spec"]["loadBalancerSourceRanges"].is_null());
    // The old one is gone.
    assign(&lab, &tenant, &second, "192.0.2.41").await;

    let (_, made) = replace(&lab, &tenant, json!({"loadBalancerIP": "192.0.2.42"})).await;
    assert_eq!(text(&made, "/spec/loadBalancerIP"), "192.0.2.42");
    assert!(!made.to_string().contains("192.0.2.41"), "{made}");
}
