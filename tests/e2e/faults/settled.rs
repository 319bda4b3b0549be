//! What must hold in the end.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use testbed::{fixtures::text, path};

use super::TAKEN;
use crate::support::lab::*;

/// Half of the taken names have a Service without an owner, and half have another owner's.
pub fn is_nobodys(index: usize) -> bool {
    index < TAKEN / 2
}

/// Makes the Services that are not the objects', and returns them.
pub async fn take_names(lab: &Lab) -> Vec<Value> {
    for index in 0..TAKEN {
        let mut metadata = json!({"name": format!("c{index}-lb")});
        if !is_nobodys(index) {
            metadata["annotations"] = json!({"infralb.io/owner": "Other/faults/owner"});
        }
        let service = json!({"metadata": metadata, "spec": {"ports": [{"port": 80}]}});
        lab.infra.post(&lab.service(""), service).await;
    }
    lab.infra.list(&lab.service("")).await
}

/// The number of objects, once each has exactly its Service and no other Service is left.
pub async fn check([lab, abroad]: [&Lab; 2], taken: &[Value]) -> Result<usize, String> {
    let list = path("kubevirtclusters", lab.ns, "");
    let objects = [lab.management.list(&list).await, abroad.management.list(&list).await].concat();
    let services = lab.infra.list(&lab.service("")).await;
    let mut spare: BTreeMap<_, _> =
        services.iter().map(|service| (name(service), service)).collect();
    for service in taken {
        assert_eq!(spare.remove(name(service)), Some(service), "another's Service was changed");
    }
    for object in &objects {
        let service = spare.remove(format!("{}-lb", name(object)).as_str());
        if !fits(object, service) {
            return Err(format!("{object} has not settled with {}", json!(service)));
        }
    }
    if spare.is_empty() { Ok(objects.len()) } else { Err(format!("leaked: {:?}", spare.keys())) }
}

fn name(object: &Value) -> &str {
    text(object, "/metadata/name")
}

fn fits(object: &Value, service: Option<&Value>) -> bool {
    if !object["metadata"]["deletionTimestamp"].is_null() {
        return false;
    }
    let Some(service) = service else { return available(object)["reason"] == "NameTaken" };
    let address = text(service, "/status/loadBalancer/ingress/0/ip");
    let extra_port = text(object, "/metadata/annotations/infralb.io~1extra-ports");
    available(object)["reason"] == "Available"
        && object["metadata"]["finalizers"].is_array()
        && published(object) == format!("{address}:6443")
        && service["spec"]["ports"][1]["port"].as_u64() == extra_port.parse().ok()
}
