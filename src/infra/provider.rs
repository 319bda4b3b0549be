//! What load balancer implementations report, and what it means: observations → findings.
//!
//! Supporting another implementation is a matter of rows in the tables here and in
//! [`selection`].

pub mod selection;

use std::sync::Arc;

use super::{observed::Event, service::Service};
use crate::model::{
    Finding,
    FindingReason::{self, AddressPoolExhausted, NoNodes, ProviderError},
    text,
};

/// A failure that is known, by the reason of its Event or condition and words in its message.
struct Known {
    /// Empty matches any.
    reason: &'static str,
    /// In lower case. Any one matches; none matches all.
    words: &'static [&'static str],
    cause: FindingReason,
    remedy: &'static str,
}

const fn row(
    reason: &'static str,
    words: &'static [&'static str],
    cause: FindingReason,
    remedy: &'static str,
) -> Known {
    Known { reason, words, cause, remedy }
}

/// The first row that matches wins.
#[rustfmt::skip]
const FAILURES: &[Known] = &[
    // MetalLB
    row("AllocationFailed", &["no available ips"], AddressPoolExhausted,
        "Add addresses to a MetalLB IPAddressPool, or delete a LoadBalancer Service that is no longer needed."),
    row("AllocationFailed", &["unknown pool"], ProviderError,
        "Set the annotation metallb.io/address-pool to a pool that `kubectl get ipaddresspools -A` lists, or remove it."),
    row("AllocationFailed", &["sharing key", "already in use", "also in use"], ProviderError,
        "Another Service holds the requested address. Ask for a free one, or give both the same metallb.io/allow-shared-ip and different ports."),
    row("AllocationFailed", &[], ProviderError,
        "Check that the requested address, pool and families fit a MetalLB IPAddressPool."),
    // Cilium
    row("out_of_ips", &[], AddressPoolExhausted,
        "Add a block to a CiliumLoadBalancerIPPool, or delete a LoadBalancer Service that is no longer needed."),
    row("no_pool", &[], ProviderError,
        "Create a CiliumLoadBalancerIPPool that selects this Service and holds any address that it asks for."),
    row("pool_selector_mismatch", &[], ProviderError,
        "Give the Service the labels in the pool's serviceSelector, or ask for an address from another CiliumLoadBalancerIPPool."),
    row("already_allocated", &[], ProviderError,
        "Another Service holds the requested address. Ask for a free one, or delete that Service."),
    // AWS
    row("", &["loadbalancerip cannot be specified"], ProviderError,
        "AWS cannot take a requested address. Remove load-balancer-ip from the load balancer."),
    row("", &["unable to resolve at least one subnet", "unable to discover at least one subnet", "could not find any suitable subnets"], ProviderError,
        "Tag the subnets with kubernetes.io/role/elb, or add the annotation service.beta.kubernetes.io/aws-load-balancer-subnets."),
    row("FailedBuildModel", &[], ProviderError,
        "Correct the service.beta.kubernetes.io/aws-load-balancer-* annotation or the field that the message names."),
    row("FailedDeployModel", &[], ProviderError,
        "Check the IAM permissions of the AWS Load Balancer Controller, and the account's load balancer quota."),
    // Hetzner
    row("", &["load-balancer.hetzner.cloud/location"], ProviderError,
        "Add the annotation load-balancer.hetzner.cloud/location, such as nbg1, to the Service's template."),
    // CloudStack
    row("", &["could not find network", "error retrieving network"], ProviderError,
        "Check that the infra nodes are in one CloudStack network, and that the cloud controller's account and project can see it."),
    row("", &["insufficient address capacity", "maximum number of public ip"], AddressPoolExhausted,
        "Release a public IP address in CloudStack, or raise the account's limit."),
    // kube-vip
    row("", &["no addresses available"], AddressPoolExhausted,
        "Widen the range or CIDR in the kubevip ConfigMap, or delete a LoadBalancer Service that is no longer needed."),
    row("", &["no address pools could be found"], ProviderError,
        "Add cidr-global or range-global to the kubevip ConfigMap."),
    // Any cloud controller
    row("UnAvailableLoadBalancer", &[], NoNodes,
        "Make a node of the infra cluster Ready, without the label node.kubernetes.io/exclude-from-external-load-balancers."),
    row("DeleteLoadBalancerFailed", &[], ProviderError,
        "Remove what keeps the cloud from deleting the load balancer; its controller then tries again."),
    // The API server's own check of cluster IPs and node ports
    row("", &["please recreate service"], ProviderError,
        "Delete the Service on the infra cluster. The next Ensure, which the controllers send at once, makes it again."),
];

/// Warnings of what Kubernetes mends by itself, by reason and words. No success follows them.
const MENDED: &[(&str, &str)] = &[
    ("ClusterIPNotAllocated", "repairing"),
    ("PortNotAllocated", "repairing"),
    ("FailedToUpdateEndpointSlices", "the object has been modified"),
];

const UNKNOWN: Known = row(
    "",
    &[],
    ProviderError,
    "Correct what the message names, or read the log of the infra cluster's load balancer implementation.",
);

/// Events after which every earlier warning has passed.
const SUCCESSES: &[&str] = &[
    "EnsuredLoadBalancer",
    "UpdatedLoadBalancer",
    "IPAllocated",
    "nodeAssigned",
    "SuccessfullyReconciled",
];
/// Events that precede every attempt, and so clear nothing.
const STARTS: &[&str] = &["EnsuringLoadBalancer"];
/// Conditions that are false while an implementation refuses.
const CONDITIONS: &[&str] =
    &["cilium.io/IPAMRequestSatisfied", "io.cilium/lb-ipam-request-satisfied"];
