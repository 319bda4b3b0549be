mod addresses;

use proptest::prelude::*;

use super::*;
use crate::model::{
    Address, AddressKind, Endpoint, IpFamily, Owner, Port, Spec, Target, VmBackends, labels,
};

fn place() -> Place {
    Place { namespace: "vms".into(), service: "prod-lb".into() }
}

fn request(spec: Spec) -> Ensure {
    let owner =
        Owner { kind: "KubevirtCluster".into(), namespace: "lab".into(), name: "prod".into() };
    let target = Target { owner, name: "prod-lb".into(), namespace: None, secret: None };
    Ensure { target, spec, ..Ensure::default() }
}

fn fresh(request: &Ensure) -> Service {
    render(request, &Keys::of_caller(&request.spec), None, &[])
}

/// The Service after the plan's write, if there is one.
fn ensured(request: &Ensure, current: &Service, facts: &Facts) -> Service {
    let write = update(request, &place(), current, facts).unwrap().write;
    write.map_or_else(|| current.clone(), |(next, _)| *next)
}

fn refusal(request: &Ensure, current: &Service, facts: &Facts) -> Option<Error> {
    update(request, &place(), current, facts).map_or_else(Some, |update| update.refusal)
}

fn api_port() -> Spec {
    Spec { ports: vec![Port { number: 6443, ..Port::default() }], ..Spec::default() }
}

#[expect(clippy::unnecessary_wraps, reason = "as a request holds it")]
fn address(kind: AddressKind, host: &str, port: u16) -> Option<Address> {
    Some(Address { kind, endpoint: Endpoint { host: host.into(), port } })
}

#[test]
fn what_is_stored_on_a_service_matches_the_format() {
    let vm_backends = Some(VmBackends {
        selector: labels([("role", "worker")]),
        names: Some(vec!["vm-1".into()]),
        interface: "default".into(),
        ..VmBackends::default()
    });
    let spec = Spec {
        labels: labels([("tier", "a")]),
        annotations: labels([("note", "b")]),
        advertise_host: Some("api.test".into()),
        vm_backends,
        ..api_port()
    };
    let ensure = Ensure {
        published: address(AddressKind::Advertised, "api.test", 6443),
        ..request(spec.clone())
    };
    let service = fresh(&ensure);
    assert_eq!(
        service.meta.labels,
        labels([("app.kubernetes.io/managed-by", "infralb"), ("tier", "a")])
    );
    let stored = labels([
        ("infralb.io/advertise-host", "api.test"),
        (
            "infralb.io/applied",
            r#"{"labels":["tier"],"annotations":["note"],"fields":["selector","type"],"ports":{"6443/TCP":""}}"#,
        ),
        ("infralb.io/name", "prod-lb"),
        ("infralb.io/owner", "KubevirtCluster/lab/prod"),
        ("infralb.io/published", r#"{"kind":"Advertised","host":"api.test","port":6443}"#),
        (
            "infralb.io/vm-backends",
            r#"{"selector":{"role":"worker"},"names":["vm-1"],"interface":"default"}"#,
        ),
        ("note", "b"),
    ]);
    assert_eq!(service.meta.annotations, stored);
    assert_eq!((service.published(), service.vm_backends()), (ensure.published, spec.vm_backends));
}

#[test]
fn an_edit_that_drops_the_published_address_is_refused() {
    let dual = Spec {
        ip_families: vec![IpFamily::IPv4, IpFamily::IPv6],
        advertise_host: Some("api.test".into()),
        ..api_port()
    };
    let mut current = fresh(&request(dual.clone()));
    current.spec.ports[0].node_port = Some(30001);
    current.ingress =
        [crate::model::Ingress { ip: "192.0.2.1".into(), ..Default::default() }].into();
    let of_type = |service_type| Spec { service_type: Some(service_type), ..dual.clone() };
    let other_port = Spec { ports: vec![Port { number: 443, ..Port::default() }], ..dual.clone() };
    for (published, spec, refused) in [
        (address(AddressKind::Ingress, "192.0.2.1", 6443), of_type(ServiceType::NodePort), true),
        (address(AddressKind::Ingress, "192.0.2.1", 6443), other_port.clone(), true),
        (
            address(AddressKind::Ingress, "192.0.2.1", 6443),
            Spec { load_balancer_ip: "192.0.2.2".parse().ok(), ..dual.clone() },
            true,
        ),
        (
            address(AddressKind::Ingress, "192.0.2.1", 6443),
            Spec { load_balancer_ip: "192.0.2.1".parse().ok(), ..dual.clone() },
            false,
        ),
        (address(AddressKind::Node, "192.0.2.9", 30001), of_type(ServiceType::ClusterIP), true),
        (address(AddressKind::Node, "192.0.2.9", 30001), other_port, false),
        (address(AddressKind::ClusterIP, "fd00::1", 6443), api_port(), true),
        (
            address(AddressKind::ClusterIP, "10.96.0.9", 6443),
            of_type(ServiceType::ClusterIP),
            false,
        ),
        (address(AddressKind::Advertised, "api.test", 6443), api_port(), true),
    ] {
        let request = Ensure { published: published.clone(), ..request(spec) };
        let reason = refusal(&request, &current, &Facts::default()).map(|error| error.reason);
        assert_eq!(reason, refused.then_some(Reason::WouldDisrupt), "{published:?}");
    }
}

#[test]
fn a_remade_service_does_not_ask_for_an_address_twice() {
    let spec =
        Spec { annotations: labels([("metallb.io/loadBalancerIPs", "192.0.2.1")]), ..api_port() };
    let ensure =
        Ensure { published: address(AddressKind::Ingress, "192.0.2.1", 6443), ..request(spec) };
    assert!(
        create(&ensure, &place(), &Spec::default(), None).unwrap().desired["spec"]["loadBalancerIP"]
            .is_null()
    );
}

fn any_spec() -> impl Strategy<Value = Spec> {
    let map = || prop::collection::btree_map("[a-c]", "[x-z]", 0..3).prop_map_into();
    let ports = prop::collection::btree_map(1..5u16, any::<bool>(), 1..4);
    (ports, map(), map(), map(), any::<bool>()).prop_map(
        |(ports, selector, labels, annotations, ranged)| Spec {
            ports: (ports.into_iter())
                .map(|(number, named)| Port {
                    number,
                    name: if named { format!("p{number}") } else { String::new() },
                    ..Port::default()
                })
                .collect(),
            selector,
            labels,
            annotations,
            source_ranges: "192.0.2.0/24".parse().into_iter().filter(|_| ranged).collect(),
            ..Spec::default()
        },
    )
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn an_edit_ends_as_a_fresh_create_would_but_for_others_keys(first in any_spec(), second in any_spec()) {
        let mut current = fresh(&request(first));
        current.meta.annotations.insert("others".into(), "kept".into());
        let second = request(second);
        let mut edited = ensured(&second, &current, &Facts::default());
        prop_assert!(update(&second, &place(), &edited, &Facts::default()).unwrap().write.is_none());
        prop_assert_eq!(edited.meta.annotations.remove("others"), Some("kept".into()));
        let new = fresh(&second);
        prop_assert_eq!((edited.spec, edited.meta.labels, edited.meta.annotations), (new.spec, new.meta.labels, new.meta.annotations));
    }
}
