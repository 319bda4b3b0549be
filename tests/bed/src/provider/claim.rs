//! What a Service asks for, and what it has.

use std::{collections::BTreeMap, net::IpAddr};

use k8s_openapi::api::core::v1::Service;

use super::pool::Family;

pub const ALLOCATED_FROM: &str = "metallb.io/ip-allocated-from-pool";

#[derive(Clone, Debug)]
pub struct Claim {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub version: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub is_load_balancer: bool,
    pub has_class: bool,
    /// The primary one first.
    pub families: Vec<Family>,
    /// Whether one of two families will do.
    pub prefers_dual_stack: bool,
    load_balancer_ip: String,
    /// Each with its protocol.
    ports: Vec<(i32, Option<String>)>,
    /// The selector, under the external traffic policy Local.
    backends: BTreeMap<String, String>,
    /// Those in its status.
    pub addresses: Vec<IpAddr>,
}

impl Claim {
    pub fn new(service: Service) -> Self {
        let meta = service.metadata;
        let spec = service.spec.unwrap_or_default();
        let ingress = service.status.and_then(|status| status.load_balancer?.ingress);
        let family = |name: &String| if name == "IPv6" { Family::V6 } else { Family::V4 };
        let is_local = spec.external_traffic_policy.as_deref() == Some("Local");
        Self {
            ports: spec
                .ports
                .into_iter()
                .flatten()
                .map(|port| (port.port, port.protocol))
                .collect(),
            backends: spec.selector.filter(|_| is_local).unwrap_or_default(),
            namespace: meta.namespace.unwrap_or_default(),
            name: meta.name.unwrap_or_default(),
            uid: meta.uid.unwrap_or_default(),
            version: meta.resource_version.unwrap_or_default(),
            labels: meta.labels.unwrap_or_default(),
            annotations: meta.annotations.unwrap_or_default(),
            is_load_balancer: spec.type_.as_deref() == Some("LoadBalancer"),
            has_class: spec.load_balancer_class.is_some(),
            families: spec.ip_families.iter().flatten().map(family).collect(),
            prefers_dual_stack: spec.ip_family_policy.as_deref() == Some("PreferDualStack"),
            load_balancer_ip: spec.load_balancer_ip.unwrap_or_default(),
            addresses: ingress.into_iter().flatten().filter_map(|at| at.ip?.parse().ok()).collect(),
        }
    }

    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// The current prefix wins over the deprecated one, even with an empty value.
    fn setting(&self, name: &str) -> Option<&str> {
        let value = ["metallb.io", "metallb.universe.tf"]
            .iter()
            .find_map(|prefix| self.annotations.get(&format!("{prefix}/{name}")))?;
        (!value.is_empty()).then_some(value)
    }

    /// Whether the two can have one address.
    pub fn shares_with(&self, other: &Self) -> bool {
        self.setting("allow-shared-ip")
            .is_some_and(|key| other.setting("allow-shared-ip") == Some(key))
            && self.backends == other.backends
            && !self.ports.iter().any(|port| other.ports.contains(port))
    }

    pub fn may_share(&self) -> bool {
        self.setting("allow-shared-ip").is_some()
    }

    pub fn requested_pool(&self) -> Option<&str> {
        self.setting("address-pool")
    }

    /// Sorted, and empty if any will do.
    pub fn requested_addresses(&self) -> Result<Vec<IpAddr>, String> {
        let list = match (self.setting("loadBalancerIPs"), self.load_balancer_ip.as_str()) {
            (None, "") => return Ok(Vec::new()),
            (None, list) | (Some(list), "") => list,
            _ => return Err("can not have both loadBalancerIPs and spec.loadBalancerIP".into()),
        };
        let parsed: Result<Vec<_>, _> = list.split(',').map(|ip| ip.trim().parse()).collect();
        let mut addresses = parsed.map_err(|_| format!("invalid loadBalancerIPs {list:?}"))?;
        addresses.sort_unstable();
        Ok(addresses)
    }

    /// Whether there is exactly one address for each of its families.
    pub fn is_complete_with(&self, addresses: &[IpAddr]) -> bool {
        let has = |family: &Family| addresses.iter().any(|ip| Family::of(*ip) == *family);
        addresses.len() == self.families.len() && self.families.iter().all(has)
    }

    /// Whether its family policy is met.
    pub fn can_do_with(&self, addresses: &[IpAddr]) -> bool {
        let one_will_do = self.prefers_dual_stack && self.families.len() == 2;
        self.is_complete_with(addresses) || (one_will_do && addresses.len() == 1)
    }
}
