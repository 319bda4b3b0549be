use serde_json::json;

use super::*;
use crate::model::Spec;

fn owner(name: &str) -> Owner {
    Owner { kind: "KubevirtCluster".into(), namespace: "lab".into(), name: name.into() }
}

fn target(name: &str) -> Target {
    Target { owner: owner(name), name: format!("{name}-lb"), ..Target::default() }
}

fn endpoint() -> Endpoint {
    Endpoint { host: "192.0.2.1".into(), port: 6443 }
}

fn read(text: &str) -> Placement {
    Placement::read(text, &owner("prod"), None).unwrap()
}

const FORMAT_1: &str = r#"{"name":"prod-lb","service":"prod-lb","namespace":"vms","published":{"kind":"Ingress","host":"192.0.2.1","port":6443}}"#;
const FORMAT_3: &str = r#"{"owner":"KubevirtCluster/lab/prod","name":"prod-lb","service":"prod-lb","namespace":"vms","management":{"uid":"0a","ca":"0b","since":1767225600000,"former":[{"ca":"0c"}]},"infra":"0d","createToken":"1767225600000","published":{"kind":"Ingress","host":"192.0.2.1","port":6443},"lastRun":{"spec":{"type":"LoadBalancer","ports":[{"protocol":"TCP","port":6443,"targetPort":6443}]},"applied":{"fields":["type"],"ports":{"6443/TCP":""}},"ingress":["192.0.2.1"]}}"#;

#[test]
fn every_annotation_reads_and_writes_the_same() {
    for stored in [
        r#"{"name":"prod-lb","service":"prod-lb","namespace":"vms"}"#,
        FORMAT_1,
        r#"{"name":"my-lb","service":"my-lb","namespace":"vms","published":{"kind":"Ingress","host":"192.0.2.1","port":6443},"existing":true}"#,
        r#"{"name":"a","service":"a","namespace":"vms","infra":"0a1b2c3d4e","createToken":"1767225600000"}"#,
        FORMAT_3,
    ] {
        assert_eq!(read(stored).write(), stored);
    }
}

#[test]
fn a_go_record_and_a_tenants_annotation_are_read_whole() {
    let record = r#"{"namespace":"vms","infraID":"0a.0b","createToken":"1","published":{"kind":2,"host":"192.0.2.1","port":6443}}"#;
    let same = r#"{"namespace":"vms","infra":"0a.0b","createToken":"1","published":{"kind":"Ingress","host":"192.0.2.1","port":6443}}"#;
    assert_eq!(read(record), read(same));
    let tenants = read(r#"{"namespace":"vms","provisional":true,"infra":"0a","tenant":"0b"}"#);
    assert_eq!(tenants, read(r#"{"namespace":"vms","infra":"0a"}"#));
}

#[test]
fn another_owners_counts_as_empty_unless_its_endpoint_came_along() {
    assert_eq!(Placement::read(FORMAT_3, &owner("copy"), None).unwrap(), Placement::default());
    let error = Placement::read(FORMAT_3, &owner("copy"), Some(&endpoint())).unwrap_err();
    assert!(error.message.contains("KubevirtCluster/lab/prod"), "{error}");
}

#[test]
fn one_without_an_owner_is_known_as_a_copy_by_its_service_or_its_name() {
    let service = |name: &str| -> Service {
        let annotations = json!({"infralb.io/owner": owner(name).to_string()});
        serde_json::from_value(json!({"metadata": {"annotations": annotations}, "spec": {}}))
            .unwrap()
    };
    for (asked, holder, in_use, is_copied) in [
        ("prod", Some("prod"), false, false),
        ("prod", None, false, false),
        ("prod", Some("rival"), true, false),
        ("prod", Some("rival"), false, true),
        ("copy", Some("prod"), true, true),
        ("copy", None, false, true),
    ] {
        let (holder, in_use) = (holder.map(service), in_use.then(endpoint));
        let found = read(FORMAT_1).is_copied(&target(asked), holder.as_ref(), in_use.as_ref());
        assert_eq!(found, is_copied, "{asked} {holder:?} {in_use:?}");
    }
}

#[test]
fn a_damaged_one_is_refused() {
    for text in [
        "{",
        "7",
        r#"{"namespace":"../secrets"}"#,
        r#"{"name":"a?watch=1"}"#,
        r#"{"published":7}"#,
        r#"{"published":{"kind":9,"host":"a","port":1}}"#,
        r#"{"createToken":"99999999999999"}"#,
    ] {
        let error = Placement::read(text, &owner("prod"), None).unwrap_err();
        assert_eq!(error.violations[0].field, "placement", "{text}");
    }
}

#[test]
fn a_stale_or_damaged_last_run_is_replaced_from_the_service() {
    let service = json!({"metadata": {}, "spec": {"type": "ClusterIP", "ports": [{"port": 443}]}});
    let service: Service = serde_json::from_value(service).unwrap();
    let damaged = read(r#"{"lastRun":{"spec":7}}"#);
    assert_eq!(damaged.last_run().unwrap_err().violations[0].field, "placement");
    for mut placement in [read(""), read(r#"{"lastRun":{}}"#), damaged] {
        placement.remember(&service);
        let saved = read(&placement.write()).last_run().unwrap().unwrap();
        assert_eq!(Some(*saved), LastRun::of(&service, None));
    }
}

#[test]
fn a_forged_last_run_sets_no_key_of_infralbs() {
    let keys =
        json!({"infralb.io/last-edit": "x", "Infralb.io/owner": "y", "lb.example.net/a": "b"});
    let applied = json!({"annotations": ["infralb.io/last-edit"]});
    let last_run: LastRun =
        serde_json::from_value(json!({"annotations": keys, "applied": applied})).unwrap();
    assert!(last_run.spec(&Spec::default()).annotations.is_empty());
    assert_eq!(json!(last_run.inherited().annotations), json!({"lb.example.net/a": "b"}));
}
