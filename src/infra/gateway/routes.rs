//! Decides which routes a Service has, and whose a route is: desired + observed → steps.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    caches::Routes,
    objects::{GROUP, Reference, Route, RouteRule, RouteSpec, SERVICE},
};
use crate::{
    infra::service::{MANAGED_BY, MANAGER, OWNER, Service},
    k8s::Record,
    model::{Binding, Place, Protocol, name::short_hash},
};

/// One load balancer's name on a gateway, and the ports that go with it.
pub struct HostClaim {
    pub place: Place,
    pub binding: Binding,
    pub wanted: Vec<Wanted>,
    owner: String,
    /// The Service's. Empty where that has yet to be made.
    uid: String,
}

/// The route of one port.
pub struct Wanted {
    pub name: String,
    pub port: u16,
}

pub enum RouteWrite {
    Create { name: String, manifest: Value },
    Patch(Arc<Route>, Value),
    Delete(Arc<Route>),
}

impl RouteWrite {
    pub fn name(&self) -> &str {
        match self {
            Self::Create { name, .. } => name,
            Self::Patch(route, _) | Self::Delete(route) => &route.metadata.name,
        }
    }
}

/// It follows from the host, so that within a namespace Kubernetes itself refuses a second route
/// for one name. This is a stored format.
fn route_name(host: &str, port: u16) -> String {
    let first_label = host.split('.').next().unwrap_or_default();
    format!("{first_label}-{port}-{}", short_hash(host))
}

impl HostClaim {
    pub fn new(place: Place, owner: String, uid: &str, binding: Binding, ports: &[u16]) -> Self {
        let wanted = match &binding.host {
            Some(host) => {
                ports.iter().map(|&port| Wanted { name: route_name(host, port), port }).collect()
            }
            None => Vec::new(),
        };
        Self { place, binding, wanted, owner, uid: uid.into() }
    }

    /// Ports that others have added to the Service get no route.
    pub fn of(service: &Service, binding: Binding) -> Self {
        let applied = service.applied().ports;
        let mut ports: Vec<_> = service.spec.ports.iter().map(|port| port.port).collect();
        ports.retain(|port| applied.contains_key(&format!("{port}/{}", Protocol::Tcp)));
        let owner = service.meta.annotation(OWNER).unwrap_or_default();
        Self::new(service.place(), owner.into(), &service.meta.uid, binding, &ports)
    }

    pub fn concerns(&self, route: &Route) -> bool {
        self.has_host(route) || self.has_name(route) || self.has_label(route)
    }

    /// By its marks or, where someone has stripped those, by its name and its owner reference.
    pub fn owns(&self, route: &Route) -> bool {
        (self.has_label(route) && route.is_marked(&self.place.service, &self.owner))
            || (self.has_name(route) && self.has_reference(route))
    }

    fn has_host(&self, route: &Route) -> bool {
        self.binding.host.as_ref().is_some_and(|host| route.spec.hostnames.contains(host))
    }

    fn has_name(&self, route: &Route) -> bool {
        route.metadata.namespace == self.place.namespace
            && self.wanted.iter().any(|wanted| wanted.name == route.metadata.name)
    }

    fn has_label(&self, route: &Route) -> bool {
        route.metadata.namespace == self.place.namespace
            && route.service() == Some(&self.place.service)
    }

    fn has_reference(&self, route: &Route) -> bool {
        route.metadata.owner_references.iter().any(|owner| owner.uid == self.uid)
    }

