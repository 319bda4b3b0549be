//! What an InfraCluster asks of the server: object → request.

use super::{
    Adapter, CLUSTER_NAME, FINALIZER, InfraCluster, KUBEVIRT, PLACEMENT, cluster_name,
    infra_cluster::Template,
    options::{BACKEND_INTERFACE, EXISTING_SERVICE, GATEWAY, Options, RECLAIM, is_on},
};
use crate::{
    api::v1,
    model::{
        Address, AddressKind, GatewayRef, IpFamily, Labels, ServiceType, labels, name, text::quote,
    },
};

const API_SERVER_PORT: u16 = 6443;

/// What nodes must reach to join, beside the API server, by the control plane's kind.
const JOIN_PORTS: [(&str, &str, u16); 4] = [
    ("RKE2ControlPlane", "rke2", 9345),
    ("K0sControlPlane", "konnectivity", 8132),
    ("K0sControlPlane", "k0s-api", 9443),
    ("TalosControlPlane", "trustd", 50001),
];

/// An InfraCluster with its adapter. Unlike [`Intent`], it is usable when the options are invalid.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub adapter: &'static Adapter,
    pub object: &'a InfraCluster,
}

impl<'a> Subject<'a> {
    pub fn cluster_name(self) -> Option<&'a str> {
        cluster_name(&self.object.meta).or(self.object.meta.label(CLUSTER_NAME))
    }

    pub fn owner(self) -> v1::Owner {
        let meta = &self.object.meta;
        v1::Owner {
            kind: self.adapter.kind.name.into(),
            namespace: meta.namespace.clone(),
            name: meta.name.clone(),
        }
    }

    /// Empty where none is stored.
    pub fn placement(self) -> &'a str {
        self.object.meta.annotation(PLACEMENT).unwrap_or_default()
    }

    /// The name in `existing-service`, unless infralb's finalizer shows that it still manages a Service.
    pub fn existing_service(self) -> Option<&'a str> {
        let meta = &self.object.meta;
        let named = meta.annotation(EXISTING_SERVICE)?.trim();
        ((name::DNS_LABEL.holds)(named) && !meta.has_finalizer(FINALIZER)).then_some(named)
    }

    /// Where upstream would put the Service. The namespace is empty where it is the server's default.
    pub fn default_target(self) -> v1::LoadBalancerRef {
        let meta = &self.object.meta;
        let mut namespace = self.object.template_namespace();
        if namespace.is_empty() && self.adapter.defaults_to_own_namespace {
            namespace.clone_from(&meta.namespace);
        }
        v1::LoadBalancerRef {
            owner: Some(self.owner()),
            name: (self.adapter.service_name)(
                &meta.name,
                self.cluster_name().unwrap_or(&meta.name),
            ),
            namespace,
            kubeconfig_secret: self.object.secret(),
        }
    }

    /// The Service that the object asks for, which a stored placement overrides. `None` while the
    /// object has neither a Cluster nor a placement.
    pub fn target(self) -> Option<v1::LoadBalancerRef> {
        let mut target = self.default_target();
        if let Some(existing) = self.existing_service() {
            target.name = existing.into();
        }
        (self.cluster_name().is_some() || !self.placement().is_empty()).then_some(target)
    }

    pub fn get(self) -> v1::GetEndpointRequest {
        v1::GetEndpointRequest {
            r#ref: self.target(),
            allow_absent: true,
            backends: true,
            endpoint_in_use: self.endpoint_in_use(),
            placement: Some(self.placement().into()),
            existing_service: self.existing_service().is_some(),
            ..Default::default()
        }
    }

    pub fn delete(self) -> v1::DeleteLoadBalancerRequest {
        v1::DeleteLoadBalancerRequest {
            r#ref: Some(self.default_target()),
            placement: Some(self.placement().into()),
            ..Default::default()
        }
    }

    /// Whether `balancer` is this object's, in this management cluster.
    pub fn owns(self, balancer: &v1::LoadBalancer) -> bool {
        balancer.owner() == Some(&self.owner()) && !balancer.managed_elsewhere
    }

    /// The match for adopting upstream's Service, while the object has upstream's finalizer.
    pub fn take_over(self) -> Option<v1::ServiceMatch> {
        let from_upstream = self.object.meta.has_finalizer(self.adapter.upstream_finalizer);
        from_upstream
            .then(|| v1::ServiceMatch { selector: self.selector().into(), ..Default::default() })
    }

    /// The address of `balancer` that the object's endpoint names, or that is to become its endpoint.
    pub fn published(self, balancer: &v1::LoadBalancer) -> Option<Address> {
        let known = balancer.published_address.as_ref().and_then(v1::Address::to_model);
        known.filter(|known| {
            self.object.endpoint().is_none_or(|endpoint| known.endpoint.is(&endpoint))
        })
    }

    /// Why upstream's controller could not take `balancer` back. `namespace` is where it would look.
    pub fn hand_back_obstacle(
        self,
        balancer: &v1::LoadBalancer,
        namespace: &str,
    ) -> Option<String> {
        if balancer.managed_elsewhere && self.existing_service().is_none() {
            return Some(format!(
                "it would delete the {}, which is another management cluster's",
                balancer.title()
            ));
        }
        let name = self.default_target().name;
        if balancer.service_name != name || balancer.namespace() != namespace {
            return Some(format!(
                "it would look for the Service {namespace}/{name}, not {}/{}",
                balancer.namespace(),
                balancer.service_name
            ));
        }
        if let Some(gateway) = self.gateway() {
            return Some(format!(
                "it would leave the TLSRoutes on the Gateway {} without a manager. Move the cluster out from behind that first",
                quote(gateway)
            ));
        }
        if self.existing_service().is_none() && self.backend_interface().is_some() {
            return Some(format!(
                "it would not keep the EndpointSlices that {BACKEND_INTERFACE} needs. Remove that option first, and wait until the Service has its selector back"
            ));
        }
        let endpoint = self.object.endpoint()?;
        let kind = match self.object.template(self.adapter).unwrap_or_default().service_type {
            ServiceType::LoadBalancer => AddressKind::Ingress,
            _ => AddressKind::ClusterIP,
        };
        let is_upstreams_choice = self.published(balancer).is_some_and(|published| {
            published.kind == kind
                && endpoint.port == API_SERVER_PORT
                && IpFamily::of(&endpoint.host).is_some()
        });
        (self.adapter.rewrites_endpoint && !is_upstreams_choice).then(|| {
            format!("it would replace the endpoint {endpoint} with the Service's own IP and port {API_SERVER_PORT}")
        })
    }

    /// The Gateway that the control plane is to be behind, as its option spells it.
    fn gateway(self) -> Option<&'a str> {
        self.object.meta.annotation(GATEWAY).map(str::trim).filter(|name| !name.is_empty())
    }

    /// The Gateway in the API's form. `None` if the option is unset or invalid.
    pub fn valid_gateway(self) -> Option<String> {
        Some(self.gateway()?.parse::<GatewayRef>().ok()?.to_string())
    }

    /// Set where the VMs are reached on a network other than the pods'. Virtink has no VMIs.
    fn backend_interface(self) -> Option<&'a str> {
        let name = self.object.meta.annotation(BACKEND_INTERFACE)?.trim();
        (!name.is_empty() && self.adapter.kind.name == KUBEVIRT.kind.name).then_some(name)
    }

    fn selector(self) -> Labels {
        labels([
            (CLUSTER_NAME, self.cluster_name().unwrap_or_default()),
            self.adapter.control_plane_label,
        ])
    }

    /// Omits an endpoint that the server would reject, since a user's own endpoint must not fail the call.
    fn endpoint_in_use(self) -> Option<v1::Endpoint> {
        let endpoint = self.object.endpoint()?;
        (endpoint.port != 0 && (name::HOST.holds)(&endpoint.host)).then(|| endpoint.into())
    }
}

