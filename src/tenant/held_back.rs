//! Tells a tenant which fields and annotations of its Service are not copied to the infra cluster.

use super::{
    Rules,
    objects::{HOSTNAMES, SOURCE_RANGES, Service},
    web::GATEWAY_PORTS,
};
use crate::model::{
    annotations::{KUBE_VIP_ADDRESSES, is_for_load_balancers, may_restrict},
    text::some_of,
};

/// The annotations that the controller acts on itself.
const INTERPRETED: [&str; 3] = [SOURCE_RANGES, HOSTNAMES, GATEWAY_PORTS];

fn is_held_back(rules: &Rules, key: &str) -> bool {
    !INTERPRETED.contains(&key) && !rules.passes(key)
}

/// Why `service` gets no new load balancer. Without the fields that are not copied, it could get
/// another address than it asks for, or be reachable by more clients.
pub fn refusal(rules: &Rules, service: &Service) -> Option<String> {
    let annotations = service.meta.annotations.iter().map(|(key, value)| (key, value.as_str()));
    let keys = annotations.chain(service.long_annotations.iter().map(|key| (key, "long")));
    let keys = keys.filter(|(key, value)| is_held_back(rules, key) && may_restrict(key, value));
    let mut asked: Vec<_> = keys.map(|(key, _)| format!("the annotation {key}")).collect();
    if !service.spec.load_balancer_ip.is_empty() && !rules.pass_load_balancer_ip {
        asked.push("loadBalancerIP".into());
    }
    (!asked.is_empty()).then(|| {
        format!(
            "No load balancer is made, because this platform does not pass on {}, which can choose its address or who reaches it. Remove that, or ask the platform's operator to allow it.",
            some_of(&asked)
        )
    })
}

/// `unmanaged` are the paths of what the infra Service has although infralb did not set it. After a
/// take-over that is what cloud-provider-kubevirt had copied.
pub fn message(rules: &Rules, service: &Service, unmanaged: &[String]) -> Option<String> {
    let spec = &service.spec;
    let is_in_force = |path: &str| unmanaged.iter().any(|held| held == path);
    let keys = service.meta.annotations.keys().chain(&service.long_annotations);
    let (kept_keys, dropped_keys): (Vec<_>, Vec<_>) = keys
        .filter(|key| is_held_back(rules, key) && is_for_load_balancers(key))
        .partition(|key| is_in_force(&format!("metadata.annotations[{key}]")));
    let [mut kept, mut dropped] = [kept_keys, dropped_keys].map(|keys| {
        Vec::from_iter((!keys.is_empty()).then(|| format!("the annotations {}", some_of(&keys))))
    });
    let is_providers = spec.load_balancer_ip.is_empty()
        && is_in_force(&format!("metadata.annotations[{KUBE_VIP_ADDRESSES}]"));
    for (field, is_dropped) in [
        ("loadBalancerIP", !spec.load_balancer_ip.is_empty() && !rules.pass_load_balancer_ip),
        ("externalIPs", !spec.external_ips.is_empty()),
    ] {
        if is_in_force(&format!("spec.{field}")) && !(is_providers && field == "loadBalancerIP") {
            kept.push(field.into());
        } else if is_dropped {
            dropped.push(field.into());
        }
    }

    let mut sentences = Vec::new();
    if !dropped.is_empty() {
        sentences.push(format!(
            "The load balancer is made without {}, which this platform does not pass on.",
            dropped.join(" and ")
        ));
    }
    if !kept.is_empty() {
        sentences.push(format!("The load balancer keeps {} from before, still in force, and edits here do not change that.", kept.join(" and ")));
    }
    (!sentences.is_empty()).then(|| {
        format!("{} Ask the platform's operator if you need a change.", sentences.join(" "))
    })
}
