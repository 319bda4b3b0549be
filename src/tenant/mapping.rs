//! A tenant's Service → the request, and the reply → its ingress.

use serde_json::json;

use super::{
    Rules,
    backends::{BackendScope, Backends},
    objects::{Ingress, MAX_ANNOTATION, PortStatus, SOURCE_RANGES, Service},
    web,
};
use crate::{
    api::{Wire, v1},
    capi::{
        CLUSTER_NAME, InfraCluster, ROLE, TenantPlacement,
        options::{BACKEND_INTERFACE, RECLAIM, is_on, tenant_gateway},
        tenants,
    },
    model::{
        AddressKind, DEFAULT_AFFINITY_SECONDS, GatewayRef, IpFamilyPolicy, Labels,
        MACHINE_NAMESPACE, Protocol, ServiceType, TrafficPolicy,
        annotations::is_for_load_balancers, labels, name::short_hash, same_host, text::quote,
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
    /// The Gateway that its Services may be behind.
    pub gateway: Option<GatewayRef>,
    /// Set without `tenant-services`: the load balancers that exist are kept up, and no new one is made.
    pub is_closed: bool,
    /// Whether another namespace has a Cluster of this name, whose VMs can be beside this one's.
    pub has_namesake: bool,
    pub reclaim: bool,
}

/// cloud-provider-kubevirt's name for the infra Service.
pub fn infra_name(service: &Service) -> String {
    "a".chars().chain(service.meta.uid.chars().filter(|c| *c != '-')).take(32).collect()
}

/// Why `service` cannot be served.
pub fn unsupported(tenant: &Tenant, rules: &Rules, service: &Service) -> Option<String> {
    if let Some(why) = web::unsupported(tenant, service) {
        return Some(why);
    }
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
            owner: tenants::owner(meta),
            cluster: cluster.to_owned(),
            namespace: placement.namespace.clone(),
            secret: placement.credentials(object),
            interface: interface.filter(|name| !name.is_empty()).map(Into::into),
            gateway: tenant_gateway(meta).ok().flatten(),
            is_closed: false,
            has_namesake: false,
            reclaim: is_on(meta, RECLAIM),
        }
    }

    /// A read that gives the default namespace.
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

    pub fn claim(&self, placement: &str) -> v1::ClaimLoadBalancersRequest {
        v1::ClaimLoadBalancersRequest {
            owner: Some(self.owner.clone()),
            namespace: self.namespace.clone(),
            kubeconfig_secret: self.secret.clone(),
            placement: placement.into(),
            reclaim: self.reclaim,
        }
    }

    pub fn prune(&self, placement: String) -> v1::PruneLoadBalancersRequest {
        v1::PruneLoadBalancersRequest {
            owner: Some(self.owner.clone()),
            namespace: self.namespace.clone(),
            kubeconfig_secret: self.secret.clone(),
            placement: Some(placement),
            ..Default::default()
        }
    }

    pub fn delete(&self, name: String, owner_placement: String) -> v1::DeleteLoadBalancerRequest {
        v1::DeleteLoadBalancerRequest {
            r#ref: Some(self.target(name)),
            owner_placement: Some(owner_placement),
            ..Default::default()
        }
    }

    /// Gives the load balancer `name` up, with the selector that cloud-provider-kubevirt would use.
    /// That program never changes a selector, so a better one for a cluster without workers lasts.
    pub fn release(
        &self,
        name: String,
        owner_placement: String,
        has_workers: bool,
    ) -> v1::DeleteLoadBalancerRequest {
        v1::DeleteLoadBalancerRequest {
            keep_service: true,
            selector: self.selector(has_workers).into(),
            ..self.delete(name, owner_placement)
        }
    }

    pub fn instances(&self) -> v1::WatchInstancesRequest {
        v1::WatchInstancesRequest {
            owner: Some(self.owner.clone()),
            namespace: self.namespace.clone(),
            kubeconfig_secret: self.secret.clone(),
            selector: self.selector(false).into(),
            interface: self.interface.clone().unwrap_or_default(),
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
                selector: self.selector(backends.scope == BackendScope::Workers).into(),
                labels: marks.labels.clone(),
                vm_backends: self
                    .vm_backends(backends)
                    .map(|vms| v1::VmBackends { group: group(rules, service), ..vms }),
                ..web::route(self, service, translate(rules, service))
            }),
            adopt: true,
            adopt_if: Some(marks),
            reclaim: self.reclaim,
            backends: true,
            ..Default::default()
        }
    }

    /// The selector also restricts the VM names, which the tenant controls, to the tenant's own VMs.
    fn selector(&self, only_workers: bool) -> Labels {
        let mut selector = labels([(CLUSTER_NAME, self.cluster.as_str())]);
        if only_workers {
            selector.insert(ROLE.into(), "worker".into());
        }
        // Added only when needed, since a VM that CAPK did not create lacks this label.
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

/// The fields that are copied to the infra Service. Kubernetes' defaults are omitted, to avoid writes.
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
        address_policy: v1::AddressPolicy::Prefer.into(),
        revision: revision(service),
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

/// A hash that is equal for Services that select the same pods. Empty unless the Service may share
/// its address.
fn group(rules: &Rules, service: &Service) -> String {
    if may_share(rules, service) && !service.spec.selector.is_empty() {
        short_hash(json!([service.meta.namespace, service.spec.selector]).to_string())
    } else {
        String::new()
    }
}

/// Whether the Service has Local policy and a copied annotation that could be an IP sharing key.
pub fn may_share(rules: &Rules, service: &Service) -> bool {
    is_local(service)
        && service
            .meta
            .annotations
            .keys()
            .any(|key| rules.passes(key) && is_for_load_balancers(key))
}

/// A hash of the fields that can affect the address, including those that the operator's flags do
/// not pass on. It is stored on the infra Service.
fn revision(Service { meta, spec, .. }: &Service) -> String {
    let annotations: Vec<_> =
        meta.annotations.iter().filter(|(key, _)| is_for_load_balancers(key)).collect();
    let protocol = spec.ports.first().map(|port| port.protocol);
    short_hash(json!([annotations, spec.load_balancer_ip, spec.ip_families, protocol]).to_string())
}

pub fn source_ranges(service: &Service) -> Vec<String> {
    let mut ranges: Vec<_> =
        service.spec.load_balancer_source_ranges.iter().map(String::as_str).collect();
    if ranges.is_empty() {
        ranges.extend(service.meta.annotation(SOURCE_RANGES).unwrap_or_default().split(','));
    }
    ranges.into_iter().map(str::trim).filter(|range| !range.is_empty()).map(Into::into).collect()
}

/// What the tenant's status is to show, the preferred address first. It has `shown` now.
pub fn ingress(balancer: &v1::LoadBalancer, shown: &[Ingress]) -> Vec<Ingress> {
    let mut entries: Vec<Ingress> = Vec::new();
    for address in balancer.known_addresses().filter(|address| address.kind == AddressKind::Ingress)
    {
        let host = &address.endpoint.host;
        let has_host = |entry: &&v1::Ingress| same_host(&entry.ip, host) || entry.hostname == *host;
        let entry = balancer.ingresses.iter().find(has_host).map(whole_entry);
        entries.extend(entry.filter(|entry| !entries.contains(entry)));
    }
    if entries.is_empty() && !balancer.gateway_hostnames.is_empty() {
        return web::ingress(balancer, balancer.ingresses.iter().map(whole_entry).collect(), shown);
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

pub fn shows_address_of(service: &Service, balancer: &v1::LoadBalancer) -> bool {
    let shown = &service.status.load_balancer.ingress;
    shows(shown, &ingress(balancer, shown))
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
