//! Validates a request against the policy. What a running Service already has is never refused, since that
//! would also block updates to its backends and ports.

use super::{
    OwnerPolicy,
    addresses::{Ask, asks},
    is_valid_label,
};
use crate::{
    infra::{
        address::{guard::Guard, selection},
        objects::service::{MetaKey, Service},
    },
    model::{
        AddressKind, Ensure, Error, Finding, FindingReason, Imposed, IpFamily, Reason, Result,
        ServiceType, Spec,
        annotations::may_restrict,
        labels, same_host,
        text::{quote, some_of},
    },
};

impl OwnerPolicy<'_> {
    /// Refuses the annotations that the file denies to everyone, also on a running Service.
    pub fn admit_spec(self, spec: &Spec) -> Result<()> {
        let keys = spec.annotations.keys();
        deny_annotations(
            &keys.filter(|key| self.policy.annotations.denies(key)).collect::<Vec<_>>(),
        )
    }

    /// Refuses what the owner's rule does not allow. `current` is the Service that would be changed.
    pub fn admit(self, request: &Ensure, current: Option<&Service>) -> Result<()> {
        let mut denied = Vec::new();
        for (key, value) in &request.spec.annotations {
            let has_it = current.is_some_and(|service| service.meta.annotation(key) == Some(value));
            if self.rule.annotations.denies(key) && !has_it {
                denied.push(key);
            }
        }
        deny_annotations(&denied)?;
        self.admit_addresses(request, current)?;
        if self.rule.node_ports == Some(false) && takes_node_ports(request, current) {
            return Err(Reason::PolicyDenied.error(format!(
                "the server's policy gives {} no further node ports. Use type LoadBalancer or ClusterIP without a node port, or ask the operator to allow them.",
                self.owner
            )));
        }
        Ok(())
    }

    /// Filters `inherited`, which a caller could have forged, for a recreated Service. Denied annotations
    /// are dropped, and its address is requested separately. Fails if dropping one could widen access.
    pub fn admit_inherited(self, mut inherited: Spec) -> Result<Spec> {
        let imposed = self.imposed();
        let mut denied = Vec::new();
        inherited.annotations.retain(|key, value| {
            if imposed.annotations.contains_key(key) {
                return false;
            }
            let spec =
                Spec { annotations: labels([(key.as_str(), value.as_str())]), ..Spec::default() };
            let is_allowed = self.admit_spec(&spec).is_ok()
                && self.admit(&Ensure { spec, ..Ensure::default() }, None).is_ok();
            if !is_allowed
                && may_restrict(key, value)
                && !selection::locates_address(key)
                && !selection::notes_pool(key)
            {
                denied.push(key.clone());
            }
            is_allowed || selection::notes_pool(key)
        });
        if denied.is_empty() {
            return Ok(inherited);
        }
        Err(Reason::PolicyDenied.error(format!(
            "the Service was not made again, because it ran with the annotation {}, which the server's policy denies. Ask the operator to allow it, or delete the load balancer and make a new one.",
            some_of(&denied)
        )))
    }

    fn admit_addresses(self, request: &Ensure, current: Option<&Service>) -> Result<()> {
        let ip = request.spec.load_balancer_ip.map(|ip| ip.to_string());
        let mut asked = asks(ip.as_deref(), &request.spec.annotations);
        // A published IP that the Service lacks is asked for.
        if let Some(published) = request.kept_ingress()
            && IpFamily::of(&published.endpoint.host).is_some()
        {
            asked.push(Ask { by: "placement", address: &published.endpoint.host });
        }
        for ask in asked {
            if !self.allows_address(ask.address)
                && !current.is_some_and(|service| has(service, ask))
            {
                return Err(self.address_denied(ask));
            }
        }
        Ok(())
    }

    fn address_denied(self, Ask { by, address }: Ask) -> Error {
        let field = match by {
            "placement" => by,
            "loadBalancerIP" => "spec.load_balancer_ip",
            _ => "spec.annotations",
        };
        denied(
            field,
            format!(
                "the server's policy does not let {} ask for the address {} (by {by}). Ask for one of its own or for none, or ask the operator to add it to `addresses` in this owner's rule.",
                self.owner,
                quote(address)
            ),
        )
    }

    /// Says what `service` has, or lacks, against the policy.
    pub fn findings(self, service: &Service) -> impl Iterator<Item = Finding> + use<> {
        let too_long = self.labels().find(|label| !is_valid_label(label)).map(|(key, _)| {
            FindingReason::PolicyDeferred.finding(
                format!(
                    "The policy's label {} is left off {}, because {{owner}} makes it too long.",
                    quote(&key),
                    service.place()
                ),
                "Shorten it in the policy: Kubernetes allows 63 characters.",
            )
        });
        [deferred(service, &self.imposed()), self.tolerated(service), too_long]
            .into_iter()
            .flatten()
    }

    /// Names what the rule would refuse on a new Service.
    fn tolerated(self, service: &Service) -> Option<Finding> {
        let mut kept = Vec::new();
        for key in service.meta.annotations.keys() {
            let is_callers = || {
                let applied = service.applied();
                applied.annotations.contains(key)
                    && !applied.policy.contains(&MetaKey::Annotation(key.clone()))
            };
            if self.rule.annotations.denies(key) && is_callers() {
                kept.push(format!("the annotation {key}"));
            }
        }
        // This runs for every reply, so skip the annotation lookups unless a rule lists addresses.
        if self.policy.rules.iter().any(|rule| rule.addresses.is_some()) {
            for ask in asks_of(service) {
                if !self.allows_address(ask.address) && has(service, ask) {
                    kept.push(format!("its request for {}", quote(ask.address)));
                }
            }
        }
        if self.rule.node_ports == Some(false) && service.spec.service_type == ServiceType::NodePort
        {
            kept.push("the type NodePort".into());
        }
        (!kept.is_empty()).then(|| {
            FindingReason::PolicyDeferred.finding(
                format!("{} keeps {}, which the policy refuses to new Services.", service.place(), some_of(&kept)),
                "Allow that in the owner's rule or stop asking for it. Until then, the Service cannot be made again if it is deleted.",
            )
        })
    }
}

