//! The same for tenants' load balancers.

use serde_json::{Value, json};
use testbed::{Daemon, fixtures::text, path, until};

use super::{IP, RECLAIM, pair, remove};
use crate::support::{lab::*, tenancy::*};

/// The first management cluster serves the tenant's Service `web`. Gives that one's load balancer too.
async fn serving(ns: &'static str) -> ([Lab; 2], [Daemon; 2], Tenant, Value) {
    let (labs, controllers) = pair(ns, "tenant-controller").await;
    let (lab, tenant) = (&labs[0], Tenant::start().await);
    lab.infra.namespace(ns).await;
    worker_pod(lab).await;
    tenant.register(lab, "prod").await;
    let service = lab.service(&tenant.service("web", json!({})).await);
    lab.infra.assign(&service, json!([{"ip": IP}])).await;
    let is_stored =
        |service: &Value| service["metadata"]["annotations"]["infralb.io/published"].is_string();
    let service = lab.infra.until(&service, is_stored).await;
    (labs, controllers, tenant, service)
}

async fn is_edited_in_place(lab: &Lab, tenant: &Tenant, before: &Value) {
    let edited =
        tenant.kube.patch(&at("web"), json!({"spec": {"sessionAffinity": "ClientIP"}})).await;
    let has_edit = |service: &Value| service["spec"]["sessionAffinity"] == "ClientIP";
    let after = lab.infra.until(&lab.service(&infra_name(&edited)), has_edit).await;
    assert_eq!(after["metadata"]["uid"], before["metadata"]["uid"]);
}

#[tokio::test]
async fn a_namesake_elsewhere_deletes_nothing() {
    let ([first, second], _controllers, _tenant, before) = serving("tenant-namesakes").await;
    let other = Tenant::start().await;
    other.join(&second, "prod").await;
    let object = cluster(&second, "prod").await;
    let own = second.service(&other.service("web", json!({})).await);
    second.infra.appears(&own).await;
    until("it has looked for leftovers", async || {
        answered(&second.server, "ListLoadBalancers").await >= 3
    })
    .await;
    remove(&second, &object).await;
    assert!(first.infra.get(&own).await.is_null());
    assert_eq!(first.infra.get(&first.service(text(&before, "/metadata/name"))).await, before);
}

#[tokio::test]
async fn load_balancers_follow_a_move() {
    let ([first, second], _controllers, tenant, before) = serving("tenant-move").await;
    let object = path("kubevirtclusters", first.ns, "prod");
    tenant.join(&second, "prod").await;
    let abroad = second.management.cluster(second.ns, "prod", KUBEADM).await;
    first.management.move_to(&object, &second.management, &abroad).await;
    is_edited_in_place(&second, &tenant, &before).await;
    remove(&second, &object).await;
    assert_eq!(first.infra.list(&first.service("")).await, [Value::Null; 0]);
}

#[tokio::test]
async fn reclaim_recovers_load_balancers() {
    let ([_, second], [mut old, _new], tenant, before) = serving("tenant-reclaim").await;
    old.process.kill();
    tenant.join(&second, "prod").await;
    let object = cluster(&second, "prod").await;
    second.management.event(second.ns, "prod", "OwnedElsewhere").await;
    assert_eq!(shown_ip(&tenant.kube.get(&at("web")).await), IP);
    second.management.annotate(&object, json!({RECLAIM: "true"})).await;
    is_edited_in_place(&second, &tenant, &before).await;
}
