//! No owner takes or disturbs another's name.

use futures::future::join_all;
use testbed::{Scratch, eventually, until};
use tonic::{Code, Status};

use super::*;
use crate::support::relay::Relay;

/// A request of the owner `name` for the load balancer of the same name.
fn naming(lab: &Lab, name: &str, host: &str) -> v1::EnsureLoadBalancerRequest {
    let mut request = lab.request(name);
    behind(lab)(spec(&mut request));
    spec(&mut request).advertise_host = host.into();
    target(&mut request).owner.as_mut().unwrap().name = name.into();
    request
}

async fn send(
    rpc: &Rpc,
    request: v1::EnsureLoadBalancerRequest,
) -> Result<v1::LoadBalancer, Status> {
    Ok(rpc.clone().ensure_load_balancer(request).await?.into_inner().load_balancer.unwrap())
}

#[tokio::test]
async fn a_foreign_hostname_needs_a_rule() {
    let files = Scratch::default();
    let policy = files.write("policy.yaml", "rules: [{hostnames: ['*.{owner}.Apps.example.net']}]");
    let mut lab = lab("gw-rule", &format!("--policy {policy}")).await;
    for others in ["prod.bank.k8s.example.net", "prod.bank.apps.example.net"] {
        let refused = send(&lab.rpc, naming(&lab, "a", others)).await;
        assert_error(
            refused,
            Code::PermissionDenied,
            "POLICY_DENIED",
            &[others, ".gw-rule.k8s.example.net"],
        );
    }
    let mut placement = forged("Gateway", "prod.bank.k8s.example.net");
    let by_placement = ensure_placed(&lab.rpc, naming(&lab, "a", ""), &mut placement).await;
    assert_error(by_placement, Code::PermissionDenied, "POLICY_DENIED", &[]);
    assert!(lab.infra.get(&lab.service("a")).await.is_null());

    let by_rule = naming(&lab, "a", "A.gw-rule.apps.example.net.");
    send(&lab.rpc, by_rule.clone()).await.unwrap();
    assert_eq!(routes(&lab, 1).await[0]["spec"]["hostnames"][0], "a.gw-rule.apps.example.net");
    files.write("policy.yaml", "{}");
    lab.server.process.says("rules=0").await;
    send(&lab.rpc, by_rule).await.unwrap();
    let refused = send(&lab.rpc, naming(&lab, "b", "b.gw-rule.apps.example.net")).await;
    assert_error(refused, Code::PermissionDenied, "POLICY_DENIED", &[]);
}

#[tokio::test]
async fn another_routes_hostname_is_taken() {
    let lab = lab("gw-taken", "").await;
    lab.infra.namespace("gw-taken-far").await;
    let name = host(&lab, "prod");
    for namespace in [lab.ns, "gw-taken-far"] {
        let name = host(&lab, namespace);
        let theirs = lab.infra.create(foreign_route(namespace, lab.ns, &name)).await;
        // The first call starts the watch, and a dry run is safe while that catches up.
        let dry = v1::EnsureLoadBalancerRequest { dry_run: true, ..naming(&lab, "a", &name) };
        until("the route is seen", async || send(&lab.rpc, dry.clone()).await.is_err()).await;
        let refused = send(&lab.rpc, naming(&lab, "a", &name)).await;
        assert_error(
            refused,
            Code::AlreadyExists,
            "NAME_TAKEN",
            &[&format!("{namespace}/theirs"), &name],
        );
        assert!(lab.infra.get(&lab.service("a")).await.is_null());
        assert_eq!(lab.infra.get(&route_path(&theirs)).await, theirs);
        lab.infra.delete(&route_path(&theirs)).await;
    }

    lab.ensure("prod", behind(&lab)).await;
    accept(&lab, 1).await;
    let mut watch = lab.watch("prod").await;
    let theirs = lab.infra.create(foreign_route("gw-taken-far", lab.ns, &name)).await;
    watch.finding("CONTESTED", "gw-taken-far/theirs").await;
    assert_eq!(lab.ensure("prod", behind(&lab)).await.outcome(), v1::EnsureOutcome::Unchanged);
    lab.infra.delete(&route_path(&theirs)).await;
    watch.until(|balancer| is_ready(balancer) && balancer.findings.is_empty()).await;
}

#[tokio::test]
async fn one_racer_gets_the_hostname() {
    let lab = lab("gw-race", "").await;
    let replica = lab.replica().await;
    let clients = [lab.rpc.clone(), connect(&replica)];
    let name = host(&lab, "wanted");
    let asks = (0..10).map(|i| send(&clients[i % 2], naming(&lab, &format!("lb-{i}"), &name)));
    let (won, lost): (Vec<_>, Vec<_>) = join_all(asks).await.into_iter().partition(Result::is_ok);
    assert_eq!((won.len(), lab.infra.list(&path("tlsroutes", lab.ns, "")).await.len()), (1, 1));
    for refused in lost {
        assert_error(refused, Code::AlreadyExists, "NAME_TAKEN", &[&name]);
    }
}

