use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::{
    infra::Policy,
    model::{Ensure, Owner, Place, Port, Spec, Target},
};

/// The binding of `owner`, which is `NAMESPACE/NAME`, on a Gateway with nested wildcards.
fn bind(owner: &str, entries: &[&str], ports: &[u16]) -> Result<Binding, Reason> {
    let listeners = [
        (6443, "TLS", "*.k8s.test"),
        (80, "HTTP", "*.apps.test"),
        (443, "TLS", "*.apps.test"),
        (80, "HTTP", "*.eu.apps.test"),
        (80, "HTTP", ""),
        (8443, "HTTPS", "*.apps.test"),
    ]
    .map(|(port, protocol, hostname)| {
        json!({"port": port, "protocol": protocol, "hostname": hostname, "tls": {"mode": "Passthrough"}, "allowedRoutes": {"namespaces": {"from": "All"}}})
    });
    let seen = Ok(serde_json::from_value(json!({"spec": {"listeners": listeners}})).unwrap());
    let owner = Owner::parse(&format!("Test/{owner}")).unwrap();
    let request = Ensure {
        target: Target { owner: owner.clone(), ..Target::default() },
        spec: Spec {
            ports: ports.iter().map(|&number| Port { number, ..Port::default() }).collect(),
            gateway_hostnames: entries.iter().map(|entry| normalize_host(entry)).collect(),
            ..Spec::default()
        },
        ..Ensure::default()
    };
    let policy = Policy::parse(b"rules: [{hostnames: ['*.{owner}.shop.test']}]").unwrap();
    let naming = Naming {
        request: &request,
        place: &Place { namespace: "vms".into(), service: "web".into() },
        gateway: &"edge/main".parse().unwrap(),
        seen: &seen,
        origin: "vms".into(),
        current: None,
        policy: policy.of(&owner),
    };
    let checked = binding(&naming).and_then(|binding| {
        let web = binding.web.as_ref().unwrap();
        web.hostnames.iter().try_for_each(|name| admit(&naming, web, name))?;
        require_listeners(&naming, web).map(|()| binding)
    });
    checked.map_err(|error| error.reason)
}

#[test]
fn what_is_stored_matches_the_format() {
    let binding = bind("team/prod", &["*", "Shop", "shop.prod.team.apps.test."], &[80, 443]);
    let web = json!({
        "domain": "prod.team.apps.test",
        "hostnames": ["*.prod.team.apps.test", "shop.prod.team.apps.test"],
        "ports": {"80": "HTTPRoute", "443": "TLSRoute"},
        "kinds": ["HTTPRoute", "TLSRoute"],
    });
    let stored = json!(binding.clone().unwrap());
    assert_eq!((&stored["web"], &stored["host"]), (&web, &json!("shop.prod.team.apps.test")));
    assert_eq!(serde_json::from_str(&stored.to_string()).ok(), binding.ok());
}

#[test]
fn a_name_is_under_the_domain_or_in_the_rule() {
    use Reason::{InvalidField, PolicyDenied};
    for (owner, entry, port, expected) in [
        ("team/prod", "*.v2.prod.team.apps.test", 443, Ok("*.v2.prod.team.apps.test")),
        ("team/prod", "*.team.shop.test", 80, Ok("*.team.shop.test")),
        ("team/a.b", "*", 80, Ok("*.a-b-2e7336dc8e.team.apps.test")),
        ("eu/prod", "www", 80, Ok("www.prod.eu.eu.apps.test")),
        ("team/prod", "prod.team.apps.test", 80, Err(PolicyDenied)),
        ("team/prod", "*.team.apps.test", 80, Err(PolicyDenied)),
        ("team/prod", "a.xprod.team.apps.test", 80, Err(PolicyDenied)),
        ("team/prod", "*.shop.test", 80, Err(PolicyDenied)),
        ("team/prod", "a.team.shop.test", 443, Err(InvalidField)),
        ("team/prod", "www", 8443, Err(InvalidField)),
        ("team/prod", "www", 15021, Err(InvalidField)),
    ] {
        let name = bind(owner, &[entry], &[port]).map(|binding| binding.names()[0].clone());
        assert_eq!(name, expected.map(String::from), "{owner} {entry}");
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn two_owners_names_never_overlap(
        owners in ["(a|eu)/(a|eu)(\\.(a|eu))?", "(a|eu)/(a|eu)(\\.(a|eu))?"],
        entries in prop::collection::vec("\\*|a|(\\*\\.)?((a|A|eu)\\.){0,4}apps\\.test\\.?", 12),
    ) {
        prop_assume!(owners[0] != owners[1]);
        let [ones, others] = owners.map(|owner| {
            let bindings = entries.iter().filter_map(|entry| bind(&owner, &[entry], &[80]).ok());
            bindings.map(|binding| binding.names()[0].clone()).collect::<Vec<_>>()
        });
        for (one, other) in ones.iter().flat_map(|one| others.iter().map(move |other| (one, other))) {
            prop_assert!(!covers(one, other) && !covers(other, one), "{one} {other}");
        }
    }
}
