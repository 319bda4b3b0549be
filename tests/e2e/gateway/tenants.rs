//! A tenant's Services behind a gateway.

use super::*;
use crate::support::tenancy::{Tenant, at, counts, infra_name, shown, shown_ip, worker_pod};

const HOSTNAMES: &str = "infralb.io/hostnames";
const PORTS: &str = "infralb.io/gateway-ports";

/// Waits until the condition of the Service `name` has `reason` and `words`, and returns the Service.
async fn says(tenant: &Tenant, name: &str, reason: &str, words: &str) -> Value {
    let fits = |condition: &Value| {
        condition["reason"] == reason && text(condition, "/message").contains(words)
    };
    tenant.kube.until(&at(name), |service| fits(shown(service))).await
}

/// The example's Service under another name, with `annotations` on top. Returns its infra name.
async fn create(tenant: &Tenant, name: &str, annotations: Value) -> String {
    let mut service = documents(include_str!("../../../examples/tenant-web.yaml")).remove(0);
    service["metadata"]["name"] = name.into();
    let all = service["metadata"]["annotations"].as_object_mut().unwrap();
    all.extend(annotations.as_object().unwrap().clone());
    infra_name(&tenant.kube.create(service).await)
}

async fn served(ns: &'static str) -> (Lab, Tenant, testbed::Daemon) {
    let (tenant, lab) = (Tenant::start().await, web_lab(ns, "").await);
    worker_pod(&lab).await;
    let controller = tenant.serve(&lab, "").await;
    (lab, tenant, controller)
}

async fn set_gateway(lab: &Lab) {
    let option = json!({"infralb.io/tenant-gateway": format!(" {} / web", lab.ns)});
    lab.management.annotate(&path("kubevirtclusters", lab.ns, "prod"), option).await;
}

#[tokio::test]
async fn a_tenant_sees_its_names_or_the_cause() {
    let (lab, tenant, controller) = served("web-tenant").await;
    let name = create(&tenant, "ingress", json!({HOSTNAMES: "*,\n Shop"})).await;
    says(&tenant, "ingress", "Unsupported", "infralb.io/tenant-gateway").await;
    assert_eq!(lab.infra.list(&lab.service("")).await, [Value::Null; 0]);

    set_gateway(&lab).await;
    let routes = web_routes(&lab, 4).await;
    answer(&lab.infra, &routes[0], "NotAllowedByListeners").await;
    let refused = says(&tenant, "ingress", "RouteNotAccepted", "operator").await;
    assert!(
        !text(shown(&refused), "/message").contains("web-tenant/") && shown_ip(&refused).is_empty()
    );
    lab.management.event(lab.ns, "prod", "allowedRoutes").await;
    accept_web(&lab, 4).await;
    let names = "*.prod.web-tenant.apps.example.net, shop.prod.web-tenant.apps.example.net";
    let ready = says(&tenant, "ingress", "Available", names).await;
    assert_eq!(
        ready["status"]["loadBalancer"]["ingress"],
        json!([{"ip": WEB_IP, "ipMode": "Proxy"}])
    );
    let made = &lab.infra.get(&lab.service(&name)).await["spec"];
    assert_eq!((&made["type"], made["ports"].as_array().unwrap().len()), (&json!("ClusterIP"), 2));
    assert_eq!(made["ports"][0]["targetPort"], ready["spec"]["ports"][1]["nodePort"]);
    counts(&controller, "Available", 1).await;
    tenant.kube.event("default", "ingress", names).await;
    let warnings = tenant.warnings().await;
    assert!(!warnings.iter().any(|warning| warning.contains("made without")), "{warnings:?}");
    assert_says(
        &run(lab.cli("status")).await.1,
        &["default/ingress", "*.prod.web-tenant.apps.example.net +1"],
    );

    lab.infra.delete(&route_path(&routes[3])).await;
    let waiting = says(&tenant, "ingress", "NoProviderResponse", "gateway").await;
    assert_eq!(shown_ip(&waiting), WEB_IP);
    accept_web(&lab, 4).await;
    tenant.cause("ingress", "Available").await;

    let ranges = "service.beta.kubernetes.io/load-balancer-source-ranges";
    let refusals = [
        (json!({HOSTNAMES: "a", PORTS: ""}), "InvalidField", PORTS),
        (json!({HOSTNAMES: "a", PORTS: "80, grpc"}), "Unsupported", "grpc"),
        (json!({HOSTNAMES: "a", ranges: "192.0.2.0/24"}), "InvalidField", "source_ranges"),
        (
            json!({HOSTNAMES: "www.bank.web-tenant.apps.example.net"}),
            "PolicyDenied",
            "ends in .prod.web-tenant.",
        ),
        (
            json!({HOSTNAMES: "SHOP."}),
            "NameTaken",
            "shop.prod.web-tenant.apps.example.net is in use",
        ),
    ];
    for (index, (annotations, reason, words)) in refusals.into_iter().enumerate() {
        let service = format!("refused-{index}");
        create(&tenant, &service, annotations).await;
        let refused = says(&tenant, &service, reason, words).await;
        assert!(shown_ip(&refused).is_empty() && !shown(&refused).to_string().contains(&name));
    }
    assert_eq!(lab.infra.list(&lab.service("")).await.len(), 1);

    lab.infra.account(lab.ns, "limited").await;
    let rules = ["services", "tlsroutes"].map(|resource| testbed::fixtures::rule("*", resource));
    lab.infra.grant((lab.ns, "limited"), lab.ns, &rules).await;
    lab.use_kubeconfig(&EDGE.account_config(lab.ns, "limited").await).await;
    assert_says(&run(lab.cli("check --local")).await.1, &["httproutes.gateway.networking.k8s.io"]);
    lab.use_kubeconfig(&EDGE.admin_config()).await;

    let object = path("kubevirtclusters", lab.ns, "prod");
    lab.management.delete(&object).await;
    lab.management.vanishes(&object).await;
    assert_eq!(lab.infra.routes(lab.ns).await, [Value::Null; 0]);
    assert_eq!(lab.infra.list(&path("leases", lab.ns, "")).await, [Value::Null; 0]);
}

