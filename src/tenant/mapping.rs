//! A tenant's Service → the request, and the reply → its ingress.

use super::{
    Rules,
    backends::{BackendScope, Backends},
    objects::{Ingress, MAX_ANNOTATION, PortStatus, SOURCE_RANGES, Service},
};
use crate::{
    api::{Wire, v1},
    capi::{
        CLUSTER_NAME, InfraCluster, ROLE, TENANT_OWNER, TenantPlacement, options::BACKEND_INTERFACE,
    },
    model::{
        AddressKind, DEFAULT_AFFINITY_SECONDS, IpFamily, IpFamilyPolicy, Labels, MACHINE_NAMESPACE,
        Protocol, ServiceType, TrafficPolicy, labels, same_host, text::quote,
    },
};

/// One tenant cluster, and where its load balancers are.
#[derive(Clone, Debug, PartialEq)]
pub struct Tenant {
    pub owner: v1::Owner,
    pub cluster: String,
    pub namespace: String,
    pub secret: Option<v1::SecretRef>,
    /// Set where the VMs are reached on a network other than the pods'.
    pub interface: Option<String>,
    /// Set once the annotation is gone: load balancers still go with their Services, and that is all.
    pub only_retires: bool,
    /// Whether another namespace has a Cluster of this name, whose VMs can be beside this one's.
    pub has_namesake: bool,
}

/// cloud-provider-kubevirt's name for the infra Service.
pub fn infra_name(service: &Service) -> String {
    "a".chars().chain(service.meta.uid.chars().filter(|c| *c != '-')).take(32).collect()
}

/// Why `service` cannot be served.
pub fn unsupported(rules: &Rules, service: &Service) -> Option<String> {
    if let Some(key) = service.long_annotations.iter().find(|key| rules.passes(key)) {
        return Some(format!(
            "The annotation {} is over {MAX_ANNOTATION} bytes. Shorten it.",
            quote(key)
        ));
    }
    let port = service.spec.ports.iter().find(|port| port.node_port == 0)?;
    Some(format!(
        "Port {} has no node port, and the load balancer reaches this cluster through node ports. Set allocateLoadBalancerNodePorts: true.",
        port.port
    ))
}

pub fn is_local(service: &Service) -> bool {
    service.spec.external_traffic_policy == Some(TrafficPolicy::Local)
}

impl Tenant {
    pub fn new(object: &InfraCluster, cluster: &str, placement: &TenantPlacement) -> Self {
        let meta = &object.meta;
        let interface = meta.annotation(BACKEND_INTERFACE).map(str::trim);
        Self {
            owner: v1::Owner {
                kind: TENANT_OWNER.into(),
                namespace: meta.namespace.clone(),
                name: meta.name.clone(),
            },
            cluster: cluster.to_owned(),
            namespace: placement.namespace.clone(),
            secret: placement.credentials(object),
            interface: interface.filter(|name| !name.is_empty()).map(Into::into),
            only_retires: false,
            has_namesake: false,
        }
    }

    /// A read that gives the default namespace and a new create token.
    pub fn probe(&self) -> v1::GetEndpointRequest {
        v1::GetEndpointRequest {
            r#ref: Some(self.target(self.owner.name.clone())),
            allow_absent: true,
            ..Default::default()
        }
    }

    pub fn target(&self, name: String) -> v1::LoadBalancerRef {
        v1::LoadBalancerRef {
            owner: Some(self.owner.clone()),
            name,
            namespace: self.namespace.clone(),
            kubeconfig_secret: self.secret.clone(),
        }
    }

    pub fn list(&self) -> v1::ListLoadBalancersRequest {
        v1::ListLoadBalancersRequest {
            owner: Some(self.owner.clone()),
            namespace: self.namespace.clone(),
            kubeconfig_secret: self.secret.clone(),
            backends: true,
            ..Default::default()
        }
    }

    pub fn prune(
        &self,
        infra_id: &str,
        settle_token: Option<String>,
    ) -> v1::PruneLoadBalancersRequest {
        v1::PruneLoadBalancersRequest {
            owner: Some(self.owner.clone()),
            namespace: self.namespace.clone(),
            kubeconfig_secret: self.secret.clone(),
            infra_id: infra_id.into(),
            settle_token: settle_token.unwrap_or_default(),
            ..Default::default()
        }
    }

    /// The labels by which cloud-provider-kubevirt's Service for `service` is known.
    pub fn marks(&self, service: &Service) -> v1::ServiceMatch {
        let labels = labels([
            ("cluster.x-k8s.io/tenant-service-name", service.meta.name.as_str()),
            ("cluster.x-k8s.io/tenant-service-namespace", &service.meta.namespace),
            (CLUSTER_NAME, &self.cluster),
        ]);
        v1::ServiceMatch { labels: labels.into(), ..Default::default() }
    }

    pub fn ensure(
        &self,
        rules: &Rules,
        service: &Service,
        backends: &Backends,
    ) -> v1::EnsureLoadBalancerRequest {
        let marks = self.marks(service);
        v1::EnsureLoadBalancerRequest {
            r#ref: Some(self.target(infra_name(service))),
            spec: Some(v1::LoadBalancerSpec {
                selector: self.selector(backends).into(),
                labels: marks.labels.clone(),
                vm_backends: self.vm_backends(backends),
                ..translate(rules, service)
            }),
            adopt: true,
            adopt_if: Some(marks),
            only_existing: true,
            backends: true,
            ..Default::default()
        }
    }

