//! Decides which routes a Service needs and which it owns: desired + observed → writes.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::{Value, json};

use super::{
    listeners::{Attachment, attachment},
    objects::{GROUP, Gateway, Reference, Route, RouteRule, RouteSpec, SERVICE},
};
use crate::{
    infra::objects::service::{MANAGED_BY, MANAGER, OWNER, Service},
    k8s::Kind,
    model::{
        Binding, Place, Protocol, RouteKind,
        name::{concrete, short_hash},
    },
};

/// One load balancer's names on a gateway, and the ports that go with them.
pub struct HostClaim {
    pub place: Place,
    pub binding: Binding,
    pub wanted: Vec<Wanted>,
    owner: String,
    /// The Service's UID. Empty before the Service is created.
    uid: String,
}

/// The routes relevant to one load balancer.
#[derive(Default)]
pub struct Routes {
    /// The kinds that were read.
    pub served: BTreeMap<RouteKind, Served>,
    pub own: Vec<Arc<Route>>,
    /// Others' routes that have one of its hosts, or the name of one of its routes.
    pub others: Vec<Arc<Route>>,
}

pub struct Served {
    pub version: Kind,
    /// A `resourceVersion` at which a missing route was missing.
    pub as_of: u64,
}

/// The route of one host and port. Hosts share no route, so that an edit of one cannot disturb another.
pub struct Wanted {
    pub name: String,
    pub host: String,
    pub port: u16,
    pub kind: RouteKind,
}

impl Wanted {
    fn is(&self, route: &Route) -> bool {
        self.name == route.metadata.name && self.kind == route.kind
    }

    pub fn find<'a>(&self, routes: &'a [Arc<Route>]) -> Option<&'a Arc<Route>> {
        routes.iter().find(|route| self.is(route))
    }
}

pub enum RouteWrite {
    Create { version: Kind, name: String, manifest: Value },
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

    pub fn version(&self) -> Kind {
        match self {
            Self::Create { version, .. } => *version,
            Self::Patch(route, _) | Self::Delete(route) => route.served(),
        }
    }
}

/// Derived from the host, so that the API server rejects a second route for it in one namespace. This is a
/// stored format.
fn route_name(host: &str, port: u16) -> String {
    let first_label = concrete(host.split('.').next().unwrap_or_default());
    format!("{first_label}-{port}-{}", short_hash(host))
}

/// Whether `route` is as infralb writes it: named after its host, and with its Service as its owner.
pub fn is_canonical(route: &Route) -> bool {
    let port = route.spec.parent_refs.first().and_then(|parent| parent.port);
    let is_named = |(host, port): (&String, u16)| route.metadata.name == route_name(host, port);
    route.spec.hostnames.len() == 1
        && route.spec.hostnames.first().zip(port).is_some_and(is_named)
        && route.metadata.owner_references.iter().any(|owner| Some(&*owner.name) == route.service())
}

