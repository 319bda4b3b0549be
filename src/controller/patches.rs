//! The merge patches of an object, other than those of its conditions. `None`: nothing is to change.

use serde_json::{Value, json};

use super::status::PAUSED;
use crate::{
    api::v1,
    capi::{FINALIZER, MANAGED_BY, PLACEMENT, SERVING, Subject, options::HAND_BACK, tenants},
    model::{Endpoint, FindingReason},
};

/// Stores the placement of a Service that infralb is about to make or to take.
pub fn reserve(subject: Subject, placement: &str) -> Option<Value> {
    store(subject, placement, &subject.object.meta.finalizers_with(Some(FINALIZER), &[]), None)
}

/// Stores the placement of a successful call, and publishes its address where the object has no endpoint.
pub fn publish(subject: Subject, balancer: &v1::LoadBalancer) -> Option<Value> {
    let Subject { adapter, object } = subject;
    let finalizers = match subject.existing_service() {
        Some(_) => object.meta.finalizers_with(None, &[]),
        // Drops upstream's finalizer, since upstream no longer manages the Service.
        None => object.meta.finalizers_with(Some(FINALIZER), &[adapter.upstream_finalizer]),
    };
    let works = balancer.state() == v1::State::Ready
        && !balancer.has_finding(FindingReason::AddressChanged);
    let address = subject.published(balancer).filter(|_| works && object.endpoint().is_none());
    store(subject, &balancer.placement, &finalizers, address.map(|address| address.endpoint))
}

fn store(
    subject: Subject,
    placement: &str,
    finalizers: &[&str],
    endpoint: Option<Endpoint>,
) -> Option<Value> {
    if subject.placement() == placement
        && *finalizers == *subject.object.meta.finalizers
        && endpoint.is_none()
    {
        return None;
    }
    let mut patch =
        json!({"metadata": {"finalizers": finalizers, "annotations": {PLACEMENT: placement}}});
    if let Some(endpoint) = endpoint {
        patch["spec"] = json!({"controlPlaneEndpoint": endpoint});
    }
    Some(patch)
}

/// Stores the placement from a Get, if the object already owns the Service. Also restores the
/// endpoint of a ready object that has lost it, as by `kubectl replace`.
pub fn refresh(subject: Subject, balancer: &v1::LoadBalancer) -> Option<Value> {
    let object = subject.object;
    let is_held = subject.owns(balancer) && object.meta.has_finalizer(FINALIZER);
    let address =
        subject.published(balancer).filter(|_| object.status.ready && object.endpoint().is_none());
    let finalizers = object.meta.finalizers_with(None, &[]);
    store(subject, &balancer.placement, &finalizers, address.map(|address| address.endpoint))
        .filter(|_| is_held)
}

/// Removes the finalizer and the placement, after an unused Service was deleted.
pub fn clear_placement(subject: Subject) -> Value {
    let finalizers = subject.object.meta.finalizers_with(None, &[FINALIZER]);
    json!({"metadata": {"finalizers": finalizers, "annotations": {PLACEMENT: null}}})
}

/// Sets `status.ready` without waiting for the conditions.
pub fn ready(Subject { adapter, object }: Subject) -> Option<Value> {
    let mut patch = json!({"status": {"ready": true}});
    if adapter.has_conditions {
        patch["status"]["initialization"] = json!({"provisioned": true});
    }
    (!object.status.ready).then_some(patch)
}

/// Lets a deletion finish.
pub fn release(Subject { adapter, object }: Subject) -> Value {
    // With `managed-by` set, upstream would never remove its own.
    let done: &[&str] =
        if object.is_managed() { &[FINALIZER, adapter.upstream_finalizer] } else { &[FINALIZER] };
    json!({"metadata": {"finalizers": object.meta.finalizers_with(None, done)}})
}

/// Removes the conditions that upstream would not update.
pub fn drop_conditions(subject: Subject) -> Option<Value> {
    let conditions = &subject.object.status.conditions;
    let others: Vec<_> = conditions
        .iter()
        .filter(|condition| ![SERVING, PAUSED].contains(&condition.kind.as_str()))
        .collect();
    (others.len() < conditions.len()).then(|| json!({"status": {"conditions": others}}))
}

/// One write, so that upstream never sees the object without its finalizer.
pub fn hand_back(Subject { adapter, object }: Subject) -> Value {
    // Under another manager, upstream would never remove that finalizer.
    let is_upstreams = object.is_managed() || object.meta.annotation(MANAGED_BY).is_none();
    let finalizers = object
        .meta
        .finalizers_with(is_upstreams.then_some(adapter.upstream_finalizer), &[FINALIZER]);
    // The tenant controller removes the option once it has handed back its part.
    let hand_back = tenants::are_leaving(&object.meta).then_some("true");
    let mut patch = json!({"metadata": {"finalizers": finalizers, "annotations": {PLACEMENT: null, HAND_BACK: hand_back}}});
    if object.is_managed() {
        patch["metadata"]["annotations"][MANAGED_BY] = json!(null);
    }
    patch
}