    /// It also confines the names of VMs, which the tenant chose, to the tenant's own.
    fn selector(&self, backends: &Backends) -> Labels {
        let mut selector = labels([(CLUSTER_NAME, self.cluster.as_str())]);
        if backends.scope == BackendScope::Workers {
            selector.insert(ROLE.into(), "worker".into());
        }
        // Only then, because a VM that CAPK did not make lacks this label.
        if self.has_namesake {
            selector.insert(MACHINE_NAMESPACE.into(), self.owner.namespace.clone());
        }
        selector
    }

    fn vm_backends(&self, backends: &Backends) -> Option<v1::VmBackends> {
        if !backends.needs_slices() && self.interface.is_none() {
            return None;
        }
        let mut vms = v1::VmBackends {
            interface: self.interface.clone().unwrap_or_default(),
            last_resort: backends.last_resort.clone(),
            ..Default::default()
        };
        match &backends.scope {
            BackendScope::Workers | BackendScope::WholeCluster => vms.all = true,
            BackendScope::Hosts { ready, terminating } => {
                vms.names.clone_from(ready);
                vms.terminating.clone_from(terminating);
            }
        }
        Some(vms)
    }
}

/// The fields that cross. Kubernetes' defaults are left out, so that they cause no write.
fn translate(rules: &Rules, service: &Service) -> v1::LoadBalancerSpec {
    let spec = &service.spec;
    let ports = spec.ports.iter().map(|port| v1::Port {
        name: port.name.clone(),
        protocol: port.protocol.into(),
        port: port.port,
        target_port: port.node_port,
        app_protocol: port.app_protocol.clone(),
        ..Default::default()
    });
    let passed = service.meta.annotations.iter().filter(|(key, _)| rules.passes(key));
    let mut translated = v1::LoadBalancerSpec {
        r#type: ServiceType::LoadBalancer.into(),
        ports: ports.collect(),
        annotations: passed.map(|(key, value)| (key.clone(), value.clone())).collect(),
        source_ranges: source_ranges(service),
        external_traffic_policy: spec.external_traffic_policy.map_or(0, Into::into),
        ip_families: spec.ip_families.iter().map(|&family| family.into()).collect(),
        client_ip_affinity: spec.session_affinity == "ClientIP",
        ..Default::default()
    };
    if rules.pass_load_balancer_ip {
        translated.load_balancer_ip.clone_from(&spec.load_balancer_ip);
    }
    // A tenant that has only one family could not answer on an address of the other.
    if spec.ip_family_policy == Some(IpFamilyPolicy::PreferDualStack) && spec.ip_families.len() > 1
    {
        translated.ip_family_policy = IpFamilyPolicy::PreferDualStack.into();
    }
    if let Some(seconds) = spec.session_affinity_config["clientIP"]["timeoutSeconds"].as_i64()
        && seconds != i64::from(DEFAULT_AFFINITY_SECONDS)
    {
        translated.client_ip_affinity_seconds = seconds.try_into().unwrap_or(i32::MAX);
    }
    translated
}

fn source_ranges(service: &Service) -> Vec<String> {
    let mut ranges: Vec<_> =
        service.spec.load_balancer_source_ranges.iter().map(String::as_str).collect();
    if ranges.is_empty() {
        ranges.extend(service.meta.annotation(SOURCE_RANGES).unwrap_or_default().split(','));
    }
    ranges.into_iter().map(str::trim).filter(|range| !range.is_empty()).map(Into::into).collect()
}

pub fn ingress_hosts(balancer: &v1::LoadBalancer) -> impl Iterator<Item = String> {
    let ingresses =
        balancer.known_addresses().filter(|address| address.kind == AddressKind::Ingress);
    ingresses.map(|address| address.endpoint.host)
}

/// What the tenant's status is to show, the preferred address first.
pub fn ingress(balancer: &v1::LoadBalancer) -> Vec<Ingress> {
    let mut entries: Vec<Ingress> = Vec::new();
    for host in ingress_hosts(balancer) {
        let has_host = |entry: &&v1::Ingress| same_host(&entry.ip, &host) || entry.hostname == host;
        // A server of the first release gives only the hosts.
        let entry = match balancer.ingresses.iter().find(has_host) {
            Some(entry) => whole_entry(entry),
            None if IpFamily::of(&host).is_some() => Ingress { ip: host, ..Ingress::default() },
            None => Ingress { hostname: host, ..Ingress::default() },
        };
        if !entries.contains(&entry) {
            entries.push(entry);
        }
    }
    entries
}

fn whole_entry(entry: &v1::Ingress) -> Ingress {
    let ports = entry.ports.iter().map(|status| PortStatus {
        port: status.port,
        protocol: Protocol::from_wire(status.protocol).unwrap_or_default().to_string(),
        error: status.error.clone(),
    });
    Ingress {
        ip: entry.ip.clone(),
        hostname: entry.hostname.clone(),
        ip_mode: entry.ip_mode.clone(),
        ports: ports.collect(),
    }
}

/// Whether writing `wanted` would change nothing. `ipMode` defaults to VIP, and Kubernetes before
/// 1.30 drops it.
pub fn shows(shown: &[Ingress], wanted: &[Ingress]) -> bool {
    let is_same = |(shown, wanted): (&Ingress, &Ingress)| {
        let mode = if wanted.ip_mode.is_empty() { "VIP" } else { &wanted.ip_mode };
        (&shown.ip, &shown.hostname, &shown.ports) == (&wanted.ip, &wanted.hostname, &wanted.ports)
            && (shown.ip_mode.is_empty() || shown.ip_mode == mode)
    };
    shown.len() == wanted.len() && shown.iter().zip(wanted).all(is_same)
}

#[cfg(test)]
mod tests;
