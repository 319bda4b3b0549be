//! What an object asks of the server: object → request.

use super::{
    adapter::Adapter,
    object::{InfraCluster, Template},
    options::Options,
    placement::Placement,
};
use crate::{
    api::v1,
    model::{Address, AddressKind, Endpoint, Labels, ServiceType, labels},
    reconcile::clusters::{CLUSTER_NAME, cluster_name},
};

const API_SERVER_PORT: u16 = 6443;

/// What nodes must reach to join, beside the API server, by the control plane's kind.
const JOIN_PORTS: [(&str, &str, u16); 4] = [
    ("RKE2ControlPlane", "rke2", 9345),
    ("K0sControlPlane", "konnectivity", 8132),
    ("K0sControlPlane", "k0s-api", 9443),
    ("TalosControlPlane", "trustd", 50001),
];

/// An object, with what says where its Service is. This much holds whatever its options are.
#[derive(Clone, Copy)]
pub struct Identity<'a> {
    pub adapter: &'static Adapter,
    pub object: &'a InfraCluster,
    pub cluster: &'a str,
}

impl<'a> Identity<'a> {
    pub fn new(adapter: &'static Adapter, object: &'a InfraCluster) -> Option<Self> {
        Some(Self {
            adapter,
            object,
            cluster: cluster_name(&object.meta).or(object.meta.label(CLUSTER_NAME))?,
        })
    }

    /// Where upstream would put the Service. The namespace is empty where it is the server's default.
    pub fn default_placement(self) -> Placement {
        let meta = &self.object.meta;
        let mut namespace = self.object.template_namespace();
        if namespace.is_empty() && self.adapter.defaults_to_own_namespace {
            namespace.clone_from(&meta.namespace);
        }
        Placement::new((self.adapter.service_name)(&meta.name, self.cluster), namespace)
    }

    fn selector(self) -> Labels {
        labels([(CLUSTER_NAME, self.cluster), self.adapter.control_plane_label])
    }

    /// Set while upstream's finalizer shows that a Service of upstream's may be there.
    pub fn take_over(self) -> Option<v1::ServiceMatch> {
        let from_upstream = self.object.meta.has_finalizer(self.adapter.upstream_finalizer);
        from_upstream.then(|| v1::ServiceMatch { selector: self.selector(), labels: Labels::new() })
    }
}

pub fn target(
    adapter: &Adapter,
    object: &InfraCluster,
    placement: &Placement,
) -> v1::LoadBalancerRef {
    v1::LoadBalancerRef {
        owner: Some(owner(adapter, object)),
        name: placement.name.clone(),
        namespace: placement.namespace.clone(),
        kubeconfig_secret: object.secret(),
    }
}

pub fn owner(adapter: &Adapter, object: &InfraCluster) -> v1::Owner {
    v1::Owner {
        kind: adapter.kind.name.into(),
        namespace: object.meta.namespace.clone(),
        name: object.meta.name.clone(),
    }
}

/// The load balancer that an object has or would get, and the address that it has published.
pub fn target_of(
    adapter: &'static Adapter,
    object: &InfraCluster,
) -> Option<(v1::LoadBalancerRef, Option<Address>)> {
    let placement = if let Ok(Some(placement)) = Placement::of(&object.meta) {
        placement
    } else {
        let usual = Identity::new(adapter, object)?.default_placement();
        let existing = Options::of(&object.meta).ok().and_then(|options| options.existing_service);
        existing.map_or(usual.clone(), |name| Placement::new(name, usual.namespace))
    };
    Some((target(adapter, object, &placement), placement.published))
}

/// An object whose options and template are sound.
pub struct Intent<'a> {
    pub identity: Identity<'a>,
    pub options: Options,
    template: Template,
    control_plane_kind: &'a str,
}

