//! When two Services can have one address, by the rules of MetalLB and Cilium.

use std::sync::Arc;

use super::selection::{
    Allocator, CILIUM_DIFFERENT_PODS, CILIUM_NAMESPACES, CILIUM_SHARING, METALLB_SHARING, first_set,
};
use crate::{
    infra::objects::service::Service,
    model::{Labels, TrafficPolicy},
};

/// The other Services with a given Service's sharing key.
#[derive(Default)]
pub struct Partners {
    pub seen: Vec<Arc<Service>>,
    /// Whether the credentials see the whole infra cluster.
    pub are_all: bool,
}

pub fn key(service: &Service) -> Option<(Allocator, &str)> {
    let of = |allocator, keys| Some((allocator, first_set(keys, service)?.1));
    of(Allocator::MetalLb, METALLB_SHARING).or_else(|| of(Allocator::Cilium, CILIUM_SHARING))
}

fn is_local(service: &Service) -> bool {
    service.spec.external_traffic_policy == Some(TrafficPolicy::Local)
}

/// The selector under the Local traffic policy, which is all that MetalLB compares about backends.
fn local_selector(service: &Service) -> Option<&Labels> {
    Some(&service.spec.selector).filter(|selector| is_local(service) && !selector.is_empty())
}

/// Cilium's list of the other namespaces that `service` shares with.
fn namespaces(service: &Service) -> impl Iterator<Item = &str> {
    first_set(CILIUM_NAMESPACES, service).into_iter().flat_map(|(_, list)| list.split(','))
}

fn admits(service: &Service, namespace: &str) -> bool {
    service.meta.namespace == namespace
        || namespaces(service).any(|listed| listed == "*" || listed == namespace)
}

fn permits_different_pods(service: &Service) -> bool {
    first_set(CILIUM_DIFFERENT_PODS, service).is_some_and(|(_, value)| value == "true")
}

/// Why the implementation would not let the two have one address.
pub fn conflict(one: &Service, other: &Service) -> Option<&'static str> {
    const BACKENDS: &str =
        "with the external traffic policy Local, they need the same policy and the same selector";
    let Some((allocator, _)) = key(one).filter(|own| Some(*own) == key(other)) else {
        return Some("they do not have the same sharing key");
    };
    // Some releases of Cilium do not look at the protocol.
    let clash = one.spec.ports.iter().any(|port| {
        let mut same = other.spec.ports.iter().filter(|theirs| theirs.port == port.port);
        same.any(|theirs| theirs.protocol == port.protocol || allocator == Allocator::Cilium)
    });
    if clash {
        return Some("they have a port in common");
    }
    let selectors = [local_selector(one), local_selector(other)];
    if allocator == Allocator::MetalLb {
        return (selectors[0] != selectors[1]).then_some(BACKENDS);
    }
    if !admits(one, &other.meta.namespace) || !admits(other, &one.meta.namespace) {
        return Some("each has to list the other's namespace in sharing-cross-namespace");
    }
    let may_differ = permits_different_pods(one) && permits_different_pods(other);
    let fit = matches!(selectors, [Some(own), Some(theirs)] if own == theirs || may_differ);
    ((is_local(one) || is_local(other)) && !fit).then_some(BACKENDS)
}

/// Whether `current` and `next` can share an address with the same Services.
pub fn is_same(current: &Service, next: &Service) -> bool {
    let ports = |service: &Service| {
        service.spec.ports.iter().map(|port| (port.port, port.protocol)).collect::<Vec<_>>()
    };
    key(current) == key(next)
        && ports(current) == ports(next)
        && narrowing(current, next).is_none()
        && group(current) == group(next)
}

/// Why `next` might conflict with a Service that shares `current`'s address and could not be listed.
pub fn narrowing(current: &Service, next: &Service) -> Option<&'static str> {
    key(current)?;
    if is_local(current) != is_local(next) || local_selector(current) != local_selector(next) {
        Some("its external traffic policy, or with Local its selector, would change")
    } else if namespaces(current).any(|namespace| !admits(next, namespace))
        || (permits_different_pods(current) && !permits_different_pods(next))
    {
        Some("it would share with fewer Services")
    } else {
        None
    }
}