#[tokio::test]
async fn a_running_service_moves_in_and_out() {
    let (lab, tenant, _controller) = served("web-tenant-move").await;
    set_gateway(&lab).await;
    let service = lab.service(&create(&tenant, "ingress", json!({HOSTNAMES: ""})).await);
    lab.infra.assign(&service, json!([{"ip": "192.0.2.83"}])).await;
    tenant.cause("ingress", "Available").await;

    tenant.kube.annotate(&at("ingress"), json!({HOSTNAMES: "*"})).await;
    answer(&lab.infra, &web_routes(&lab, 2).await[0], "NotAllowedByListeners").await;
    let entering = tenant.cause("ingress", "RouteNotAccepted").await;
    assert_eq!((shown_ip(&entering), text(shown(&entering), "/status")), ("192.0.2.83", "True"));
    accept_web(&lab, 2).await;
    tenant.kube.until(&at("ingress"), |service| shown_ip(service) == WEB_IP).await;
    assert_eq!(lab.infra.get(&service).await["spec"]["type"], "ClusterIP");

    lab.infra.delete(&service).await;
    let remade = lab.infra.appears(&service).await;
    testbed::until("the routes are the new Service's", async || {
        let owner = |route: &Value| {
            route["metadata"]["ownerReferences"][0]["uid"] == remade["metadata"]["uid"]
        };
        web_routes(&lab, 2).await.iter().all(owner)
    })
    .await;

    tenant.kube.annotate(&at("ingress"), json!({HOSTNAMES: null})).await;
    let leaving =
        says(&tenant, "ingress", "NoProviderResponse", "For the platform's operator").await;
    assert_eq!(shown_ip(&leaving), WEB_IP);
    web_routes(&lab, 2).await;
    lab.infra.assign(&service, json!([{"ip": "192.0.2.84"}])).await;
    tenant.kube.until(&at("ingress"), |service| shown_ip(service) == "192.0.2.84").await;
    web_routes(&lab, 0).await;
}
