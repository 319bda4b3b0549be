//! Decides the EndpointSlices of a Service whose backends are VMs.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::{Value, json};

use super::vms;
use crate::{
    infra::objects::{
        observed::{Backend, SERVICE_NAME, SLICE_MANAGED_BY as MANAGED_BY, Slice, SlicePort, Vmi},
        service::Service,
    },
    k8s::Meta,
    model::{IpFamily, Labels},
};

const MANAGER: &str = "infralb.io";
/// cloud-provider-kubevirt's EndpointSlice controller. While it runs, it deletes every other slice
/// of a Service and makes its own again, so infralb writes into that one and keeps none beside it.
const KUBEVIRT_MANAGER: &str = "kubevirt-eps-controller";
/// These controllers' slices remain after the selector is removed, and would still receive traffic.
const SUPERSEDED: [&str; 2] =
    ["endpointslice-controller.k8s.io", "endpointslicemirroring-controller.k8s.io"];

#[derive(Debug)]
pub enum SliceWrite {
    Create(Value),
    Patch(Arc<Slice>, Value),
    Delete(Arc<Slice>),
}

/// The writes that bring `slices` up to date. Deletions wait until every replacement exists, so that
/// traffic is not interrupted.
pub fn steps(service: &Service, vmis: &[Arc<Vmi>], slices: &[Arc<Slice>]) -> Vec<SliceWrite> {
    let (mut ours, others): (Vec<_>, Vec<_>) =
        slices.iter().cloned().partition(|slice| is_ours(slice));
    let Some(vms) = service.vm_backends() else {
        // Kubernetes writes a slice for a selector even if no pod matches it.
        return if others.is_empty() {
            Vec::new()
        } else {
            ours.into_iter().map(SliceWrite::Delete).collect()
        };
    };
    let ports = ports(service);
    let mut writes = Vec::new();
    let mut serves = false;
    for &family in &service.spec.ip_families {
        let mut endpoints = vms::backends(&vms, vmis, family);
        serves |= endpoints.iter().any(Backend::is_ready);
        let is_shared = |slice: &Arc<Slice>| {
            manager(slice) == KUBEVIRT_MANAGER && *slice.address_type == family.to_string()
        };
        if let Some(first) = ours.iter().position(is_shared) {
            let shared = || ours.iter().filter(|slice| is_shared(slice));
            let listed = in_service(shared().flat_map(|slice| &slice.endpoints));
            if listed == in_service(&endpoints) && shared().all(|slice| slice.ports == ports) {
                ours.retain(|slice| !is_shared(slice));
                continue;
            }
            // That controller does not recognize an endpoint with a `targetRef` as its own.
            for backend in &mut endpoints {
                backend.target_ref = Labels::new();
            }
            let slice = ours.remove(first);
            writes.extend(patch(slice, &endpoints, &ports));
            continue;
        }
        // With the UID, a slice of an earlier Service of this name is never mistaken for this one's.
        let name =
            format!("{}-{family}-{:.8}", service.meta.name, service.meta.uid).to_ascii_lowercase();
        match ours.extract_if(.., |slice| slice.metadata.name == name).next() {
            Some(slice) => writes.extend(patch(slice, &endpoints, &ports)),
            None => writes.push(create(service, &name, family, &endpoints)),
        }
    }
    if !writes.is_empty() {
        return writes;
    }
    let superseded = others.into_iter().filter(|slice| {
        SUPERSEDED.contains(&manager(slice))
            && (serves || !slice.endpoints.iter().any(Backend::is_ready))
    });
    ours.into_iter().chain(superseded).map(SliceWrite::Delete).collect()
}

/// Whether `slices` send traffic where `vmis` are.
pub fn are_current(service: &Service, vmis: &[Arc<Vmi>], slices: &[Arc<Slice>]) -> bool {
    steps(service, vmis, slices).iter().all(|step| matches!(step, SliceWrite::Delete(_)))
}

/// Whether `next` selects VMs by label alone and would have no ready backend, while `slices` have one.
pub fn loses_backends(next: &Service, vmis: &[Arc<Vmi>], slices: &[Arc<Slice>]) -> bool {
    let Some(vms) = next.vm_backends().filter(|vms| vms.names.is_none()) else { return false };
    let families = next.spec.ip_families.iter();
    let mut wanted = families.flat_map(|&family| vms::backends(&vms, vmis, family));
    slices.iter().flat_map(|slice| &slice.endpoints).any(Backend::is_ready)
        && !wanted.any(|backend| backend.is_ready())
}

/// Whether infralb keeps it up to date.
pub fn is_ours(slice: &Slice) -> bool {
    [MANAGER, KUBEVIRT_MANAGER].contains(&manager(slice))
}

fn manager(slice: &Slice) -> &str {
    slice.metadata.label(MANAGED_BY).unwrap_or_default()
}

/// What kube-proxy uses: the addresses, node and readiness of each endpoint that can receive traffic.
fn in_service<'a>(
    backends: impl IntoIterator<Item = &'a Backend>,
) -> BTreeSet<(&'a [String], Option<&'a str>, bool)> {
    backends
        .into_iter()
        .filter(|backend| backend.is_ready() || backend.is_draining())
        .map(|backend| (&*backend.addresses, backend.node_name.as_deref(), backend.is_ready()))
        .collect()
}

fn patch(slice: Arc<Slice>, endpoints: &[Backend], ports: &[SlicePort]) -> Option<SliceWrite> {
    let differs = slice.endpoints != endpoints || slice.ports != ports;
    differs.then(|| SliceWrite::Patch(slice, json!({"endpoints": endpoints, "ports": ports})))
}

fn create(service: &Service, name: &str, family: IpFamily, endpoints: &[Backend]) -> SliceWrite {
    let Meta { name: owner, uid, .. } = &service.meta;
    let reference = json!({"apiVersion": "v1", "kind": "Service", "name": owner, "uid": uid, "controller": true});
    let labels = json!({SERVICE_NAME: owner, MANAGED_BY: MANAGER});
    SliceWrite::Create(json!({
        "metadata": {"name": name, "labels": labels, "ownerReferences": [reference]},
        "addressType": family,
        "endpoints": endpoints,
        "ports": ports(service),
    }))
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
