//! A Service's backends.
//!
//! For VM backends, `vms` selects the VMIs and `slices` computes the EndpointSlice writes. This file counts
//! the backends of any Service, and explains why it has none. `instances` describes VMIs for their Nodes.

pub mod instances;
pub mod slices;
mod vms;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::{
    diagnosis::describe::cannot_inspect,
    objects::{
        observed::{Pod, Slice},
        service::{BEHIND_NAME, OWNER, PUBLISHED, Service},
    },
};
use crate::{
    k8s::Failure,
    model::{
        BackendCount, Finding, FindingReason, MACHINE_NAMESPACE, ServiceType, Stage, VmBackends,
        has_all, selector_text, text::some_of,
    },
};

/// Each backend by name, and whether it is ready. A dual-stack one is in two slices.
fn by_name(slices: &[Arc<Slice>]) -> BTreeMap<&str, bool> {
    let backends = slices.iter().flat_map(|slice| &slice.endpoints);
    let named = backends.filter_map(|backend| {
        let name = backend.target_ref.get("name").or(backend.addresses.first())?;
        Some((name.as_str(), backend.is_ready()))
    });
    named.collect()
}

pub fn count(slices: &[Arc<Slice>]) -> BackendCount {
    let backends = by_name(slices);
    BackendCount { ready: backends.values().filter(|ready| **ready).count(), total: backends.len() }
}

/// The network that `vms` are reached on, for a message.
pub fn network(vms: &VmBackends) -> String {
    if vms.pod_network {
        "the pod network".into()
    } else {
        format!("the interface {:?}", vms.interface)
    }
}

/// As [`cannot_inspect`], for the backends.
pub fn cannot_see(what: &str, resource: &str, failure: &Failure) -> Finding {
    Finding { stage: Stage::Backends, ..cannot_inspect(what, resource, failure) }
}

/// Whether `service` is new, and has yet to publish the address that its VMs wait for. Looking for them
/// lists the pods of the whole infra cluster, which must not delay that address.
pub fn are_yet_to_come(service: &Service, now: Timestamp) -> bool {
    let has = |key| service.meta.annotation(key).is_some();
    let is_new = |created| now.duration_since(created) < SignedDuration::from_mins(10);
    service.spec.service_type == ServiceType::LoadBalancer
        && has(OWNER)
        && !has(PUBLISHED)
        && !has(BEHIND_NAME)
        && service.meta.creation_timestamp.is_some_and(is_new)
}

/// Whether `pod` is one that `service` would select in its own namespace, and is not known to be of
/// another owner's cluster with the same name.
pub fn is_meant_for(service: &Service, pod: &Pod) -> bool {
    let labels = &pod.metadata.labels;
    let owners = labels.get(MACHINE_NAMESPACE).zip(service.owner());
    has_all(labels, &service.spec.selector)
        && owners.is_none_or(|(namespace, owner)| *namespace == owner.namespace)
}

/// Explains why a Service has no ready backend. `pods` match its selector, in any readable namespace.
pub fn diagnose(service: &Service, slices: &[Arc<Slice>], pods: &[Arc<Pod>]) -> Finding {
    let place = service.place();
    let selector = selector_text(&service.spec.selector);
    let (here, elsewhere): (Vec<_>, Vec<_>) =
        pods.iter().partition(|pod| pod.metadata.namespace == place.namespace);
    let with_phase = |pod: &&Arc<Pod>| match pod.status.phase.as_str() {
        "" => pod.metadata.name.clone(),
        phase => format!("{} ({phase})", pod.metadata.name),
    };
    let mut waiting: Vec<String> = here.iter().map(with_phase).collect();
    if waiting.is_empty() {
        waiting = by_name(slices).into_keys().map(Into::into).collect();
    }
    let waiting_names = some_of(&waiting);
    if here.iter().any(|pod| pod.status.ready) {
        FindingReason::BackendsNotReady.finding(
            format!("{place} selects ready pods, {waiting_names}, but its EndpointSlices do not list them as ready."),
            "If this lasts, check the infra cluster's kube-controller-manager, and that the pods have addresses of the Service's family.",
        )
    } else if !waiting.is_empty() {
        FindingReason::BackendsNotReady.finding(
            format!("No backend of {place} is ready: {waiting_names}."),
            format!("Wait for the VMs to start, or see what holds them with `kubectl describe vmi,pod -n {}` on the infra cluster.", place.namespace),
        )
    } else if !elsewhere.is_empty() {
        let namespaces: BTreeSet<_> = elsewhere.iter().map(|pod| &pod.metadata.namespace).collect();
        let namespaces = some_of(&Vec::from_iter(namespaces));
        FindingReason::BackendsInOtherNamespace.finding(
            format!("{place} selects {selector}, but those VMs are in the namespace {namespaces}, and a Service reaches only its own."),
            format!("Set the namespace in the machines' virtualMachineTemplate to {}, or make the load balancer in theirs.", place.namespace),
        )
    } else if let Some(vms) = service.vm_backends() {
        FindingReason::NoBackends.finding(
            format!("None of the VMs chosen for {place} is there with an address on {}.", network(&vms)),
            "Check the VMs' names and labels. An interface on a secondary network reports its address only through the guest agent.",
        )
    } else if selector.is_empty() {
        FindingReason::NoBackends.finding(
            format!("{place} has no selector, and no EndpointSlice lists a backend for it."),
            "Give it a selector, or write its EndpointSlices.",
        )
    } else {
        FindingReason::NoBackends.finding(
            format!("{place} selects {selector}, and has no backend."),
            "A new cluster's VMs come after its endpoint. If they stay away, check its Machines, their namespace and their labels.",
        )
    }
}
