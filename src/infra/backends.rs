//! Says why a Service has nothing behind it: observations → findings.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    describe::cannot_inspect,
    observed::{Pod, Slice},
    service::Service,
};
use crate::{
    k8s::Failure,
    model::{BackendCount, Finding, FindingReason, Stage, selector_text, text::some_of},
};

/// Each backend by name, and whether it is ready. A dual-stack one is in two slices.
fn by_name(slices: &[Slice]) -> BTreeMap<&str, bool> {
    let backends = slices.iter().flat_map(|slice| &slice.endpoints);
    let named = backends.filter_map(|backend| {
        let name = backend.target_ref.get("name").or(backend.addresses.first())?;
        Some((name.as_str(), backend.is_ready()))
    });
    named.collect()
}

/// As [`cannot_inspect`], for the backends.
pub fn cannot_see(what: &str, resource: &str, failure: &Failure) -> Finding {
    Finding { stage: Stage::Backends, ..cannot_inspect(what, resource, failure) }
}

pub fn count(slices: &[Slice]) -> BackendCount {
    let backends = by_name(slices);
    BackendCount { ready: backends.values().filter(|ready| **ready).count(), total: backends.len() }
}

/// For a Service with no ready backend. `pods` match its selector, wherever they could be sought.
pub fn diagnose(
    service: &Service,
    slices: &[Slice],
    pods: &Result<Vec<Pod>, Failure>,
) -> Vec<Finding> {
    let (place, selector) = (service.place(), selector_text(&service.spec.selector));
    let (here, elsewhere): (Vec<_>, Vec<_>) =
        pods.iter().flatten().partition(|pod| pod.metadata.namespace == place.namespace);
    let mut waiting: Vec<String> =
        here.iter().map(|pod| format!("{} ({})", pod.metadata.name, pod.status.phase)).collect();
    if waiting.is_empty() {
        waiting = by_name(slices).into_keys().map(Into::into).collect();
    }
    let finding = if here.iter().any(|pod| pod.status.ready) {
        FindingReason::BackendsNotReady.finding(
            format!("{place} selects ready pods, {}, but its EndpointSlices do not list them as ready.", some_of(&waiting)),
            "If this lasts, check the infra cluster's kube-controller-manager, and that the pods have addresses of the Service's family.",
        )
    } else if !waiting.is_empty() {
        FindingReason::BackendsNotReady.finding(
            format!("No backend of {place} is ready: {}.", some_of(&waiting)),
            format!("Wait for the VMs to start, or see what holds them with `kubectl describe vmi,pod -n {}` on the infra cluster.", place.namespace),
        )
    } else if !elsewhere.is_empty() {
        let namespaces: Vec<_> = elsewhere
            .iter()
            .map(|pod| &pod.metadata.namespace)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect();
        FindingReason::BackendsInOtherNamespace.finding(
            format!("{place} selects {selector}, but those VMs are in the namespace {}, and a Service reaches only its own.", some_of(&namespaces)),
            format!("Set the namespace in the machines' virtualMachineTemplate to {}, or make the load balancer in theirs.", place.namespace),
        )
    } else if let Some(vms) = service.vm_backends() {
        FindingReason::NoBackends.finding(
            format!("None of the VMs chosen for {place} is there with an address on the interface {:?}.", vms.interface),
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
    };
    let blind = pods
        .as_ref()
        .err()
        .map(|failure| cannot_see(&format!("which pods match {place}"), "pods", failure));
    [finding].into_iter().chain(blind).collect()
}
