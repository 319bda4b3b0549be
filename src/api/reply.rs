//! Turns the model's results into replies, and a reply's addresses back.

use std::time::Duration;

use super::{enums::Wire, v1};
use crate::model::text::plain;
use crate::model::{
    Address, AddressKind, Deleted, Endpoint, Ensured, Finding, FindingReason, Ingress, Instance,
    Instances, LoadBalancer, Page, Permission, Port, Protocol, Pruned, text::relay,
};

fn all<T: Into<U>, U>(items: Vec<T>) -> Vec<U> {
    items.into_iter().map(Into::into).collect()
}

fn wire_duration(duration: Option<Duration>) -> Option<prost_types::Duration> {
    duration?.try_into().ok()
}

/// Converts a reply's protobuf duration.
pub fn retry_after(delay: Option<prost_types::Duration>) -> Option<Duration> {
    delay?.try_into().ok()
}

impl From<LoadBalancer> for v1::LoadBalancer {
    fn from(balancer: LoadBalancer) -> Self {
        let count = |count: usize| count.try_into().unwrap_or(i32::MAX);
        let endpoint = balancer.endpoint().map(|address| address.endpoint.clone().into());
        Self {
            r#ref: Some(v1::LoadBalancerRef {
                owner: balancer.owner.map(|owner| v1::Owner {
                    kind: owner.kind,
                    namespace: owner.namespace,
                    name: owner.name,
                }),
                name: balancer.name,
                namespace: balancer.place.namespace,
                kubeconfig_secret: balancer
                    .secret
                    .map(|secret| v1::SecretRef { namespace: secret.namespace, name: secret.name }),
            }),
            service_name: balancer.place.service,
            state: balancer.state.into(),
            endpoint,
            addresses: all(balancer.addresses),
            ports: all(balancer.ports),
            findings: all(balancer.findings),
            r#type: balancer.service_type.map_or(0, Into::into),
            backends: balancer.backends.map(|backends| v1::BackendCount {
                ready: count(backends.ready),
                total: count(backends.total),
            }),
            version: balancer.version.to_string(),
            published_address: balancer.published.map(Into::into),
            infra_id: balancer.infra_id.map(|id| String::from(&*id.0)).unwrap_or_default(),
            source_ranges: balancer.source_ranges,
            ingresses: all(balancer.ingresses.into()),
            cluster_labels: balancer.cluster_labels.into(),
            gateway: balancer.gateway.map(|gateway| gateway.to_string()).unwrap_or_default(),
            gateway_hostnames: balancer.gateway_hostnames.into(),
            placement: balancer.placement,
            managed_elsewhere: balancer.managed_elsewhere,
        }
    }
}

impl From<Ingress> for v1::Ingress {
    fn from(ingress: Ingress) -> Self {
        let ports = ingress.ports.into_iter().map(|status| v1::PortStatus {
            port: status.port,
            protocol: status.protocol.parse::<Protocol>().map_or(0, Into::into),
            error: relay(&status.error),
        });
        Self {
            ip: ingress.ip,
            hostname: ingress.hostname,
            ip_mode: ingress.ip_mode.into(),
            ports: ports.collect(),
        }
    }
}

impl From<Permission> for v1::Permission {
    fn from(permission: Permission) -> Self {
        Self {
            group: permission.group.into(),
            resource: permission.resource.into(),
            verbs: all(permission.verbs),
            cluster_wide: permission.cluster_wide,
            severity: permission.severity.into(),
            loses: permission.loses.into(),
            namespace: permission.namespace.unwrap_or_default(),
        }
    }
}

impl From<Endpoint> for v1::Endpoint {
    fn from(endpoint: Endpoint) -> Self {
        Self { host: endpoint.host, port: endpoint.port.into() }
    }
}

impl From<Address> for v1::Address {
    fn from(address: Address) -> Self {
        Self { kind: address.kind.into(), endpoint: Some(address.endpoint.into()) }
    }
}

impl From<Port> for v1::Port {
    fn from(port: Port) -> Self {
        Self {
            name: port.name,
            protocol: port.protocol.into(),
            port: port.number.into(),
            target_port: port.target.map_or(0, Into::into),
            node_port: port.node.map_or(0, Into::into),
            preferred_node_port: port.preferred_node.map_or(0, Into::into),
            app_protocol: port.app_protocol.unwrap_or_default(),
        }
    }
}

