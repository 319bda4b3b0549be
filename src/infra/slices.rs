//! Decides the EndpointSlices of a Service whose backends are VMs.

use std::{net::IpAddr, sync::Arc};

use serde_json::{Value, json};

use super::{
    observed::{Backend, BackendConditions, SERVICE_NAME, Slice, SlicePort, VMI, Vmi},
    service::Service,
};
use crate::model::{IpFamily, has_all, labels};

const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
const MANAGER: &str = "infralb.io";
/// Their slices outlive a removed selector or a take-over, and would still draw traffic.
const SUPERSEDED: [&str; 3] = [
    "endpointslice-controller.k8s.io",
    "endpointslicemirroring-controller.k8s.io",
    "kubevirt-eps-controller",
];
/// Kubernetes' limit for one slice.
const MAX_BACKENDS: usize = 1_000;

#[derive(Debug)]
pub enum Step {
    Create(Value),
    Patch(Arc<Slice>, Value),
    Delete(Arc<Slice>),
}

/// New slices come before deletions, so that traffic always has somewhere to go.
pub fn steps(service: &Service, vmis: &[Arc<Vmi>], slices: &[Arc<Slice>]) -> Vec<Step> {
    let vms = service.vm_backends();
    let managed = |slice: &Slice, managers: &[&str]| {
        slice.metadata.label(MANAGED_BY).is_some_and(|manager| managers.contains(&manager))
    };
    let mut unwanted: Vec<_> = slices
        .iter()
        .filter(|slice| {
            managed(slice, &[MANAGER]) || (vms.is_some() && managed(slice, &SUPERSEDED))
        })
        .collect();
    let mut steps = Vec::new();
    for (vms, &family) in
        vms.iter().flat_map(|vms| service.spec.ip_families.iter().map(move |family| (vms, family)))
    {
        let chosen = vmis.iter().filter(|vmi| {
            has_all(&vmi.metadata.labels, &vms.selector)
                && vms.names.as_ref().is_none_or(|names| names.contains(&vmi.metadata.name))
        });
        let endpoints: Vec<_> = chosen
            .filter_map(|vmi| backend(vmi, &vms.interface, family))
            .take(MAX_BACKENDS)
            .collect();
        let ports = service.spec.ports.iter().map(|port| SlicePort {
            name: port.name.clone(),
            protocol: port.protocol,
            port: port.target_number(),
        });
        let ports: Vec<_> = ports.collect();
        // With the UID, a slice of an earlier Service of this name is never mistaken for this one's.
        let name =
            format!("{}-{family}-{:.8}", service.meta.name, service.meta.uid).to_ascii_lowercase();
        match unwanted.iter().position(|slice| slice.metadata.name == name).map(|found| unwanted.remove(found)) {
            Some(slice) if slice.endpoints == endpoints && slice.ports == ports => {}
            Some(slice) => steps.push(Step::Patch(slice.clone(), json!({"endpoints": endpoints, "ports": ports}))),
            None => steps.push(Step::Create(json!({
                "metadata": {
                    "name": name,
                    "labels": {SERVICE_NAME: service.meta.name, MANAGED_BY: MANAGER},
                    "ownerReferences": [{"apiVersion": "v1", "kind": "Service", "name": service.meta.name, "uid": service.meta.uid, "controller": true}],
                },
                "addressType": family,
                "endpoints": endpoints,
                "ports": ports,
            }))),
        }
    }
    steps.extend(unwanted.into_iter().cloned().map(Step::Delete));
    steps
}

fn backend(vmi: &Vmi, interface: &str, family: IpFamily) -> Option<Backend> {
    let interface = vmi.status.interfaces.iter().find(|found| found.name == interface)?;
    let reported = [&interface.ip_address].into_iter().chain(&interface.ip_addresses);
    // A guest reports its link-local addresses too, and Kubernetes refuses those.
    let routable = |ip: &IpAddr| match ip {
        _ if ip.is_loopback() || ip.is_unspecified() || ip.is_multicast() => false,
        IpAddr::V4(ip) => family == IpFamily::IPv4 && !ip.is_link_local(),
        IpAddr::V6(ip) => {
            family == IpFamily::IPv6 && !ip.is_unicast_link_local() && ip.to_ipv4_mapped().is_none()
        }
    };
    let ip = reported.filter_map(|ip| ip.split('/').next()?.parse().ok()).find(routable)?;
    let meta = &vmi.metadata;
    Some(Backend {
        addresses: vec![ip.to_string()],
        conditions: BackendConditions {
            ready: Some(vmi.status.phase == "Running" && !meta.is_deleting()),
        },
        node_name: vmi.status.node_name.clone().filter(|node| !node.is_empty()),
        target_ref: labels([
            ("apiVersion", VMI.api_version),
            ("kind", VMI.name),
            ("namespace", &meta.namespace),
            ("name", &meta.name),
        ]),
    })
}
