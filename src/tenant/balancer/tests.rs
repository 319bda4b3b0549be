use serde_json::Value;

use super::*;
use crate::{capi::TenantPlacement, model::FindingReason};

const ADDRESS: &str = "192.0.2.1";

fn service(spec: &Value) -> Service {
    let mut service = json!({
        "metadata": {"name": "web", "uid": "1", "finalizers": [FINALIZER]},
        "spec": {"type": "LoadBalancer", "ports": [{"port": 80, "nodePort": 30080}]},
        "status": {"loadBalancer": {"ingress": [{"ip": "203.0.113.9"}]}},
    });
    service["spec"].as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
    serde_json::from_value(service).unwrap()
}

fn decide(service: &Service, replies: &Replies, state: &mut State) -> Step<Outcome> {
    decide_with(service, replies, &mut Memory::default(), state)
}

fn decide_with(
    service: &Service,
    replies: &Replies,
    memory: &mut Memory,
    state: &mut State,
) -> Step<Outcome> {
    let object = serde_json::from_value(json!({"metadata": {"name": "prod"}})).unwrap();
    let around = &TenantFacts {
        tenant: &Tenant::new(&object, "prod", &TenantPlacement::default()),
        rules: &Rules::default(),
        infra_id: String::new(),
        backends: Backends::default(),
        lacks_workers: false,
        is_admitted: true,
        outage_grace: Duration::ZERO,
    };
    Pass { service, around, replies, memory, state }.decide()
}

fn holding(address: Option<String>) -> State {
    State { address, ..State::default() }
}

fn pending_with(findings: &[FindingReason]) -> Replies {
    let findings = findings.iter().map(|reason| reason.finding("", "").into()).collect();
    let balancer =
        v1::LoadBalancer { state: v1::State::Pending.into(), findings, ..Default::default() };
    let reply =
        v1::EnsureLoadBalancerResponse { load_balancer: Some(balancer), ..Default::default() };
    Replies { ensure: Some(Ok(reply)), ..Replies::default() }
}

#[test]
fn the_published_address_is_the_remembered_one_and_never_the_tenants_word() {
    for remembered in [None, Some(ADDRESS.to_owned())] {
        let action =
            decide(&service(&json!({})), &Replies::default(), &mut holding(remembered.clone()))
                .unwrap_err();
        let Action::Ensure(request) = *action else { panic!("{action:?}") };
        assert_eq!(
            request.published_address.map(|address| address.endpoint.unwrap().host),
            remembered
        );
    }
}

#[test]
fn a_lost_address_is_waited_for_unless_it_cannot_be_had() {
    use FindingReason::{AddressChanged, AddressUnavailable};
    for (findings, gives_up) in
        [(&[AddressChanged][..], false), (&[AddressChanged, AddressUnavailable], true)]
    {
        let mut state = holding(Some(ADDRESS.into()));
        let outcome = decide(&service(&json!({})), &pending_with(findings), &mut state).unwrap();
        assert_eq!(
            (state.address.is_none(), outcome.events.len()),
            (gives_up, usize::from(gives_up))
        );
        assert_eq!(outcome.status, None);
    }
}

#[test]
fn after_the_wait_a_lost_address_is_given_up_for_a_refusal_and_for_no_other_warning() {
    use FindingReason::{AddressChanged, NoProviderResponse, ProviderError};
    for (findings, gives_up) in [
        (&[ProviderError, AddressChanged][..], true),
        (&[NoProviderResponse, ProviderError, AddressChanged], false),
    ] {
        let mut state = holding(Some(ADDRESS.into()));
        let mut memory = Memory::default();
        memory.lost = Some((v1::Address::default(), memory.now));
        memory.now += Duration::from_mins(1);
        decide_with(&service(&json!({})), &pending_with(findings), &mut memory, &mut state)
            .unwrap();
        assert_eq!(state.address.is_none(), gives_up, "{findings:?}");
    }
}

#[test]
fn an_address_moves_only_for_an_edit_of_the_tenants_own() {
    let refused = Replies {
        ensure: Some(Err(CallError::from(model::Reason::WouldDisrupt.error("no")))),
        ..Replies::default()
    };
    let mut state = holding(Some(ADDRESS.into()));
    decide(&service(&json!({})), &refused, &mut state).unwrap();
    assert!(state.address.is_some());
    decide(&service(&json!({"loadBalancerIP": "192.0.2.2"})), &refused, &mut state).unwrap();
    assert!(state.address.is_none());
}

#[test]
fn a_load_balancer_goes_with_its_type_but_not_with_a_class_that_is_no_longer_served() {
    let step = |spec| decide(&service(&spec), &Replies::default(), &mut State::default());
    assert!(matches!(*step(json!({"type": "ClusterIP"})).unwrap_err(), Action::Get(_)));
    assert_eq!(step(json!({"loadBalancerClass": "example.net/old"})).unwrap().next, Next::OnChange);
}
