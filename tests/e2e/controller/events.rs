//! Events for what only the reply to a write says, however the reconcile goes on.

use serde_json::json;
use testbed::fixtures::{kubevirt_cluster, rule};

use super::takeover::from_capk;
use crate::support::{capk, lab::*, tenancy::*};

/// The API server warns of it.
const DEPRECATED: &str = "service.kubernetes.io/topology-aware-hints";

#[tokio::test]
async fn a_pending_service_gets_its_warning() {
    let lab = Lab::new("warned").await;
    let _controller = lab.start("controller").await;
    let mut object = kubevirt_cluster(lab.ns, "prod");
    object["spec"]["controlPlaneServiceTemplate"]["metadata"] =
        json!({"annotations": {DEPRECATED: "auto"}});
    lab.management.owned(object, KUBEADM).await;
    let told = lab.management.event(lab.ns, "prod", "InfraWarning").await;
    assert_says(&told, &["warned/prod-lb", DEPRECATED, "deprecated"]);
}

#[tokio::test]
async fn a_take_over_gets_one_event() {
    let lab = Lab::new("told-late").await;
    lab.infra.namespace(lab.ns).await;
    let rules =
        [rule("get list watch", "*"), rule("create", "events"), rule("patch", "kubevirtclusters")];
    let controller = lab.controller_with(&rules).await;
    let (object, _) = from_capk(&lab, "prod", KUBEADM, json!({})).await;
    lab.management.annotate(&object, json!({capk::MANAGED_BY: "infralb"})).await;
    lab.management.event(lab.ns, "prod", "cannot patch kubevirtclusters/status").await;

    lab.management.grant((lab.ns, "controller"), "", &[rule("patch", "*")]).await;
    lab.cause(&object, "Available").await;
    lab.touch(&controller, &object).await;
    let events = lab.management.events(lab.ns, "prod").await;
    let told = events.iter().filter(|event| event.starts_with("TakenOver"));
    assert_eq!(told.count(), 1, "{events:#?}");
}

#[tokio::test]
async fn a_tenants_warning_goes_to_the_operator() {
    let (lab, tenant, _controller) =
        served("warned-tenant", &format!("--pass-annotation {DEPRECATED}")).await;
    let name = tenant.service("web", json!({})).await;
    lab.infra.appears(&lab.service(&name)).await;
    tenant.kube.annotate(&at("web"), json!({DEPRECATED: "auto"})).await;
    let told = lab.management.event(lab.ns, "prod", "InfraWarning").await;
    assert_says(&told, &["default/web", &name, DEPRECATED]);

    lab.infra.assign(&lab.service(&name), json!([{"ip": "192.0.2.73"}])).await;
    tenant.kube.event("default", "web", "Available").await;
    let events = tenant.kube.events("default", "web").await;
    assert!(!events.concat().contains("InfraWarning"), "{events:#?}");
}
