//! Says where a Service is reached, or why it is not: observations → state and findings.

use std::sync::Arc;

use super::{
    observed::{Event, Node},
    provider, published,
    service::{ADVERTISE_HOST, NAME, Service},
};
use crate::{
    k8s::Failure,
    model::{
        Address, AddressKind, Endpoint, Finding, FindingReason, IpFamily, LoadBalancer, Place,
        Port, ServiceType, State, Target, text,
    },
};

/// What was seen around a Service. A list that was not needed is empty.
pub struct Surroundings {
    pub events: Result<Vec<Arc<Event>>, Failure>,
    pub nodes: Result<Vec<Arc<Node>>, Failure>,
}

pub fn needs_events(service: &Service) -> bool {
    service.spec.service_type == ServiceType::LoadBalancer
}

pub fn needs_nodes(service: &Service, published: Option<&Address>) -> bool {
    service.spec.service_type == ServiceType::NodePort
        || published.is_some_and(|address| address.kind == AddressKind::Node)
}

pub fn absent(target: &Target, place: &Place) -> LoadBalancer {
    LoadBalancer {
        owner: None,
        name: target.name.clone(),
        place: place.clone(),
        secret: target.secret.clone(),
        state: State::Absent,
        addresses: Vec::new(),
        ports: Vec::new(),
        findings: Vec::new(),
        service_type: None,
        backends: None,
    }
}

pub fn describe(
    service: &Service,
    seen: &Surroundings,
    published: Option<&Address>,
) -> LoadBalancer {
    let addresses = addresses(service, seen.nodes.as_deref().unwrap_or_default(), published);
    let usable = |address: &Address| match service.spec.service_type {
        ServiceType::LoadBalancer => address.kind == AddressKind::Ingress,
        ServiceType::NodePort => address.kind != AddressKind::ClusterIP,
        ServiceType::ClusterIP | ServiceType::ExternalName => true,
    };
    let state = match (service.meta.is_deleting(), addresses.iter().any(usable)) {
        (true, _) => State::Deleting,
        (false, true) => State::Ready,
        (false, false) => State::Pending,
    };
    let events = seen.events.as_deref().unwrap_or_default();
    let mut findings = provider::failures(service, events);
    let lost =
        published.and_then(|published| address_changed(service, seen, &addresses, published));
    match state {
        State::Deleting => findings.insert(0, finalizer_pending(service)),
        State::Pending => {
            if findings.is_empty() {
                findings.push(pending_cause(service, seen));
            }
            findings.extend(lost);
        }
        _ => {
            findings.splice(0..0, lost);
            findings.extend(
                addresses
                    .first()
                    .filter(|first| first.kind == AddressKind::Node)
                    .map(|first| unstable(service, first)),
            );
        }
    }
    let ports = service.spec.ports.iter().map(|port| Port {
        name: port.name.clone(),
        protocol: port.protocol,
        number: port.port,
        target: port.target_number(),
        node: port.node_port,
        preferred_node: None,
    });
    LoadBalancer {
        owner: service.owner(),
        name: service.meta.annotation(NAME).unwrap_or(&service.meta.name).to_owned(),
        place: service.place(),
        secret: None,
        state,
        addresses,
        ports: ports.collect(),
        findings,
        service_type: Some(service.spec.service_type),
        backends: None,
    }
}

fn addresses(service: &Service, nodes: &[Arc<Node>], published: Option<&Address>) -> Vec<Address> {
    let spec = &service.spec;
    // The preferred family's IPs, then names, then the other family's IPs.
    let rank = |host: &str| match IpFamily::of(host) {
        None => 1,
        family if family == spec.ip_families.first().copied() => 0,
        Some(_) => 2,
    };
    let mut ingress: Vec<&str> =
        service.ingress.iter().flat_map(|entry| [entry.ip.as_str(), &entry.hostname]).collect();
    ingress.sort_by_key(|host| rank(host));

    let mut on_nodes = Vec::new();
    for node in nodes.iter().filter(|node| node.status.ready) {
        for address in &node.status.addresses {
            let host = address.address.as_str();
            let side = ["ExternalIP", "InternalIP"].iter().position(|kind| *kind == address.kind);
            if side.is_some()
                && IpFamily::of(host).is_some_and(|family| spec.ip_families.contains(&family))
            {
                // The published node, else the oldest, so that a new node does not move the endpoint.
                let elsewhere =
                    !published.is_some_and(|published| published.endpoint.has_host(host));
                on_nodes.push((
                    (
                        elsewhere,
                        rank(host),
                        side,
                        node.metadata.creation_timestamp,
                        &node.metadata.name,
                    ),
                    host,
                ));
            }
        }
    }
    on_nodes.sort_unstable();

    let hosts = (service
        .meta
        .annotation(ADVERTISE_HOST)
        .into_iter()
        .map(|host| (AddressKind::Advertised, host)))
    .chain(ingress.into_iter().map(|host| (AddressKind::Ingress, host)))
    .chain(on_nodes.into_iter().map(|(_, host)| (AddressKind::Node, host)))
    .chain(
        spec.cluster_ips
            .iter()
            .filter(|ip| *ip != "None")
            .map(|ip| (AddressKind::ClusterIP, ip.as_str())),
    );
    let address = |(kind, host): (AddressKind, &str)| {
        let port = published::port_for(kind, spec.service_type, spec.ports.first()?)?;
        (!host.is_empty())
            .then(|| Address { kind, endpoint: Endpoint { host: text::plain(host), port } })
    };
    hosts.filter_map(address).collect()
}

