//! The address pools of MetalLB and Cilium. They say whether a change of labels costs a Service
//! its address, and whether a lost address can be had again.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;

use super::selection::Allocator;
use crate::{
    infra::objects::{observed::BareMeta, service::Service},
    k8s::{Api, Failure, Kind, Source},
};

const METALLB: &[Kind] = &[Kind::new("metallb.io/v1beta1", "IPAddressPool", "ipaddresspools")];
const CILIUM: &[Kind] = &[
    Kind::new("cilium.io/v2", "CiliumLoadBalancerIPPool", "ciliumloadbalancerippools"),
    Kind::new("cilium.io/v2alpha1", "CiliumLoadBalancerIPPool", "ciliumloadbalancerippools"),
];

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct AddressPool {
    pub metadata: BareMeta,
    spec: PoolSpec,
}

/// The first two fields are MetalLB's, and the others Cilium's.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PoolSpec {
    addresses: Vec<String>,
    service_allocation: Allocation,
    blocks: Vec<Block>,
    service_selector: Option<LabelSelector>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Allocation {
    service_selectors: Vec<LabelSelector>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Block {
    cidr: String,
    start: String,
    stop: String,
}

impl AddressPool {
    pub fn contains(&self, host: &str) -> bool {
        let Ok(ip) = host.parse::<IpAddr>() else { return false };
        let in_cidr = |cidr: &str| cidr.trim().parse::<IpNet>().is_ok_and(|net| net.contains(&ip));
        let in_range =
            |start: &str, stop: &str| match (start.trim().parse::<IpAddr>(), stop.trim().parse()) {
                (Ok(start), Ok(stop)) => (start..=stop).contains(&ip),
                (start, _) => start == Ok(ip),
            };
        let in_addresses = self.spec.addresses.iter().any(|text| match text.split_once('-') {
            Some((start, stop)) => in_range(start, stop),
            None => in_cidr(text),
        });
        let mut blocks = self.spec.blocks.iter();
        in_addresses
            || blocks.any(|block| in_cidr(&block.cidr) || in_range(&block.start, &block.stop))
    }

    /// Whether its selectors let `service` have an address.
    pub fn admits(&self, service: &Service) -> bool {
        let mut labels = BTreeMap::from(service.meta.labels.clone());
        // Cilium lets a selector use these as if they were labels.
        labels.insert("io.kubernetes.service.namespace".into(), service.meta.namespace.clone());
        labels.insert("io.kubernetes.service.name".into(), service.meta.name.clone());
        let selectors = self.spec.service_allocation.service_selectors.iter();
        let mut selectors = selectors.chain(&self.spec.service_selector).peekable();
        selectors.peek().is_none()
            || selectors.any(|selector| {
                Selector::try_from(selector.clone()).is_ok_and(|selector| selector.matches(&labels))
            })
    }
}

fn kinds(allocator: Allocator) -> &'static [Kind] {
    match allocator {
        Allocator::MetalLb => METALLB,
        Allocator::Cilium => CILIUM,
    }
}

/// The pools' resource, as RBAC names it.
pub fn resource(allocator: Allocator) -> String {
    kinds(allocator)[0].qualified()
}

/// `None` where the credentials may not list them, or the kind is not served.
pub async fn read(api: &Api, allocator: Allocator) -> Result<Option<Vec<AddressPool>>, Failure> {
    for &kind in kinds(allocator) {
        match api.list(&Source::new(kind, "")).await {
            Err(failure) if failure.is_unserved() || failure.is_forbidden() => {}
            pools => return pools.map(Some),
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn both_kinds_of_pool_know_their_addresses_and_their_services() {
        let selector = json!({"matchLabels": {"tier": "gold"}});
        let addresses = json!(["192.0.2.0/30", "192.0.2.8 - 192.0.2.9", "192.0.2.20/32"]);
        let blocks = json!([{"cidr": "192.0.2.0/30"}, {"start": "192.0.2.8", "stop": "192.0.2.9"}, {"start": "192.0.2.20"}]);
        for spec in [
            json!({"addresses": addresses, "serviceAllocation": {"serviceSelectors": [selector]}}),
            json!({"blocks": blocks, "serviceSelector": selector}),
        ] {
            let pool: AddressPool = serde_json::from_value(json!({"spec": spec})).unwrap();
            let inside = [3, 4, 9, 10, 20].map(|last| pool.contains(&format!("192.0.2.{last}")));
            assert_eq!(inside, [true, false, true, false, true]);

            let mut service = Service::default();
            assert!(!pool.admits(&service) && AddressPool::default().admits(&service));
            service.meta.labels.insert("tier".into(), "gold".into());
            assert!(pool.admits(&service));
        }
    }
}