impl From<Finding> for v1::Finding {
    fn from(finding: Finding) -> Self {
        Self {
            reason: <&str>::from(finding.reason).into(),
            message: finding.message,
            remedy: finding.remedy,
            severity: finding.severity.into(),
            stage: finding.stage.into(),
        }
    }
}

impl From<Ensured> for v1::EnsureLoadBalancerResponse {
    fn from(ensured: Ensured) -> Self {
        Self {
            load_balancer: Some(ensured.balancer.into()),
            outcome: ensured.outcome.into(),
            changed_fields: ensured.changed_fields,
            unmanaged_fields: ensured.unmanaged_fields,
            warnings: ensured.warnings,
            owner_placement: ensured.owner_placement,
            forfeited_address: ensured.forfeited.map(Into::into),
            retry_after: wire_duration(ensured.retry_after),
        }
    }
}

impl From<Deleted> for v1::DeleteLoadBalancerResponse {
    fn from(deleted: Deleted) -> Self {
        Self {
            outcome: deleted.outcome.into(),
            findings: all(deleted.findings),
            retry_after: wire_duration(deleted.retry_after),
            version: deleted.version.to_string(),
            placement: deleted.placement,
        }
    }
}

impl From<Pruned> for v1::PruneLoadBalancersResponse {
    fn from(pruned: Pruned) -> Self {
        Self {
            outcome: pruned.outcome.into(),
            names: pruned.names,
            findings: all(pruned.findings),
            retry_after: wire_duration(pruned.retry_after),
        }
    }
}

impl From<Page> for v1::ListLoadBalancersResponse {
    fn from(page: Page) -> Self {
        let next_page_token = match page.balancers.last() {
            Some(last) if page.more => format!("{}/{}", last.place.namespace, last.place.service),
            _ => String::new(),
        };
        Self { load_balancers: all(page.balancers), next_page_token }
    }
}

impl From<Instances> for v1::WatchInstancesResponse {
    fn from(Instances { instances, finding }: Instances) -> Self {
        Self { instances: all(instances), findings: all(Vec::from_iter(finding)) }
    }
}

impl From<Instance> for v1::Instance {
    fn from(instance: Instance) -> Self {
        Self {
            name: instance.name,
            hostname: instance.hostname,
            stopped: instance.is_stopped,
            addresses: instance.addresses.iter().map(ToString::to_string).collect(),
            other_addresses: instance.other_addresses.iter().map(ToString::to_string).collect(),
            instance_type: instance.type_name,
            zone: instance.zone,
            region: instance.region,
        }
    }
}

impl v1::Endpoint {
    pub(crate) fn to_model(&self) -> Option<Endpoint> {
        Some(Endpoint {
            host: Some(self.host.clone()).filter(|host| !host.is_empty())?,
            port: self.port.try_into().ok()?,
        })
    }
}

impl v1::Address {
    /// `None` for an address kind that only a newer server knows.
    pub(crate) fn to_model(&self) -> Option<Address> {
        Some(Address {
            kind: AddressKind::from_wire(self.kind)?,
            endpoint: self.endpoint.as_ref()?.to_model()?,
        })
    }
}

impl v1::LoadBalancer {
    pub(crate) fn known_addresses(&self) -> impl Iterator<Item = Address> {
        self.addresses.iter().filter_map(v1::Address::to_model)
    }

    pub(crate) fn finding(&self, reason: FindingReason) -> Option<&v1::Finding> {
        self.findings.iter().find(|finding| finding.reason.parse() == Ok(reason))
    }

    pub(crate) fn has_finding(&self, reason: FindingReason) -> bool {
        self.finding(reason).is_some()
    }

    /// The infra namespace, with the default filled in.
    pub(crate) fn namespace(&self) -> &str {
        self.r#ref.as_ref().map_or("", |target| &target.namespace)
    }

    /// `Service NAMESPACE/NAME`, for messages.
    pub(crate) fn title(&self) -> String {
        format!("Service {}/{}", self.namespace(), self.service_name)
    }

    /// `NAMESPACE/NAME` of its Service, for a terminal.
    pub(crate) fn service_text(&self) -> String {
        plain(&format!("{}/{}", self.namespace(), self.service_name))
    }

    pub(crate) fn owner_text(&self) -> String {
        self.owner().map_or("<none>".into(), |owner| {
            plain(
                format!("{}/{}/{}", owner.kind, owner.namespace, owner.name)
                    .trim_start_matches('/'),
            )
        })
    }

    pub(crate) fn owner(&self) -> Option<&v1::Owner> {
        self.r#ref.as_ref()?.owner.as_ref()
    }
}
