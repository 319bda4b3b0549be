//! Which address an Ensure keeps, and when `ADDRESS_POLICY_PREFER` lets one go.

use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::recovery;
use crate::{
    infra::objects::service::{
        ADVERTISE_HOST, AWAITS_ADDRESS, BEHIND_NAME, RELEASED, REVISION, Service,
    },
    model::{
        Address, AddressKind, AddressPolicy, Endpoint, Ensure, FindingReason, IpFamily,
        LoadBalancer, ServiceType, State,
    },
};

/// How long an address gets to come back, or to move as an edit has asked.
const GRACE_PERIOD: SignedDuration = SignedDuration::from_secs(10);

/// An address that an edit has given up. Its JSON is a stored format.
#[derive(Serialize, Deserialize)]
struct Released {
    host: String,
    at: Timestamp,
}

/// The address on record, in a placement or on `service`.
pub fn recorded(
    request: &Ensure,
    remembered: Option<&Address>,
    service: Option<&Service>,
) -> Option<Address> {
    let stored = || service.and_then(Service::published);
    if request.spec.address_policy == AddressPolicy::Keep {
        return remembered.cloned().or_else(stored);
    }
    let is_released = service.is_some_and(|service| service.meta.annotation(RELEASED).is_some());
    let mut address = stored().or_else(|| remembered.filter(|_| !is_released).cloned())?;
    // A change of port does not release the IP.
    if let (AddressKind::Ingress, Some(first)) = (address.kind, request.spec.ports.first()) {
        address.endpoint.port = first.number;
    }
    Some(address)
}

/// The ingress address behind an indirect endpoint: a DNS name, or an IP that is not the Service's.
/// `service` is the live Service, or the one rebuilt from the placement's last run.
pub fn behind_name(request: &Ensure, service: &Service) -> Option<Address> {
    let asked = request.spec.load_balancer_ip.map(|ip| ip.to_string());
    let is_asked = |endpoint: &Endpoint| asked.as_ref().is_some_and(|ip| endpoint.has_host(ip));
    let is_indirect = match (&request.published, &request.endpoint_in_use) {
        (Some(published), _) => published.kind.is_name(),
        (None, endpoint) => endpoint.as_ref().is_some_and(|endpoint| !is_asked(endpoint)),
    };
    if !is_indirect || request.spec.address_policy == AddressPolicy::Prefer {
        return None;
    }
    let port = service.spec.ports.first()?.port;
    let mut held = service.ingress_hosts().map(|host| Address {
        kind: AddressKind::Ingress,
        endpoint: Endpoint { host: host.into(), port },
    });
    let first = held.next();
    // Setting `loadBalancerIP` to the current address accepts it in place of the stored one.
    let accepted =
        first.clone().into_iter().chain(held).find(|address| is_asked(&address.endpoint));
    accepted.or_else(|| service.stored(BEHIND_NAME)).or(first)
}

/// Whether the endpoint is now another kind of address than `recorded`, as after a change from `ClusterIP`
/// to `LoadBalancer`. A caller without a placement has already been given the new one.
pub fn is_outdated(recorded: &Address, service: &Service) -> bool {
    let kind = match service.spec.service_type {
        _ if service.gateway_host().is_some() => AddressKind::Gateway,
        _ if service.meta.annotation(ADVERTISE_HOST).is_some() => AddressKind::Advertised,
        ServiceType::LoadBalancer => AddressKind::Ingress,
        ServiceType::NodePort => AddressKind::Node,
        ServiceType::ClusterIP | ServiceType::ExternalName => AddressKind::ClusterIP,
    };
    recorded.kind != kind
}

/// The address that `service` has, unless it is about to give that up.
pub fn present(service: &Service, balancer: &LoadBalancer, now: Timestamp) -> Option<Address> {
    let address = balancer.endpoint()?;
    let is_going = |released: Released| {
        address.endpoint.has_host(&released.host) && released.at + GRACE_PERIOD > now
    };
    (!service.stored(RELEASED).is_some_and(is_going)).then(|| address.clone())
}

/// For how much longer an address that was released may still move.
pub fn moving_for(service: &Service, now: Timestamp) -> Option<Duration> {
    grace_left(service.stored::<Released>(RELEASED)?.at, now)
}

/// The remaining grace period for a lost address, if `request` would give it up afterwards.
pub fn waiting_for(request: &Ensure, service: &Service, now: Timestamp) -> Option<Duration> {
    let may_forfeit = request.spec.address_policy == AddressPolicy::Prefer;
    grace_left(recovery::since(service).filter(|_| may_forfeit)?, now)
}

fn grace_left(since: Timestamp, now: Timestamp) -> Option<Duration> {
    (GRACE_PERIOD - now.duration_since(since)).try_into().ok()
}

/// Whether `balancer` has lost its published address for good.
pub fn is_forfeited(service: &Service, balancer: &LoadBalancer, now: Timestamp) -> bool {
    use FindingReason::{AddressChanged, AddressPoolExhausted, AddressUnavailable, ProviderError};
    let is_ready = balancer.state == State::Ready;
    let Some(lost) = recovery::lost(service, balancer.published.as_ref()) else {
        let is_ingress = balancer
            .published
            .as_ref()
            .is_some_and(|published| published.kind == AddressKind::Ingress);
        return !is_ingress && is_ready && balancer.has_finding(AddressChanged);
    };
    // No implementation can be asked for a hostname.
    let has_waited = IpFamily::of(&lost.host).is_none()
        || recovery::since(service).is_some_and(|since| now.duration_since(since) >= GRACE_PERIOD);
    // The first finding is the cause. Later ones can be about the EndpointSlices.
    let cause = balancer.findings.first().map(|cause| cause.reason);
    let is_refused = matches!(cause, Some(ProviderError | AddressPoolExhausted));
    balancer.has_finding(AddressUnavailable) || (has_waited && (is_refused || is_ready))
}

