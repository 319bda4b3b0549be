use serde_json::{Value, json};

use super::*;

const START: &str = "2026-01-01T00:00:00Z";

fn at(second: i64) -> Timestamp {
    START.parse::<Timestamp>().unwrap() + SignedDuration::from_secs(second)
}

/// Its status was written at second 20.
fn service(ingress: &Value) -> Service {
    let written = json!([{"subresource": "status", "time": at(20)}]);
    let metadata = json!({"name": "lb", "namespace": "vms", "uid": "1", "creationTimestamp": START, "managedFields": written});
    let status = json!({"loadBalancer": {"ingress": ingress}});
    let spec = json!({"type": "LoadBalancer"});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
}

fn event(second: i64, kind: &str, reason: &str, message: &str) -> Arc<Event> {
    serde_json::from_value(json!({"involvedObject": {"uid": "1"}, "type": kind, "reason": reason, "message": message, "lastTimestamp": at(second)})).unwrap()
}

#[test]
fn a_retry_clears_nothing_and_a_success_clears_what_came_before() {
    let mut events = vec![
        event(1, "Warning", "SyncLoadBalancerFailed", "first"),
        event(2, "Warning", "SyncLoadBalancerFailed", "second"),
        event(3, "Normal", "EnsuringLoadBalancer", ""),
    ];
    let found = failures(&service(&json!([])), &events);
    assert!(found.len() == 1 && found[0].message.ends_with("second"), "{found:?}");
    for success in ["EnsuredLoadBalancer", "SyncLoadBalancerSuccessful"] {
        events.push(event(4, "Normal", success, ""));
        assert_eq!(failures(&service(&json!([])), &events), [], "{success}");
        events.pop();
    }
}

#[test]
fn what_kubernetes_mends_is_no_failure_but_what_it_cannot_is() {
    let events = [
        ("ClusterIPNotAllocated", "Cluster IP [IPv4]: 10.96.0.9 is not allocated; repairing"),
        ("PortNotAllocated", "Port 31919 is not allocated; repairing"),
        ("FailedToUpdateEndpointSlices", "exceeded quota"),
        ("FailedToUpdateEndpointSlices", "the object has been modified"),
        ("PortAlreadyAllocated", "Port 31919 has two users; please recreate service"),
    ]
    .map(|(reason, message)| event(30, "Warning", reason, message));
    let found = failures(&service(&json!([{"ip": "192.0.2.1"}])), &events);
    assert_eq!(found.len(), 2, "{found:?}");
    assert!(found[0].remedy.starts_with("Delete") && found[1].message.ends_with("quota"));
}

#[test]
fn an_address_clears_earlier_warnings_but_not_later_ones() {
    let events = [
        event(20, "Warning", "AllocationFailed", "earlier"),
        event(21, "Warning", "UpdateLoadBalancerFailed", "later"),
    ];
    let found = failures(&service(&json!([{"ip": "192.0.2.1"}])), &events);
    assert!(found.len() == 1 && found[0].message.ends_with("later"), "{found:?}");
}

#[test]
fn a_warning_outlasts_the_success_of_its_own_attempt_but_not_that_of_the_next() {
    let no_nodes = ("UnAvailableLoadBalancer", "");
    let unannounced = ("announceFailed", "");
    let ensuring = ("EnsuringLoadBalancer", "");
    let ensured = ("EnsuredLoadBalancer", "");
    let layer2 = ("nodeAssigned", "with protocol \"layer2\"");
    let bgp = ("nodeAssigned", "with protocol \"bgp\"");
    for ((second, (reason, _)), later, stands) in [
        ((10, no_nodes), vec![(9, ensuring), (19, ensured)], true),
        ((10, no_nodes), vec![(19, ensured), (30, ensuring)], true),
        ((10, no_nodes), vec![(30, ensuring), (31, ensured)], false),
        ((10, no_nodes), vec![(19, ensured), (30, ("UpdatedLoadBalancer", ""))], false),
        ((30, no_nodes), vec![(19, ensured)], true),
        ((20, unannounced), vec![(21, layer2)], true),
        ((20, unannounced), vec![(50, bgp)], true),
        ((20, unannounced), vec![(50, layer2)], false),
    ] {
        let mut events = vec![event(second, "Warning", reason, "")];
        for (second, (reason, message)) in &later {
            events.push(event(*second, "Normal", reason, message));
        }
        let found = failures(&service(&json!([{"ip": "192.0.2.1"}])), &events);
        assert_eq!(found.len(), usize::from(stands), "{reason}, then {later:?}");
    }
}

#[test]
fn a_refusal_is_stored_once_and_ends_like_its_event() {
    let refused = |second, message| [event(second, "Warning", "AllocationFailed", message)];
    let mut pending = service(&json!([]));
    let first = refused(1, "unknown pool gold, token=HUSH");
    let live = failures(&pending, &first);
    let stored = refusal_to_store(&pending, &first, at(2));
    pending.store(REFUSAL, stored.as_ref());
    assert!(!pending.meta.annotation(REFUSAL).unwrap().contains("HUSH"));
    assert_eq!(failures(&pending, &[]), live);

    let is_kept =
        |events: &[Arc<Event>], now| refusal_to_store(&pending, events, at(now)) == stored;
    assert!(is_kept(&[], 9_000));
    assert!(is_kept(&refused(8_000, "unknown pool gold, token=HUSH"), 9_000));
    assert!(is_kept(&refused(5, "unknown pool silver"), 6));
    assert!(!is_kept(&refused(5, "unknown pool silver"), 400));
    assert!(!is_kept(&refused(5, "no available IPs"), 6));

    let success = [event(5, "Normal", "IPAllocated", "")];
    assert_eq!(refusal_to_store(&pending, &success, at(6)), None);
    let ready = Service { meta: pending.meta.clone(), ..service(&json!([{"ip": "192.0.2.1"}])) };
    assert_eq!((failures(&ready, &[]), refusal_to_store(&ready, &[], at(30))), (vec![], None));
}

#[test]
fn silence_proves_nothing_once_events_may_have_expired() {
    let pending = service(&json!([]));
    assert!(silence(&pending, &[], at(60)).remedy.starts_with("Install"));
    let late = silence(&pending, &[], at(3_600));
    assert!(late.message.contains("expired") && !late.remedy.starts_with("Install"), "{late:?}");
}
