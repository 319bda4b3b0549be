//! Keeping an ingress, and getting it back.

use k8s_openapi::jiff::SignedDuration;

use super::*;
use crate::model::{Imposed, Ingress};

const OWN: &str = "192.0.2.5";
const POOL: &str = "metallb.io/address-pool";
const IPS: &str = "metallb.io/loadBalancerIPs";

fn published(spec: Spec) -> Ensure {
    Ensure { published: address(AddressKind::Ingress, OWN, 6443), ..request(spec) }
}

fn annotated(pairs: &[(&str, &str)]) -> Spec {
    Spec { annotations: labels(pairs.iter().copied()), ..api_port() }
}

fn holding(mut service: Service, ips: &[&str]) -> Service {
    service.ingress =
        ips.iter().map(|&ip| Ingress { ip: ip.into(), ..Ingress::default() }).collect();
    service
}

/// A Service that has its published address from MetalLB's pool `main`.
fn running(spec: Spec) -> Service {
    let mut service = fresh(&published(spec));
    service.spec.ip_families = vec![IpFamily::IPv4];
    service.meta.annotations.insert("metallb.io/ip-allocated-from-pool".into(), "main".into());
    holding(service, &[OWN])
}

fn pools(spec: &Value) -> Facts {
    let pools = json!([{"metadata": {"name": "main"}, "spec": spec}]);
    Facts { pools: serde_json::from_value(pools).unwrap(), ..Facts::default() }
}

fn at(seconds: i64, holder: Option<bool>) -> Facts {
    let holder = holder.map(|swapped| Holder { place: None, swapped, conflict: None });
    Facts {
        holder,
        now: Timestamp::UNIX_EPOCH + SignedDuration::from_secs(seconds),
        ..Facts::default()
    }
}

#[test]
fn an_annotation_that_selects_another_address_is_refused() {
    let sharing = "metallb.io/allow-shared-ip";
    let scheme = "service.beta.kubernetes.io/aws-load-balancer-scheme";
    for (before, after, refused) in [
        (vec![], vec![(POOL, "other")], true),
        (vec![], vec![("metallb.universe.tf/address-pool", "other")], true),
        (vec![], vec![(POOL, "main")], false),
        (vec![(POOL, "main")], vec![], false),
        (vec![], vec![(IPS, "192.0.2.6")], true),
        (vec![], vec![(IPS, " 192.0.2.5 ")], false),
        (vec![], vec![("lbipam.cilium.io/ips", "192.0.2.5,192.0.2.6")], true),
        (vec![("kube-vip.io/loadbalancerIPs", OWN)], vec![], true),
        (vec![], vec![(sharing, "a")], false),
        (vec![(sharing, "a")], vec![(sharing, "b")], true),
        (vec![], vec![(scheme, "internal")], true),
        (vec![], vec![("example.net/note", "a")], false),
        (vec![], vec![("loadbalancer.example.net/new-key", "a")], true),
        (vec![("loadbalancer.openstack.org/class", "a")], vec![], true),
        (vec![], vec![("loadbalancer.openstack.org/timeout-client-data", "1")], false),
        (vec![], vec![("service.beta.kubernetes.io/azure-load-balancer-internal", "false")], false),
    ] {
        let refusal =
            refusal(&published(annotated(&after)), &running(annotated(&before)), &Facts::default());
        assert_eq!(refusal.is_some(), refused, "{before:?} to {after:?}: {refusal:?}");
    }
}

#[test]
fn an_address_is_guarded_behind_a_name_and_in_a_take_over_but_not_for_a_caller_that_names_none() {
    let mut service = running(api_port());
    let moving = request(annotated(&[(POOL, "other")]));
    let own_name = Some(Endpoint { host: "api.test".into(), port: 6443 });
    assert!(refusal(&moving, &service, &Facts::default()).is_none());
    assert!(
        refusal(
            &Ensure { endpoint_in_use: own_name, ..moving.clone() },
            &service,
            &Facts::default()
        )
        .is_some()
    );

    let own_ip = Some(Endpoint { host: "192.0.2.9".into(), port: 6443 });
    let towards = request(Spec { load_balancer_ip: "192.0.2.9".parse().ok(), ..api_port() });
    assert!(
        refusal(&Ensure { endpoint_in_use: own_ip, ..towards }, &service, &Facts::default())
            .is_none()
    );

    service.meta.annotations.remove(OWNER);
    let adopting = Ensure { adopt: Some(crate::model::ServiceMatch::default()), ..moving };
    assert_eq!(
        refusal(&adopting, &service, &Facts::default()).unwrap().reason,
        Reason::WouldDisrupt
    );
}

#[test]
fn a_label_stays_unless_the_pools_show_that_nothing_needs_it() {
    let service = running(Spec { labels: labels([("tier", "gold")]), ..api_port() });
    let selector = json!({"serviceSelectors": [{"matchLabels": {"tier": "gold"}}]});
    for (facts, refused) in [
        (Facts::default(), true),
        (pools(&json!({"addresses": ["192.0.2.0/24"], "serviceAllocation": selector})), true),
        (pools(&json!({"addresses": ["192.0.2.0/24"]})), false),
    ] {
        assert_eq!(refusal(&published(api_port()), &service, &facts).is_some(), refused);
    }
}