fn deny_annotations(keys: &[&String]) -> Result<()> {
    if keys.is_empty() {
        return Ok(());
    }
    Err(denied(
        "spec.annotations",
        format!(
            "the server's policy denies the annotation {}. Remove it, or ask the operator to allow it.",
            some_of(keys)
        ),
    ))
}

fn denied(field: &str, message: String) -> Error {
    Reason::PolicyDenied.error(message).about(field, "is denied by the policy")
}

fn asks_of(service: &Service) -> Vec<Ask<'_>> {
    asks(service.spec.load_balancer_ip.as_deref(), &service.meta.annotations)
}

/// Whether the address is the Service's already. A stored one was admitted when it was stored, and
/// a cloud can show a hostname for the IP that was asked for.
fn has(service: &Service, ask: Ask) -> bool {
    let stored = service.kept_ingress(service.published().as_ref());
    let is_stored = stored.is_some_and(|stored| stored.endpoint.has_host(ask.address));
    is_stored
        || service.ingress_hosts().any(|host| same_host(host, ask.address))
        || (!service.ingress.is_empty() && asks_of(service).contains(&ask))
}

/// Whether the request would take a node port although `allocateLoadBalancerNodePorts` is false.
fn takes_node_ports(request: &Ensure, current: Option<&Service>) -> bool {
    let spec = &request.spec;
    let ports = current.iter().flat_map(|service| &service.spec.ports);
    let held: Vec<_> = ports.filter_map(|port| port.node_port).collect();
    let service_type = spec.service_type.or(current.map(|service| service.spec.service_type));
    let asks_again = current.is_none()
        && request.published.as_ref().is_some_and(|published| published.kind == AddressKind::Node);
    asks_again
        || (service_type == Some(ServiceType::NodePort) && spec.ports.len() > held.len())
        || spec.ports.iter().filter_map(|port| port.node).any(|asked| !held.contains(&asked))
}

/// Names the part of `imposed` that `service` lacks because it would cost an address.
fn deferred(service: &Service, imposed: &Imposed) -> Option<Finding> {
    let mut left_off = Vec::new();
    if let Some(class) = &imposed.class
        && service.spec.service_type == ServiceType::LoadBalancer
        && service.spec.load_balancer_class.as_ref() != Some(class)
    {
        left_off.push(format!("the class {class}"));
    }
    for key in MetaKey::all(&imposed.labels, &imposed.annotations) {
        let value = key.get(&imposed.labels, &imposed.annotations);
        if key.get(&service.meta.labels, &service.meta.annotations) == value {
            continue;
        }
        let mut next = service.clone();
        key.set(&mut next.meta.labels, &mut next.meta.annotations, value);
        if Guard::all(service).address_loss(&next).is_some() {
            left_off.push(key.to_string());
        }
    }
    (!left_off.is_empty()).then(|| {
        FindingReason::PolicyDeferred.finding(
            format!("The policy sets {}, which is left off {} because it could take its address away.", some_of(&left_off), service.place()),
            "Nothing is needed: the policy holds for new Services. To apply it here, delete the load balancer and make it again, with a new address.",
        )
    })
}
