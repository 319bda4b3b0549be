use serde_json::{Value, json};

use super::*;

const POOL: &str = "metallb.io/address-pool";

fn allocator() -> Allocator {
    let gold = json!({"serviceSelectors": [{"matchLabels": {"tier": "gold"}}]});
    let pools = [
        ("main", json!({"addresses": ["192.0.2.1-192.0.2.3"]})),
        ("dual", json!({"addresses": ["192.0.2.9/30", "2001:db8::/127"], "autoAssign": false})),
        ("gold", json!({"addresses": ["192.0.2.20/32"], "serviceAllocation": gold})),
    ];
    let pool = |(name, spec)| Pool::new(&json!({"metadata": {"name": name}, "spec": spec}));
    Allocator::new(pools.map(pool).into())
}

/// An IPv4 LoadBalancer Service that has `addresses`, with the fields of `edit` on top.
fn service(name: &str, addresses: &[&str], edit: &Value) -> Claim {
    let ingress: Vec<_> = addresses.iter().map(|ip| json!({"ip": ip})).collect();
    let mut service = json!({
        "metadata": {"namespace": "a", "name": name},
        "spec": {"type": "LoadBalancer", "ipFamilies": ["IPv4"]},
        "status": {"loadBalancer": {"ingress": ingress}},
    });
    for (field, value) in edit.as_object().into_iter().flatten() {
        let is_meta = ["labels", "annotations"].contains(&field.as_str());
        service[if is_meta { "metadata" } else { "spec" }][field] = value.clone();
    }
    Claim::new(serde_json::from_value(service).unwrap())
}

fn plain(name: &str) -> Claim {
    service(name, &[], &Value::Null)
}

/// Each as `NAME ADDRESS...`.
fn outcome(decisions: &[Decision]) -> Vec<String> {
    let line = |decision: &Decision| {
        let addresses = decision.addresses.iter().map(ToString::to_string);
        [decision.claim.name.clone()].into_iter().chain(addresses).collect::<Vec<_>>().join(" ")
    };
    decisions.iter().map(line).collect()
}

fn dual_stack(policy: &str) -> Value {
    json!({"ipFamilies": ["IPv4", "IPv6"], "ipFamilyPolicy": policy})
}

#[test]
fn the_lowest_free_address_is_given_until_none_is_left() {
    let mut allocator = allocator();
    let given = allocator.load(["a", "b", "c", "d"].map(plain).into());
    assert_eq!(outcome(&given), ["a 192.0.2.1", "b 192.0.2.2", "c 192.0.2.3", "d"]);
    assert_eq!(given[0].pool.as_deref(), Some("main"));
    assert_eq!(outcome(&allocator.deleted(&plain("c"))), ["d 192.0.2.3"]);
    allocator.deleted(&plain("b"));
    allocator.deleted(&plain("a"));
    assert_eq!(outcome(&allocator.changed(plain("b"))), ["b 192.0.2.1"]);
}

#[test]
fn after_a_restart_each_service_keeps_its_address() {
    let claims = vec![plain("new"), service("old", &["192.0.2.1"], &Value::Null)];
    assert_eq!(outcome(&allocator().load(claims)), ["old 192.0.2.1", "new 192.0.2.2"]);
}

#[test]
fn an_edit_keeps_moves_or_takes_the_address() {
    let both = json!({"loadBalancerIP": "192.0.2.3", "annotations": {"metallb.io/loadBalancerIPs": "192.0.2.3"}});
    for (held, edit, expected) in [
        ("192.0.2.2", json!({"labels": {"tier": "gold"}}), "a 192.0.2.2"),
        ("192.0.2.2", json!({"annotations": {POOL: "main"}}), "a 192.0.2.2"),
        ("192.0.2.2", json!({"annotations": {POOL: "dual"}}), "a 192.0.2.8"),
        (
            "192.0.2.2",
            json!({"annotations": {"metallb.universe.tf/address-pool": "dual"}}),
            "a 192.0.2.8",
        ),
        (
            "192.0.2.2",
            json!({"annotations": {"metallb.universe.tf/loadBalancerIPs": "192.0.2.3"}}),
            "a 192.0.2.3",
        ),
        ("192.0.2.2", json!({"loadBalancerIP": "192.0.2.2"}), "a 192.0.2.2"),
        ("192.0.2.2", json!({"loadBalancerIP": "192.0.2.3"}), "a 192.0.2.3"),
        ("192.0.2.2", both, "a 192.0.2.2"),
        ("192.0.2.2", json!({"type": "ClusterIP"}), "a"),
        ("192.0.2.2", dual_stack("RequireDualStack"), "a"),
        ("192.0.2.2", dual_stack("PreferDualStack"), "a 192.0.2.2"),
        ("192.0.2.9", dual_stack("PreferDualStack"), "a 192.0.2.9 2001:db8::"),
        ("192.0.2.20", json!({"labels": {"tier": "gold"}}), "a 192.0.2.20"),
        ("192.0.2.20", json!({"labels": {"tier": "tin"}}), "a 192.0.2.1"),
        ("203.0.113.1", Value::Null, "a 192.0.2.1"),
    ] {
        let decisions = allocator().changed(service("a", &[held], &edit));
        assert_eq!(outcome(&decisions), [expected], "{edit}");
    }
}

