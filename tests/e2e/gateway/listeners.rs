//! Only the listener that a route is on counts, as it is now.

use super::*;

#[tokio::test]
async fn an_admitting_listener_gives_the_name() {
    let lab = lab("gw-admits", "").await;
    let selected = |tier| json!({"namespaces": {"from": "Selector", "selector": {"matchLabels": {"tier": tier}}}});
    lab.infra
        .patch(&path("namespaces", "", lab.ns), json!({"metadata": {"labels": {"tier": "tin"}}}))
        .await;
    let gold = json!({"name": "gold", "hostname": "*.gold.example.net", "allowedRoutes": selected("gold")});
    set_listeners(&lab, &[gold, json!({"allowedRoutes": selected("tin")})]).await;
    lab.ensure("prod", behind(&lab)).await;
    assert_eq!(routes(&lab, 1).await[0]["spec"]["hostnames"][0], host(&lab, "prod"));
}

#[tokio::test]
async fn a_lost_listener_is_not_ready() {
    let lab = lab("gw-again", "").await;
    let _controller = lab.start("controller").await;
    let object = cluster(&lab, "prod", json!({GATEWAY: "gw-again/main"})).await;
    accept(&lab, 1).await;
    lab.cause(&object, "Available").await;
    lab.infra.delete(&path("gateways", lab.ns, "main")).await;
    let mut gateway = example_gateway(lab.ns, "main");
    gateway["spec"]["listeners"].as_array_mut().unwrap().remove(0);
    lab.infra.create(gateway).await;
    program(&lab.infra, lab.ns, "main", "Programmed").await;
    let broken = lab.cause(&object, "GatewayNotReady").await;
    assert_says(text(available(&broken), "/message"), &["no longer has a listener", "6443"]);
    assert_eq!(available(&broken)["status"], "False");
}

#[tokio::test]
async fn another_listener_is_no_conflict() {
    let lab = lab("gw-section", "").await;
    let mut theirs = foreign_route(lab.ns, lab.ns, &host(&lab, "prod"));
    theirs["spec"]["parentRefs"][0]["sectionName"] = "rke2".into();
    lab.infra.create(theirs).await;
    lab.ensure("prod", behind(&lab)).await;
    let ours = accept(&lab, 2).await.remove(0);
    let mut watch = lab.watch("prod").await;
    assert_eq!(reasons(&watch.until(is_ready).await.findings), [""; 0]);
    lab.infra.delete(&route_path(&ours)).await;
    watch.finding("ROUTE_MISSING", "").await;
    lab.ensure("prod", behind(&lab)).await;
    routes(&lab, 2).await;
}

#[tokio::test]
async fn a_rival_for_the_name_is_reported() {
    let lab = lab("gw-set", "").await;
    let allowed = json!({"spec": {"allowedListeners": {"namespaces": {"from": "Same"}}}});
    lab.infra.patch(&path("gateways", lab.ns, "main"), allowed).await;
    program(&lab.infra, lab.ns, "main", "Programmed").await;
    lab.ensure("prod", behind(&lab)).await;
    accept(&lab, 1).await;
    let mut watch = lab.watch("prod").await;
    watch.until(is_ready).await;
    let mut theirs = foreign_route(lab.ns, lab.ns, &host(&lab, "prod"));
    theirs["metadata"]["labels"] = json!({"infralb.io/service": "other"});
    let theirs = lab.infra.create(theirs).await;
    watch.finding("CONTESTED", "theirs").await;
    lab.infra.delete(&route_path(&theirs)).await;
    watch.until(|balancer| balancer.findings.is_empty()).await;

    let listener = json!({"name": "one", "hostname": host(&lab, "prod"), "port": 6443, "protocol": "TLS", "tls": {"mode": "Passthrough"}});
    let spec = json!({"parentRef": {"name": "main"}, "listeners": [listener]});
    lab.infra.create(json!({"kind": "ListenerSet", "metadata": {"name": "theirs", "namespace": lab.ns}, "spec": spec})).await;
    watch.finding("CONTESTED", "ListenerSet gw-set/theirs").await;
    lab.infra.delete(&path("listenersets", lab.ns, "theirs")).await;
    watch.until(|balancer| is_ready(balancer) && balancer.findings.is_empty()).await;
}
