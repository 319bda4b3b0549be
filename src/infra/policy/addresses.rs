//! Which particular addresses a Service asks for, and which an owner may have.

use std::net::IpAddr;

use ipnet::IpNet;

use super::OwnerPolicy;
use crate::{infra::address::selection::SELECTORS, model::Labels};

/// These annotations request an address by a cloud resource name, which cannot be checked against a range.
const BY_NAME: [&str; 6] = [
    "service.beta.kubernetes.io/aws-load-balancer-eip-allocations",
    "service.beta.kubernetes.io/azure-pip-name",
    "service.beta.kubernetes.io/azure-pip-name-ipv6",
    "service.beta.kubernetes.io/azure-pip-prefix-id",
    "service.beta.kubernetes.io/scw-loadbalancer-ip-ids",
    "networking.gke.io/load-balancer-ip-addresses",
];

/// An inclusive range of IPs of one family.
#[derive(Debug)]
pub struct Range {
    first: IpAddr,
    last: IpAddr,
}

impl Range {
    pub fn parse(text: &str) -> Option<Self> {
        if let Ok(network) = text.parse::<IpNet>() {
            return Some(Self { first: network.network(), last: network.broadcast() });
        }
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let first: IpAddr = first.trim().parse().ok()?;
        let last: IpAddr = last.trim().parse().ok()?;
        (first <= last && first.is_ipv4() == last.is_ipv4()).then_some(Self { first, last })
    }

    fn contains(&self, ip: IpAddr) -> bool {
        (self.first..=self.last).contains(&ip)
    }
}

/// A request for one address.
#[derive(Clone, Copy, PartialEq)]
pub struct Ask<'a> {
    /// The field or annotation.
    pub by: &'a str,
    pub address: &'a str,
}

/// Every key counts, also one that another overrides: implementations differ in which they read.
pub fn asks<'a>(load_balancer_ip: Option<&'a str>, annotations: &'a Labels) -> Vec<Ask<'a>> {
    let mut asks =
        Vec::from_iter(load_balancer_ip.map(|ip| Ask { by: "loadBalancerIP", address: ip }));
    let by_ip = SELECTORS.iter().filter(|row| row.names_addresses()).flat_map(|row| row.keys);
    for &by in by_ip.chain(&BY_NAME) {
        let Some(list) = annotations.get(by) else { continue };
        for address in list.split(',').map(str::trim).filter(|address| !address.is_empty()) {
            asks.push(Ask { by, address });
        }
    }
    asks
}

impl OwnerPolicy<'_> {
    pub(super) fn allows_address(self, address: &str) -> bool {
        // Implementations read ::ffff:192.0.2.1 as 192.0.2.1.
        let Ok(ip) = address.parse().map(|ip: IpAddr| ip.to_canonical()) else {
            return self.rule.addresses.is_none();
        };
        if let Some(own) = &self.rule.addresses {
            return own.iter().any(|range| range.contains(ip));
        }
        let mut reserved =
            self.policy.rules.iter().flat_map(|rule| rule.addresses.iter().flatten());
        !reserved.any(|range| range.contains(ip))
    }
}