#[test]
fn a_request_for_one_address_does_not_survive_gaining_a_second() {
    let mut edit = dual_stack("PreferDualStack");
    edit["loadBalancerIP"] = "192.0.2.9".into();
    let decisions = allocator().changed(service("a", &["192.0.2.9", "2001:db8::"], &edit));
    assert_eq!(outcome(&decisions), ["a"]);
}

#[test]
fn a_pool_that_selects_the_service_comes_first() {
    let gold = json!({"labels": {"tier": "gold"}});
    let given = allocator().load(vec![service("a", &[], &gold), service("b", &[], &gold)]);
    assert_eq!(outcome(&given), ["a 192.0.2.20", "b 192.0.2.1"]);
}

#[test]
fn a_refusal_has_metallbs_key_words() {
    let both = json!({"loadBalancerIP": "192.0.2.3", "annotations": {"metallb.io/loadBalancerIPs": "192.0.2.3"}});
    for (edit, words) in [
        (dual_stack("RequireDualStack"), "no available IPs"),
        (json!({"annotations": {POOL: "tin"}}), "unknown pool"),
        (json!({"annotations": {POOL: "gold"}}), "not compatible for ip assignment"),
        (
            json!({"annotations": {POOL: "dual"}, "loadBalancerIP": "192.0.2.2"}),
            "requested address pool",
        ),
        (json!({"loadBalancerIP": "192.0.2.1"}), "also in use by a/holder"),
        (json!({"loadBalancerIP": "203.0.113.1"}), "not allowed in config"),
        (json!({"loadBalancerIP": "2001:db8::"}), "does not match the ipFamily"),
        (both, "can not have both"),
    ] {
        let refused = allocator().load(vec![plain("holder"), service("a", &[], &edit)]).remove(1);
        let failure = refused.failure.unwrap();
        assert_eq!(failure.reason, "AllocationFailed");
        assert!(refused.addresses.is_empty() && failure.message.contains(words), "{failure:?}");
    }
}

#[test]
fn a_pending_service_is_tried_again_when_a_holder_is_left_with_nothing_but_not_when_it_moves() {
    let wanting = |name, ip| service(name, &[], &json!({"loadBalancerIP": ip}));
    let mut allocator = allocator();
    allocator.load(vec![plain("holder"), wanting("pending", "192.0.2.1")]);
    assert_eq!(outcome(&allocator.changed(wanting("holder", "192.0.2.2"))), ["holder 192.0.2.2"]);
    let left = allocator.changed(wanting("holder", "203.0.113.1"));
    assert_eq!(outcome(&left), ["holder", "pending 192.0.2.1"]);
}

#[test]
fn a_class_an_empty_pool_and_no_pool_at_all_are_met_with_silence() {
    let classed = service("a", &[], &json!({"loadBalancerClass": "example.net/lb"}));
    assert!(allocator().changed(classed).is_empty());
    let empty = service("a", &[], &json!({"annotations": {StandIn::EMPTY_POOL: "true"}}));
    for decisions in [allocator().changed(empty), Allocator::new(Vec::new()).changed(plain("a"))] {
        assert!(!decisions[0].is_change() && decisions[0].failure.is_none());
    }
}

#[test]
fn the_fallback_pool_serves_a_fleet() {
    let claims = (0..10_000).map(|index| plain(&format!("s{index}"))).collect();
    let given = outcome(&Allocator::new(vec![Pool::fallback()]).load(claims));
    assert_eq!([&given[0], &given[9_999]], ["s0 198.18.0.1", "s9999 198.18.39.16"]);
}
