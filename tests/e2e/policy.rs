//! The policy's rules, as any caller meets them.

use std::time::Duration;

use futures::future::join_all;
use infralb::v1;
use serde_json::{Value, json};
use testbed::{Daemon, Webhook, fixtures::rule, until};
use tonic::Code;

use crate::support::lab::*;

const STRICT: &str = "
rules:
  - owners: {kind: Test, name: own*}
    class: example.net/lb
    labels: {tier: '{owner}'}
    annotations: {set: {metallb.io/address-pool: gold}, deny: [example.net/*]}
    addresses: [192.0.2.0/28]
    maxLoadBalancers: 2
    nodePorts: false
";

#[tokio::test]
async fn a_rule_applies_only_to_its_owners() {
    let lab = Lab::with_policy("rule-shapes", STRICT).await;
    let own_class = |spec: &mut v1::LoadBalancerSpec| {
        spec.load_balancer_class = "example.net/mine".into();
        spec.allocate_node_ports = Some(true);
        spec.ports[0].preferred_node_port = 30_777;
    };
    lab.ensure("lb", own_class).await;
    let service = lab.infra.get(&lab.service("lb")).await;
    assert_eq!(service["metadata"]["labels"]["tier"], "rule-shapes");
    assert_eq!(service["metadata"]["annotations"]["metallb.io/address-pool"], "gold");
    assert_eq!(service["spec"]["loadBalancerClass"], "example.net/lb");
    assert_eq!(service["spec"]["ports"][0]["nodePort"], Value::Null);
    assert_eq!(lab.ensure("lb", own_class).await.outcome(), v1::EnsureOutcome::Unchanged);
    lab.ensure("inner", |spec| spec.set_type(v1::ServiceType::ClusterIp)).await;

    let others = lab.try_ensure("others", |request| {
        target(request).owner.as_mut().unwrap().name = "another".into();
    });
    assert_ne!(others.await.unwrap().load_balancer.unwrap().ports[0].node_port, 0);

    // The class cannot change, so it stays when its rule goes.
    lab.use_policy("{}").await;
    lab.ensure("lb", own_class).await;
    let service = lab.infra.get(&lab.service("lb")).await;
    assert_eq!(service["metadata"]["labels"]["tier"], Value::Null);
    assert_eq!(service["spec"]["loadBalancerClass"], "example.net/lb");
    assert_eq!(service["spec"]["allocateLoadBalancerNodePorts"], true);
}

#[tokio::test]
async fn a_forbidden_field_is_refused() {
    type Edit = fn(&mut v1::EnsureLoadBalancerRequest);
    let lab = Lab::with_policy("rule-refuses", STRICT).await;
    let edits: [(Edit, &str); 3] = [
        (|request| spec(request).load_balancer_ip = "192.0.2.16".into(), "loadBalancerIP"),
        (
            |request| spec(request).annotations = [("example.net/a".into(), "b".into())].into(),
            "example.net/a",
        ),
        (|request| spec(request).set_type(v1::ServiceType::NodePort), "node ports"),
    ];
    for (edit, words) in edits {
        let refused = lab.try_ensure("lb", edit).await;
        assert_error(refused, Code::PermissionDenied, "POLICY_DENIED", &[words]);
    }
    let remembering = async |owner: &str, ip| {
        let as_owner =
            |request: &mut _| target(request).owner.as_mut().unwrap().name = owner.into();
        lab.ensure_placed("lb", &mut forged("Ingress", ip), as_owner).await
    };
    for (owner, ip) in [("owner", "192.0.2.16"), ("another", "192.0.2.3")] {
        assert_error(
            remembering(owner, ip).await,
            Code::PermissionDenied,
            "POLICY_DENIED",
            &["placement", ip],
        );
    }
    assert!(lab.infra.get(&lab.service("lb")).await.is_null());

    remembering("owner", "192.0.2.3").await.unwrap();
    assert_eq!(lab.infra.get(&lab.service("lb")).await["spec"]["loadBalancerIP"], "192.0.2.3");
}

#[tokio::test]
async fn a_new_rule_breaks_no_running_service() {
    let lab = Lab::with_policy("rule-spares", "{}").await;
    let ensure = async |name: &str, ports: &[i32]| {
        lab.ensure_placed(name, &mut forged("Ingress", "198.51.100.7"), |request| {
            spec(request).load_balancer_ip = "198.51.100.7".into();
            spec(request).annotations = [("example.net/old".into(), "1".into())].into();
            spec(request).ports = ports.iter().copied().map(port).collect();
        })
        .await
        .unwrap()
    };
    for name in ["a", "b", "c"] {
        ensure(name, &[6443]).await;
    }
    lab.infra.assign(&lab.service("c"), json!([{"ip": "198.51.100.7"}])).await;
    let mut watch = lab.watch("c").await;
    let before = watch.until(|balancer| balancer.state() == v1::State::Ready).await;

    lab.use_policy(STRICT).await;
    watch.finding("POLICY_DEFERRED", "the class example.net/lb, the annotation metallb.io").await;
    let after = ensure("c", &[6443, 80]).await.load_balancer.unwrap();
    assert_eq!(
        [after.ports[0].node_port, after.ports[1].node_port],
        [before.ports[0].node_port, 0]
    );
    assert_says(&after.findings[1].message, &["example.net/old", "198.51.100.7"]);
    let service = lab.infra.get(&lab.service("c")).await;
    assert_eq!(service["metadata"]["labels"]["tier"], "rule-spares");
    assert_eq!(service["metadata"]["annotations"]["metallb.io/address-pool"], Value::Null);
    assert_eq!(service["spec"]["loadBalancerIP"], "198.51.100.7");
}

#[tokio::test]
async fn concurrent_creates_stop_at_the_limit() {
    let lab = Lab::with_policy("rule-counts", "rules: [{maxLoadBalancers: 3}]").await;
    let flags = format!(
        "--kubeconfig {} --policy {}",
        MANAGEMENT.kubeconfig(),
        lab.files.path("policy.yaml")
    );
    let replica = Daemon::run(INFRALB, &format!("serve {flags}")).await;
    let clients = [lab.rpc.clone(), connect(&replica)];
    lab.infra.namespace(lab.ns).await;
    for round in 1..=5 {
        let creates = (0..12).map(async |i| {
            let mut request = lab.request(&format!("lb-{round}-{i}"));
            target(&mut request).owner.as_mut().unwrap().name = format!("owner-{round}");
            clients[i % 2].clone().ensure_load_balancer(request).await
        });
        let (made, refused): (Vec<_>, Vec<_>) =
            join_all(creates).await.into_iter().partition(Result::is_ok);
        let services = lab.infra.list(&lab.service("")).await;
        assert_eq!([made.len(), services.len()], [3, 3 * round], "{refused:?}");
        for refusal in refused {
            assert_error(refusal, Code::ResourceExhausted, "QUOTA_EXCEEDED", &["maxLoadBalancers"]);
        }
    }
}

#[tokio::test]
async fn an_excess_is_only_reported() {
    let lab = Lab::with_policy("rule-excess", "rules: [{maxLoadBalancers: 1}]").await;
    lab.infra.namespace(lab.ns).await;
    let flags = format!(
        "--kubeconfig {} --policy {}",
        MANAGEMENT.kubeconfig(),
        lab.files.path("policy.yaml")
    );
    let replica = Daemon::run(INFRALB, &format!("serve {flags}")).await;
    let admission = Webhook::start(&lab.infra, lab.ns, "CREATE", &["services"]).await;
    admission.hold(Duration::from_secs(9));
    let create = async |mut rpc: Rpc, name| {
        let mut request = lab.request(name);
        spec(&mut request).set_type(v1::ServiceType::ClusterIp);
        rpc.ensure_load_balancer(request).await.unwrap();
    };
    let release = async {
        until("both have counted", async || admission.held() == 2).await;
        admission.release();
    };
    tokio::join!(create(lab.rpc.clone(), "a"), create(connect(&replica), "b"), release);
    let mut watch = lab.watch("a").await;
    watch.finding("OVER_QUOTA", "has 2 load balancers").await;
    lab.delete("b", |_| ()).await;
    watch.until(|balancer| balancer.findings.is_empty()).await;
}

#[tokio::test]
async fn each_owner_has_its_own_limit() {
    let lab = Lab::with_policy("rule-narrow", "rules: [{maxLoadBalancers: 1}]").await;
    lab.use_account(lab.ns, &[rule("get list watch create patch delete", "services events")]).await;
    lab.ensure("first", |_| ()).await;
    let refused = lab.try_ensure("second", |request| request.dry_run = true).await;
    assert_error(refused, Code::ResourceExhausted, "QUOTA_EXCEEDED", &["it has 1"]);
    let others = lab.try_ensure("others", |request| {
        target(request).owner.as_mut().unwrap().name = "another".into();
    });
    others.await.unwrap();
    lab.delete("first", |_| ()).await;
    lab.ensure("second", |_| ()).await;
}

#[tokio::test]
async fn a_broken_file_keeps_the_last_policy() {
    let mut lab = Lab::with_policy("rule-broken", "rules: [{maxLoadBalancers: 0}]").await;
    lab.files.write("policy.yaml", "rules:\n  - maxLoadBalancer: 5\n");
    lab.server.process.says("the earlier one stays in force").await;
    assert_says(&lab.server.process.log(), &["line 2", "maxLoadBalancer"]);
    lab.files.write("policy.yaml", "");
    lab.server.process.says("it is empty").await;
    std::fs::remove_file(lab.files.path("policy.yaml")).unwrap();
    lab.server.process.says("No such file").await;
    assert_eq!(lab.server.metric("infralb_policy_broken").await, 1);
    assert_error(
        lab.try_ensure("lb", |_| ()).await,
        Code::ResourceExhausted,
        "QUOTA_EXCEEDED",
        &[],
    );

    lab.use_policy("rules: [{maxLoadBalancers: 5}]").await;
    assert_eq!(lab.server.metric("infralb_policy_broken").await, 0);
    lab.ensure("lb", |_| ()).await;
}

#[tokio::test]
async fn the_example_spares_running_services() {
    let lab = Lab::with_policy("gold-example", "{}").await;
    let ensure = async |kind: &str, name: &str| {
        lab.try_ensure(name, |request| {
            target(request).owner.as_mut().unwrap().kind = kind.into();
            spec(request).load_balancer_ip = "198.51.100.9".into();
            spec(request).annotations = [("metallb.io/allow-shared-ip".into(), "a".into())].into();
        })
        .await
    };
    let running = [("KubevirtCluster", "plane"), ("TenantServices", "web")];
    for (kind, name) in running {
        ensure(kind, name).await.unwrap();
        lab.infra.assign(&lab.service(name), json!([{"ip": "198.51.100.9"}])).await;
    }
    lab.use_policy(include_str!("../../examples/policy.yaml")).await;
    assert_eq!(ensure("KubevirtCluster", "plane").await.unwrap().changed_fields, [""; 0]);
    let changed = ensure("TenantServices", "web").await.unwrap().changed_fields;
    assert_eq!(changed, ["metadata.labels[example.net/tier]"]);
    assert_error(
        ensure("TenantServices", "new").await,
        Code::PermissionDenied,
        "POLICY_DENIED",
        &[],
    );
}