/// Whether `service` has a sharing key, the Local policy and VM backends. It then has no selector, and
/// MetalLB assumes that all selectorless Services have the same backends.
pub fn hides_backends(service: &Service) -> bool {
    key(service).is_some() && is_local(service) && service.vm_backends().is_some()
}

/// A key that is equal for Local-policy Services that always have the same VMs.
fn group(service: &Service) -> Option<(&str, Labels, Option<String>)> {
    let vms = service.vm_backends().filter(|_| is_local(service))?;
    (vms.names.is_none() || vms.group.is_some()).then_some((
        &service.meta.namespace,
        vms.selector,
        vms.group,
    ))
}

/// Whether the implementation would give the two one address, although one node announces it and
/// their backends can be on different ones.
pub fn splits_traffic(one: &Service, other: &Service) -> bool {
    (hides_backends(one) || hides_backends(other))
        && conflict(one, other).is_none()
        && group(one).is_none_or(|own| Some(own) != group(other))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::infra::objects::service::VM_BACKENDS;

    fn service(key: &str, port: u16, policy: &str, app: Option<&str>) -> Service {
        let selector = app.map_or(json!({}), |app| json!({"app": app}));
        let spec = json!({"ports": [{"port": port}], "externalTrafficPolicy": policy, "selector": selector});
        serde_json::from_value(
            json!({"metadata": {"namespace": "a", "annotations": {key: "k"}}, "spec": spec}),
        )
        .unwrap()
    }

    #[test]
    fn each_implementation_has_its_own_rule() {
        for (one, other, by_metallb, by_cilium) in [
            (("Cluster", Some("x")), (2, "Cluster", Some("y")), true, true),
            (("Cluster", Some("x")), (1, "Cluster", Some("x")), false, false),
            (("Local", Some("x")), (2, "Cluster", Some("x")), false, false),
            (("Local", Some("x")), (2, "Local", Some("x")), true, true),
            (("Local", Some("x")), (2, "Local", Some("y")), false, false),
            (("Local", None), (2, "Local", None), true, false),
            (("Local", None), (2, "Cluster", Some("x")), true, false),
        ] {
            let share = |key| {
                conflict(&service(key, 1, one.0, one.1), &service(key, other.0, other.1, other.2))
                    .is_none()
            };
            assert_eq!(
                (share(METALLB_SHARING[0]), share(CILIUM_SHARING[0])),
                (by_metallb, by_cilium),
                "{one:?} {other:?}"
            );
        }
    }

    #[test]
    fn a_list_of_namespaces_may_only_grow() {
        let listing = |list: &str| {
            let mut service = service(CILIUM_SHARING[0], 1, "Cluster", None);
            service.meta.annotations.insert(CILIUM_NAMESPACES[0].into(), list.into());
            service
        };
        for (before, after, narrows) in [
            ("", "b", false),
            ("b", "c,b", false),
            ("b", "*", false),
            ("b,c", "b", true),
            ("*", "b", true),
        ] {
            assert_eq!(
                narrowing(&listing(before), &listing(after)).is_some(),
                narrows,
                "{before} to {after}"
            );
        }
    }

    #[test]
    fn vms_with_local_policy_share_only_within_their_group() {
        let vms = |port, group: Value| {
            let mut service = service(METALLB_SHARING[0], port, "Local", None);
            service.store(
                VM_BACKENDS,
                Some(&json!({"selector": {}, "names": ["vm"], "interface": "", "group": group})),
            );
            service
        };
        assert!(!splits_traffic(&vms(1, json!("a")), &vms(2, json!("a"))));
        assert!(splits_traffic(&vms(1, json!("a")), &vms(2, json!("b"))));
        assert!(splits_traffic(&vms(1, json!(null)), &vms(2, json!(null))));
        assert!(splits_traffic(
            &vms(1, json!("a")),
            &service(METALLB_SHARING[0], 2, "Cluster", Some("x"))
        ));
    }
}
