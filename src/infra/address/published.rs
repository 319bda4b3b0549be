//! What Kubernetes itself needs to keep a published address: the type, the port and the family.
//! What an implementation needs is in [`guard`](super::guard).

use crate::{
    infra::objects::service::{ADVERTISE_HOST, Service, ServicePort},
    model::{Address, AddressKind, Endpoint, IpFamily, Protocol, ServiceType},
};

/// The port that goes with an address of this kind.
pub fn port_for(kind: AddressKind, service_type: ServiceType, port: &ServicePort) -> Option<u16> {
    match (kind, service_type) {
        (AddressKind::Node, _)
        | (AddressKind::Advertised | AddressKind::Gateway, ServiceType::NodePort) => port.node_port,
        _ => Some(port.port),
    }
}

/// Whether a port of the endpoint's protocol carries `published`.
pub fn has_port(service: &Service, published: &Address, protocol: Option<Protocol>) -> bool {
    let ports = service.spec.ports.iter().filter(|port| Some(port.protocol) == protocol);
    ports
        .filter_map(|port| port_for(published.kind, service.spec.service_type, port))
        .any(|port| port == published.endpoint.port)
}

pub fn protocol(service: &Service) -> Option<Protocol> {
    service.spec.ports.first().map(|port| port.protocol)
}

/// Why a Service written as `service` could not answer on `published`.
fn obstacle(
    service: &Service,
    published: &Address,
    protocol: Option<Protocol>,
) -> Option<&'static str> {
    let spec = &service.spec;
    let endpoint = &published.endpoint;
    let lacks_family = published.kind != AddressKind::Advertised
        && !spec.ip_families.is_empty()
        && IpFamily::of(&endpoint.host).is_some_and(|family| !spec.ip_families.contains(&family));
    let is_advertised =
        service.meta.annotation(ADVERTISE_HOST).is_some_and(|host| endpoint.has_host(host));
    let is_routed = service.gateway_host().is_some_and(|host| endpoint.has_host(&host));
    let stands_alone = is_advertised && spec.service_type != ServiceType::ClusterIP;
    match published.kind {
        AddressKind::Gateway if !is_routed && !stands_alone => {
            Some("without the gateway it needs that name as advertise-host, and type LoadBalancer")
        }
        AddressKind::Ingress if spec.service_type != ServiceType::LoadBalancer => {
            Some("its type would not be LoadBalancer")
        }
        AddressKind::Node if spec.service_type == ServiceType::ClusterIP => {
            Some("it would have no node ports")
        }
        AddressKind::Advertised if !is_advertised && !is_routed => {
            Some("it would not advertise that host")
        }
        _ if !has_port(service, published, protocol) => Some("it would not have that port"),
        _ if lacks_family => Some("it would not have that address family"),
        _ => None,
    }
}

/// Why changing `before` into `after` would drop `published`. `None` if `before` already cannot serve it.
pub fn disruption(
    before: Option<&Service>,
    after: &Service,
    published: &Address,
) -> Option<&'static str> {
    let Some(before) = before else {
        return obstacle(after, published, protocol(after));
    };
    if obstacle(before, published, protocol(before)).is_some() {
        return None;
    }
    obstacle(after, published, protocol(before))
}

/// The address assumed to be behind a user-supplied `endpoint`: the ingress or node port with its port.
pub fn behind(endpoint: &Endpoint, service: &Service) -> Option<Address> {
    let kind = match service.spec.service_type {
        ServiceType::LoadBalancer if !service.ingress.is_empty() => AddressKind::Ingress,
        ServiceType::NodePort => AddressKind::Node,
        _ => return None,
    };
    Some(Address { kind, endpoint: endpoint.clone() })
}

/// Makes a Service that is about to be created ask for the cluster IP or node port of `published`.
pub fn ask_again(service: &mut Service, published: &Address) {
    let spec = &mut service.spec;
    match (published.kind, spec.service_type) {
        (AddressKind::ClusterIP, _) => {
            let family = IpFamily::of(&published.endpoint.host);
            // Only the primary family's address can be asked for alone.
            if family.is_some()
                && spec.ip_families.first().is_none_or(|first| Some(*first) == family)
            {
                spec.cluster_ips = vec![published.endpoint.host.clone()];
            }
        }
        (AddressKind::Node, ServiceType::NodePort | ServiceType::LoadBalancer)
        | (AddressKind::Advertised | AddressKind::Gateway, ServiceType::NodePort) => {
            if let Some(first) = spec.ports.first_mut() {
                first.node_port.get_or_insert(published.endpoint.port);
            }
        }
        _ => {}
    }
}