impl<'a> Intent<'a> {
    pub fn new(identity: Identity<'a>, control_plane_kind: &'a str) -> Result<Self, String> {
        match (Options::of(&identity.object.meta), identity.object.template(identity.adapter)) {
            (Ok(mut options), Ok(template)) => {
                // An endpoint that a user has rewritten is theirs from then on.
                if let (Some(placement), Some(endpoint)) =
                    (&mut options.placement, identity.object.endpoint())
                {
                    placement
                        .published
                        .take_if(|published| !is_same(&published.endpoint, &endpoint));
                }
                Ok(Self { identity, options, template, control_plane_kind })
            }
            (options, template) => Err([options.err(), template.err()]
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join("; ")),
        }
    }

    pub fn target(&self, placement: &Placement) -> v1::LoadBalancerRef {
        target(self.identity.adapter, self.identity.object, placement)
    }

    pub fn ensure(&self, placement: &Placement) -> v1::EnsureLoadBalancerRequest {
        let adopt_if = self.identity.take_over();
        v1::EnsureLoadBalancerRequest {
            r#ref: Some(self.target(placement)),
            spec: Some(v1::LoadBalancerSpec {
                r#type: self.template.service_type.into(),
                ports: self.ports(placement),
                selector: self.identity.selector(),
                labels: self
                    .template
                    .labels
                    .clone()
                    .into_iter()
                    .chain(labels([(CLUSTER_NAME, self.identity.cluster)]))
                    .collect(),
                annotations: self.template.annotations.clone(),
                ..self.options.spec.clone()
            }),
            adopt: adopt_if.is_some(),
            adopt_if,
            published_address: placement.published.clone().map(Into::into),
            ..Default::default()
        }
    }

    fn ports(&self, placement: &Placement) -> Vec<v1::Port> {
        let users_endpoint =
            self.identity.object.endpoint().filter(|_| placement.published.is_none());
        let front = v1::Port {
            port: self.options.port.map_or(API_SERVER_PORT, Into::into).into(),
            target_port: API_SERVER_PORT.into(),
            preferred_node_port: users_endpoint
                .filter(|_| self.template.service_type == ServiceType::NodePort)
                .map_or(0, |endpoint| endpoint.port.into()),
            ..Default::default()
        };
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

    /// The address of `balancer` that the object's endpoint names, or that is to become its endpoint.
    pub fn published(&self, balancer: &v1::LoadBalancer) -> Option<Address> {
        let endpoint =
            self.identity.object.endpoint().or_else(|| balancer.endpoint.as_ref()?.to_model())?;
        balancer.known_addresses().find(|address| is_same(&address.endpoint, &endpoint)).or_else(
            || {
                // The addresses go with the first port, which need not be the endpoint's.
                let on_other_port =
                    balancer.ports.iter().any(|port| port.port == i32::from(endpoint.port));
                let same_host = balancer
                    .known_addresses()
                    .find(|address| endpoint.has_host(&address.endpoint.host))?;
                (on_other_port && same_host.kind != AddressKind::Node)
                    .then_some(Address { endpoint, ..same_host })
            },
        )
    }

    /// Why upstream's controller would not carry on with the Service at `placement`.
    pub fn hand_back_obstacle(&self, placement: &Placement, usual: &Placement) -> Option<String> {
        if (&placement.service, &placement.namespace) != (&usual.name, &usual.namespace) {
            return Some(format!(
                "it would look for the Service {}/{}, not {}/{}",
                usual.namespace, usual.name, placement.namespace, placement.service
            ));
        }
        let kind = if self.template.service_type == ServiceType::LoadBalancer {
            AddressKind::Ingress
        } else {
            AddressKind::ClusterIP
        };
        let same = |published: &Address| {
            published.kind == kind
                && published.endpoint.port == API_SERVER_PORT
                && crate::model::IpFamily::of(&published.endpoint.host).is_some()
        };
        let endpoint = self.identity.object.endpoint().filter(|_| {
            self.identity.adapter.rewrites_endpoint
                && !placement.published.as_ref().is_some_and(same)
        })?;
        Some(format!(
            "it would replace the endpoint {endpoint} with the Service's own IP and port {API_SERVER_PORT}"
        ))
    }
}

fn is_same(ours: &Endpoint, theirs: &Endpoint) -> bool {
    ours.port == theirs.port && ours.has_host(&theirs.host)
}
