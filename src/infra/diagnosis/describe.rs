//! Says where a Service is reached, or why it is not: observations → state and findings.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;

use super::provider;
use crate::{
    infra::{
        address::{
            published,
            recovery::{self, Holder},
            selection,
        },
        objects::{
            observed::{Event, Node},
            service::{ADVERTISE_HOST, BEHIND_NAME, Service},
        },
    },
    k8s::{Failure, Record},
    model::{
        Address, AddressKind, Endpoint, Finding, FindingReason, IpFamily, Labels, LoadBalancer,
        Place, Port, ServiceType, State, Target, Version, same_host, text,
    },
};

/// The related objects that were read for a Service. A list that was not needed is empty.
pub struct Observations {
    pub events: Result<Vec<Arc<Event>>, Failure>,
    pub nodes: Result<Vec<Arc<Node>>, Failure>,
    /// Who has the published address, where it is lost.
    pub holder: Option<Holder>,
}

impl Default for Observations {
    fn default() -> Self {
        Self { events: Ok(Vec::new()), nodes: Ok(Vec::new()), holder: None }
    }
}

fn newest<T: Record>(objects: &Result<Vec<Arc<T>>, Failure>) -> u64 {
    objects.iter().flatten().map(|object| object.version().0).max().unwrap_or_default()
}

pub fn needs_events(service: &Service) -> bool {
    service.spec.service_type == ServiceType::LoadBalancer
}

pub fn needs_nodes(service: &Service, published: Option<&Address>) -> bool {
    service.spec.service_type == ServiceType::NodePort
        || published.is_some_and(|address| address.kind == AddressKind::Node)
}

/// `as_of` is a `resourceVersion` at which the Service was known to be missing.
pub fn absent(target: &Target, place: &Place, as_of: u64) -> LoadBalancer {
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
        version: Version { service: as_of, ..Version::default() },
        published: None,
        infra_id: None,
        source_ranges: Vec::new(),
        ingresses: Box::default(),
        gateway: None,
        gateway_hostnames: Box::default(),
        cluster_labels: Labels::new(),
        placement: String::new(),
        managed_elsewhere: false,
    }
}

pub fn describe(
    service: &Service,
    seen: &Observations,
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
    let findings = findings(service, seen, state, &addresses, published);
    let ports = service.spec.ports.iter().map(|port| Port {
        name: port.name.clone(),
        protocol: port.protocol,
        number: port.port,
        target: port.target_number(),
        node: port.node_port,
        preferred_node: None,
        app_protocol: port.app_protocol.clone(),
    });
    let (gateway, web) = service.binding().map(|binding| (binding.gateway, binding.web)).unzip();
    LoadBalancer {
        owner: service.owner(),
        name: service.request_name().to_owned(),
        place: service.place(),
        secret: None,
        state,
        addresses,
        ports: ports.collect(),
        findings,
        service_type: Some(service.spec.service_type),
        backends: None,
        version: Version {
            service: service.meta.resource_version.0,
            events: newest(&seen.events),
            nodes: newest(&seen.nodes),
            incarnation: Some(service.incarnation()),
            ..Version::default()
        },
        published: published.cloned(),
        infra_id: None,
        source_ranges: service.spec.load_balancer_source_ranges.clone(),
        ingresses: service.ingress.clone(),
        gateway,
        gateway_hostnames: web.flatten().map(|web| web.hostnames.into()).unwrap_or_default(),
        cluster_labels: Labels::new(),
        placement: String::new(),
        managed_elsewhere: false,
    }
}

/// The likeliest cause first.
fn findings(
    service: &Service,
    seen: &Observations,
    state: State,
    addresses: &[Address],
    published: Option<&Address>,
) -> Vec<Finding> {
    let events = seen.events.as_deref().unwrap_or_default();
    let mut failures = provider::failures(service, events);
    let mut lost = Vec::from_iter(
        published.and_then(|published| address_changed(service, seen, addresses, published)),
    );
    let kept = service.kept_ingress(published);
    let gone = recovery::lost(service, kept.as_ref());
    lost.extend(
        gone.filter(|_| kept.as_ref() != published).map(|gone| backing_ingress_lost(service, gone)),
    );
    let unavailable =
        gone.and_then(|address| recovery::unavailable(service, address, seen.holder.as_ref()));
    let is_stuck = unavailable.is_some();
    lost.extend(unavailable);
    match state {
        State::Deleting => [vec![finalizer_pending(service)], failures].concat(),
        State::Pending if is_stuck => [lost, failures].concat(),
        State::Pending if provider::is_refused(service, events) => [failures, lost].concat(),
        State::Pending => [vec![pending_cause(service, seen)], failures, lost].concat(),
        State::Ready | State::Absent => {
            for failure in &mut failures {
                failure.severity = failure.severity_when_ready();
            }
            failures.extend(requested_ip_ignored(service).filter(|_| lost.is_empty()));
            let on_node = addresses.first().filter(|first| first.kind == AddressKind::Node);
            failures.extend(on_node.map(|first| unstable(service, first)));
            [lost, failures].concat()
        }
    }
}

