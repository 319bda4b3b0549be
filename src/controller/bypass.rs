//! Objects that Kubernetes deleted in spite of the finalizer, which it does when a deletion races
//! with the write that adds the first one (kubernetes/kubernetes#77988).

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::{
    adapter::Adapter,
    intent::target,
    object::{FINALIZER, InfraCluster},
    options::{DELETE_NAMESPACE, switch},
    placement::Placement,
};
use crate::api::v1;

/// Longer than a deletion can be under way, and shorter than a cluster takes to become movable.
const NEW: SignedDuration = SignedDuration::from_mins(1);

/// The Delete that is owed for `old`, if the race took it. A `clusterctl move` during a break in
/// the watch looks the same, so a cluster that may be in service is left alone.
pub fn owed(
    adapter: &Adapter,
    old: &InfraCluster,
    new: Option<&InfraCluster>,
    now: Timestamp,
) -> Option<v1::DeleteLoadBalancerRequest> {
    let meta = &old.meta;
    let gone = new.is_none_or(|new| new.meta.uid != meta.uid);
    if !gone || meta.is_deleting() || !meta.has_finalizer(FINALIZER) {
        return None;
    }
    let placement = Placement::of(meta).ok()??;
    let is_new = meta.creation_timestamp.is_some_and(|created| now.duration_since(created) < NEW);
    (is_new || placement.published.is_none()).then(|| v1::DeleteLoadBalancerRequest {
        r#ref: Some(target(adapter, old, &placement)),
        delete_empty_namespace: switch(meta, DELETE_NAMESPACE) == Ok(true),
        ..Default::default()
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::controller::{KUBEVIRT, placement::PLACEMENT};

    #[test]
    fn a_cluster_that_may_have_moved_keeps_its_service() {
        let created = Timestamp::UNIX_EPOCH;
        let is_owed = |finalizers: &[&str], published: bool, age: i64| {
            let address =
                published.then(|| json!({"kind": "Ingress", "host": "192.0.2.1", "port": 6443}));
            let placement =
                json!({"name": "a", "service": "a", "namespace": "a", "published": address});
            let metadata = json!({"creationTimestamp": created, "finalizers": finalizers, "annotations": {PLACEMENT: placement.to_string()}});
            let old = serde_json::from_value(json!({"metadata": metadata})).unwrap();
            owed(&KUBEVIRT, &old, None, created + SignedDuration::from_secs(age)).is_some()
        };
        assert!(is_owed(&[FINALIZER], true, 1) && is_owed(&[FINALIZER], false, 600));
        assert!(!is_owed(&[FINALIZER], true, 600) && !is_owed(&[], false, 1));
    }
}
