//! Merges the spec's ports into a Service's, without losing a node port or another's port.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use crate::{
    infra::objects::service::ServicePort,
    model::{Port, Protocol},
};

/// From a port's key to the name that infralb gave it.
type Names = BTreeMap<String, String>;

fn key(number: u16, protocol: Protocol) -> String {
    format!("{number}/{protocol}")
}

/// The Service's next ports, the spec's first, and the record of which are infralb's.
pub fn merge(wanted: &[Port], current: &[ServicePort], ours: &Names) -> (Vec<ServicePort>, Names) {
    let same = |port: &Port, held: &ServicePort| {
        (port.number, port.protocol) == (held.port, held.protocol)
    };
    let given_name = |held: &ServicePort| ours.get(&key(held.port, held.protocol));
    let (mut dropped, foreign): (Vec<_>, Vec<_>) = current
        .iter()
        .filter(|held| !wanted.iter().any(|port| same(port, held)))
        .partition(|held| given_name(held).is_some());
    let several = wanted.len() + foreign.len() > 1;

    let mut names = Names::new();
    let mut ports = Vec::with_capacity(wanted.len() + foreign.len());
    for (index, port) in wanted.iter().enumerate() {
        // A renumbered port is matched by its name, or by being first in the list.
        let earlier = current.iter().find(|held| same(port, held)).or_else(|| {
            let named =
                dropped.iter().position(|held| !port.name.is_empty() && held.name == port.name);
            let front =
                || dropped.iter().position(|held| index == 0 && Some(*held) == current.first());
            named.or_else(front).map(|found| dropped.remove(found))
        });
        let others_name =
            earlier.filter(|held| !held.name.is_empty() && given_name(held) != Some(&held.name));
        let own_name = match (port.name.is_empty(), others_name) {
            (false, _) => port.name.clone(),
            (true, None) if several => port.protocol.port_name(port.number),
            (true, _) => String::new(),
        };
        ports.push(ServicePort {
            name: match others_name {
                Some(held) if own_name.is_empty() => held.name.clone(),
                _ => own_name.clone(),
            },
            protocol: port.protocol,
            port: port.number,
            target_port: IntOrString::Int(port.target.unwrap_or(port.number).into()),
            node_port: port.node.or(earlier.and_then(|held| held.node_port)),
            app_protocol: earlier.and_then(|held| held.app_protocol.clone()),
        });
        names.insert(key(port.number, port.protocol), own_name);
    }
    for held in foreign {
        let name = if held.name.is_empty() {
            held.protocol.port_name(held.port)
        } else {
            held.name.clone()
        };
        ports.push(ServicePort { name, ..held.clone() });
    }
    (ports, names)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wanted(numbers: &[u16]) -> Vec<Port> {
        numbers.iter().map(|&number| Port { number, ..Port::default() }).collect()
    }

    fn held(name: &str, port: u16, node_port: u16) -> ServicePort {
        ServicePort {
            name: name.into(),
            port,
            node_port: Some(node_port),
            ..ServicePort::default()
        }
    }

    fn shown(ports: &[ServicePort]) -> Vec<(&str, u16, Option<u16>)> {
        ports.iter().map(|port| (port.name.as_str(), port.port, port.node_port)).collect()
    }

    #[test]
    fn an_unnamed_port_that_gains_and_loses_a_neighbour_keeps_its_node_port() {
        let (both, ours) = merge(&wanted(&[6443, 9345]), &[held("", 6443, 30001)], &Names::new());
        assert_eq!(shown(&both), [("tcp-6443", 6443, Some(30001)), ("tcp-9345", 9345, None)]);
        assert_eq!(shown(&merge(&wanted(&[6443]), &both, &ours).0), [("", 6443, Some(30001))]);
    }

    #[test]
    fn the_front_port_keeps_its_node_port_when_its_number_changes() {
        let ours = Names::from([("6443/TCP".into(), String::new())]);
        assert_eq!(
            shown(&merge(&wanted(&[443]), &[held("", 6443, 30001)], &ours).0),
            [("", 443, Some(30001))]
        );
    }

    #[test]
    fn ports_and_names_that_others_gave_are_kept() {
        let current = [held("ssh", 22, 30022), held("api", 6443, 30001)];
        let (first, ours) = merge(&wanted(&[6443]), &current, &Names::new());
        assert_eq!(shown(&first), [("api", 6443, Some(30001)), ("ssh", 22, Some(30022))]);
        assert_eq!(merge(&wanted(&[6443]), &first, &ours).0, first);
    }
}
