//! A snapshot of a working Service, used to recreate it after an accidental deletion.

use serde::{Deserialize, Serialize};

use crate::{
    infra::{
        address::{published, selection},
        objects::service::{
            ADVERTISE_HOST, APPLIED, Affinity, Applied, BEHIND_NAME, GATEWAY, MANAGED_BY, MetaKey,
            OWNER, REVISION, Service, ServiceSpec, UNDONE,
        },
    },
    model::{
        Address, AddressPolicy, Binding, Ensure, Ingress, IpFamily, KEY_PREFIX, Labels, Phase,
        Place, Port, ServiceType, Spec, Web,
        annotations::{is_for_load_balancers, may_disrupt},
        has_all, name,
    },
};

/// The placement is stored in the owner's annotations, which are limited to 256 KiB. The next Ensure
/// restores what is left out.
const MAX_ANNOTATION_BYTES: usize = 32 << 10;
const MAX_PORTS: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LastRun {
    #[serde(skip_serializing_if = "Labels::is_empty")]
    labels: Labels,
    /// Those that infralb set, and those of others that an implementation reads.
    #[serde(skip_serializing_if = "Labels::is_empty")]
    annotations: Labels,
    spec: ServiceSpec,
    applied: Applied,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ingress: Vec<String>,
}

impl LastRun {
    /// `None` while `service` lacks its address, since its spec may then hold a recovery's temporary
    /// request.
    pub fn of(service: &Service, published: Option<&Address>) -> Option<Self> {
        let runs = match service.kept_ingress(published) {
            Some(kept) => service.has_ingress(&kept.endpoint),
            None => {
                service.spec.service_type != ServiceType::LoadBalancer
                    || !service.ingress.is_empty()
            }
        };
        if !runs {
            return None;
        }
        let applied = service.applied();
        let mut labels = service.meta.labels.clone();
        labels.remove(MANAGED_BY);
        let mut annotations: Vec<_> = (service.meta.annotations.iter())
            .filter(|(key, _)| {
                if key.starts_with(KEY_PREFIX) {
                    return [ADVERTISE_HOST, BEHIND_NAME, GATEWAY, REVISION, UNDONE]
                        .contains(&key.as_str());
                }
                applied.annotations.contains(key)
                    || is_for_load_balancers(key)
                    || selection::notes_pool(key)
            })
            .collect();
        annotations.sort_by_key(|(_, value)| value.len());
        let mut bytes = 0;
        annotations.retain(|(key, value)| {
            bytes += key.len() + value.len();
            bytes <= MAX_ANNOTATION_BYTES
        });
        let mut spec = service.spec.clone();
        spec.cluster_ips.clear();
        spec.external_ips = Box::default();
        spec.ports.truncate(MAX_PORTS);
        spec.ports.iter_mut().for_each(|port| port.node_port = None);
        Some(Self {
            labels,
            annotations: annotations
                .into_iter()
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect(),
            ingress: service.ingress_hosts().map(Into::into).collect(),
            applied: Applied {
                ports: applied.ports.into_iter().take(MAX_PORTS).collect(),
                ..applied
            },
            spec,
        })
    }

    /// Rebuilds the Service from the snapshot. It is used only to validate `request`, and is never written.
    pub fn service(&self, request: &Ensure, place: &Place) -> Service {
        let ingress = self.ingress.iter().map(|host| match IpFamily::of(host) {
            Some(_) => Ingress { ip: host.clone(), ..Ingress::default() },
            None => Ingress { hostname: host.clone(), ..Ingress::default() },
        });
        let mut service =
            Service { spec: self.spec.clone(), ingress: ingress.collect(), ..Service::default() };
        service.meta.name.clone_from(&place.service);
        service.meta.namespace.clone_from(&place.namespace);
        service.meta.labels = self.labels.clone();
        service.meta.annotations = self.annotations.clone();
        service.meta.annotations.insert(OWNER.into(), request.target.owner.to_string());
        service.store(APPLIED, Some(&self.applied));
        if let Some(address) = &request.published {
            published::ask_again(&mut service, address);
        }
        service
    }