/// An object whose options and template are valid.
pub struct Intent<'a> {
    pub subject: Subject<'a>,
    pub options: Options,
    template: Template,
    control_plane_kind: &'a str,
}

impl<'a> Intent<'a> {
    /// The error names everything that is wrong.
    pub fn new(subject: Subject<'a>, control_plane_kind: &'a str) -> Result<Self, String> {
        match (Options::of(&subject.object.meta), subject.object.template(subject.adapter)) {
            (Ok(mut options), Ok(mut template)) => {
                if subject.gateway().is_some() {
                    template.service_type = ServiceType::ClusterIP;
                    options.spec.gateway_host_prefix =
                        subject.cluster_name().unwrap_or_default().into();
                }
                Ok(Self { subject, options, template, control_plane_kind })
            }
            (Err(options), Err(template)) => Err(format!("{options}; {template}")),
            (Err(problem), _) | (_, Err(problem)) => Err(problem),
        }
    }

    pub fn ensure(&self, placement: &str) -> v1::EnsureLoadBalancerRequest {
        let subject = self.subject;
        let adopt_if = subject.take_over();
        let mut labels = self.template.labels.clone();
        labels.insert(CLUSTER_NAME.into(), subject.cluster_name().unwrap_or_default().into());
        v1::EnsureLoadBalancerRequest {
            r#ref: Some(subject.default_target()),
            spec: Some(v1::LoadBalancerSpec {
                r#type: self.template.service_type.into(),
                ports: self.ports(),
                selector: subject.selector().into(),
                labels: labels.into(),
                annotations: self.template.annotations.clone().into(),
                vm_backends: subject.backend_interface().map(|interface| v1::VmBackends {
                    all: true,
                    interface: interface.into(),
                    ..Default::default()
                }),
                ..self.options.spec.clone()
            }),
            adopt: adopt_if.is_some(),
            adopt_if,
            reclaim: is_on(&subject.object.meta, RECLAIM),
            endpoint_in_use: subject.endpoint_in_use(),
            placement: Some(placement.into()),
            backends: true,
            ..Default::default()
        }
    }

    fn ports(&self) -> Vec<v1::Port> {
        let mut front = v1::Port {
            port: self.options.port.map_or(API_SERVER_PORT, Into::into).into(),
            target_port: API_SERVER_PORT.into(),
            ..Default::default()
        };
        if self.template.service_type == ServiceType::NodePort
            && let Some(own) = self.subject.object.endpoint()
        {
            front.preferred_node_port = own.port.into();
        }
        let extra = self.options.extra_ports.clone().unwrap_or_else(|| {
            let needed = JOIN_PORTS.iter().filter(|(kind, ..)| *kind == self.control_plane_kind);
            needed
                .map(|&(_, name, port)| v1::Port {
                    name: name.into(),
                    port: port.into(),
                    ..Default::default()
                })
                .collect()
        });
        [front].into_iter().chain(extra).collect()
    }
}