/// Whether the caller's own user has changed the spec, as far as its `revision` tells.
pub fn is_own_edit(request: &Ensure, service: &Service) -> bool {
    let stored = service.meta.annotation(REVISION);
    let revision = request.spec.revision.as_deref();
    revision.is_none() || stored.is_some_and(|stored| Some(stored) != revision)
}

/// `request` without its published address, if the address policy is Prefer and the caller itself changed
/// the spec.
pub fn release(request: &Ensure, service: &Service, now: Timestamp) -> Option<Ensure> {
    let published = request.published.as_ref().filter(|_| {
        request.spec.address_policy == AddressPolicy::Prefer
            && is_own_edit(request, service)
            && service.is_owned_by(&request.target.owner)
    })?;
    let mut next = Ensure { published: None, defers_record: false, ..request.clone() };
    let released = Released { host: published.endpoint.host.clone(), at: now };
    next.marks.extend(marks(&next));
    next.marks.push((RELEASED, Some(json!(released).to_string())));
    Some(next)
}

/// The annotations that record `request`'s address policy. `None` removes one.
pub fn marks(request: &Ensure) -> Vec<(&'static str, Option<String>)> {
    let awaits_address = request.is_plain()
        && request.spec.publishes()
        && request.published.is_none()
        && request.endpoint_in_use.is_none();
    let mut marks = vec![
        (REVISION, request.spec.revision.clone()),
        (AWAITS_ADDRESS, awaits_address.then(|| "true".into())),
    ];
    if request.published.is_some() && !request.defers_record {
        marks.push((RELEASED, None));
    }
    marks
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        infra::diagnosis::describe::{Observations, describe},
        model::{Owner, Spec},
    };

    fn address(host: &str) -> Address {
        Address { kind: AddressKind::Ingress, endpoint: Endpoint { host: host.into(), port: 80 } }
    }

    fn service(ip: &str, annotations: &serde_json::Value) -> Service {
        let spec = json!({"type": "LoadBalancer", "ports": [{"port": 80}]});
        let status = json!({"loadBalancer": {"ingress": [{"ip": ip}]}});
        let service =
            json!({"metadata": {"annotations": annotations}, "spec": spec, "status": status});
        serde_json::from_value(service).unwrap()
    }

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn request(address_policy: AddressPolicy, revision: Option<&str>) -> Ensure {
        let spec = Spec { address_policy, revision: revision.map(Into::into), ..Spec::default() };
        Ensure { spec, published: Some(address("192.0.2.1")), ..Ensure::default() }
    }

    #[test]
    fn only_the_callers_own_edit_releases_an_address() {
        use AddressPolicy::{Keep, Prefer};
        for (policy, stored, sent, releases) in [
            (Keep, None, None, false),
            (Prefer, None, None, true),
            (Prefer, Some("a"), Some("a"), false),
            (Prefer, None, Some("a"), false),
            (Prefer, Some("a"), Some("b"), true),
        ] {
            let mut service =
                service("192.0.2.1", &json!({"infralb.io/owner": Owner::default().to_string()}));
            service
                .meta
                .annotations
                .extend(stored.map(|stored: &str| (REVISION.into(), stored.into())));
            assert_eq!(
                release(&request(policy, sent), &service, at(0)).is_some(),
                releases,
                "{stored:?} {sent:?}"
            );
        }
    }

    #[test]
    fn a_released_address_is_published_again_only_if_it_stays() {
        let released = json!({RELEASED: json!({"host": "192.0.2.1", "at": at(0)}).to_string()});
        for (ip, second, is_published) in
            [("192.0.2.1", 9, false), ("192.0.2.1", 10, true), ("192.0.2.2", 0, true)]
        {
            let service = service(ip, &released);
            let balancer = describe(&service, &Observations::default(), None);
            assert_eq!(present(&service, &balancer, at(second)).is_some(), is_published);
        }
    }

    #[test]
    fn a_lost_address_is_waited_for_unless_it_cannot_be_had() {
        use FindingReason::{
            AddressChanged, AddressUnavailable, NoProviderResponse, ProviderError,
        };
        let step = json!({"step": "asking", "substitute": null, "since": at(0), "held": false});
        let service = service("", &json!({"infralb.io/recovery": step.to_string()}));
        for (findings, second, is_given_up) in [
            (&[ProviderError, AddressChanged][..], 9, false),
            (&[AddressChanged, AddressUnavailable], 0, true),
            (&[ProviderError, AddressChanged], 10, true),
            (&[NoProviderResponse, ProviderError, AddressChanged], 60, false),
        ] {
            let mut balancer =
                describe(&service, &Observations::default(), Some(&address("192.0.2.1")));
            balancer.findings = findings.iter().map(|reason| reason.finding("", "")).collect();
            assert_eq!(is_forfeited(&service, &balancer, at(second)), is_given_up, "{findings:?}");
        }
    }
}