    /// The last working spec, used when the spec `refused` cannot be applied.
    pub fn spec(&self, refused: &Spec) -> Spec {
        let ran = &self.spec;
        let has = |field: &str| self.applied.fields.contains(field);
        let ports = ran.ports.iter().filter_map(|port| {
            Some(Port {
                name: self.applied.ports.get(&format!("{}/{}", port.port, port.protocol))?.clone(),
                protocol: port.protocol,
                number: port.port,
                target: port.target_number(),
                app_protocol: port.app_protocol.clone(),
                ..Port::default()
            })
        });
        let binding = self.binding().filter(|binding| binding.phase == Phase::Behind);
        let (gateway, web) = binding.map(|binding| (binding.gateway, binding.web)).unzip();
        let ranges =
            ran.load_balancer_source_ranges.iter().filter(|_| has("loadBalancerSourceRanges"));
        Spec {
            service_type: Some(ran.service_type).filter(|ran| *ran != ServiceType::ExternalName),
            ports: ports.collect(),
            selector: ran.selector.clone(),
            labels: self.keys(&self.labels, MetaKey::Label, &self.applied.labels, true),
            annotations: self.keys(
                &self.annotations,
                MetaKey::Annotation,
                &self.applied.annotations,
                true,
            ),
            class: ran.load_balancer_class.clone().filter(|_| has("loadBalancerClass")),
            load_balancer_ip: ran
                .load_balancer_ip
                .as_ref()
                .filter(|_| has("loadBalancerIP"))
                .and_then(|ip| ip.parse().ok()),
            source_ranges: ranges.filter_map(|range| range.trim().parse().ok()).collect(),
            traffic_policy: ran.external_traffic_policy.filter(|_| has("externalTrafficPolicy")),
            ip_families: if has("ipFamilies") { ran.ip_families.clone() } else { Vec::new() },
            ip_family_policy: ran.ip_family_policy.filter(|_| has("ipFamilies")),
            client_ip_affinity: ran.session_affinity == Some(Affinity::ClientIP),
            client_ip_affinity_seconds: (ran
                .session_affinity_config
                .filter(|_| has("sessionAffinityConfig")))
            .map(|config| config.client_ip.timeout_seconds),
            allocate_node_ports: ran
                .allocate_load_balancer_node_ports
                .filter(|_| has("allocateLoadBalancerNodePorts")),
            advertise_host: self
                .annotations
                .get(ADVERTISE_HOST)
                .filter(|host| (name::HOST.holds)(host))
                .cloned(),
            // The set of VMs changes often, so always take it from the latest request.
            vm_backends: refused.vm_backends.clone().filter(|_| ran.selector.is_empty()),
            gateway,
            gateway_host_prefix: refused.gateway_host_prefix.clone(),
            gateway_hostnames: web.flatten().map(|web| web.hostnames).unwrap_or_default(),
            address_policy: refused.address_policy,
            revision: self.annotations.get(REVISION).cloned(),
            allowed_edits: Vec::new(),
        }
    }

    /// Whether a new load balancer could have this one's address, and would do without it.
    pub fn has_address_for(&self, Ensure { spec, imposed, .. }: &Ensure) -> bool {
        let mut policy = imposed.annotations.iter().filter(|(key, _)| may_disrupt(key));
        let choices = |spec: &Spec| {
            let mut annotations = spec.annotations.clone();
            annotations.retain(|key, _| may_disrupt(key));
            (annotations, spec.class.clone())
        };
        spec.address_policy == AddressPolicy::Prefer
            && spec.load_balancer_ip.is_none()
            && spec.gateway.is_none()
            && spec
                .ip_families
                .first()
                .is_none_or(|first| self.spec.ip_families.first() == Some(first))
            && choices(spec) == choices(&self.spec(spec))
            && policy.all(|(key, value)| self.annotations.get(key) == Some(value))
            && has_all(&self.labels, &imposed.labels)
            && (imposed.class.is_none() || imposed.class == self.spec.load_balancer_class)
    }

    /// The settings that other writers or an earlier policy made, as a spec.
    pub fn inherited(&self) -> Spec {
        let ran = &self.spec;
        let lacks = |field: &str| !self.applied.fields.contains(field);
        let ranges =
            ran.load_balancer_source_ranges.iter().filter(|_| lacks("loadBalancerSourceRanges"));
        Spec {
            labels: self.keys(&self.labels, MetaKey::Label, &self.applied.labels, false),
            annotations: self.keys(
                &self.annotations,
                MetaKey::Annotation,
                &self.applied.annotations,
                false,
            ),
            class: ran.load_balancer_class.clone().filter(|_| lacks("loadBalancerClass")),
            source_ranges: ranges.filter_map(|range| range.trim().parse().ok()).collect(),
            traffic_policy: ran.external_traffic_policy.filter(|_| lacks("externalTrafficPolicy")),
            ..Spec::default()
        }
    }

    pub fn binding(&self) -> Option<Binding> {
        let binding: Binding = serde_json::from_str(self.annotations.get(GATEWAY)?).ok()?;
        // These go into URLs, and a caller could have forged them.
        let names = binding.names();
        if names.len() > Web::MAX_HOSTNAMES
            || !names.iter().all(|host| (name::ROUTE_HOST.holds)(host))
        {
            return None;
        }
        Some(Binding { gateway: binding.gateway.to_string().parse().ok()?, ..binding })
    }

    /// The `UNDONE` annotation: the edits that were reverted because they lost the address.
    pub fn undone(&self) -> Option<String> {
        self.annotations.get(UNDONE).cloned()
    }

    /// The entries of `map` that are the caller's, or else the rest.
    fn keys(
        &self,
        map: &Labels,
        key_of: fn(String) -> MetaKey,
        applied: &[String],
        callers: bool,
    ) -> Labels {
        let mut chosen = map.clone();
        chosen.retain(|key, _| {
            let is_callers =
                applied.contains(key) && !self.applied.policy.contains(&key_of(key.clone()));
            is_callers == callers && !key.to_ascii_lowercase().starts_with(KEY_PREFIX)
        });
        chosen
    }
}