#[tokio::test]
async fn a_lagging_replica_refuses_a_rival() {
    let lab = lab("gw-lagging", "").await;
    let relay = Relay::start(&EDGE).await;
    lab.management
        .secret(lab.ns, "slow", &[("kubeconfig", &EDGE.admin_config_via(relay.port))])
        .await;
    let ask = |owner: &str, name: &str, secret: &str| {
        let mut request = naming(&lab, owner, &host(&lab, name));
        target(&mut request).namespace = format!("gw-lagging-{secret}");
        target(&mut request).kubeconfig_secret.as_mut().unwrap().name = secret.into();
        send(&lab.rpc, request)
    };
    ask("warm", "warm", "slow").await.unwrap();
    relay.hold_watches();
    for round in 0..5 {
        let name = format!("wanted-{round}");
        let (one, other) = tokio::join!(
            ask(&format!("a{round}"), &name, "infra"),
            ask(&format!("b{round}"), &name, "slow")
        );
        assert_error(
            if one.is_ok() { other } else { other.and(one) },
            Code::AlreadyExists,
            "NAME_TAKEN",
            &[&name],
        );
        let mut all = lab.infra.list(&path("tlsroutes", "", "")).await;
        all.retain(|route| route["spec"]["hostnames"][0] == host(&lab, &name));
        assert_eq!(all.len(), 1);
    }
}

#[tokio::test]
async fn a_hostname_outlives_its_service() {
    let lab = lab("gw-held", "").await;
    let mut controller = lab.start("controller").await;
    let object = cluster(&lab, "prod", json!({GATEWAY: "gw-held/main"})).await;
    accept(&lab, 1).await;
    lab.cause(&object, "Available").await;
    let name = host(&lab, "prod");
    let rival = cluster(&lab, "rival", json!({GATEWAY: "gw-held/main", ADVERTISE: name})).await;
    lab.cause(&rival, "NameTaken").await;

    controller.process.kill();
    lab.infra.delete(&lab.service("prod-lb")).await;
    routes(&lab, 0).await;
    assert_error(
        send(&lab.rpc, naming(&lab, "quick", &name)).await,
        Code::AlreadyExists,
        "NAME_TAKEN",
        &["Lease"],
    );
    set_listeners(&lab, &[json!({"hostname": "*.example.net"})]).await;
    controller.restart().await;
    assert_eq!(accept(&lab, 1).await[0]["spec"]["rules"][0]["backendRefs"][0]["name"], "prod-lb");

    for object in [rival, object] {
        lab.management.delete(&object).await;
        lab.management.vanishes(&object).await;
    }
    assert_eq!(lab.infra.list(&path("leases", lab.ns, "")).await, [Value::Null; 0]);
}

#[tokio::test]
async fn a_plain_callers_hostname_is_freed() {
    let lab = lab("gw-plain", "").await;
    let name = host(&lab, "wanted");
    send(&lab.rpc, naming(&lab, "a", &name)).await.unwrap();
    lab.infra.delete(&lab.service("a")).await;
    eventually(async || {
        send(&lab.rpc, naming(&lab, "b", &name)).await.map_err(|status| status.to_string())
    })
    .await;
    assert_eq!(lab.infra.list(&path("leases", lab.ns, "")).await.len(), 1);
}

#[tokio::test]
async fn a_stripped_route_is_put_back() {
    let lab = lab("gw-replaced", "").await;
    lab.ensure("prod", behind(&lab)).await;
    let route = routes(&lab, 1).await.remove(0);
    let strip = json!({"metadata": {"labels": null, "annotations": null, "ownerReferences": null}});
    lab.infra.patch(&route_path(&route), strip.clone()).await;
    until("it is put back", async || {
        lab.ensure("prod", behind(&lab)).await;
        lab.infra.get(&route_path(&route)).await["metadata"]["labels"]
            == route["metadata"]["labels"]
    })
    .await;
    lab.infra.patch(&route_path(&route), strip).await;
    lab.delete("prod", |_| ()).await;
    assert!(lab.infra.get(&route_path(&route)).await.is_null());
}

#[tokio::test]
async fn a_hostnames_holder_stays_hidden() {
    let lab = lab("gw-hidden", "--shared-secret-namespace gw-hidden").await;
    let name = "prod.guest.k8s.example.net";
    lab.infra.namespace("gw-hidden-far").await;
    lab.infra.create(foreign_route("gw-hidden-far", lab.ns, name)).await;
    let mut request = naming(&lab, "prod", name);
    target(&mut request).owner.as_mut().unwrap().namespace = "guest".into();
    target(&mut request).kubeconfig_secret.as_mut().unwrap().namespace = lab.ns.into();
    let refused =
        assert_error(send(&lab.rpc, request).await, Code::AlreadyExists, "NAME_TAKEN", &[name]);
    assert!(!refused.message().contains("theirs"), "{refused}");
}
