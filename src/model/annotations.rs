//! What the annotations of a Service mean to its load balancer implementation. The lists follow
//! each implementation's source or documentation, and a key that is in doubt is in none.

use std::sync::LazyLock;

use wildmatch::WildMatch;

use super::KEY_PREFIX;

/// Parts of the keys, in lower case, that load balancer implementations read. Every other annotation
/// is some other tool's, and nothing is lost with it.
#[rustfmt::skip]
const LOAD_BALANCER_WORDS: &[&str] = &[
    "loadbalancer", "load-balancer", "load_balancer", "lb.", "lb-", "-lb", "ipam", "kube-vip",
    "service.beta.kubernetes.io/", "service.alpha.kubernetes.io/", "service.cilium.io/",
    "networking.gke.io/", "cloud.google.com/", "oci.oraclecloud.com/", "/elb.", "cloudprovider.harvesterhci.io/",
];

/// Suffixes of the annotations that an implementation writes itself, as status.
const STATUS_SUFFIXES: [&str; 2] = ["/ip-allocated-from-pool", "/vipHost"];

/// Key prefixes, each with the space-separated patterns of its suffixes.
type Table = [(&'static str, &'static str)];

/// Annotations that affect neither a load balancer's address nor who can reach it.
#[rustfmt::skip]
const TUNING: &Table = &[
    ("service.cilium.io/", "lb-algorithm forwarding-mode affinity global global-sync-endpoint-slices shared"),
    ("kube-vip.io/", "flush-conntrack upnp-lease-duration egress-destination-ports egress-*-networks egress-no-internal-traffic"),
    ("purelb.io/", "node-affinity"),
    ("loxilb.io/", "probe* liveness timeout epselect useproxyprotov2"),
    ("service.beta.kubernetes.io/aws-load-balancer-", "healthcheck-* access-log-* connection-* ssl-* proxy-protocol* \
        cross-zone-load-balancing-enabled additional-resource-tags backend-protocol alpn-policy attributes \
        target-group-attributes listener-attributes* target-node-labels minimum-load-balancer-capacity"),
    ("service.beta.kubernetes.io/azure-", "load-balancer-health-probe-* load-balancer-tcp-idle-timeout \
        load-balancer-disable-tcp-reset pip-tags pls-proxy-protocol"),
    ("service.beta.kubernetes.io/port_", "*_health-probe_* *_no_probe_rule"),
    ("networking.gke.io/", "weighted-load-balancing l4-logging-config-map connection-draining-timeout-sec l4-strong-session-affinity"),
    ("cloud.google.com/", "load-balancer-resource-labels neg backend-config app-protocols"),
    ("load-balancer.hetzner.cloud/", "health-check-* http-* algorithm-type certificate-type protocol uses-proxyprotocol \
        ipv4-rdns ipv6-rdns node-selector use-private-ip type"),
    // OpenStack's `proxy-protocol` is left out, since it can turn the IP into a hostname.
    ("loadbalancer.openstack.org/", "health-monitor-* enable-health-monitor timeout-* connection-limit lb-method \
        node-selector keep-floatingip x-forwarded-for default-tls-container-ref"),
    ("service.beta.kubernetes.io/cloudstack-load-balancer-", "proxy-protocol"),
    ("service.beta.kubernetes.io/do-loadbalancer-", "healthcheck-* override-health-check http* tls-* certificate-* \
        sticky-sessions-* size-* protocol algorithm redirect-http-to-https enable-proxy-protocol enable-backend-keepalive"),
    ("service.beta.kubernetes.io/linode-loadbalancer-", "check-* udp-check-port default-* port-* throttle tags preserve"),
    ("service.beta.kubernetes.io/scw-loadbalancer-", "health-* timeout-* sticky-sessions* proxy-protocol-* send-proxy-v2 \
        forward-port-algorithm protocol-http http-backend-* certificate-ids ssl-* enable-access-logs max-* target-node-labels"),
    ("service.beta.kubernetes.io/oci-load-balancer-", "health-check-* connection-* ssl-ports tls-* backend-protocol shape-flex-*"),
    ("oci.oraclecloud.com/", "loadbalancer-policy initial-*-tags-override node-label-selector"),
    ("oci-network-load-balancer.oraclecloud.com/", "health-check-* backend-policy defined-tags freeform-tags node-label-selector"),
    ("service.beta.kubernetes.io/exoscale-loadbalancer-", "service-healthcheck-* description service-description service-strategy"),
    ("service.beta.kubernetes.io/alibaba-cloud-loadbalancer-", "health* unhealthy-threshold *-timeout connection-drain scheduler \
        sticky-session* cookie cert-id tls-cipher-policy xforwardedfor-* proxy-protocol additional-resource-tags"),
    ("service.alpha.kubernetes.io/", "tolerate-unready-endpoints app-protocols"),
    ("alb.ingress.kubernetes.io/", "*"),
];