#[test]
fn a_second_family_is_only_preferred_and_its_removal_asks_for_the_first_address() {
    let dual = Spec { ip_families: vec![IpFamily::IPv4, IpFamily::IPv6], ..api_port() };
    let service = running(api_port());
    let mut both = holding(
        ensured(&published(dual.clone()), &service, &Facts::default()),
        &[OWN, "2001:db8::5"],
    );
    assert_eq!(both.spec.ip_family_policy, Some(IpFamilyPolicy::PreferDualStack));
    let required = Spec { ip_family_policy: Some(IpFamilyPolicy::RequireDualStack), ..dual };
    assert!(refusal(&published(required), &service, &Facts::default()).is_some());

    both.spec.ip_families.push(IpFamily::IPv6);
    let single = ensured(&published(api_port()), &both, &Facts::default());
    assert_eq!(single.spec.load_balancer_ip.as_deref(), Some(OWN));
}

#[test]
fn the_policy_leaves_off_only_what_would_move_an_address_and_holds_for_new_services() {
    let imposed =
        Imposed { annotations: labels([(POOL, "other"), ("note", "a")]), ..Imposed::default() };
    let unpublished = Ensure { imposed: imposed.clone(), ..request(api_port()) };
    let next = ensured(&unpublished, &running(api_port()), &Facts::default());
    assert_eq!([next.meta.annotation(POOL), next.meta.annotation("note")], [None, Some("a")]);
    assert_eq!(
        ensured(&request(api_port()), &next, &Facts::default()).meta.annotation("note"),
        None
    );

    let pool = |request: &Ensure| {
        create(request, &place(), &Spec::default(), None).unwrap().desired["metadata"]["annotations"]
            [POOL]
            .take()
    };
    assert_eq!(pool(&unpublished), "other");
    assert_eq!(pool(&Ensure { imposed, ..published(api_port()) }), Value::Null);
}

#[test]
fn a_lost_address_is_asked_for_unless_another_service_keeps_it() {
    let moved = holding(running(api_port()), &["192.0.2.1"]);
    for (facts, asks) in [
        (at(0, None), true),
        (at(0, Some(false)), false),
        (at(0, Some(true)), true),
        (pools(&json!({"addresses": ["192.0.2.0/30"]})), false),
    ] {
        let next = ensured(&published(api_port()), &moved, &facts);
        assert_eq!(next.spec.load_balancer_ip.is_some(), asks, "{:?}", facts.holder);
    }
}

#[test]
fn a_refused_service_goes_back_to_its_substitute_and_asks_again_only_when_a_holder_goes() {
    let request = published(api_port());
    let mut service = running(api_port());
    for (ips, facts, asks_for) in [
        (&["192.0.2.1"][..], at(0, None), Some(OWN)),
        (&[], at(1, None), Some(OWN)),
        (&[], at(4, None), Some("192.0.2.1")),
        (&["192.0.2.1"], at(5, None), None),
        (&["192.0.2.1"], at(900, None), None),
        (&["192.0.2.1"], at(901, Some(false)), None),
        (&["192.0.2.1"], at(902, None), Some(OWN)),
        (&[OWN], at(903, None), Some(OWN)),
    ] {
        service = ensured(&request, &holding(service, ips), &facts);
        assert_eq!(service.spec.load_balancer_ip.as_deref(), asks_for, "at {}", facts.now);
    }
    assert_eq!(service.meta.annotation(RECOVERY), None);
}

#[test]
fn an_edit_just_before_a_loss_is_undone_and_then_refused() {
    let zoned = published(annotated(&[("example.net/zone", "b")]));
    let edited = holding(ensured(&zoned, &running(api_port()), &at(0, None)), &[]);
    let stored = r#"{"at":"1970-01-01T00:00:00Z","changes":[{"field":{"annotation":"example.net/zone"},"from":null,"to":"b"}]}"#;
    assert_eq!(edited.meta.annotation("infralb.io/last-edit"), Some(stored));
    assert!(ensured(&zoned, &edited, &at(600, None)).meta.annotation("example.net/zone").is_some());

    let undone = ensured(&zoned, &edited, &at(1, None));
    assert_eq!(undone.meta.annotation("example.net/zone"), None);
    let refusal = refusal(&zoned, &holding(undone, &[OWN]), &at(2, None)).unwrap();
    assert!(refusal.message.contains("example.net/zone"), "{refusal}");
}

#[test]
fn a_refused_edit_does_not_end_a_recovery() {
    let asking = ensured(&published(api_port()), &holding(running(api_port()), &[]), &at(0, None));
    for spec in [
        Spec { ip_family_policy: Some(IpFamilyPolicy::RequireDualStack), ..api_port() },
        Spec { load_balancer_ip: "192.0.2.6".parse().ok(), ..api_port() },
    ] {
        let request = published(spec);
        assert!(refusal(&request, &asking, &at(1, None)).is_some());
        let next = ensured(&request, &asking, &at(1, None));
        assert_eq!(next.spec.load_balancer_ip.as_deref(), Some(OWN));
        assert_eq!(recovery::unavailable(&next, &request.published.unwrap().endpoint, None), None);
    }
}
