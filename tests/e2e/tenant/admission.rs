//! Which Services get a load balancer.

use serde_json::{Value, json};
use testbed::fixtures::text;

use crate::support::{lab::*, tenancy::*};

async fn annotated(tenant: &Tenant, name: &str, annotations: Value) -> String {
    let metadata = json!({"name": name, "namespace": "default", "annotations": annotations});
    let spec = json!({"type": "LoadBalancer", "ports": [{"port": 80}]});
    infra_name(
        &tenant.kube.create(json!({"kind": "Service", "metadata": metadata, "spec": spec})).await,
    )
}

#[tokio::test]
async fn a_held_back_request_stays_pending() {
    let (lab, tenant, _controller) = served("fail-closed", "").await;
    let aws = |key| format!("service.beta.kubernetes.io/aws-load-balancer-{key}");
    let pool = annotated(&tenant, "pool", json!({"metallb.io/address-pool": "private"})).await;
    annotated(&tenant, "internal", json!({aws("scheme"): "internal"})).await;
    tenant.service("ip", json!({"loadBalancerIP": "192.0.2.7"})).await;
    for (name, words) in
        [("pool", "address-pool"), ("internal", "scheme"), ("ip", "loadBalancerIP")]
    {
        assert_says(
            text(shown(&tenant.cause(name, "HeldBack").await), "/message"),
            &[words, "operator"],
        );
    }
    assert_eq!(lab.infra.list(&lab.service("")).await, [Value::Null; 0]);

    let tuned =
        annotated(&tenant, "tuned", json!({aws("type"): "nlb", aws("healthcheck-port"): "80"}))
            .await;
    lab.infra.appears(&lab.service(&tuned)).await;
    tenant.kube.event("default", "tuned", "HeldBack: The load balancer is made without").await;
    tenant.kube.annotate(&at("pool"), json!({"metallb.io/address-pool": null})).await;
    lab.infra.appears(&lab.service(&pool)).await;

    // It has no address yet, and would get the wrong one.
    tenant.kube.annotate(&at("tuned"), json!({aws("internal"): "true"})).await;
    lab.infra.vanishes(&lab.service(&tuned)).await;
}

/// Two run and six wait with `reason`. Then the load balancers are deleted while the controller is down.
async fn those_that_ran_come_back(lab: &Lab, flags: &str, reason: &str) {
    let tenant = Tenant::start().await;
    lab.infra.namespace(lab.ns).await;
    worker_pod(lab).await;
    let mut controller = tenant.serve(lab, flags).await;
    let mut running = Vec::new();
    for name in ["y", "z"] {
        running.push(lab.service(&tenant.service(name, json!({})).await));
        lab.infra.assign(running.last().unwrap(), json!([{"ip": "192.0.2.1"}])).await;
        tenant.cause(name, "Available").await;
    }
    for name in ["a", "b", "c", "d", "e", "f"] {
        tenant.service(name, json!({})).await;
        tenant.cause(name, reason).await;
    }
    controller.process.kill();
    for service in &running {
        lab.infra.delete(service).await;
    }
    controller.restart().await;
    for service in &running {
        lab.infra.appears(service).await;
    }
    assert_eq!(lab.infra.list(&lab.service("")).await.len(), 2);
}

#[tokio::test]
async fn a_limit_favors_running_ones() {
    let by_flag = Lab::new("first-by-flag").await;
    those_that_ran_come_back(&by_flag, "--max-services 2", "TooManyServices").await;
    let by_rule = Lab::with_policy("first-by-rule", "rules: [{maxLoadBalancers: 2}]").await;
    those_that_ran_come_back(&by_rule, "", "QuotaExceeded").await;
}
