//! A move keeps the old way in until the new one works.

use super::*;
use crate::support::history::History;

#[tokio::test]
async fn a_move_always_leaves_a_way_in() {
    let lab = lab("gw-move", "").await;
    let _controller = lab.start("controller").await;
    let name = host(&lab, "api");
    let object = cluster(&lab, "prod", json!({ADVERTISE: name})).await;
    let service = lab.service("prod-lb");
    lab.infra.assign(&service, json!([{"ip": "192.0.2.71"}])).await;
    lab.cause(&object, "Available").await;

    lab.management.annotate(&object, json!({GATEWAY: "gw-move/main"})).await;
    let route = routes(&lab, 1).await.remove(0);
    answer(&lab.infra, &route, "NotAllowedByListeners").await;
    assert_eq!(available(&lab.cause(&object, "RouteNotAccepted").await)["status"], "True");
    assert_eq!(
        lab.infra.get(&service).await["status"]["loadBalancer"]["ingress"][0]["ip"],
        "192.0.2.71"
    );
    accept(&lab, 1).await;
    lab.infra.until(&service, |service| service["spec"]["type"] == "ClusterIP").await;
    lab.cause(&object, "Available").await;

    let at = route_path(&route);
    let has_parents = |names: &'static [&str]| {
        move |route: &Value| {
            let parents = route["spec"]["parentRefs"].as_array().unwrap().iter();
            parents.map(|parent| text(parent, "/name")).eq(names.iter().copied())
        }
    };
    lab.management.annotate(&object, json!({GATEWAY: "gw-move/next"})).await;
    lab.cause(&object, "GatewayNotFound").await;
    lab.infra.until(&at, has_parents(&["next", "main"])).await;
    create_gateway(&lab.infra, lab.ns, "next").await;
    accept(&lab, 1).await;
    lab.infra.until(&at, has_parents(&["next"])).await;
    accept(&lab, 1).await;
    lab.cause(&object, "Available").await;

    lab.management.annotate(&object, json!({GATEWAY: null})).await;
    lab.cause(&object, "NoProviderResponse").await;
    assert_eq!(lab.infra.get(&service).await["spec"]["type"], "LoadBalancer");
    assert!(!lab.infra.get(&at).await.is_null());
    lab.infra.assign(&service, json!([{"ip": "192.0.2.72"}])).await;
    lab.infra.vanishes(&at).await;
    lab.infra
        .until(&service, |service| service["metadata"]["annotations"][GATEWAY].is_null())
        .await;
    assert_eq!(published(&lab.cause(&object, "Available").await), format!("{name}:6443"));
}

#[tokio::test]
async fn an_unready_gateway_costs_no_address() {
    let lab = lab("gw-blink", "").await;
    let controller = lab.start_verbose("controller").await;
    let object = cluster(&lab, "prod", json!({ADVERTISE: host(&lab, "api")})).await;
    let service = lab.service("prod-lb");
    let ingress = json!([{"ip": "192.0.2.73"}]);
    lab.infra.assign(&service, ingress.clone()).await;
    lab.cause(&object, "Available").await;
    let history = History::start(&lab.infra, &lab.service("")).await;

    program(&lab.infra, lab.ns, "main", "AddressNotAssigned").await;
    lab.management.annotate(&object, json!({GATEWAY: "gw-blink/main"})).await;
    routes(&lab, 1).await;
    lab.infra.assign(&service, json!([])).await;
    lab.management.until(&object, |object| available(object)["status"] == "False").await;
    lab.infra.assign(&service, ingress).await;
    accept(&lab, 1).await;
    let waits = |object: &Value| {
        available(object)["status"] == "True"
            && text(available(object), "/message").contains("AddressNotAssigned")
    };
    lab.management.until(&object, waits).await;
    lab.touch(&controller, &object).await;
    assert!(
        history.of("prod-lb").await.iter().all(|state| state["spec"]["type"] == "LoadBalancer")
    );

    program(&lab.infra, lab.ns, "main", "Programmed").await;
    lab.infra.until(&service, |service| service["spec"]["type"] == "ClusterIP").await;
}
