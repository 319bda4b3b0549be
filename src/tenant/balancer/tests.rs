use super::{status::Presenter, *};
use crate::{
    api::v1,
    capi::TenantPlacement,
    model::{Address, AddressKind, Endpoint, FindingReason},
    reconcile::Next,
};

fn service(spec: &Value) -> Service {
    let mut service = json!({
        "metadata": {"name": "web", "uid": "1", "finalizers": [FINALIZER]},
        "spec": {"type": "LoadBalancer", "ports": [{"port": 80, "nodePort": 30080}]},
        "status": {"loadBalancer": {"ingress": [{"ip": "203.0.113.9"}]}},
    });
    service["spec"].as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
    serde_json::from_value(service).unwrap()
}

fn tenant() -> Tenant {
    let object = serde_json::from_value(json!({"metadata": {"name": "prod"}})).unwrap();
    Tenant::new(&object, "prod", &TenantPlacement::default())
}

#[test]
fn a_request_says_nothing_of_the_address_in_the_tenants_status() {
    let request = tenant().ensure(&Rules::default(), &service(&json!({})), &Backends::default());
    assert!(!format!("{request:?}").contains("203.0.113.9"));
    assert_eq!(request.spec.unwrap().address_policy(), v1::AddressPolicy::Prefer);
}

#[test]
fn the_revision_changes_only_with_what_the_tenant_asks_of_its_address() {
    let revision = |rules: &Rules, spec| {
        tenant().ensure(rules, &service(&spec), &Backends::default()).spec.unwrap().revision
    };
    let (usual, mut open) = (Rules::default(), Rules::default());
    open.pass_load_balancer_ip = true;
    let asks = json!({"loadBalancerIP": "192.0.2.2"});
    assert_eq!(
        revision(&usual, json!({})),
        revision(&usual, json!({"sessionAffinity": "ClientIP"}))
    );
    assert_eq!(revision(&usual, asks.clone()), revision(&open, asks.clone()));
    assert_ne!(revision(&open, json!({})), revision(&open, asks));
}

#[test]
fn the_status_keeps_a_lost_address_for_a_while() {
    let (tenant, rules, service) = (tenant(), Rules::default(), service(&json!({})));
    let address = Address {
        kind: AddressKind::Ingress,
        endpoint: Endpoint { host: "203.0.113.9".into(), port: 80 },
    };
    let balancer = v1::LoadBalancer {
        state: v1::State::Pending.into(),
        findings: vec![FindingReason::AddressChanged.finding("", "").into()],
        published_address: Some(address.into()),
        ..Default::default()
    };
    let (mut memory, start) = (Memory::default(), Instant::now());
    memory.reporter.track_address(&balancer, start);
    let [early, late] = [9, 11].map(|seconds| {
        let facts = Facts {
            tenant: &tenant,
            rules: &rules,
            backends: Backends::default(),
            lacks_workers: false,
            is_admitted: true,
            held_back: None,
            outage_grace: Duration::ZERO,
            now: start + Duration::from_secs(seconds),
        };
        let mut presenter = Presenter { service: &service, facts: &facts, memory: &mut memory };
        presenter.show_reply(&v1::EnsureLoadBalancerResponse::default(), balancer.clone())
    });
    assert_eq!((early.patch, early.next), (None, Next::After(Duration::from_secs(1))));
    assert_eq!(late.patch.unwrap()["status"]["loadBalancer"]["ingress"], json!([]));
}

#[test]
fn a_load_balancer_goes_with_its_type_but_not_with_a_class_that_is_no_longer_served() {
    let due = |spec| due(&tenant(), &Rules::default(), &service(&spec));
    assert_eq!(due(json!({"type": "ClusterIP"})), Due::Delete);
    assert_eq!(due(json!({"loadBalancerClass": "example.net/old"})), Due::Keep);
}
