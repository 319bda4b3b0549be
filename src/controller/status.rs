//! What to write on an object: reply → patches.

use serde_json::{Value, json};

use super::{
    adapter::Adapter,
    object::{AVAILABLE, FINALIZER, InfraCluster, MANAGED_BY},
    options::HAND_BACK,
    placement::{PLACEMENT, Placement},
};
use crate::reconcile::{Cause, Status};

/// Records `placement`, and publishes its address where the object has no endpoint.
/// `taken_over` says that upstream's finalizer no longer guards anything.
pub fn place(
    adapter: &Adapter,
    object: &InfraCluster,
    placement: &Placement,
    taken_over: bool,
) -> Option<Value> {
    let upstream = [adapter.upstream_finalizer];
    let finalizers = if placement.existing {
        object.meta.finalizers_with(None, &[FINALIZER])
    } else {
        object.meta.finalizers_with(Some(FINALIZER), if taken_over { &upstream } else { &[] })
    };
    let endpoint = placement.published.as_ref().filter(|_| object.endpoint().is_none());
    let recorded =
        Placement::of(&object.meta).is_ok_and(|recorded| recorded.as_ref() == Some(placement));
    if recorded && finalizers == object.meta.finalizers && endpoint.is_none() {
        return None;
    }
    let mut patch = json!({"metadata": {"finalizers": finalizers, "annotations": {PLACEMENT: placement.stored()}}});
    if let Some(address) = endpoint {
        patch["spec"] = json!({"controlPlaneEndpoint": address.endpoint});
    }
    Some(patch)
}

/// One write, so upstream never sees the object without its finalizer.
pub fn hand_back(adapter: &Adapter, object: &InfraCluster) -> Value {
    json!({"metadata": {
        "finalizers": object.meta.finalizers_with(Some(adapter.upstream_finalizer), &[FINALIZER]),
        "annotations": {PLACEMENT: null, HAND_BACK: null, MANAGED_BY: null},
    }})
}

pub fn is_shown(adapter: &Adapter, object: &InfraCluster, cause: &Cause) -> bool {
    if adapter.has_conditions {
        object
            .status
            .conditions
            .iter()
            .any(|condition| condition.kind == AVAILABLE && cause.is_shown_by(condition))
    } else {
        object.status.ready && cause.status == Status::True
    }
}

/// `None` when the status already says it. Fields that some CRD releases prune are not compared.
pub fn status(
    adapter: &Adapter,
    object: &InfraCluster,
    cause: &Cause,
    ready: bool,
) -> Option<Value> {
    let becomes_ready = ready && !object.status.ready;
    if !adapter.has_conditions {
        return becomes_ready.then(|| json!({"status": {"ready": true}}));
    }
    let readiness = if ready {
        Cause::available("The control plane has its endpoint.")
    } else {
        Cause { status: Status::False, ..cause.clone() }
    };
    let (mut conditions, generation) = (object.status.conditions.to_vec(), object.meta.generation);
    let changed = readiness.set(&mut conditions, "Ready", generation)
        | cause.set(&mut conditions, AVAILABLE, generation);
    (changed || becomes_ready).then(|| json!({"status": {"ready": ready, "initialization": {"provisioned": ready}, "conditions": conditions}}))
}