const MAX_WARNINGS: usize = 4;

fn classify(reason: &str, message: &str) -> &'static Known {
    let message = message.to_ascii_lowercase();
    let fits = |row: &&Known| {
        (row.reason.is_empty() || row.reason == reason)
            && (row.words.is_empty() || row.words.iter().any(|words| message.contains(words)))
    };
    FAILURES.iter().find(fits).unwrap_or(&UNKNOWN)
}

fn failure(service: &Service, source: &str, reason: &str, message: &str) -> Finding {
    let known = classify(reason, message);
    known.cause.finding(
        format!(
            "{}: {}",
            service.place(),
            text::relay(&format!("{source} says {reason}: {message}"))
        ),
        known.remedy,
    )
}

/// The failures that stand, the likeliest cause first.
pub fn failures(service: &Service, events: &[Arc<Event>]) -> Vec<Finding> {
    let own = || events.iter().filter(|event| event.involved_object.uid == service.meta.uid);
    let last_success = own()
        .filter(|event| SUCCESSES.contains(&event.reason.as_str()))
        .map(|event| event.order())
        .max();
    // An address ends every warning from before it, whether or not an Event says so.
    let addressed = (!service.ingress.is_empty())
        .then(|| service.status_written.map_or(i64::MAX, k8s_openapi::jiff::Timestamp::as_second));
    let stands = |event: &Event| {
        let deletion = service.meta.is_deleting() && event.reason == "DeleteLoadBalancerFailed";
        Some(event.order()) > last_success && (deletion || Some(event.order().0) > addressed)
    };
    let mended = |event: &Event| {
        MENDED
            .iter()
            .any(|(reason, words)| event.reason == *reason && event.message.contains(words))
    };
    let mut warnings: Vec<_> =
        own().filter(|event| event.kind == "Warning" && stands(event) && !mended(event)).collect();
    // By reason rather than by time, so that two warnings that repeat in turn do not swap places.
    warnings.sort_by_key(|event| (&event.reason, std::cmp::Reverse(event.order())));
    warnings.dedup_by_key(|event| &event.reason);
    warnings.sort_by_key(|event| classify(&event.reason, &event.message).remedy == UNKNOWN.remedy);

    let refusals = service.conditions.iter().filter(|condition| {
        condition.status == "False" && CONDITIONS.contains(&condition.kind.as_str())
    });
    let refusals = refusals.map(|condition| {
        failure(
            service,
            &format!("the condition {}", condition.kind),
            &condition.reason,
            condition.message.as_deref().unwrap_or_default(),
        )
    });
    let warnings = warnings.into_iter().take(MAX_WARNINGS);
    refusals
        .chain(warnings.map(|event| {
            failure(service, event.reporter().unwrap_or("an Event"), &event.reason, &event.message)
        }))
        .collect()
}

/// Why a Service has no ingress when nothing has failed.
pub fn silence(service: &Service, events: &[Arc<Event>]) -> Finding {
    let place = service.place();
    let signs = events.iter().filter(|event| event.involved_object.uid == service.meta.uid);
    let sign = signs
        .map(|event| event.reason.as_str())
        .filter(|reason| STARTS.contains(reason) || SUCCESSES.contains(reason))
        .min();
    if let Some(reason) = sign {
        return FindingReason::ProviderWorking.finding(
            format!("{place} has no address yet. A load balancer implementation has started ({reason}) and has reported no failure."),
            "Wait: a cloud's load balancer can take some minutes. After that, read the implementation's log.",
        );
    }
    let message =
        format!("{place} has no address, and no load balancer implementation has reacted to it.");
    match &service.spec.load_balancer_class {
        Some(class) => FindingReason::NoProviderResponse.finding(
            message,
            format!("Check that an implementation on the infra cluster serves the class {} and has an address pool.", text::quote(class)),
        ),
        None => FindingReason::NoProviderResponse.finding(
            message,
            "Install one on the infra cluster (MetalLB, Cilium, kube-vip or the cloud's controller) and give it an address pool, or use type NodePort.",
        ),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn service(ingress: &serde_json::Value) -> Service {
        let written = json!([{"subresource": "status", "time": "2026-01-01T00:00:20Z"}]);
        let metadata =
            json!({"name": "lb", "namespace": "vms", "uid": "1", "managedFields": written});
        serde_json::from_value(json!({"metadata": metadata, "spec": {}, "status": {"loadBalancer": {"ingress": ingress}}})).unwrap()
    }

    fn event(second: u8, kind: &str, reason: &str, message: &str) -> Arc<Event> {
        let time = format!("2026-01-01T00:00:{second:02}Z");
        serde_json::from_value(json!({"involvedObject": {"uid": "1"}, "type": kind, "reason": reason, "message": message, "lastTimestamp": time})).unwrap()
    }

    #[test]
    fn no_row_is_hidden_by_an_earlier_one() {
        for known in FAILURES {
            for words in known.words.iter().chain(known.words.is_empty().then_some(&"")) {
                assert_eq!(classify(known.reason, &words.to_uppercase()).remedy, known.remedy);
            }
        }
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
        events.push(event(4, "Normal", "EnsuredLoadBalancer", ""));
        assert_eq!(failures(&service(&json!([])), &events), []);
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
}
