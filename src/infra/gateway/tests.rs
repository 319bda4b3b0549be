use std::sync::Arc;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::{
    caches::SeenGateway,
    findings::obstacles,
    host::Naming,
    objects::ROUTE_VERSIONS,
    routes::{HostClaim, RouteWrite, Routes, Served},
};
use crate::{
    infra::Policy,
    k8s::Failure,
    model::{
        Binding, Ensure, FindingReason, GatewayRef, Owner, Phase, Place, Port, Reason, RouteKind,
        Spec, Target,
    },
};

const HOST: &str = "prod.lab.k8s.test";

fn reference() -> GatewayRef {
    "edge/main".parse().unwrap()
}

fn place() -> Place {
    Place { namespace: "vms".into(), service: "prod-lb".into() }
}

#[expect(clippy::unnecessary_wraps, reason = "as it is seen")]
fn gateway(listeners: &[(u16, &str, &str)]) -> SeenGateway {
    let listeners = listeners.iter().map(|(port, hostname, mode)| {
        json!({"port": port, "hostname": hostname, "protocol": "TLS", "tls": {"mode": mode}, "allowedRoutes": {"namespaces": {"from": "All"}}})
    });
    Ok(serde_json::from_value(json!({"spec": {"listeners": listeners.collect::<Vec<_>>()}, "status": {"conditions": [{"type": "Programmed", "status": "True"}]}}))
        .unwrap())
}

fn nested() -> SeenGateway {
    gateway(&[(443, "*.eu.k8s.test", "Passthrough"), (6443, "*.k8s.test", "Passthrough")])
}

fn host(
    seen: &SeenGateway,
    namespace: &str,
    name: &str,
    chosen: Option<&str>,
) -> Result<Option<String>, Reason> {
    let owner = Owner { namespace: namespace.into(), ..Owner::default() };
    let request = Ensure {
        target: Target { owner: owner.clone(), name: name.into(), ..Target::default() },
        spec: Spec {
            ports: vec![Port { number: 6443, ..Port::default() }],
            advertise_host: chosen.map(Into::into),
            ..Spec::default()
        },
        ..Ensure::default()
    };
    let policy = Policy::default();
    let naming = Naming {
        request: &request,
        place: &place(),
        gateway: &reference(),
        seen,
        origin: "vms".into(),
        current: None,
        policy: policy.of(&owner),
    };
    let admitted = |host: Option<String>| {
        host.as_ref().map_or(Ok(()), |host| naming.admit(host)).map(|()| host)
    };
    naming.host().and_then(admitted).map_err(|error| error.reason)
}

