use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use serde::de::{self, Deserialize, Deserializer, Visitor};
use serde_json::{Value, json};

use super::*;
use crate::tenant::held_back;

#[test]
fn the_infra_name_matches_the_stored_format() {
    let mut service = Service::default();
    service.meta.uid = "745dceb5-0000-47ea-a64a-ef73003cb857".into();
    assert_eq!(infra_name(&service), "a745dceb5000047eaa64aef73003cb85");
}

/// Fails with the names of a struct's fields, which its `Deserialize` hands to any format.
struct FieldNames;

impl<'de> Deserializer<'de> for FieldNames {
    type Error = de::value::Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
        panic!("it is no struct")
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &[&str],
        _: V,
    ) -> Result<V::Value, Self::Error> {
        Err(de::Error::custom(fields.join(" ")))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

fn fields<'de, T: Deserialize<'de>>(parent: &str) -> Vec<String> {
    let names = T::deserialize(FieldNames).err().unwrap().to_string();
    names.split(' ').map(|name| format!("{parent}.{name}")).collect()
}

/// From a field's path to the manual's verdict.
fn table() -> BTreeMap<&'static str, &'static str> {
    let rows = include_str!("../../../docs/tenants.md").lines();
    let rows = rows.filter(|row| row.starts_with("| `spec.") || row.starts_with("| `status."));
    let cells = rows
        .map(|row| row.split('|').map(|cell| cell.trim().trim_matches('`')).collect::<Vec<_>>());
    cells.map(|cells| (cells[1], cells[2])).collect()
}

#[test]
fn the_manual_has_every_field_of_a_service() {
    let mut all = [
        fields::<core::ServiceSpec>("spec"),
        fields::<core::ServicePort>("spec.ports[]"),
        fields::<core::SessionAffinityConfig>("spec.sessionAffinityConfig"),
        fields::<core::ClientIPConfig>("spec.sessionAffinityConfig.clientIP"),
        fields::<core::ServiceStatus>("status"),
        fields::<core::LoadBalancerStatus>("status.loadBalancer"),
        fields::<core::LoadBalancerIngress>("status.loadBalancer.ingress[]"),
        fields::<core::PortStatus>("status.loadBalancer.ingress[].ports[]"),
    ]
    .concat();
    all.sort();
    let is_parent = |path: &str| {
        all.iter()
            .any(|other| other.strip_prefix(path).is_some_and(|rest| rest.starts_with(['.', '['])))
    };
    let leaves: Vec<_> = all.iter().map(String::as_str).filter(|path| !is_parent(path)).collect();
    assert_eq!(table().into_keys().collect::<Vec<_>>(), leaves);
}

#[test]
fn each_field_of_the_spec_does_what_the_manual_says() {
    let edits = json!({
        "allocateLoadBalancerNodePorts": false, "clusterIP": "10.0.0.1", "clusterIPs": ["10.0.0.1"],
        "externalIPs": ["192.0.2.1"], "externalName": "a.test", "externalTrafficPolicy": "Local",
        "healthCheckNodePort": 30001, "internalTrafficPolicy": "Local", "ipFamilies": ["IPv6"],
        "ipFamilyPolicy": "PreferDualStack", "loadBalancerClass": "a.test/lb",
        "loadBalancerIP": "192.0.2.1", "loadBalancerSourceRanges": ["192.0.2.0/24"],
        "ports[].appProtocol": "https", "ports[].name": "web", "ports[].nodePort": 30002,
        "ports[].port": 81, "ports[].protocol": "UDP", "ports[].targetPort": 8080,
        "publishNotReadyAddresses": true, "selector": {"app": "web"}, "sessionAffinity": "ClientIP",
        "sessionAffinityConfig.clientIP.timeoutSeconds": 60, "trafficDistribution": "PreferClose",
        "type": "NodePort",
    });
    let plain = json!({"ports": [{"port": 80, "nodePort": 30080}], "ipFamilies": ["IPv4", "IPv6"]});
    let outcome = |spec: &Value| {
        let service = serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap();
        let rules = Rules::default();
        (translate(&rules, &service), held_back::message(&rules, &service, &[]).is_some())
    };
    for (path, verdict) in table() {
        let Some(field) = path.strip_prefix("spec.") else { continue };
        let mut spec = plain.clone();
        let slot = field.split('.').fold(&mut spec, |parent, name| match name.strip_suffix("[]") {
            Some(list) => &mut parent[list][0],
            None => &mut parent[name],
        });
        *slot = edits.get(field).unwrap_or_else(|| panic!("no sample for {path}")).clone();
        let found = match outcome(&spec) {
            (_, true) => "Held back",
            (translated, _) if translated != outcome(&plain).0 => "Crosses",
            _ => "Stays",
        };
        assert_eq!(found, verdict, "{path}");
    }
}
