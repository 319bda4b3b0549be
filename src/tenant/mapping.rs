//! A tenant's Service → the request, and the reply → its ingress.

use super::{
    Rules,
    objects::{Ingress, SOURCE_RANGES, Service},
};
use crate::{
    api::v1,
    capi::{CLUSTER_NAME, InfraCluster, ROLE, TenantPlacement, options::BACKEND_INTERFACE},
    model::{AddressKind, IpFamily, Labels, ServiceType, TrafficPolicy, labels, name},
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
}

/// cloud-provider-kubevirt's name for the infra Service.
pub fn infra_name(service: &Service) -> String {
    "a".chars().chain(service.meta.uid.chars().filter(|c| *c != '-')).take(32).collect()
}

/// Why `service` cannot be served.
pub fn unsupported(service: &Service) -> Option<String> {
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
    /// Its namespace is empty until one is on record.
    pub fn of(object: &InfraCluster, cluster: &str) -> Self {
        let meta = &object.meta;
        let interface = meta.annotation(BACKEND_INTERFACE).map(str::trim);
        Self {
            owner: v1::Owner {
                kind: "TenantServices".into(),
                namespace: meta.namespace.clone(),
                name: meta.name.clone(),
            },
            cluster: cluster.to_owned(),
            namespace: TenantPlacement::of(meta).namespace,
            secret: object.secret(),
            interface: interface.filter(|name| !name.is_empty()).map(Into::into),
            only_retires: false,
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
        v1::ServiceMatch { labels, selector: Labels::new() }
    }

    /// `ready_nodes` have a ready pod of the Service.
    pub fn ensure(
        &self,
        rules: &Rules,
        service: &Service,
        ready_nodes: &[String],
    ) -> v1::EnsureLoadBalancerRequest {
        let spec = &service.spec;
        let ports = spec.ports.iter().map(|port| v1::Port {
            name: port.name.clone(),
            protocol: port.protocol.into(),
            port: port.port,
            target_port: port.node_port,
            ..Default::default()
        });
        let interface = self.interface.clone().unwrap_or_default();
        // The selector also confines the names, which the tenant chose, to its own VMs.
        let (selector, vm_backends) = if is_local(service) {
            let names = ready_nodes
                .iter()
                .filter(|node| (name::OBJECT_NAME.holds)(node))
                .cloned()
                .collect();
            (
                labels([(CLUSTER_NAME, self.cluster.as_str())]),
                Some(v1::VmBackends { names, interface, ..Default::default() }),
            )
        } else {
            let workers = labels([(CLUSTER_NAME, self.cluster.as_str()), (ROLE, "worker")]);
            (
                workers,
                self.interface.is_some().then(|| v1::VmBackends {
                    all: true,
                    interface,
                    ..Default::default()
                }),
            )
        };
        let annotated = service
            .meta
            .annotation(SOURCE_RANGES)
            .unwrap_or_default()
            .split(',')
            .filter(|range| !range.trim().is_empty());
        let source_ranges = if spec.load_balancer_source_ranges.is_empty() {
            annotated.map(Into::into).collect()
        } else {
            spec.load_balancer_source_ranges.clone()
        };
        let marks = self.marks(service);
        v1::EnsureLoadBalancerRequest {
            r#ref: Some(self.target(infra_name(service))),
            spec: Some(v1::LoadBalancerSpec {
                r#type: ServiceType::LoadBalancer.into(),
                ports: ports.collect(),
                selector,
                labels: marks.labels.clone(),
                annotations: service
                    .meta
                    .annotations
                    .clone()
                    .into_iter()
                    .filter(|(key, _)| rules.passes(key))
                    .collect(),
                load_balancer_ip: if rules.pass_load_balancer_ip {
                    spec.load_balancer_ip.clone()
                } else {
                    String::new()
                },
                source_ranges,
                external_traffic_policy: spec.external_traffic_policy.map_or(0, Into::into),
                ip_families: spec.ip_families.iter().map(|&family| family.into()).collect(),
                client_ip_affinity: spec.session_affinity == "ClientIP",
                vm_backends,
                ..Default::default()
            }),
            adopt: true,
            adopt_if: Some(marks),
            only_existing: true,
            ..Default::default()
        }
    }
}

pub fn ingress_hosts(balancer: &v1::LoadBalancer) -> impl Iterator<Item = String> {
    let ingresses =
        balancer.known_addresses().filter(|address| address.kind == AddressKind::Ingress);
    ingresses.map(|address| address.endpoint.host)
}

pub fn ingress(balancer: &v1::LoadBalancer) -> Vec<Ingress> {
    let entry = |host: String| match IpFamily::of(&host) {
        Some(_) => Ingress { ip: host, ..Ingress::default() },
        None => Ingress { hostname: host, ..Ingress::default() },
    };
    ingress_hosts(balancer).map(entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_infra_name_matches_the_stored_format() {
        let mut service = Service::default();
        service.meta.uid = "745dceb5-0000-47ea-a64a-ef73003cb857".into();
        assert_eq!(infra_name(&service), "a745dceb5000047eaa64aef73003cb85");
    }
}
