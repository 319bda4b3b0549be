//! Tells a tenant what its Service asks for that does not cross to the infra cluster.

use super::{
    Rules,
    objects::{SOURCE_RANGES, Service},
};
use crate::model::text::some_of;

/// Parts of the keys, in lower case, that load balancer implementations read. Every other annotation
/// is some other tool's, and nothing is lost with it.
#[rustfmt::skip]
const LOAD_BALANCER_WORDS: &[&str] = &[
    "loadbalancer", "load-balancer", "load_balancer", "lb.", "lb-", "-lb", "ipam", "kube-vip",
    "service.beta.kubernetes.io/", "service.alpha.kubernetes.io/", "service.cilium.io/",
    "networking.gke.io/", "cloud.google.com/", "oci.oraclecloud.com/", "/elb.",
];

/// What an implementation notes on a Service, as opposed to what a user asks of it.
const NOTES: [&str; 2] = ["/ip-allocated-from-pool", "/vipHost"];

fn is_for_load_balancers(key: &str) -> bool {
    let lower = key.to_ascii_lowercase();
    LOAD_BALANCER_WORDS.iter().any(|word| lower.contains(word))
        && !NOTES.iter().any(|note| key.ends_with(note))
        && !lower.starts_with("external-dns.")
}

/// `unmanaged` are the paths of what the infra Service has although infralb did not set it. After a
/// take-over that is what cloud-provider-kubevirt had copied.
pub fn message(rules: &Rules, service: &Service, unmanaged: &[String]) -> Option<String> {
    let spec = &service.spec;
    let is_in_force = |path: &str| unmanaged.iter().any(|held| held == path);
    let keys = service.meta.annotations.keys().chain(&service.long_annotations);
    let (kept_keys, dropped_keys): (Vec<_>, Vec<_>) = keys
        .filter(|key| *key != SOURCE_RANGES && !rules.passes(key) && is_for_load_balancers(key))
        .partition(|key| is_in_force(&format!("metadata.annotations[{key}]")));
    let [mut kept, mut dropped] = [kept_keys, dropped_keys].map(|keys| {
        Vec::from_iter((!keys.is_empty()).then(|| format!("the annotations {}", some_of(&keys))))
    });
    for (field, is_held_back) in [
        ("loadBalancerIP", !spec.load_balancer_ip.is_empty() && !rules.pass_load_balancer_ip),
        ("externalIPs", !spec.external_ips.is_empty()),
    ] {
        if is_in_force(&format!("spec.{field}")) {
            kept.push(field.into());
        } else if is_held_back {
            dropped.push(field.into());
        }
    }

    let mut sentences = Vec::new();
    if !dropped.is_empty() {
        sentences.push(format!(
            "The load balancer is made without {}, which this platform does not pass on.",
            dropped.join(" and ")
        ));
    }
    if !kept.is_empty() {
        sentences.push(format!("The load balancer keeps {} from before, still in force, and edits here do not change that.", kept.join(" and ")));
    }
    (!sentences.is_empty()).then(|| {
        format!("{} Ask the platform's operator if you need a change.", sentences.join(" "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_annotations_for_load_balancers_are_worth_a_warning() {
        for key in [
            "metallb.io/address-pool",
            "metallb.universe.tf/allow-shared-ip",
            "lbipam.cilium.io/ips",
            "io.cilium/lb-ipam-ips",
            "kube-vip.io/loadbalancerIPs",
            "service.beta.kubernetes.io/azure-pip-name",
            "load-balancer.hetzner.cloud/location",
            "loadbalancer.openstack.org/proxy-protocol",
            "purelb.io/service-group",
            "infralb.io/port",
        ] {
            assert!(is_for_load_balancers(key), "{key}");
        }
        for key in [
            "field.cattle.io/publicEndpoints",
            "objectset.rio.cattle.io/applied",
            "argocd.argoproj.io/tracking-id",
            "external-dns.alpha.kubernetes.io/hostname",
            "kubectl.kubernetes.io/last-applied-configuration",
            "meta.helm.sh/release-name",
            "prometheus.io/scrape",
            "service.kubernetes.io/topology-mode",
            "metallb.io/ip-allocated-from-pool",
        ] {
            assert!(!is_for_load_balancers(key), "{key}");
        }
    }
}