    /// Another's route that keeps this name from being given out.
    pub fn holder<'a>(&self, routes: &'a Routes) -> Option<&'a Route> {
        let holds = |route: &&Route| {
            let is_neighbour = route.metadata.namespace == self.place.namespace;
            self.has_name(route)
                || (self.has_host(route)
                    && (is_neighbour || !self.ports_on_gateway(route).is_empty()))
        };
        routes.others.iter().map(|route| &**route).find(holds)
    }

    /// Another's route that takes this name's traffic, or has the name of one of its routes.
    pub fn duplicate<'a>(&self, routes: &'a Routes) -> Option<&'a Route> {
        let is_wanted = |port: &Option<u16>| {
            port.is_none_or(|port| self.wanted.iter().any(|wanted| wanted.port == port))
        };
        let clashes = |route: &&Route| {
            self.has_name(route)
                || (self.has_host(route) && self.ports_on_gateway(route).iter().any(is_wanted))
        };
        routes.others.iter().map(|route| &**route).find(clashes)
    }

    /// `None` stands for all ports. A route that the gateway refuses takes no traffic.
    fn ports_on_gateway(&self, route: &Route) -> Vec<Option<u16>> {
        let gateway = &self.binding.gateway;
        if route.verdict(gateway).is_some_and(|verdict| verdict.status == "False") {
            return Vec::new();
        }
        let parents = route.spec.parent_refs.iter();
        parents
            .filter(|parent| route.gateway_of(parent) == *gateway)
            .map(|parent| parent.port)
            .collect()
    }

    /// Two replicas can give one name out at once in two namespaces. The later route then yields.
    pub fn is_second(&self, routes: &Routes) -> bool {
        let age = |route: &Route| (route.metadata.creation_timestamp, route.key());
        self.duplicate(routes).is_some_and(|other| {
            other.service().is_some() && routes.own.iter().all(|own| age(own) > age(other))
        })
    }

    /// Whether `route` sends the host's traffic on `port` to the Service.
    pub fn is_carried_by(&self, route: &Route, port: u16) -> bool {
        let wanted = self.spec(port, None);
        route.spec.hostnames == wanted.hostnames
            && route.spec.rules == wanted.rules
            && route.spec.parent_refs.contains(&wanted.parent_refs[0])
    }

    fn spec(&self, port: u16, current: Option<&Route>) -> RouteSpec {
        let gateway = &self.binding.gateway;
        let mut parent_refs = vec![Reference {
            group: GROUP.into(),
            kind: "Gateway".into(),
            namespace: Some(gateway.namespace.clone()),
            name: gateway.name.clone(),
            port: Some(port),
            ..Reference::default()
        }];
        // On a move to another Gateway, the one that works stays until the new one accepts.
        if let Some(route) = current
            && route.verdict(gateway).is_none_or(|verdict| verdict.status != "True")
        {
            for parent in &route.spec.parent_refs {
                let earlier = route.gateway_of(parent);
                if earlier != *gateway
                    && route.last_verdict(&earlier).is_some_and(|verdict| verdict.status == "True")
                {
                    parent_refs.push(parent.clone());
                }
            }
        }
        let backend = Reference {
            kind: "Service".into(),
            name: self.place.service.clone(),
            port: Some(port),
            weight: Some(1),
            ..Reference::default()
        };
        RouteSpec {
            hostnames: Vec::from_iter(self.binding.host.clone()),
            parent_refs,
            rules: vec![RouteRule { backend_refs: vec![backend] }],
        }
    }

    /// The owner reference has Kubernetes remove the route if anyone else deletes the Service.
    fn metadata(&self) -> Value {
        let service = &self.place.service;
        json!({
            "labels": {MANAGED_BY: MANAGER, SERVICE: service},
            "annotations": {OWNER: self.owner},
            "ownerReferences": [{"apiVersion": "v1", "kind": "Service", "name": service, "uid": self.uid}],
        })
    }

    fn has_metadata(&self, route: &Route) -> bool {
        route.is_marked(&self.place.service, &self.owner)
            && self.has_reference(route)
            && route.metadata.label(MANAGED_BY) == Some(MANAGER)
    }

    /// Deletions come last, so that a failure leaves the old routes working.
    pub fn steps(&self, routes: &Routes) -> Vec<RouteWrite> {
        let mut steps = Vec::new();
        for Wanted { name, port } in &self.wanted {
            let current = routes.own.iter().find(|route| route.metadata.name == *name);
            let spec = self.spec(*port, current.map(|route| &**route));
            if current.is_some_and(|route| route.spec == spec && self.has_metadata(route)) {
                continue;
            }
            let mut body = json!({"metadata": self.metadata(), "spec": spec});
            if let Some(route) = current {
                steps.push(RouteWrite::Patch(route.clone(), body));
            } else {
                body["apiVersion"] = routes.kind.api_version.into();
                body["kind"] = routes.kind.name.into();
                body["metadata"]["name"] = name.as_str().into();
                steps.push(RouteWrite::Create { name: name.clone(), manifest: body });
            }
        }
        let surplus = routes.own.iter().filter(|route| !self.has_name(route));
        steps.extend(deletions(surplus));
        steps
    }
}

pub fn deletions<'a>(routes: impl IntoIterator<Item = &'a Arc<Route>>) -> Vec<RouteWrite> {
    let routes = routes.into_iter().filter(|route| !route.metadata.is_deleting());
    routes.cloned().map(RouteWrite::Delete).collect()
}