#[test]
fn a_name_comes_from_the_front_ports_listener_and_ends_in_the_owners_namespace() {
    let unreadable = Err(Failure::Foreign(403));
    assert_eq!(host(&nested(), "lab", "prod", None), Ok(Some(HOST.into())));
    assert_eq!(host(&unreadable, "lab", "prod", None), Ok(None));
    assert_eq!(host(&nested(), "lab", &"a".repeat(64), None), Err(Reason::InvalidField));
    for (seen, namespace, chosen, allowed) in [
        (&nested(), "lab", "API.v2.Lab.k8s.test.", true),
        (&nested(), "lab", "api.lab.eu.k8s.test", true),
        (&nested(), "lab", "lab.k8s.test", false),
        (&nested(), "lab", "api.lab.bank.k8s.test", false),
        (&nested(), "ab", HOST, false),
        (&nested(), "eu", "api.lab.eu.k8s.test", false),
        (&unreadable, "lab", HOST, true),
        (&unreadable, "k8s", HOST, false),
        (&gateway(&[(6443, "", "Passthrough")]), "lab", HOST, false),
    ] {
        let expected = if allowed {
            Ok(Some(chosen.trim_end_matches('.').to_lowercase()))
        } else {
            Err(Reason::PolicyDenied)
        };
        assert_eq!(host(seen, namespace, "prod", Some(chosen)), expected, "{namespace} {chosen}");
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn no_name_is_allowed_to_two_namespaces(name in "((a|b|eu|k8s)\\.){1,4}k8s\\.test") {
        for seen in [nested(), Err(Failure::Foreign(403))] {
            let namespaces = ["a", "b", "eu", "k8s", "test"];
            let allowed = namespaces.iter().filter(|namespace| host(&seen, namespace, "x", Some(&name)).is_ok());
            prop_assert!(allowed.count() <= 1);
        }
    }
}

fn claim() -> HostClaim {
    let binding =
        Binding { gateway: reference(), host: Some(HOST.into()), phase: Phase::Behind, web: None };
    HostClaim::new(place(), "Test/lab/prod".into(), "uid-1", binding, &[6443])
}

fn sorted(manifests: &[Value]) -> Routes {
    let routes = manifests
        .iter()
        .map(|manifest| Arc::new(serde_json::from_value(manifest.clone()).unwrap()));
    let (own, others) = routes.partition(|route: &Arc<_>| claim().owns(route));
    let served = [(RouteKind::Tls, Served { version: ROUTE_VERSIONS[0], as_of: 0 })].into();
    Routes { served, own, others }
}

/// The route that infralb makes, at generation 2, with `condition` from its gateway.
fn stored(condition: &Value) -> Value {
    let Some(RouteWrite::Create { mut manifest, .. }) = claim().steps(&sorted(&[]), false).pop()
    else {
        panic!("no create")
    };
    manifest["metadata"]["namespace"] = "vms".into();
    manifest["metadata"]["generation"] = 2.into();
    manifest["status"] = json!({"parents": [{"parentRef": manifest["spec"]["parentRefs"][0], "conditions": [condition]}]});
    manifest
}

fn accepted(status: &str, generation: i64) -> Value {
    json!({"type": "Accepted", "status": status, "observedGeneration": generation})
}

#[test]
fn what_is_stored_matches_the_format() {
    let route = stored(&accepted("True", 2));
    assert_eq!(route["metadata"]["name"], "prod-6443-14a0fbc042");
    assert_eq!(route["metadata"]["labels"]["infralb.io/service"], "prod-lb");
    assert!(claim().steps(&sorted(&[route]), true).is_empty());
    let binding =
        json!({"gateway": {"namespace": "edge", "name": "main"}, "host": HOST, "phase": "Behind"});
    assert_eq!(json!(claim().binding), binding);
}

#[test]
fn only_a_present_acceptance_on_a_passthrough_listener_counts() {
    use FindingReason::*;
    let ending = gateway(&[(6443, "*.k8s.test", "Terminate")]);
    for (seen, condition, expected) in [
        (&nested(), accepted("True", 2), None),
        (&Err(Failure::Foreign(403)), accepted("True", 2), None),
        (&nested(), accepted("True", 1), Some(NoProviderResponse)),
        (&nested(), accepted("False", 2), Some(RouteNotAccepted)),
        (&nested(), json!({"type": "ResolvedRefs", "status": "True"}), Some(NoProviderResponse)),
        (&ending, accepted("True", 2), Some(GatewayNotReady)),
        (
            &gateway(&[(443, "*.k8s.test", "Passthrough")]),
            accepted("True", 2),
            Some(GatewayNotReady),
        ),
        (&Ok(None), accepted("True", 2), Some(GatewayNotFound)),
    ] {
        let findings = obstacles(&claim(), seen, &sorted(&[stored(&condition)]));
        assert_eq!(findings.first().map(|finding| finding.reason), expected, "{condition}");
    }
}

#[test]
fn anothers_route_of_infralbs_holds_a_name_on_any_port_of_the_gateway() {
    for (namespace, gateway, port, verdict, holds, duplicates) in [
        ("vms", "main", 6443, "True", true, true),
        ("vms", "other", 6443, "True", false, false),
        ("far", "main", 6443, "True", true, true),
        ("far", "main", 443, "True", true, false),
        ("far", "main", 6443, "False", false, false),
        ("far", "other", 6443, "True", false, false),
    ] {
        let mut route = stored(&accepted(verdict, 2));
        route["metadata"] = json!({"namespace": namespace, "name": "theirs", "generation": 2, "labels": {"infralb.io/service": "theirs"}});
        route["spec"]["parentRefs"] = json!([{"namespace": "edge", "name": gateway, "port": port}]);
        let routes = sorted(&[route]);
        let claim = claim();
        let duplicate = claim.duplicate(&claim.wanted[0], &routes, None);
        let found = (claim.holder(HOST, &routes, None).is_some(), duplicate.is_some());
        assert_eq!(found, (holds, duplicates), "{namespace} {gateway} {port} {verdict}");
    }
}
