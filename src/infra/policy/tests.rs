use serde_json::json;

use super::*;
use crate::{
    infra::objects::service::Service,
    model::{Address, AddressKind, Endpoint, Ensure, Port, ServiceType, Spec, labels},
};

const RULES: &str = r#"
annotations: {set: {a: file, b: file}, deny: [never]}
rules:
  - owners: {kind: TenantServices, namespace: "gold-*"}
    class: example.net/lb
    labels: {team: "t-{owner}"}
    annotations: {set: {b: gold, metallb.io/address-pool: gold}, deny: ["example.net/*"]}
    addresses: [192.0.2.0/28, 192.0.2.100-192.0.2.101, "2001:db8::1"]
    maxLoadBalancers: 20
    nodePorts: false
  - owners: {namespace: "gold-*", name: prod}
    maxLoadBalancers: 1
"#;

fn owner(text: &str) -> Owner {
    Owner::parse(text).unwrap()
}

fn policy() -> Policy {
    Policy::parse(RULES.as_bytes()).unwrap()
}

fn asking(spec: Spec) -> Ensure {
    Ensure { spec, ..Ensure::default() }
}

fn annotated(key: &str, value: &str) -> Ensure {
    asking(Spec { annotations: labels([(key, value)]), ..Spec::default() })
}

/// The ways to ask for `ip`.
fn ways(ip: &str) -> Vec<Ensure> {
    let endpoint = Endpoint { host: ip.into(), port: 80 };
    vec![
        asking(Spec { load_balancer_ip: ip.parse().ok(), ..Spec::default() }),
        annotated("metallb.io/loadBalancerIPs", &format!(" {ip} ,")),
        annotated("metallb.universe.tf/loadBalancerIPs", ip),
        annotated("lbipam.cilium.io/ips", ip),
        annotated("kube-vip.io/loadbalancerIPs", ip),
        Ensure {
            published: Some(Address { kind: AddressKind::Ingress, endpoint }),
            ..Ensure::default()
        },
    ]
}

fn running() -> Service {
    serde_json::from_value(json!({
        "metadata": {"annotations": {"example.net/old": "1"}},
        "spec": {"type": "LoadBalancer", "loadBalancerIP": "198.51.100.7", "ports": [{"port": 80, "nodePort": 30080}]},
        "status": {"loadBalancer": {"ingress": [{"ip": "198.51.100.7"}]}},
    }))
    .unwrap()
}

fn admits(who: &str, request: &Ensure, current: Option<&Service>) -> bool {
    policy().of(&owner(who)).admit(request, current).is_ok()
}

const GOLD: &str = "TenantServices/gold-a/prod";

#[test]
fn the_first_rule_that_matches_applies_over_the_files_keys() {
    let policy = policy();
    for (who, max, b) in [
        (GOLD, Some(20), "gold"),
        ("KubevirtCluster/gold-a/prod", Some(1), "file"),
        ("KubevirtCluster/gold-a/test", None, "file"),
        ("TenantServices/silver/prod", None, "file"),
    ] {
        let who = owner(who);
        assert_eq!(policy.of(&who).max_load_balancers(), max, "{who}");
        let annotations = policy.of(&who).imposed().annotations;
        assert_eq!(["a", "b"].map(|key| annotations.get(key).unwrap()), ["file", b]);
        assert!(policy.of(&who).admit_spec(&annotated("never", "").spec).is_err());
    }
    assert_eq!(policy.of(&owner(GOLD)).imposed().labels, labels([("team", "t-gold-a")]));
}

#[test]
fn a_listed_address_is_its_rules_alone_however_it_is_asked_for() {
    for (ip, gold, others) in [
        ("192.0.2.15", true, false),
        ("192.0.2.16", false, true),
        ("192.0.2.101", true, false),
        ("::ffff:192.0.2.3", true, false),
        ("2001:DB8:0::1", true, false),
        ("2001:db8::2", false, true),
    ] {
        for request in ways(ip) {
            assert_eq!(admits(GOLD, &request, None), gold, "{request:?}");
            assert_eq!(admits("TenantServices/silver/a", &request, None), others, "{request:?}");
        }
    }
    for request in [
        annotated("metallb.io/loadBalancerIPs", "192.0.2.1,192.0.2.16"),
        annotated("kube-vip.io/loadbalancerIPs", "192.0.2.016"),
        annotated("service.beta.kubernetes.io/azure-pip-name", "theirs"),
        annotated("service.beta.kubernetes.io/azure-pip-prefix-id", "theirs"),
        annotated("service.beta.kubernetes.io/scw-loadbalancer-ip-ids", "theirs"),
    ] {
        assert!(!admits(GOLD, &request, None), "{request:?}");
    }
}

