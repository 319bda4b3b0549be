//! The failures that load balancer implementations report, each with its remedy.

use crate::model::FindingReason::{self, AddressPoolExhausted, NoNodes, ProviderError};

/// A failure, recognised by the reason of its Event or condition and by words in its message.
pub struct Cause {
    /// Empty matches any.
    reason: &'static str,
    /// Lower-case substrings, of which any one must match. An empty list matches every message.
    words: &'static [&'static str],
    pub finding: FindingReason,
    pub remedy: &'static str,
}

const fn row(
    reason: &'static str,
    words: &'static [&'static str],
    finding: FindingReason,
    remedy: &'static str,
) -> Cause {
    Cause { reason, words, finding, remedy }
}

const FAILED_DELETION: &str =
    "Remove what keeps the cloud from deleting the load balancer; its controller then tries again.";

/// The first row that matches wins.
#[rustfmt::skip]
const CAUSES: &[Cause] = &[
    // Any cloud controller. While its finalizer holds the Service, the reason is SyncLoadBalancerFailed.
    row("", &["failed to delete load balancer", "exists before cleanup"], ProviderError, FAILED_DELETION),
    row("DeleteLoadBalancerFailed", &[], ProviderError, FAILED_DELETION),
    row("UnAvailableLoadBalancer", &[], NoNodes,
        "Give the infra cluster a node without the label node.kubernetes.io/exclude-from-external-load-balancers, which kubeadm puts on control plane nodes, and which the autoscaler is not removing."),
    // MetalLB. It says "no available IPs" whenever no pool fits, and "in pool" if one was named.
    row("AllocationFailed", &["no available ips in pool"], AddressPoolExhausted,
        "Give that MetalLB IPAddressPool a free address of each of the Service's families, or delete a LoadBalancer Service that is no longer needed."),
    row("AllocationFailed", &["no available ips"], AddressPoolExhausted,
        "Add addresses to a MetalLB IPAddressPool, or delete a LoadBalancer Service that is no longer needed. If a pool has free addresses, check that they are of the Service's family, that its autoAssign is not false, and that its serviceAllocation admits the Service."),
    row("AllocationFailed", &["unknown pool"], ProviderError,
        "Set the annotation metallb.io/address-pool to a pool that `kubectl get ipaddresspools -A` lists, or remove it."),
    row("AllocationFailed", &["sharing key", "already in use", "also in use"], ProviderError,
        "Another Service holds the requested address. Ask for a free one, or give both the same metallb.io/allow-shared-ip and different ports."),
    row("AllocationFailed", &[], ProviderError,
        "Check that the requested address, pool and families fit a MetalLB IPAddressPool."),
    row("announceFailed", &[], ProviderError,
        "List an interface that this node has in the MetalLB L2Advertisement, or leave the node out with its nodeSelectors."),
    // Cilium
    row("out_of_ips", &[], AddressPoolExhausted,
        "Add a block to a CiliumLoadBalancerIPPool, or delete a LoadBalancer Service that is no longer needed."),
    row("no_pool", &[], ProviderError,
        "Create a CiliumLoadBalancerIPPool that selects this Service and holds any address that it asks for."),
    row("pool_selector_mismatch", &[], ProviderError,
        "Give the Service the labels in the pool's serviceSelector, or ask for an address from another CiliumLoadBalancerIPPool."),
    row("already_allocated", &[], ProviderError,
        "Another Service holds the requested address. Ask for a free one, or delete that Service."),
    row("already_allocated_incompatible_service", &[], ProviderError,
        "Another Service holds the requested address, and cannot share it. Ask for a free one, or give both the same lbipam.cilium.io/sharing-key and different ports; across namespaces both also need lbipam.cilium.io/sharing-cross-namespace."),
    // AWS
    row("", &["loadbalancerip cannot be specified"], ProviderError,
        "AWS cannot take a requested address. Remove load-balancer-ip from the load balancer."),
    row("", &["unable to resolve at least one subnet", "unable to discover at least one subnet", "could not find any suitable subnets"], ProviderError,
        "Tag the subnets with kubernetes.io/role/internal-elb, since the AWS Load Balancer Controller's default scheme is internal, or with kubernetes.io/role/elb for an internet-facing load balancer. Or add the annotation service.beta.kubernetes.io/aws-load-balancer-subnets."),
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
    // The API server's own check of cluster IPs and node ports
    row("", &["please recreate service"], ProviderError,
        "Delete the Service on the infra cluster. The next Ensure, which the controllers send at once, makes it again."),
];

const UNKNOWN: Cause = row(
    "",
    &[],
    ProviderError,
    "Correct what the message names, or read the log of the infra cluster's load balancer implementation.",
);

/// Warnings to ignore, by reason and substring. They block nothing, and no success Event would clear them.
const HARMLESS: &[(&str, &str)] = &[
    ("ClusterIPNotAllocated", "repairing"),
    ("PortNotAllocated", "repairing"),
    ("FailedToUpdateEndpointSlices", "the object has been modified"),
    ("FailedToUpdateEndpoint", "the object has been modified"),
    ("TopologyAwareHintsDisabled", ""),
    // MetalLB
    ("deprecatedAnnotation", ""),
    // Kyverno's audits
    ("PolicyViolation", ""),
    ("PolicyError", ""),
];

impl Cause {
    pub fn of(reason: &str, message: &str) -> &'static Self {
        let message = message.to_ascii_lowercase();
        let fits = |row: &&Self| {
            (row.reason.is_empty() || row.reason == reason)
                && (row.words.is_empty() || row.words.iter().any(|words| message.contains(words)))
        };
        CAUSES.iter().find(fits).unwrap_or(&UNKNOWN)
    }

    pub fn is_unknown(&self) -> bool {
        self.remedy == UNKNOWN.remedy
    }

    pub fn is_failed_deletion(&self) -> bool {
        self.remedy == FAILED_DELETION
    }
}

pub fn is_harmless(reason: &str, message: &str) -> bool {
    HARMLESS.iter().any(|(harmless, words)| reason == *harmless && message.contains(words))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_row_is_hidden_by_an_earlier_one() {
        for cause in CAUSES {
            for words in cause.words.iter().chain(cause.words.is_empty().then_some(&"")) {
                assert_eq!(Cause::of(cause.reason, &words.to_uppercase()).remedy, cause.remedy);
            }
        }
    }
}