/// Annotations that control who can reach a load balancer, and do not affect its address.
#[rustfmt::skip]
const ACCESS: &Table = &[
    ("service.beta.kubernetes.io/", "load-balancer-source-ranges azure-allowed-* azure-deny-all-except-load-balancer-source-ranges \
        cloudstack-load-balancer-source-cidrs do-loadbalancer-allow-rules do-loadbalancer-deny-rules linode-loadbalancer-firewall-*"),
];

/// Annotations whose change can recreate a load balancer, but that do not restrict who can reach it.
#[rustfmt::skip]
const RECREATING: &Table = &[
    ("service.beta.kubernetes.io/aws-load-balancer-", "type nlb-target-type name"),
    ("load-balancer.hetzner.cloud/", "location network-zone"),
    ("loadbalancer.openstack.org/", "proxy-protocol flavor-id"),
    ("cloud.google.com/", "l4-rbs"),
];

/// Values that are equivalent to omitting the annotation, however the implementation is configured.
const DEFAULTS: [(&str, &str); 6] = [
    ("service.beta.kubernetes.io/azure-load-balancer-internal", "false"),
    ("service.beta.kubernetes.io/azure-disable-load-balancer-floating-ip", "false"),
    ("service.beta.kubernetes.io/scw-loadbalancer-private", "false"),
    ("networking.gke.io/internal-load-balancer-allow-global-access", "false"),
    ("networking.gke.io/load-balancer-type", "External"),
    ("cloud.google.com/network-tier", "Premium"),
];

/// Values that ask for a load balancer that anyone can reach.
const PUBLIC: [&str; 4] = ["", "false", "internet-facing", "external"];

fn patterns(tables: &[&Table]) -> Vec<WildMatch> {
    let rows = tables.iter().copied().flatten();
    rows.flat_map(|(start, rests)| {
        rests.split(' ').map(move |rest| WildMatch::new(&format!("{start}{rest}")))
    })
    .collect()
}

pub fn is_for_load_balancers(key: &str) -> bool {
    let lower = key.to_ascii_lowercase();
    LOAD_BALANCER_WORDS.iter().any(|word| lower.contains(word))
        && !STATUS_SUFFIXES.iter().any(|note| key.ends_with(note))
        && !lower.starts_with("external-dns.")
}

/// Whether a change to `key` could cost a running load balancer its address.
pub fn may_disrupt(key: &str) -> bool {
    static HARMLESS: LazyLock<Vec<WildMatch>> = LazyLock::new(|| patterns(&[TUNING, ACCESS]));
    is_unlisted(key, &HARMLESS)
}

/// Whether a new load balancer without this annotation could have another address than it asks
/// for, or be more open.
pub fn may_restrict(key: &str, value: &str) -> bool {
    static OPEN: LazyLock<Vec<WildMatch>> = LazyLock::new(|| patterns(&[TUNING, RECREATING]));
    // A pool that is named `external` need not be public.
    let is_public = !key.contains("pool")
        && PUBLIC.iter().any(|public| public.eq_ignore_ascii_case(value.trim()));
    is_unlisted(key, &OPEN) && !is_public && !is_default(key, value)
}

fn is_unlisted(key: &str, list: &[WildMatch]) -> bool {
    is_for_load_balancers(key)
        && !key.to_ascii_lowercase().starts_with(KEY_PREFIX)
        && !list.iter().any(|pattern| pattern.matches(key))
}

pub fn is_default(key: &str, value: &str) -> bool {
    DEFAULTS.contains(&(key, value))
}

/// kube-vip writes this annotation and `loadBalancerIP` itself, with the address that it has given.
pub const KUBE_VIP_ADDRESSES: &str = "kube-vip.io/loadbalancerIPs";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_harmful_and_restricts_unless_it_is_known_not_to() {
        for (key, value, disrupts, restricts) in [
            ("service.beta.kubernetes.io/aws-load-balancer-healthcheck-port", "80", false, false),
            ("service.beta.kubernetes.io/aws-load-balancer-type", "nlb", true, false),
            ("service.beta.kubernetes.io/aws-load-balancer-scheme", "internal", true, true),
            ("service.beta.kubernetes.io/aws-load-balancer-scheme", "internet-facing", true, false),
            ("service.beta.kubernetes.io/azure-pip-tags", "a=b", false, false),
            ("service.beta.kubernetes.io/azure-pip-ip-tags", "a=b", true, true),
            ("service.beta.kubernetes.io/azure-allowed-ip-ranges", "192.0.2.0/24", false, true),
            ("metallb.io/address-pool", "external", true, true),
            ("cloudprovider.harvesterhci.io/network", "a", true, true),
            ("loadbalancer.example.net/new-key", "a", true, true),
            ("example.net/note", "a", false, false),
            ("infralb.io/port", "1", false, false),
        ] {
            assert_eq!(
                (may_disrupt(key), may_restrict(key, value)),
                (disrupts, restricts),
                "{key}"
            );
        }
    }

    #[test]
    fn other_tools_annotations_do_not_count() {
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