#[test]
fn a_running_service_keeps_what_it_has_and_gains_nothing_more() {
    let service = running();
    let node_ports = |service_type, nodes: &[Option<u16>]| {
        let ports = nodes.iter().map(|&node| Port { node, ..Port::default() }).collect();
        asking(Spec { service_type: Some(service_type), ports, ..Spec::default() })
    };
    let mut had = ways("198.51.100.7");
    had.push(annotated("example.net/old", "1"));
    had.push(node_ports(ServiceType::LoadBalancer, &[Some(30080), None]));
    had.push(node_ports(ServiceType::NodePort, &[None]));
    for request in had {
        assert!(admits(GOLD, &request, Some(&service)), "{request:?}");
        assert!(!admits(GOLD, &request, None), "{request:?}");
    }
    let mut more = ways("198.51.100.8");
    more.push(annotated("example.net/old", "2"));
    more.push(node_ports(ServiceType::LoadBalancer, &[Some(30081)]));
    more.push(node_ports(ServiceType::NodePort, &[None, None]));
    for request in more {
        assert!(!admits(GOLD, &request, Some(&service)), "{request:?}");
    }
}

#[test]
fn what_differs_from_the_policy_is_named() {
    let long = owner(&format!("TenantServices/gold-{}/prod", "a".repeat(58)));
    let policy = policy();
    assert!(policy.of(&long).imposed().labels.is_empty());
    let findings: Vec<_> = policy.of(&long).findings(&running()).collect();
    assert_eq!(findings.len(), 3);
    for (finding, words) in findings.iter().zip([
        "example.net/lb, the annotation metallb.io/address-pool,",
        "198.51.100.7",
        "too long",
    ]) {
        assert!(finding.message.contains(words), "{finding:?}");
    }
}

#[test]
fn a_file_as_users_save_it_gives_the_same_policy() {
    for text in [
        "borrowedNamespaces: [\"{owner}-*\"]\nrules: [{owners: {kind: Test}, maxLoadBalancers: 2}]\n",
        "\u{feff}---\r\nborrowedNamespaces:\r\n  - ' {owner}-* '\r\nannotations:\r\n  deny:\r\nnamespaceLabels: ~\r\nrules:\r\n- owners: {kind: ' test', name: ~}\r\n  labels:\r\n  class:\r\n  addresses:\r\n  maxLoadBalancers: 2\r\n",
        r#"{"borrowedNamespaces": ["{owner}-*"], "annotations": null, "rules": [{"owners": null, "maxLoadBalancers": 2}]}"#,
    ] {
        let policy = Policy::parse(text.as_bytes()).unwrap();
        assert!(policy.lends("lab-vms", "lab") && !policy.lends("other-vms", "lab"), "{text}");
        assert_eq!(policy.of(&owner("Test/lab/a")).max_load_balancers(), Some(2), "{text}");
    }
    for blank in ["", " \r\n", "# nothing yet\n", "---\n", "\u{feff}", "null"] {
        assert!(Policy::parse(blank.as_bytes()).is_err(), "{blank:?}");
    }
    for empty in ["{}", "rules:"] {
        assert!(!Policy::parse(empty.as_bytes()).unwrap().lends("lab-vms", "lab"));
    }
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (words, mistake) in [
        ("borrowedNamespace", "borrowedNamespace: [a]"),
        ("{ownr}", "borrowedNamespaces: ['{ownr}-*']"),
        ("infralb.io/owner", "annotations: {set: {infralb.io/owner: x}}"),
        ("not valid!", "namespaceLabels: {team: not valid!}"),
        ("owner", "rules: [{owner: {kind: A}}]"),
        ("namespaces", "rules: [{owners: {namespaces: a}}]"),
        ("a, b", "rules: [{owners: {namespace: 'a, b'}}]"),
        ("https://a.net", "rules: [{hostnames: ['https://a.net']}]"),
        ("my class", "rules: [{class: my class}]"),
        ("192.0.2.0/33", "rules: [{addresses: [192.0.2.0/33]}]"),
        ("192.0.2.9-192.0.2.1", "rules: [{addresses: [192.0.2.9-192.0.2.1]}]"),
        ("invalid", "rules: [{maxLoadBalancers: -1}]"),
        ("invalid", "rules: [{nodePorts: never}]"),
    ] {
        let error = Policy::parse(format!("# a comment\n{mistake}\n").as_bytes()).unwrap_err();
        assert!(error.contains("line 2") && error.contains(words), "{error}");
    }
}
