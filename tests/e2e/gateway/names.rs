//! No owner takes or disturbs another's name.

use futures::future::join_all;
use testbed::{Scratch, eventually, until};
use tonic::{Code, Status};

use super::*;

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
async fn a_name_outside_the_owners_namespace_needs_a_rule_and_outlives_it() {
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
    let mut by_published = naming(&lab, "a", "");
    let endpoint = Some(v1::Endpoint { host: "prod.bank.k8s.example.net".into(), port: 6443 });
    by_published.published_address =
        Some(v1::Address { kind: v1::AddressKind::Gateway.into(), endpoint });
    assert_error(send(&lab.rpc, by_published).await, Code::PermissionDenied, "POLICY_DENIED", &[]);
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
async fn a_name_that_another_route_has_is_taken_and_a_later_duplicate_is_reported() {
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
async fn of_many_that_ask_two_replicas_for_one_name_at_once_one_gets_it() {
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

    // Across infra namespaces Kubernetes does not decide it, so the later route yields.
    let name = host(&lab, "spread");
    let ask = |i: usize| {
        let mut request = naming(&lab, &format!("far-{i}"), &name);
        target(&mut request).namespace = format!("gw-race-{i}");
        send(&clients[i % 2], request)
    };
    eventually(async || {
        let won = join_all((0..4).map(ask)).await.into_iter().flatten().count();
        let mut all = lab.infra.list(&path("tlsroutes", "", "")).await;
        all.retain(|route| route["spec"]["hostnames"][0] == name);
        ((won, all.len()) == (1, 1)).then_some(()).ok_or_else(|| format!("{won} won: {all:?}"))
    })
    .await;
}

#[tokio::test]
async fn borrowed_credentials_learn_that_a_name_is_taken_and_not_by_whom() {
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
