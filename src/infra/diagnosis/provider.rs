//! What load balancer implementations report, and what it means: observations → findings.
//!
//! Supporting another implementation is a matter of rows in the tables of [`causes`] and
//! `address::selection`.

mod causes;
#[cfg(test)]
mod tests;

use std::{cmp::Reverse, sync::Arc};

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use self::causes::Cause;
use crate::{
    infra::{
        address::selection::CONDITIONS,
        objects::{observed::Event, service::Service},
    },
    k8s::{Condition, ResourceVersion},
    model::{Finding, FindingReason, ServiceType, text},
};

/// The annotation that keeps a [`ProviderMessage`] while a Service has no address. Kubernetes expires an
/// Event after an hour, and MetalLB does not repeat it.
pub const REFUSAL: &str = "infralb.io/refusal";
/// The default of the API server's `--event-ttl`.
const EVENT_TTL: SignedDuration = SignedDuration::from_hours(1);
/// How old a stored refusal must be before a new message for the same cause replaces it. Each write makes
/// the implementation retry, and a cloud's message differs with each attempt.
const REWORD_AFTER: SignedDuration = SignedDuration::from_mins(5);
/// MetalLB's speaker records the Events of one attempt within this many seconds.
const ONE_ANNOUNCEMENT: i64 = 5;

/// Event reasons that clear earlier warnings. [`is_active`] has the exceptions.
const SUCCESSES: &[&str] = &[
    ENSURED,
    UPDATED,
    "IPAllocated",
    ANNOUNCED,
    "SuccessfullyReconciled",
    "SyncLoadBalancerSuccessful",
];
/// Precedes each attempt of a cloud controller.
const ENSURING: &str = "EnsuringLoadBalancer";
const ENSURED: &str = "EnsuredLoadBalancer";
const UPDATED: &str = "UpdatedLoadBalancer";
const ANNOUNCED: &str = "nodeAssigned";
const MAX_WARNINGS: usize = 4;

/// A failure in an implementation's own words. Its JSON is a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProviderMessage {
    source: String,
    reason: String,
    message: String,
    /// In seconds since 1970.
    time: i64,
    /// Of the Event, to order those of one second.
    version: ResourceVersion,
}

impl ProviderMessage {
    fn of_event(event: &Event) -> Self {
        let (time, version) = event.order();
        Self {
            source: event.reporter().unwrap_or("an Event").into(),
            reason: event.reason.clone(),
            message: event.message.clone(),
            time,
            version,
        }
    }

    fn order(&self) -> (i64, ResourceVersion) {
        (self.time, self.version)
    }

    fn cause(&self) -> &'static Cause {
        Cause::of(&self.reason, &self.message)
    }

    /// Warnings about Endpoints and EndpointSlices do not block address assignment.
    fn is_about_endpoints(&self) -> bool {
        self.source.starts_with("endpoint-") || self.reason.contains("Endpoint")
    }
}

fn finding(service: &Service, source: &str, reason: &str, message: &str) -> Finding {
    let cause = Cause::of(reason, message);
    let words = text::relay(&format!("{source} says {reason}: {message}"));
    cause.finding.finding(format!("{}: {words}", service.place()), cause.remedy)
}

/// Events outlive their Service, so an earlier one of the same name can have left some.
fn events_of<'a>(
    service: &'a Service,
    events: &'a [Arc<Event>],
) -> impl Iterator<Item = &'a Arc<Event>> {
    events.iter().filter(|event| event.involved_object.uid == service.meta.uid)
}

/// Whether `warning` still applies: no later Event or status update has cleared it.
fn is_active(warning: &ProviderMessage, service: &Service, events: &[Arc<Event>]) -> bool {
    let later = || events_of(service, events).filter(|event| event.order() > warning.order());
    let last = |reason: &str| {
        later().filter(|event| event.reason == reason).map(|event| event.order()).max()
    };
    match warning.reason.as_str() {
        // The speaker reports an announcement even if it has failed.
        "announceFailed" => {
            let is_next_attempt = |event: &Arc<Event>| {
                event.reason == ANNOUNCED
                    && event.order().0 > warning.time.saturating_add(ONE_ANNOUNCEMENT)
                    && !event.message.contains("\"bgp\"")
            };
            !service.ingress.is_empty() && !later().any(is_next_attempt)
        }
        // A cloud controller goes on to make a load balancer without nodes.
        "UnAvailableLoadBalancer" if last(ENSURED).is_some() => {
            let was_repeated = last(ENSURING).is_some() && last(ENSURED) > last(ENSURING);
            !was_repeated && last(UPDATED).is_none()
        }
        _ if later().any(|event| SUCCESSES.contains(&event.reason.as_str())) => false,
        _ if service.meta.is_deleting() && warning.cause().is_failed_deletion() => true,
        // An assigned address clears all earlier warnings, even without a success Event.
        _ => {
            service.ingress.is_empty()
                || service.status_written.is_some_and(|written| warning.time > written.as_second())
        }
    }
}