fn pending_cause(service: &Service, seen: &Surroundings) -> Finding {
    let place = service.place();
    match (service.spec.service_type, &seen.events, &seen.nodes) {
        (ServiceType::LoadBalancer, Ok(events), _) => provider::silence(service, events),
        (ServiceType::LoadBalancer, Err(failure), _) => cannot_inspect(&format!("why {place} has no address"), "events", failure),
        (ServiceType::NodePort, _, Err(failure)) => {
            let finding = cannot_inspect(&format!("a node's address for {place}"), "nodes", failure);
            Finding { remedy: format!("{} Or set advertise-host.", finding.remedy), ..finding }
        }
        (ServiceType::NodePort, _, Ok(_)) => FindingReason::NoNodes.finding(
            format!("{place} has type NodePort, and no node of the infra cluster is Ready with an address of its family."),
            "Make a node Ready, or set advertise-host.",
        ),
        _ => FindingReason::NoAddress.finding(
            format!("{place} is headless, has type ExternalName or has no ports, so it has no endpoint."),
            "Name a Service that has a cluster IP and a port.",
        ),
    }
}

/// `what` completes "cannot find out …".
pub fn cannot_inspect(what: &str, resource: &str, failure: &Failure) -> Finding {
    let remedy = if failure.is_forbidden() {
        format!("Grant `list` and `watch` on `{resource}` to the infra credentials.")
    } else {
        "Check that the infra cluster's API server is healthy.".into()
    };
    FindingReason::CannotInspect.finding(
        format!("infralb cannot find out {what}, because it cannot read {resource} ({failure})."),
        remedy,
    )
}

fn address_changed(
    service: &Service,
    seen: &Surroundings,
    addresses: &[Address],
    published: &Address,
) -> Option<Finding> {
    let unknown = published.kind == AddressKind::Node && seen.nodes.is_err();
    let has_host = unknown
        || addresses.iter().any(|address| published.endpoint.has_host(&address.endpoint.host));
    if has_host && published::has_port(service, published, published::protocol(service)) {
        return None;
    }
    let now = addresses.iter().find(|address| address.kind == published.kind);
    let now =
        now.map(|address| format!(" It has {} instead.", address.endpoint)).unwrap_or_default();
    let remedy = match published.kind {
        AddressKind::Ingress => {
            "Free that address and ask for it with load-balancer-ip, or forward it to the new one."
        }
        AddressKind::Node => {
            "Bring that node back, or free that node port and delete the Service so that it is made again."
        }
        AddressKind::ClusterIP => {
            "Delete the Service that holds that cluster IP, then this one, so that it is made again."
        }
        AddressKind::Advertised => {
            "Restore advertise-host and the port, or forward the published port to the new one."
        }
    };
    let message = format!(
        "{} no longer answers on the published address {}.{now}",
        service.place(),
        published.endpoint
    );
    Some(FindingReason::AddressChanged.finding(message, remedy))
}

fn unstable(service: &Service, address: &Address) -> Finding {
    FindingReason::NodeAddressUnstable.finding(
        format!("The endpoint {} of {} is one node's address, and stops working if that node does.", address.endpoint, service.place()),
        "Set advertise-host to a DNS name or virtual IP that covers several nodes, or use type LoadBalancer.",
    )
}

fn finalizer_pending(service: &Service) -> Finding {
    FindingReason::FinalizerPending.finding(
        format!("{} is being deleted, and waits for the finalizers [{}].", service.place(), text::relay(&text::some_of(&service.meta.finalizers))),
        "Check the controller behind each one. Removing a finalizer by hand can leave a cloud's load balancer running.",
    )
}
