//! Decides the EndpointSlices of a Service whose backends are VMs.

use std::{net::IpAddr, sync::Arc};

use serde_json::{Value, json};

use super::{
    observed::{
        Backend, BackendConditions, SERVICE_NAME, SLICE_MANAGED_BY as MANAGED_BY, Slice, SlicePort,
        VMI, Vmi,
    },
    service::Service,
};
use crate::{
    k8s::Meta,
    model::{IpFamily, VmBackends, has_all, labels},
};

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

/// Deletions come only once every successor exists, so that traffic always has somewhere to go.
pub fn steps(service: &Service, vmis: &[Arc<Vmi>], slices: &[Arc<Slice>]) -> Vec<Step> {
    let (mut ours, others): (Vec<_>, Vec<_>) =
        slices.iter().cloned().partition(|slice| is_ours(slice));
    let Some(vms) = service.vm_backends() else {
        // Kubernetes writes a slice for a selector even if no pod matches it.
        return if others.is_empty() {
            Vec::new()
        } else {
            ours.into_iter().map(Step::Delete).collect()
        };
    };
    let mut writes = Vec::new();
    let mut serves = false;
    for &family in &service.spec.ip_families {
        let endpoints = backends(&vms, vmis, family);
        let ports = ports(service);
        serves |= endpoints.iter().any(Backend::is_ready);
        // With the UID, a slice of an earlier Service of this name is never mistaken for this one's.
        let name =
            format!("{}-{family}-{:.8}", service.meta.name, service.meta.uid).to_ascii_lowercase();
        match ours.extract_if(.., |slice| slice.metadata.name == name).next() {
            Some(slice) if slice.endpoints == endpoints && slice.ports == ports => {}
            Some(slice) => {
                writes.push(Step::Patch(slice, json!({"endpoints": endpoints, "ports": ports})))
            }
            None => {
                let Meta { name: service, uid, .. } = &service.meta;
                let owner = json!({"apiVersion": "v1", "kind": "Service", "name": service, "uid": uid, "controller": true});
                let labels = json!({SERVICE_NAME: service, MANAGED_BY: MANAGER});
                let metadata = json!({"name": name, "labels": labels, "ownerReferences": [owner]});
                writes.push(Step::Create(json!({"metadata": metadata, "addressType": family, "endpoints": endpoints, "ports": ports})));
            }
        }
    }
    if !writes.is_empty() {
        return writes;
    }
    let superseded = others.into_iter().filter(|slice| {
        let manager = slice.metadata.label(MANAGED_BY).unwrap_or_default();
        SUPERSEDED.contains(&manager) && (serves || !slice.endpoints.iter().any(Backend::is_ready))
    });
    ours.into_iter().chain(superseded).map(Step::Delete).collect()
}

pub fn is_ours(slice: &Slice) -> bool {
    slice.metadata.label(MANAGED_BY) == Some(MANAGER)
}

fn ports(service: &Service) -> Vec<SlicePort> {
    let ports = service.spec.ports.iter();
    ports
        .map(|port| SlicePort {
            name: port.name.clone(),
            protocol: port.protocol,
            port: port.target_number(),
        })
        .collect()
}

fn backends(vms: &VmBackends, vmis: &[Arc<Vmi>], family: IpFamily) -> Vec<Backend> {
    let chosen = vmis.iter().filter(|vmi| {
        has_all(&vmi.metadata.labels, &vms.selector)
            && vms.names.as_ref().is_none_or(|names| names.contains(&vmi.metadata.name))
    });
    chosen.filter_map(|vmi| backend(vmi, &vms.interface, family)).take(MAX_BACKENDS).collect()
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
