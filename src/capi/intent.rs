//! What an InfraCluster asks of the server: object → request.

use super::{
    Adapter, CLUSTER_NAME, InfraCluster, KUBEVIRT, Placement, cluster_name,
    infra_cluster::Template,
    options::{BACKEND_INTERFACE, GATEWAY, Options},
};
use crate::{
    api::v1,
    model::{Address, AddressKind, GatewayRef, IpFamily, Labels, ServiceType, labels, text::quote},
};

const API_SERVER_PORT: u16 = 6443;

/// What nodes must reach to join, beside the API server, by the control plane's kind.
const JOIN_PORTS: [(&str, &str, u16); 4] = [
    ("RKE2ControlPlane", "rke2", 9345),
    ("K0sControlPlane", "konnectivity", 8132),
    ("K0sControlPlane", "k0s-api", 9443),
    ("TalosControlPlane", "trustd", 50001),
];

/// An object with its kind. What it says holds whatever the object's options are.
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

    /// The placement on record, unless that is damaged.
    pub fn recorded(self) -> Option<Placement> {
        Placement::of(&self.object.meta).ok()?
    }

    /// Where upstream would put the Service. The namespace is empty where it is the server's default.
    pub fn usual(self) -> Option<Placement> {
        let meta = &self.object.meta;
        let mut namespace = self.object.template_namespace();
        if namespace.is_empty() && self.adapter.defaults_to_own_namespace {
            namespace.clone_from(&meta.namespace);
        }
        Some(Placement::new(
            (self.adapter.service_name)(&meta.name, self.cluster_name()?),
            namespace,
        ))
    }

    /// Where the object's load balancer is, or would go.
    pub fn placement(self) -> Option<Placement> {
        self.recorded().or_else(|| {
            let usual = self.usual()?;
            let existing =
                Options::of(&self.object.meta).ok().and_then(|options| options.existing_service);
            Some(match existing {
                Some(name) => Placement { existing: true, ..Placement::new(name, usual.namespace) },
                None => usual,
            })
        })
    }

    pub fn target(self, placement: &Placement) -> v1::LoadBalancerRef {
        v1::LoadBalancerRef {
            owner: Some(self.owner()),
            name: placement.name.clone(),
            namespace: placement.namespace.clone(),
            kubeconfig_secret: self.object.secret(),
        }
    }

    pub fn get(self, placement: &Placement) -> v1::GetEndpointRequest {
        v1::GetEndpointRequest {
            r#ref: Some(self.target(placement)),
            allow_absent: true,
            backends: true,
            published_address: placement.published.clone().map(Into::into),
            endpoint_in_use: self.endpoint_in_use(),
            infra_id: placement.infra.clone(),
            ..Default::default()
        }
    }

    /// Set while upstream's finalizer shows that a Service of upstream's may be there.
    pub fn take_over(self) -> Option<v1::ServiceMatch> {
        let from_upstream = self.object.meta.has_finalizer(self.adapter.upstream_finalizer);
        from_upstream
            .then(|| v1::ServiceMatch { selector: self.selector().into(), ..Default::default() })
    }

    /// The address of `balancer` that the object's endpoint names, or that is to become its endpoint.
    pub fn published(self, balancer: &v1::LoadBalancer) -> Option<Address> {
        let known = balancer.published_address.as_ref().and_then(v1::Address::to_model);
        match self.object.endpoint() {
            Some(endpoint) => known.filter(|known| known.endpoint.is(&endpoint)),
            None if known.is_none() && balancer.state() == v1::State::Ready => {
                // A server that does not know gateways would offer the cluster IP.
                let needs_route = self.gateway().is_some();
                balancer
                    .known_addresses()
                    .find(|address| !needs_route || address.kind == AddressKind::Gateway)
            }
            None => known,
        }
    }

    /// Why upstream's controller, which would look at `usual`, would not carry on with `placement`.
    pub fn hand_back_obstacle(self, placement: &Placement, usual: &Placement) -> Option<String> {
        if placement.service != usual.name || placement.namespace != usual.namespace {
            return Some(format!(
                "it would look for the Service {}/{}, not {}/{}",
                usual.namespace, usual.name, placement.namespace, placement.service
            ));
        }
        if let Some(gateway) = self.gateway() {
            return Some(format!(
                "it would leave the TLSRoutes on the Gateway {} without a manager. Move the cluster out from behind that first",
                quote(gateway)
            ));
        }
        if !placement.existing && self.backend_interface().is_some() {
            return Some(format!(
                "it would not keep the EndpointSlices that {BACKEND_INTERFACE} needs. Remove that option first, and wait until the Service has its selector back"
            ));
        }
        let endpoint = self.object.endpoint()?;
        let kind = match self.object.template(self.adapter).unwrap_or_default().service_type {
            ServiceType::LoadBalancer => AddressKind::Ingress,
            _ => AddressKind::ClusterIP,
        };
        let is_upstreams_choice = placement.published.as_ref().is_some_and(|published| {
            published.kind == kind
                && endpoint.is(&published.endpoint)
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

    /// The same as the API spells it, unless the option has a mistake.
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

    /// One that the server would refuse is left out: it is the user's, and need not be usable here.
    fn endpoint_in_use(self) -> Option<v1::Endpoint> {
        let endpoint = self.object.endpoint()?;
        (endpoint.port != 0 && (crate::model::name::HOST.holds)(&endpoint.host))
            .then(|| endpoint.into())
    }
}

/// An object whose options and template are sound.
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
                // An endpoint that a user has rewritten is theirs from then on.
                if let (Some(placement), Some(endpoint)) =
                    (&mut options.placement, subject.object.endpoint())
                {
                    placement.published.take_if(|published| !published.endpoint.is(&endpoint));
                }
                Ok(Self { subject, options, template, control_plane_kind })
            }
            (Err(options), Err(template)) => Err(format!("{options}; {template}")),
            (Err(problem), _) | (_, Err(problem)) => Err(problem),
        }
    }

    pub fn ensure(&self, placement: &Placement) -> v1::EnsureLoadBalancerRequest {
        let subject = self.subject;
        let adopt_if = subject.take_over();
        let mut labels = self.template.labels.clone();
        labels.insert(CLUSTER_NAME.into(), subject.cluster_name().unwrap_or_default().into());
        v1::EnsureLoadBalancerRequest {
            r#ref: Some(subject.target(placement)),
            spec: Some(v1::LoadBalancerSpec {
                r#type: self.template.service_type.into(),
                ports: self.ports(placement),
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
            published_address: placement.published.clone().map(Into::into),
            endpoint_in_use: subject.endpoint_in_use(),
            infra_id: placement.infra.clone(),
            only_existing: true,
            backends: true,
            create_token: placement.create_token.clone(),
            ..Default::default()
        }
    }

    fn ports(&self, placement: &Placement) -> Vec<v1::Port> {
        let mut front = v1::Port {
            port: self.options.port.map_or(API_SERVER_PORT, Into::into).into(),
            target_port: API_SERVER_PORT.into(),
            ..Default::default()
        };
        if self.template.service_type == ServiceType::NodePort
            && placement.published.is_none()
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