impl HostClaim {
    /// `ports` count only for a binding that lists none itself.
    pub fn new(place: Place, owner: String, uid: &str, binding: Binding, ports: &[u16]) -> Self {
        let ports: Vec<_> = match &binding.web {
            Some(web) => web.ports.clone().into_iter().collect(),
            None => ports.iter().map(|&port| (port, RouteKind::Tls)).collect(),
        };
        let mut wanted = Vec::new();
        for host in binding.names() {
            wanted.extend(ports.iter().map(|&(port, kind)| Wanted {
                name: route_name(host, port),
                host: host.clone(),
                port,
                kind,
            }));
        }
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

    /// Whether `route` is this load balancer's: by its label and owner annotation or, if those were
    /// removed, by its name and its owner reference or backends.
    pub fn owns(&self, route: &Route) -> bool {
        (self.has_label(route) && route.is_marked(&self.place.service, &self.owner))
            || (self.has_name(route) && (self.has_reference(route) || self.is_unmarked_twin(route)))
    }

    fn has_host(&self, route: &Route) -> bool {
        self.binding.names().iter().any(|host| route.spec.hostnames.contains(host))
    }

    fn has_name(&self, route: &Route) -> bool {
        route.metadata.namespace == self.place.namespace
            && self.wanted.iter().any(|wanted| wanted.is(route))
    }

    fn has_label(&self, route: &Route) -> bool {
        route.metadata.namespace == self.place.namespace
            && route.service() == Some(&self.place.service)
    }

    fn has_reference(&self, route: &Route) -> bool {
        route.metadata.owner_references.iter().any(|owner| owner.uid == self.uid)
    }

    fn is_unmarked_twin(&self, route: &Route) -> bool {
        let mut backends = route.spec.rules.iter().flat_map(|rule| &rule.backend_refs).peekable();
        route.metadata.annotation(OWNER).is_none_or(|owner| owner == self.owner)
            && backends.peek().is_some()
            && backends.all(|backend| {
                backend.name == self.place.service
                    && backend.namespace.as_ref().is_none_or(|named| *named == self.place.namespace)
            })
    }

    /// Another's route that blocks `host`. A route managed by infralb blocks it on every port.
    pub fn holder<'a>(
        &self,
        host: &str,
        routes: &'a Routes,
        gateway: Option<&Gateway>,
    ) -> Option<&'a Route> {
        let holds = |route: &&Route| {
            route.service().is_some()
                && route.spec.hostnames.iter().any(|theirs| theirs == host)
                && self.parents(route).next().is_some()
        };
        let mut wanted = self.wanted.iter().filter(|wanted| wanted.host == host);
        (wanted.find_map(|wanted| self.duplicate(wanted, routes, gateway)))
            .or_else(|| routes.others.iter().map(|route| &**route).find(holds))
    }

    /// Another's route that takes the traffic of `wanted`, or has its object name.
    pub fn duplicate<'a>(
        &self,
        wanted: &Wanted,
        routes: &'a Routes,
        gateway: Option<&Gateway>,
    ) -> Option<&'a Route> {
        let Wanted { host, port, kind, .. } = wanted;
        let shares_listener = |route: &Route, parent: &Reference| match gateway {
            Some(gateway) => {
                let origin = route.metadata.namespace.as_str().into();
                matches!(
                    attachment(gateway, parent, origin, host, (*port, *kind)),
                    Attachment::On(_)
                )
            }
            None => parent.port.is_none_or(|named| named == *port),
        };
        let clashes = |route: &&Route| {
            (wanted.is(route) && route.metadata.namespace == self.place.namespace)
                || (route.kind == *kind
                    && route.spec.hostnames.contains(host)
                    && self.parents(route).any(|parent| shares_listener(route, parent)))
        };
        routes.others.iter().map(|route| &**route).find(clashes)
    }

    /// The `parentRefs` of `route` to this Gateway. Empty if the Gateway has rejected the route.
    fn parents<'a>(&'a self, route: &'a Route) -> impl Iterator<Item = &'a Reference> {
        let gateway = &self.binding.gateway;
        let is_refused =
            route.accepted_condition(gateway).is_some_and(|verdict| verdict.status == "False");
        route
            .spec
            .parent_refs
            .iter()
            .filter(move |parent| !is_refused && route.gateway_of(parent) == *gateway)
    }

    /// Whether `route` sends the traffic of `wanted` to the Service.
    pub fn is_carried_by(&self, route: &Route, wanted: &Wanted) -> bool {
        let wanted = self.spec(wanted, None);
        route.spec.hostnames == wanted.hostnames
            && route.spec.rules == wanted.rules
            && route.spec.parent_refs.contains(&wanted.parent_refs[0])
    }

    /// The desired route spec. `moving` is the current route, while this Gateway does not carry the traffic
    /// yet.
    fn spec(&self, wanted: &Wanted, moving: Option<&Route>) -> RouteSpec {
        let port = wanted.port;
        let gateway = &self.binding.gateway;
        let mut parent_refs = vec![Reference {
            group: GROUP.into(),
            kind: "Gateway".into(),
            namespace: Some(gateway.namespace.clone()),
            name: gateway.name.clone(),
            port: Some(port),
            ..Reference::default()
        }];
        // While moving to another Gateway, keep the old parents that accepted the route. If there are none,
        // keep the original parent unless it has rejected the route.
        if let Some(route) = moving {
            let earlier = || {
                route.spec.parent_refs.iter().filter(|parent| route.gateway_of(parent) != *gateway)
            };
            let verdict = |parent| route.last_accepted_condition(&route.gateway_of(parent));
            parent_refs.extend(
                earlier()
                    .filter(|parent| {
                        verdict(parent).is_some_and(|verdict| verdict.status == "True")
                    })
                    .cloned(),
            );
            if parent_refs.len() == 1
                && route.metadata.owner_references.iter().any(|owner| owner.uid == self.uid)
            {
                parent_refs.extend(
                    earlier().next_back().filter(|parent| verdict(parent).is_none()).cloned(),
                );
            }
        }
        let backend = Reference {
            kind: "Service".into(),
            name: self.place.service.clone(),
            port: Some(port),
            weight: Some(1),
            ..Reference::default()
        };
        let every_path = || json!({"path": {"type": "PathPrefix", "value": "/"}});
        let matches = Vec::from_iter((wanted.kind == RouteKind::Http).then(every_path));
        RouteSpec {
            hostnames: vec![wanted.host.clone()],
            parent_refs,
            rules: vec![RouteRule { matches, backend_refs: vec![backend] }],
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

    /// Deletions come last, so that a failure leaves the old routes working. `works` says whether
    /// this Gateway carries the traffic.
    pub fn steps(&self, routes: &Routes, works: bool) -> Vec<RouteWrite> {
        let mut steps = Vec::new();
        for wanted in &self.wanted {
            let current = wanted.find(&routes.own);
            let spec = self.spec(wanted, current.map(|route| &**route).filter(|_| !works));
            if current.is_some_and(|route| route.spec == spec && self.has_metadata(route)) {
                continue;
            }
            let mut body = json!({"metadata": self.metadata(), "spec": spec});
            if let Some(route) = current {
                steps.push(RouteWrite::Patch(route.clone(), body));
            } else if let Some(&Served { version, .. }) = routes.served.get(&wanted.kind) {
                let name = wanted.name.clone();
                body["apiVersion"] = version.api_version.into();
                body["kind"] = version.name.into();
                body["metadata"]["name"] = name.as_str().into();
                steps.push(RouteWrite::Create { version, name, manifest: body });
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
