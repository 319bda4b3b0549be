//! An `IPAddressPool`.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::RangeInclusive,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::claim::Claim;
use crate::fixtures::text;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

pub struct Pool {
    pub name: String,
    pub ranges: Vec<RangeInclusive<IpAddr>>,
    pub auto_assign: bool,
    /// Lower ones are tried first: those with a priority, those for certain Services, the rest.
    pub rank: u64,
    namespaces: Vec<String>,
    selectors: Vec<Selector>,
}

impl Pool {
    /// Of `serviceAllocation` it reads `priority`, `namespaces` and `serviceSelectors`.
    pub fn new(object: &Value) -> Self {
        let spec = &object["spec"];
        let allocation = &spec["serviceAllocation"];
        let rank = match allocation["priority"].as_u64() {
            Some(priority @ 1..) => priority,
            _ if allocation.is_object() => u64::MAX - 1,
            _ => u64::MAX,
        };
        let selector = |selector: LabelSelector| selector.try_into().expect("a label selector");
        Self {
            name: text(object, "/metadata/name").into(),
            ranges: list::<String>(&spec["addresses"]).iter().map(|text| range(text)).collect(),
            auto_assign: spec["autoAssign"] != false,
            rank,
            namespaces: list(&allocation["namespaces"]),
            selectors: list(&allocation["serviceSelectors"]).into_iter().map(selector).collect(),
        }
    }

    /// For a cluster without the CRD.
    pub fn fallback() -> Self {
        let spec = json!({"addresses": ["198.18.0.1-198.19.255.254"]});
        Self::new(&json!({"metadata": {"name": "default"}, "spec": spec}))
    }

    pub fn contains(&self, ip: IpAddr) -> bool {
        self.ranges.iter().any(|range| range.contains(&ip))
    }

    pub fn admits(&self, claim: &Claim) -> bool {
        let selects = |selector: &Selector| selector.matches(&claim.labels);
        (self.namespaces.is_empty() || self.namespaces.contains(&claim.namespace))
            && (self.selectors.is_empty() || self.selectors.iter().any(selects))
    }
}

fn list<T: DeserializeOwned>(value: &Value) -> Vec<T> {
    let list: Option<Vec<T>> = serde_json::from_value(value.clone()).expect("a list in a pool");
    list.unwrap_or_default()
}

/// From `FIRST-LAST` or a CIDR.
fn range(text: &str) -> RangeInclusive<IpAddr> {
    let ip = |text: &str| text.trim().parse::<IpAddr>().expect("an address in a pool");
    if let Some((first, last)) = text.split_once('-') {
        return ip(first)..=ip(last);
    }
    let (network, length) = text.split_once('/').expect("a range or a CIDR");
    let length = length.parse().expect("a prefix length");
    match ip(network) {
        IpAddr::V4(network) => {
            let hosts = Ipv4Addr::from(u32::MAX.unbounded_shr(length));
            (network & !hosts).into()..=(network | hosts).into()
        }
        IpAddr::V6(network) => {
            let hosts = Ipv6Addr::from(u128::MAX.unbounded_shr(length));
            (network & !hosts).into()..=(network | hosts).into()
        }
    }
}
