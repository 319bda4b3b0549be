//! Chooses the VMs that get a Service's traffic: VMIs → the backends of one slice.

use std::{net::IpAddr, sync::Arc};

use crate::{
    infra::objects::observed::{Backend, BackendConditions, Interface, VMI, Vmi},
    model::{IpFamily, VmBackends, has_all, labels},
};

/// Kubernetes' limit for one slice.
const MAX_BACKENDS: usize = 1_000;

/// How well a VM can serve, the best first. Only those of the best rank that is there are ready.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Healthy,
    LastResort,
    /// Never ready. kube-proxy falls back to it when no endpoint is ready.
    Draining,
    /// Running, but paused or not ready.
    Unwell,
    Stopped,
}

pub fn backends(vms: &VmBackends, vmis: &[Arc<Vmi>], family: IpFamily) -> Vec<Backend> {
    let mut chosen: Vec<_> = vmis
        .iter()
        .filter(|vmi| has_all(&vmi.metadata.labels, &vms.selector))
        .filter_map(|vmi| Some((rank(vms, vmi)?, address(vms, vmi, family)?, vmi)))
        .collect();
    if chosen.len() > MAX_BACKENDS {
        chosen.sort_by_key(|(rank, ..)| *rank);
        chosen.truncate(MAX_BACKENDS);
    }
    let best = chosen.iter().map(|(rank, ..)| *rank).min();
    let backend = |(rank, ip, vmi): (Rank, IpAddr, &Arc<Vmi>)| Backend {
        addresses: vec![ip.to_string()],
        conditions: BackendConditions {
            ready: Some(Some(rank) == best && !matches!(rank, Rank::Draining | Rank::Stopped)),
            serving: (rank == Rank::Draining).then_some(true),
            terminating: (rank == Rank::Draining).then_some(true),
        },
        node_name: vmi.status.node_name.clone().filter(|node| !node.is_empty()),
        target_ref: labels([
            ("apiVersion", VMI.api_version),
            ("kind", VMI.name),
            ("namespace", &vmi.metadata.namespace),
            ("name", &vmi.metadata.name),
        ]),
    };
    chosen.into_iter().map(backend).collect()
}

/// `None` for a VM that is not chosen.
fn rank(vms: &VmBackends, vmi: &Vmi) -> Option<Rank> {
    let name = &vmi.metadata.name;
    let is_named = vms.names.as_ref().is_some_and(|names| names.contains(name));
    let is_terminating = !is_named && vms.terminating.contains(name);
    if !is_named && !is_terminating && vms.names.is_some() {
        return None;
    }
    let is_going = is_terminating || vmi.metadata.is_deleting();
    let is_paused = vmi.has_condition("Paused", "True");
    Some(if vmi.status.phase != "Running" || (is_going && is_paused) {
        Rank::Stopped
    } else if is_going {
        Rank::Draining
    } else if is_paused
        || vmi.has_condition("Ready", "False")
        || vmi.has_condition("Ready", "Unknown")
    {
        Rank::Unwell
    } else if vms.last_resort.contains(name) {
        Rank::LastResort
    } else {
        Rank::Healthy
    })
}

fn address(vms: &VmBackends, vmi: &Vmi, family: IpFamily) -> Option<IpAddr> {
    let name = match vmi.pod_network() {
        Some(network) if vms.pod_network => network,
        _ => &vms.interface,
    };
    let interface = vmi.status.interfaces.iter().find(|found| found.name == name)?;
    routable_ips(interface).find(|ip| ip.is_ipv4() == (family == IpFamily::IPv4))
}

/// The primary one first. A guest reports its link-local addresses too, and Kubernetes refuses those.
pub fn routable_ips(interface: &Interface) -> impl Iterator<Item = IpAddr> {
    let further = interface.ip_addresses.iter().filter(|ip| **ip != interface.ip_address);
    let reported = [&interface.ip_address].into_iter().chain(further);
    reported.filter_map(|ip| ip.split('/').next()?.parse().ok()).filter(|ip: &IpAddr| match ip {
        _ if ip.is_loopback() || ip.is_unspecified() || ip.is_multicast() => false,
        IpAddr::V4(ip) => !ip.is_link_local(),
        IpAddr::V6(ip) => !ip.is_unicast_link_local() && ip.to_ipv4_mapped().is_none(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn vmi(name: &str, networks: &Value, status: &Value) -> Arc<Vmi> {
        let mut vmi =
            json!({"metadata": {"name": name}, "spec": {"networks": networks}, "status": status});
        vmi["status"]["interfaces"] = json!([
            {"name": "default", "ipAddress": "10.0.0.1"},
            {"name": "podnet", "ipAddress": "10.0.0.2"},
        ]);
        serde_json::from_value(vmi).unwrap()
    }

    fn all() -> VmBackends {
        VmBackends {
            interface: "default".into(),
            pod_network: true,
            terminating: vec!["draining".into()],
            last_resort: vec!["spare".into()],
            ..VmBackends::default()
        }
    }

    #[test]
    fn each_rank_gets_traffic_only_once_the_better_ones_are_gone() {
        let running = json!({"phase": "Running"});
        let paused =
            json!({"phase": "Running", "conditions": [{"type": "Paused", "status": "True"}]});
        let vmis = [
            ("healthy", &running),
            ("spare", &running),
            ("draining", &running),
            ("paused", &paused),
            ("failed", &json!({"phase": "Failed"})),
        ]
        .map(|(name, status)| vmi(name, &Value::Null, status));
        let expected: [&[&str]; 5] = [&["healthy"], &["spare"], &[], &["paused"], &[]];
        for (gone, expected) in expected.into_iter().enumerate() {
            let listed = backends(&all(), &vmis[gone..], IpFamily::IPv4);
            let ready = listed.iter().filter(|backend| backend.is_ready());
            assert_eq!(
                ready.map(|backend| backend.target_ref.get("name").unwrap()).collect::<Vec<_>>(),
                expected
            );
            assert_eq!(listed.iter().any(Backend::is_draining), gone <= 2);
        }
    }

    #[test]
    fn the_pod_network_counts_unless_an_interface_is_named() {
        let secondary = json!({"name": "default", "multus": {"networkName": "lan"}});
        for (networks, pod_network, expected) in [
            (json!([secondary, {"name": "podnet", "pod": {}}]), true, "10.0.0.2"),
            (json!([secondary, {"name": "podnet", "multus": {"default": true}}]), true, "10.0.0.2"),
            (json!([secondary, {"name": "podnet", "pod": {}}]), false, "10.0.0.1"),
            (json!([secondary]), true, "10.0.0.1"),
        ] {
            let vms = VmBackends { pod_network, ..all() };
            let found = address(&vms, &vmi("vm", &networks, &json!({})), IpFamily::IPv4);
            assert_eq!(found, expected.parse().ok(), "{networks}");
        }
    }
}