fn awaits_address(service: &Service) -> bool {
    service.spec.service_type == ServiceType::LoadBalancer
        && service.ingress.is_empty()
        && !service.meta.is_deleting()
}

/// The newest active warning for each reason, with the known causes first.
fn warnings(service: &Service, events: &[Arc<Event>]) -> Vec<ProviderMessage> {
    let mut warnings: Vec<_> = events_of(service, events)
        .filter(|event| event.kind == "Warning")
        .filter(|event| !causes::is_harmless(&event.reason, &event.message))
        .map(|event| ProviderMessage::of_event(event))
        .collect();
    if awaits_address(service) {
        warnings.extend(service.stored::<ProviderMessage>(REFUSAL));
    }
    warnings.retain(|warning| is_active(warning, service, events));
    // By reason rather than by time, so that two warnings that repeat in turn do not swap places.
    warnings.sort_by_cached_key(|warning| (warning.reason.clone(), Reverse(warning.order())));
    warnings.dedup_by(|next, first| next.reason == first.reason);
    warnings.sort_by_key(|warning| (warning.is_about_endpoints(), warning.cause().is_unknown()));
    warnings
}

fn refusals(service: &Service) -> impl Iterator<Item = &Condition> {
    service.conditions.iter().filter(|condition| {
        condition.status == "False" && CONDITIONS.contains(&condition.kind.as_str())
    })
}

/// Whether any of the [`failures`] could be why the Service has no address.
pub fn is_refused(service: &Service, events: &[Arc<Event>]) -> bool {
    refusals(service).next().is_some()
        || warnings(service, events).iter().any(|warning| !warning.is_about_endpoints())
}

/// The active failures, the likeliest cause first.
pub fn failures(service: &Service, events: &[Arc<Event>]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for condition in refusals(service) {
        let source = format!("the condition {}", condition.kind);
        let message = &condition.message.clone().unwrap_or_default();
        findings.push(finding(service, &source, &condition.reason, message));
    }
    for warning in warnings(service, events).iter().take(MAX_WARNINGS) {
        findings.push(finding(service, &warning.source, &warning.reason, &warning.message));
    }
    findings
}

/// Whether [`refusal_to_store`] could differ from what the Service has.
pub fn may_store_refusal(service: &Service) -> bool {
    awaits_address(service)
        || (service.meta.annotation(REFUSAL).is_some() && !service.meta.is_deleting())
}

/// What [`REFUSAL`] should hold.
pub fn refusal_to_store(
    service: &Service,
    events: &[Arc<Event>],
    now: Timestamp,
) -> Option<ProviderMessage> {
    if !awaits_address(service) {
        return None;
    }
    let mut warnings = warnings(service, events).into_iter();
    let latest = warnings.find(|warning| !warning.is_about_endpoints())?;
    let stored = service.stored::<ProviderMessage>(REFUSAL);
    if stored.as_ref() == Some(&latest) {
        return stored;
    }
    let latest = ProviderMessage {
        source: text::relay(&latest.source),
        reason: text::relay(&latest.reason),
        message: text::relay(&latest.message),
        ..latest
    };
    let Some(stored) = stored else { return Some(latest) };
    let is_same_cause =
        stored.reason == latest.reason && stored.cause().remedy == latest.cause().remedy;
    let is_recent = now.as_second().saturating_sub(stored.time) < REWORD_AFTER.as_secs();
    let is_current = is_same_cause
        && (stored.message == latest.message || is_recent)
        && is_active(&stored, service, events);
    Some(if is_current { stored } else { latest })
}

/// Why a Service has no ingress when nothing has refused it one.
pub fn silence(service: &Service, events: &[Arc<Event>], now: Timestamp) -> Finding {
    let place = service.place();
    let sign = events_of(service, events)
        .map(|event| event.reason.as_str())
        .filter(|reason| *reason == ENSURING || SUCCESSES.contains(reason))
        .min();
    if let Some(reason) = sign {
        return FindingReason::ProviderWorking.finding(
            format!("{place} has no address yet. A load balancer implementation has started ({reason}) and has reported no failure."),
            "Wait: a cloud's load balancer can take some minutes. After that, read the implementation's log.",
        );
    }
    let created = service.meta.creation_timestamp;
    if created.is_some_and(|created| now.duration_since(created) >= EVENT_TTL) {
        return FindingReason::NoProviderResponse.finding(
            format!("{place} has no address, and no Event says why. It is over an hour old, so a refusal may have expired."),
            "Change any annotation of the Service, which makes a load balancer implementation try again and say why. If none does, check that one runs, serves the Service's class and has an address pool.",
        );
    }
    let message =
        format!("{place} has no address, and no load balancer implementation has reacted to it.");
    let remedy = match &service.spec.load_balancer_class {
        Some(class) => format!(
            "Check that an implementation on the infra cluster serves the class {} and has an address pool.",
            text::quote(class)
        ),
        None => "Install one on the infra cluster (MetalLB, Cilium, kube-vip or the cloud's controller) and give it an address pool, or use type NodePort.".into(),
    };
    FindingReason::NoProviderResponse.finding(message, remedy)
}
