//! Fills in what a server of the first release leaves out of its replies, for a rolling upgrade.

use super::{status::CallError, v1};
use crate::model::{FindingReason, Reason, match_endpoint};

/// Such a server ignores `allow_absent`, and has the namespace in its error.
pub fn absent(
    request: &v1::GetEndpointRequest,
    error: CallError,
) -> Result<v1::GetEndpointResponse, CallError> {
    match (&error.namespace, request.r#ref.clone()) {
        (Some(namespace), Some(target))
            if request.allow_absent && error.is(Reason::ServiceNotFound) =>
        {
            let target =
                v1::LoadBalancerRef { owner: None, namespace: namespace.clone(), ..target };
            let absent = v1::LoadBalancer {
                r#ref: Some(target),
                state: v1::State::Absent.into(),
                ..Default::default()
            };
            Ok(v1::GetEndpointResponse { load_balancer: Some(absent), ..Default::default() })
        }
        _ => Err(error),
    }
}

/// Such a server neither rates its findings nor matches an endpoint.
pub fn complete(balancer: &mut v1::LoadBalancer, endpoint_in_use: Option<&v1::Endpoint>) {
    if !balancer.version.is_empty() {
        return;
    }
    let is_ready = balancer.state() == v1::State::Ready;
    for finding in &mut balancer.findings {
        let Ok(reason) = finding.reason.parse::<FindingReason>() else { continue };
        let usual = reason.finding("", "");
        finding.severity =
            if is_ready { usual.severity_when_ready() } else { usual.severity }.into();
        finding.stage = usual.stage.into();
    }
    let addresses: Vec<_> = balancer.known_addresses().collect();
    let ports: Vec<_> =
        balancer.ports.iter().filter_map(|port| port.port.try_into().ok()).collect();
    let endpoint = endpoint_in_use.and_then(v1::Endpoint::to_model);
    let matched = endpoint.and_then(|endpoint| match_endpoint(&endpoint, &addresses, &ports));
    balancer.published_address = matched.map(Into::into);
}