/// Reports an ignored `loadBalancerIP`: kube-vip records its assigned address in an annotation, which then
/// takes precedence.
fn requested_ip_ignored(service: &Service) -> Option<Finding> {
    let asked = service.spec.load_balancer_ip.as_deref()?;
    let (key, value) = selection::address_request(service)?;
    let mut named = value.split(',').map(str::trim).chain(service.ingress_hosts());
    (!named.any(|host| same_host(host, asked))).then(|| {
        FindingReason::AddressUnavailable.finding(
            format!("{} asks for {asked} with loadBalancerIP, but keeps its address, because its annotation {key} names another.", service.place()),
            "To move it, remove that annotation from the Service on the infra cluster. To keep the address, remove loadBalancerIP.",
        )
    })
}

fn addresses(service: &Service, nodes: &[Arc<Node>], published: Option<&Address>) -> Vec<Address> {
    let spec = &service.spec;
    let Some(first_port) = spec.ports.first() else { return Vec::new() };
    let mut ingress: Vec<_> = service.ingress_hosts().collect();
    ingress.sort_by_key(|host| rank(service, host));
    let cluster_ips = spec.cluster_ips.iter().map(String::as_str).filter(|ip| *ip != "None");

    let routed = service.gateway_host();
    let advertised = if routed.is_some() { None } else { service.meta.annotation(ADVERTISE_HOST) };

    let mut addresses = Vec::new();
    for (kind, hosts) in [
        (AddressKind::Gateway, Vec::from_iter(routed.as_deref())),
        (AddressKind::Advertised, Vec::from_iter(advertised)),
        (AddressKind::Ingress, ingress),
        (AddressKind::Node, node_hosts(service, nodes, published)),
        (AddressKind::ClusterIP, cluster_ips.collect()),
    ] {
        let Some(port) = published::port_for(kind, spec.service_type, first_port) else { continue };
        for host in hosts.into_iter().filter(|host| !host.is_empty()) {
            // kubeadm refuses an endpoint with capitals or a final dot.
            let mut host = text::plain(host.trim_end_matches('.'));
            host.make_ascii_lowercase();
            addresses.push(Address { kind, endpoint: Endpoint { host, port } });
        }
    }
    addresses
}

/// The preferred family's IPs come first, then names, then the other family's IPs.
fn rank(service: &Service, host: &str) -> u8 {
    match IpFamily::of(host) {
        None => 1,
        family if family == service.spec.ip_families.first().copied() => 0,
        Some(_) => 2,
    }
}

/// The published node first, else the oldest, so that a new node does not move the endpoint.
fn node_hosts<'a>(
    service: &Service,
    nodes: &'a [Arc<Node>],
    published: Option<&Address>,
) -> Vec<&'a str> {
    let mut hosts = Vec::new();
    for node in nodes.iter().filter(|node| node.status.ready) {
        for address in &node.status.addresses {
            let host = address.address.as_str();
            let side = ["ExternalIP", "InternalIP"].iter().position(|kind| *kind == address.kind);
            if side.is_some()
                && IpFamily::of(host)
                    .is_some_and(|family| service.spec.ip_families.contains(&family))
            {
                let elsewhere =
                    !published.is_some_and(|published| published.endpoint.has_host(host));
                let age = (node.metadata.creation_timestamp, &node.metadata.name);
                hosts.push(((elsewhere, rank(service, host), side, age), host));
            }
        }
    }
    hosts.sort_unstable();
    hosts.into_iter().map(|(_, host)| host).collect()
}

fn pending_cause(service: &Service, seen: &Observations) -> Finding {
    let place = service.place();
    match (service.spec.service_type, &seen.events, &seen.nodes) {
        (ServiceType::LoadBalancer, Ok(events), _) => provider::silence(service, events, Timestamp::now()),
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
    seen: &Observations,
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
            "infralb asks for a lost IP again. If it does not come back, forward it to the new address."
        }
        AddressKind::Node => {
            "Bring that node back, or free that node port and delete the Service so that it is made again."
        }
        AddressKind::ClusterIP => {
            "Delete the Service that holds that cluster IP, then this one, so that it is made again."
        }
        AddressKind::Gateway => {
            "Put it behind its gateway again, with the published name and port."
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

fn backing_ingress_lost(service: &Service, lost: &Endpoint) -> Finding {
    let now = service
        .ingress_hosts()
        .next()
        .map(|host| format!(" It has {} instead.", text::plain(host)));
    FindingReason::AddressChanged.finding(
        format!("{} no longer has {}, where its endpoint led.{}", service.place(), text::plain(&lost.host), now.unwrap_or_default()),
        format!("infralb asks for a lost IP again. If it does not come back, point the endpoint to the new address, and remove the annotation {BEHIND_NAME} from the Service."),
    )
}

fn unstable(service: &Service, address: &Address) -> Finding {
    FindingReason::NodeAddressUnstable.finding(
        format!("The address {} of {} is one node's, and stops working if that node does.", address.endpoint, service.place()),
        "Set advertise-host to a DNS name or virtual IP that covers several nodes, also if clients already use one. Or use type LoadBalancer.",
    )
}

fn finalizer_pending(service: &Service) -> Finding {
    FindingReason::FinalizerPending.finding(
        format!("{} is being deleted, and waits for the finalizers [{}].", service.place(), text::relay(&text::some_of(&service.meta.finalizers))),
        "Check the controller behind each one. Removing a finalizer by hand can leave a cloud's load balancer running.",
    )
}
