//! The annotations by which load balancer implementations choose an address.

use crate::{
    infra::objects::service::Service,
    model::annotations::{KUBE_VIP_ADDRESSES, is_default},
};

/// Conditions that are false while an implementation refuses.
pub const CONDITIONS: &[&str] =
    &["cilium.io/IPAMRequestSatisfied", "io.cilium/lb-ipam-request-satisfied"];

/// What an annotation chooses, and so which change makes a Service give its address up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Selects {
    /// A pool. Naming another releases the address; removing the annotation does not.
    Pool,
    /// A list of IPs. Naming others releases the address; removing the annotation does not.
    Addresses,
    /// Like `Addresses`, but removing the annotation also releases the address.
    AddressesWhileSet,
    /// A key under which Services share an address. Changing or removing it releases the address.
    Sharing,
    /// Which Services may share the address. The effect of a change depends on which ones share it now.
    SharingRules,
    /// The load balancer itself: any change replaces it.
    LoadBalancer,
}

pub struct Selector {
    /// Alternative annotation keys. The first that is set takes precedence.
    pub keys: &'static [&'static str],
    pub selects: Selects,
}

const fn row(selects: Selects, keys: &'static [&'static str]) -> Selector {
    Selector { keys, selects }
}

const METALLB_ADDRESSES: &[&str] =
    &["metallb.io/loadBalancerIPs", "metallb.universe.tf/loadBalancerIPs"];
const METALLB_ALLOCATED: &[&str] =
    &["metallb.io/ip-allocated-from-pool", "metallb.universe.tf/ip-allocated-from-pool"];
const CILIUM_ADDRESSES: &[&str] = &["lbipam.cilium.io/ips", "io.cilium/lb-ipam-ips"];
pub const METALLB_SHARING: &[&str] =
    &["metallb.io/allow-shared-ip", "metallb.universe.tf/allow-shared-ip"];
pub const CILIUM_SHARING: &[&str] =
    &["lbipam.cilium.io/sharing-key", "io.cilium/lb-ipam-sharing-key"];
pub const CILIUM_NAMESPACES: &[&str] =
    &["lbipam.cilium.io/sharing-cross-namespace", "io.cilium/lb-ipam-sharing-cross-namespace"];
pub const CILIUM_DIFFERENT_PODS: &[&str] = &[
    "lbipam.cilium.io/sharing-permit-different-pods",
    "io.cilium/lb-ipam-sharing-permit-different-pods",
];

#[rustfmt::skip]
pub const SELECTORS: &[Selector] = {
    use Selects::*;
    &[
        // MetalLB
        row(Pool, &["metallb.io/address-pool", "metallb.universe.tf/address-pool"]),
        row(Addresses, METALLB_ADDRESSES),
        row(Sharing, METALLB_SHARING),
        // Cilium
        row(Addresses, CILIUM_ADDRESSES),
        row(Sharing, CILIUM_SHARING),
        row(SharingRules, CILIUM_NAMESPACES),
        row(SharingRules, CILIUM_DIFFERENT_PODS),
        // kube-vip
        row(AddressesWhileSet, &[KUBE_VIP_ADDRESSES]),
        // AWS
        row(LoadBalancer, &["service.beta.kubernetes.io/aws-load-balancer-type"]),
        row(LoadBalancer, &["service.beta.kubernetes.io/aws-load-balancer-scheme"]),
        row(LoadBalancer, &["service.beta.kubernetes.io/aws-load-balancer-internal"]),
        row(LoadBalancer, &["service.beta.kubernetes.io/aws-load-balancer-eip-allocations"]),
        row(LoadBalancer, &["service.beta.kubernetes.io/aws-load-balancer-nlb-target-type"]),
        // Azure
        row(AddressesWhileSet, &["service.beta.kubernetes.io/azure-load-balancer-ipv4"]),
        row(AddressesWhileSet, &["service.beta.kubernetes.io/azure-load-balancer-ipv6"]),
        row(LoadBalancer, &["service.beta.kubernetes.io/azure-load-balancer-internal"]),
        row(LoadBalancer, &["service.beta.kubernetes.io/azure-pip-name"]),
        row(LoadBalancer, &["service.beta.kubernetes.io/azure-pip-prefix-id"]),
        // Google Cloud
        row(LoadBalancer, &["networking.gke.io/load-balancer-ip-addresses"]),
        row(LoadBalancer, &["networking.gke.io/load-balancer-type", "cloud.google.com/load-balancer-type"]),
        row(LoadBalancer, &["cloud.google.com/network-tier"]),
        // Hetzner
        row(LoadBalancer, &["load-balancer.hetzner.cloud/disable-public-network"]),
        row(LoadBalancer, &["load-balancer.hetzner.cloud/hostname"]),
        row(LoadBalancer, &["load-balancer.hetzner.cloud/private-ipv4"]),
        // OpenStack, CloudStack and Scaleway
        row(LoadBalancer, &["service.beta.kubernetes.io/openstack-internal-load-balancer"]),
        row(LoadBalancer, &["loadbalancer.openstack.org/hostname"]),
        row(LoadBalancer, &["service.beta.kubernetes.io/cloudstack-load-balancer-hostname"]),
        row(LoadBalancer, &["service.beta.kubernetes.io/scw-loadbalancer-private"]),
        row(LoadBalancer, &["service.beta.kubernetes.io/scw-loadbalancer-ip-ids"]),
    ]
};

