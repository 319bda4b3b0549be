//! The policy's rules, as any caller meets them.

use futures::future::join_all;
use infralb::v1;
use serde_json::{Value, json};
use testbed::{Daemon, Scratch, fixtures::rule, until};
use tonic::Code;

use crate::lab::*;

/// A server that follows a policy file.
struct Ruled {
    lab: Lab,
    files: Scratch,
}

impl Ruled {
    async fn new(ns: &'static str, policy: &str) -> Self {
        let files = Scratch::default();
        let flags = format!("--policy {}", files.write("policy.yaml", policy));
        let mut lab = Lab::with_flags(ns, &flags).await;
        lab.server.process.says("the policy is in force").await;
        Self { lab, files }
    }

    async fn replace(&self, policy: &str) {
        let loads = || self.lab.server.process.log().matches("the policy is in force").count();
        let before = loads();
        self.files.write("policy.yaml", policy);
        until("the policy is loaded", async || loads() > before).await;
    }
}

fn ingress(ip: &str) -> v1::Address {
    let endpoint = Some(v1::Endpoint { host: ip.into(), port: 6443 });
    v1::Address { kind: v1::AddressKind::Ingress.into(), endpoint }
}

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
async fn a_rule_shapes_its_owners_services_and_no_others() {
    let ruled = Ruled::new("rule-shapes", STRICT).await;
    let lab = &ruled.lab;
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
    ruled.replace("{}").await;
    lab.ensure("lb", own_class).await;
    let service = lab.infra.get(&lab.service("lb")).await;
    assert_eq!(service["metadata"]["labels"]["tier"], Value::Null);
    assert_eq!(service["spec"]["loadBalancerClass"], "example.net/lb");
    assert_eq!(service["spec"]["allocateLoadBalancerNodePorts"], true);
}

#[tokio::test]
async fn what_a_rule_forbids_is_refused_by_name_and_nothing_is_made() {
    type Edit = fn(&mut v1::EnsureLoadBalancerRequest);
    let ruled = Ruled::new("rule-refuses", STRICT).await;
    let lab = &ruled.lab;
    let edits: [(Edit, &str); 5] = [
        (|request| spec(request).load_balancer_ip = "192.0.2.16".into(), "loadBalancerIP"),
        (|request| request.published_address = Some(ingress("192.0.2.16")), "published_address"),
        (
            |request| spec(request).annotations = [("example.net/a".into(), "b".into())].into(),
            "example.net/a",
        ),
        (|request| spec(request).set_type(v1::ServiceType::NodePort), "node ports"),
        (
            |request| {
                target(request).owner.as_mut().unwrap().name = "another".into();
                request.published_address = Some(ingress("192.0.2.3"));
            },
            "192.0.2.3",
        ),
    ];
    for (edit, words) in edits {
        let refused = lab.try_ensure("lb", edit).await;
        assert_error(refused, Code::PermissionDenied, "POLICY_DENIED", &[words]);
    }
    assert!(lab.infra.get(&lab.service("lb")).await.is_null());

    let own =
        lab.try_ensure("lb", |request| request.published_address = Some(ingress("192.0.2.3")));
    own.await.unwrap();
    assert_eq!(lab.infra.get(&lab.service("lb")).await["spec"]["loadBalancerIP"], "192.0.2.3");
}

#[tokio::test]
async fn a_new_rule_breaks_no_running_service() {
    let ruled = Ruled::new("rule-spares", "").await;
    let lab = &ruled.lab;
    let ensure = async |name: &str, ports: &[i32]| {
        lab.try_ensure(name, |request| {
            request.published_address = Some(ingress("198.51.100.7"));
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

    ruled.replace(STRICT).await;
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
async fn concurrent_creates_on_two_replicas_stop_at_the_limit() {
    let ruled = Ruled::new("rule-counts", "rules: [{maxLoadBalancers: 3}]").await;
    let lab = &ruled.lab;
    let flags = format!(
        "--kubeconfig {} --policy {}",
        MANAGEMENT.kubeconfig(),
        ruled.files.path("policy.yaml")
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
async fn the_limit_is_each_owners_and_holds_with_credentials_for_one_namespace() {
    let ruled = Ruled::new("rule-narrow", "rules: [{maxLoadBalancers: 1}]").await;
    let lab = &ruled.lab;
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
async fn a_broken_file_leaves_the_earlier_policy_in_force_and_says_so() {
    let mut ruled = Ruled::new("rule-broken", "rules: [{maxLoadBalancers: 0}]").await;
    ruled.files.write("policy.yaml", "rules:\n  - maxLoadBalancer: 5\n");
    ruled.lab.server.process.says("the earlier one stays in force").await;
    assert_says(&ruled.lab.server.process.log(), &["line 2", "maxLoadBalancer"]);
    std::fs::remove_file(ruled.files.path("policy.yaml")).unwrap();
    ruled.lab.server.process.says("No such file").await;
    let lab = &ruled.lab;
    assert_eq!(lab.server.metric("infralb_policy_broken").await, 1);
    assert_error(
        lab.try_ensure("lb", |_| ()).await,
        Code::ResourceExhausted,
        "QUOTA_EXCEEDED",
        &[],
    );

    ruled.replace("rules: [{maxLoadBalancers: 5}]").await;
    assert_eq!(lab.server.metric("infralb_policy_broken").await, 0);
    lab.ensure("lb", |_| ()).await;
}

#[tokio::test]
async fn the_example_refuses_nothing_that_runs_and_changes_no_spec() {
    let ruled = Ruled::new("gold-example", "").await;
    let lab = &ruled.lab;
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
    ruled.replace(include_str!("../../examples/policy.yaml")).await;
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
