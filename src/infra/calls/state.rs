//! Reads what `diagnosis` and `gateway` need to report a load balancer's state.

use std::sync::LazyLock;

use regex_lite::Regex;

use super::routing;
use crate::{
    infra::{
        Session,
        address::{recovery, sharing},
        diagnosis::describe,
        objects::service::Service,
    },
    model::{Address, Endpoint, LoadBalancer, Version, match_endpoint},
};

/// Matches the Service names in MetalLB's errors. With shared credentials they may be other owners', so
/// they are redacted.
static HOLDERS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"in use by [a-z0-9,/-]+").expect("it is valid"));

impl Session {
    /// `published` is checked in place of the address that is stored on the Service.
    pub async fn describe(
        &self,
        service: &Service,
        published: Option<&Address>,
        oldest: Version,
    ) -> LoadBalancer {
        let stored = if published.is_none() { service.published() } else { None };
        let published = published.or(stored.as_ref());
        let mut seen = self.cluster.observations(service, published, oldest).await;
        if let Some(address) = recovery::lost(service, service.kept_ingress(published).as_ref()) {
            seen.holder = Box::pin(self.holder(service, address)).await;
        }
        let mut balancer = describe::describe(service, &seen, published);
        if self.is_borrowed() {
            for finding in &mut balancer.findings {
                finding.message =
                    HOLDERS.replace_all(&finding.message, "in use by another Service").into();
            }
        }
        if let Some(binding) = service.binding() {
            Box::pin(routing::describe(self, service, binding, oldest, &mut balancer)).await;
        }
        balancer.managed_elsewhere = self.is_elsewhere(service);
        if let Some(owner) = balancer.owner.as_ref().filter(|_| !balancer.managed_elsewhere) {
            balancer.findings.extend(self.registry.policy().of(owner).findings(service));
            balancer.findings.extend(self.over_quota(owner, service));
        }
        if sharing::hides_backends(service) && !service.ingress.is_empty() {
            balancer.findings.extend(Box::pin(self.sharing_conflict(service)).await);
        }
        balancer
    }

    /// The address that `endpoint` names: the `remembered` one, or one that `service` has or has published.
    pub async fn match_endpoint(
        &self,
        service: Option<&Service>,
        remembered: Option<&Address>,
        endpoint: &Endpoint,
    ) -> Option<Address> {
        if let Some(remembered) = remembered.filter(|known| known.endpoint.is(endpoint)) {
            return Some(remembered.clone());
        }
        let service = service?;
        if let Some(stored) = service.published().filter(|stored| stored.endpoint.is(endpoint)) {
            return Some(stored);
        }
        let seen = Box::pin(self.cluster.observations(service, None, Version::default())).await;
        let ports: Vec<_> = service.spec.ports.iter().map(|port| port.port).collect();
        match_endpoint(endpoint, &describe::describe(service, &seen, None).addresses, &ports)
    }
}