impl Selector {
    /// The key in effect on `service`, with its value.
    pub fn on<'a>(&self, service: &'a Service) -> Option<(&'static str, &'a str)> {
        first_set(self.keys, service)
    }

    pub fn names_addresses(&self) -> bool {
        matches!(self.selects, Selects::Addresses | Selects::AddressesWhileSet)
    }
}

pub fn first_set<'a>(
    keys: &[&'static str],
    service: &'a Service,
) -> Option<(&'static str, &'a str)> {
    let found = keys.iter().find_map(|&key| Some((key, service.meta.annotation(key)?.trim())));
    found.filter(|(key, value)| !value.is_empty() && !is_default(key, value))
}

/// The annotation that asks for particular IPs, with its value.
pub fn address_request(service: &Service) -> Option<(&'static str, &str)> {
    SELECTORS.iter().filter(|row| row.names_addresses()).find_map(|row| row.on(service))
}

/// The annotation that asks for a pool, with its value.
pub fn pool_request(service: &Service) -> Option<(&'static str, &str)> {
    SELECTORS.iter().filter(|row| row.selects == Selects::Pool).find_map(|row| row.on(service))
}

/// Whether the annotation `key` says where an address comes from.
pub fn locates_address(key: &str) -> bool {
    let mut rows =
        SELECTORS.iter().filter(|row| row.names_addresses() || row.selects == Selects::Pool);
    rows.any(|row| row.keys.contains(&key))
}

/// Whether `key` is the annotation in which MetalLB notes an address's pool.
pub fn notes_pool(key: &str) -> bool {
    METALLB_ALLOCATED.contains(&key)
}

/// The MetalLB pool that the Service's address is from.
pub fn allocated_pool(service: &Service) -> Option<&str> {
    first_set(METALLB_ALLOCATED, service).map(|(_, pool)| pool)
}

/// MetalLB stops serving a Service that asks for addresses in both ways.
pub fn asks_twice(service: &Service) -> bool {
    service.spec.load_balancer_ip.is_some() && first_set(METALLB_ADDRESSES, service).is_some()
}

/// An implementation that hands out addresses from pools, which can select Services by label.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocator {
    MetalLb,
    Cilium,
}

impl Allocator {
    /// Detects the allocator from the annotation or condition that it sets on a Service.
    pub fn of(service: &Service) -> Option<Self> {
        if allocated_pool(service).is_some() {
            return Some(Self::MetalLb);
        }
        let mut conditions = service.conditions.iter();
        conditions
            .any(|condition| CONDITIONS.contains(&condition.kind.as_str()))
            .then_some(Self::Cilium)
    }

    /// The annotation that can ask for an address of each family.
    pub fn addresses_key(self) -> &'static str {
        match self {
            Self::MetalLb => METALLB_ADDRESSES[0],
            Self::Cilium => CILIUM_ADDRESSES[0],
        }
    }
}
