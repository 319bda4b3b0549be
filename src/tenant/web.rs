//! What `infralb.io/hostnames` changes in a Service's request and in its status.

use serde_json::json;

use super::{
    mapping::Tenant,
    objects::{HOSTNAMES, Ingress, Service, ServicePort},
};
use crate::{
    api::v1,
    capi::options::TENANT_GATEWAY,
    model::{
        Protocol,
        name::{covers, normalize_host, short_hash},
        text::quote,
    },
};

/// The numbers or names of the ports that go through the gateway.
pub const GATEWAY_PORTS: &str = "infralb.io/gateway-ports";

fn entries<'a>(service: &'a Service, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let list = service.meta.annotation(key).unwrap_or_default();
    list.split(|c: char| c == ',' || c.is_whitespace()).filter(|entry| !entry.is_empty())
}

/// Whether `service` asks to be behind the gateway.
pub fn is_asked(service: &Service) -> bool {
    entries(service, HOSTNAMES).next().is_some()
}

/// A number that has several protocols, as with HTTP/3, means its TCP port.
fn port<'a>(service: &'a Service, entry: &str) -> Option<&'a ServicePort> {
    let is_named = |port: &&ServicePort| {
        port.name.eq_ignore_ascii_case(entry) || entry.parse() == Ok(port.port)
    };
    service.spec.ports.iter().filter(is_named).min_by_key(|port| port.protocol != Protocol::Tcp)
}

/// Why `service` cannot be behind the gateway, as far as that is known without the server.
pub fn unsupported(tenant: &Tenant, service: &Service) -> Option<String> {
    if !is_asked(service) {
        return None;
    }
    if tenant.gateway.is_none() {
        return Some(format!(
            "This cluster has no shared gateway for {HOSTNAMES}. Remove that annotation, or ask the platform's operator to set {TENANT_GATEWAY}."
        ));
    }
    let unknown = entries(service, GATEWAY_PORTS).find(|entry| port(service, entry).is_none())?;
    Some(format!(
        "{GATEWAY_PORTS} names {}, which is no port of this Service. List the numbers or names of its ports.",
        quote(unknown)
    ))
}

/// `spec` as the request for a place behind the gateway, if `service` asks for one.
pub fn route(
    tenant: &Tenant,
    service: &Service,
    mut spec: v1::LoadBalancerSpec,
) -> v1::LoadBalancerSpec {
    if !is_asked(service) {
        return spec;
    }
    let chosen: Vec<_> =
        entries(service, GATEWAY_PORTS).filter_map(|entry| port(service, entry)).collect();
    spec.ports
        .retain(|port| chosen.is_empty() || chosen.iter().any(|chosen| chosen.name == port.name));
    let gateway_hostnames: Vec<_> = entries(service, HOSTNAMES).map(normalize_host).collect();
    v1::LoadBalancerSpec {
        r#type: v1::ServiceType::ClusterIp.into(),
        gateway: tenant.gateway.as_ref().map(ToString::to_string).unwrap_or_default(),
        gateway_host_prefix: tenant.cluster.clone(),
        revision: short_hash(json!([spec.revision, gateway_hostnames]).to_string()),
        gateway_hostnames,
        // `Local` still chooses the VM backends.
        external_traffic_policy: 0,
        // Sent whatever the flags say, so that the server refuses it.
        load_balancer_ip: service.spec.load_balancer_ip.clone(),
        ..spec
    }
}

/// What the status shows of a load balancer that has routes and no address of its own. `gateway` are the
/// Gateway's entries, which come only while every route works.
pub fn ingress(
    balancer: &v1::LoadBalancer,
    gateway: Vec<Ingress>,
    shown: &[Ingress],
) -> Vec<Ingress> {
    // One name that is new or broken must not take the DNS records of the others away.
    let Some(endpoint) = balancer.endpoint.as_ref().filter(|_| !gateway.is_empty()) else {
        return shown.to_vec();
    };
    // Kubernetes before 1.30 drops `ipMode`, which leaves a VIP. A name of its own leads to the Gateway too.
    let drops_mode = shown.iter().any(|entry| {
        let is_vip = |wanted: &Ingress| {
            !wanted.ip.is_empty() && wanted.ip == entry.ip && entry.ip_mode.is_empty()
        };
        gateway.iter().any(is_vip)
            || balancer.gateway_hostnames.iter().any(|name| covers(name, &entry.hostname))
    });
    if drops_mode {
        vec![Ingress { hostname: endpoint.host.clone(), ..Ingress::default() }]
    } else {
        gateway
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capi::TenantPlacement;

    #[test]
    fn a_port_is_chosen_by_number_or_name() {
        let ports = [
            ("status", 15021, "TCP"),
            ("quic", 443, "UDP"),
            ("https", 443, "TCP"),
            ("http", 80, "TCP"),
        ];
        let object = serde_json::from_value(json!({"metadata": {"name": "prod"}})).unwrap();
        let tenant = Tenant::new(&object, "prod", &TenantPlacement::default());
        for (list, expected) in
            [("", "status quic https http"), (" HTTP\n443,", "https http"), ("quic", "quic")]
        {
            let service = json!({
                "metadata": {"annotations": {HOSTNAMES: "*", GATEWAY_PORTS: list}},
                "spec": {"ports": ports.map(|(name, port, protocol)| json!({"name": name, "port": port, "protocol": protocol}))},
            });
            let all = ports.map(|(name, ..)| v1::Port { name: name.into(), ..Default::default() });
            let spec = v1::LoadBalancerSpec { ports: all.into(), ..Default::default() };
            let routed = route(&tenant, &serde_json::from_value(service).unwrap(), spec).ports;
            assert_eq!(
                routed.into_iter().map(|port| port.name).collect::<Vec<_>>().join(" "),
                expected
            );
        }
    }

    #[test]
    fn a_tenant_that_drops_the_ip_mode_gets_a_name() {
        let balancer = v1::LoadBalancer {
            endpoint: Some(v1::Endpoint { host: "wildcard.prod.test".into(), port: 80 }),
            gateway_hostnames: vec!["*.prod.test".into()],
            ..Default::default()
        };
        let at = |ip: &str, mode: &str| {
            vec![Ingress { ip: ip.into(), ip_mode: mode.into(), ..Ingress::default() }]
        };
        let proxy = at("192.0.2.1", "Proxy");
        let named = vec![Ingress { hostname: "wildcard.prod.test".into(), ..Ingress::default() }];
        for (shown, expected) in [
            (&Vec::new(), &proxy),
            (&proxy, &proxy),
            (&at("192.0.2.2", ""), &proxy),
            (&at("192.0.2.1", "VIP"), &proxy),
            (&at("192.0.2.1", ""), &named),
            (&named, &named),
        ] {
            assert_eq!(ingress(&balancer, proxy.clone(), shown), *expected, "{shown:?}");
        }
    }
}
