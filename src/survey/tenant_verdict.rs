//! The state of a tenant's Service: Service + its load balancer → state and cause.

use k8s_openapi::jiff::Timestamp;

use super::{
    coverage::Coverage,
    fleet::Member,
    verdict::{GRACE_PERIOD, State, Verdict, with_warning},
};
use crate::{
    api::v1,
    capi::{
        FINALIZER, is_paused,
        options::{HAND_BACK, TENANT_SERVICES, TENANT_SWITCHES, invalid_tenant_options, is_on},
        tenants,
    },
    controller,
    model::{FindingReason, Reason, text::relay},
    report::ReportReason,
    tenant::{self, Node, Service},
};

const CHECK: &str = "Check that the cluster is not paused, that the tenant controller runs, and the Events of its KubevirtCluster.";

/// What keeps the tenant controller from acting on the member's options. `is_reachable` is about
/// the tenant's API server: while that is down, even a running controller adds no finalizer.
pub fn of_options(
    member: Member,
    is_reachable: bool,
    coverage: &Coverage,
    now: Timestamp,
) -> Option<Verdict> {
    let meta = &member.subject.object.meta;
    if let Some(message) = invalid_tenant_options(meta).next() {
        return Some(State::Blocked.because(ReportReason::InvalidOption.into(), message));
    }
    let is_held = meta.has_finalizer(tenants::FINALIZER);
    let asked = TENANT_SWITCHES.into_iter().find(|key| is_on(meta, key));
    let asked = asked.or(is_held.then_some(TENANT_SERVICES))?;
    let runs = |controller| coverage.runs(controller, &meta.namespace, now);
    let is_untouched =
        is_reachable && asked == TENANT_SERVICES && !is_held && !is_paused(meta, member.cluster);
    let is_missing = match runs(tenant::NAME) {
        Some(runs) => !runs,
        // The chart gives each controller a Lease.
        None => !is_held && runs(controller::NAME).is_some(),
    };
    if is_missing || is_untouched {
        let message = format!(
            "No tenant controller acts on {asked}. Install the chart with tenantController.enabled=true, or check that controller's pods and the Events of the KubevirtCluster."
        );
        return Some(State::Blocked.because("NO_TENANT_CONTROLLER", message));
    }
    (is_on(meta, HAND_BACK) && tenants::are_leaving(meta)).then(|| {
        let message =
            format!("Its load balancers are to be handed back, but are still infralb's. {CHECK}");
        State::Blocked.because("NOT_HANDED_BACK", message)
    })
}

/// `None` for a Node that does not wait for its cloud provider.
pub fn of_node(node: &Node, now: Timestamp) -> Option<Verdict> {
    let since = node.facts.uninitialized_since?;
    let (state, message) = match &node.cloud.cause {
        // The tenant can write any text into the annotation.
        Some(cause) => (State::Broken, relay(cause)),
        None if now.duration_since(since) < GRACE_PERIOD => {
            (State::Starting, "It waits to be initialized.".into())
        }
        None => (State::Blocked, format!("Nothing initializes it. {CHECK}")),
    };
    let verdict = state.because(ReportReason::NodeUninitialized.into(), message);
    Some(Verdict { since: Some(since), ..verdict })
}

/// From the load balancer alone, without the tenant's Service.
pub fn of_balancer(balancer: &v1::LoadBalancer) -> Verdict {
    let error = balancer.findings.iter().find(|found| found.severity() == v1::Severity::Error);
    match (balancer.state(), error, balancer.findings.first()) {
        (v1::State::Deleting, _, Some(finding)) => State::Deleting.of_finding(finding),
        (v1::State::Deleting, _, None) => State::Deleting.into(),
        (_, Some(error), _) => State::Broken.of_finding(error),
        (v1::State::Ready, ..) => with_warning(balancer),
        (_, _, Some(finding)) if finding.severity() == v1::Severity::Info => {
            State::Starting.of_finding(finding)
        }
        (_, _, Some(finding)) => State::Broken.of_finding(finding),
        (_, _, None) => State::Unknown.into(),
    }
}

/// For a load balancer whose Service the tenant does not have.
pub fn of_leftover(balancer: &v1::LoadBalancer) -> Verdict {
    if balancer.state() == v1::State::Deleting {
        return of_balancer(balancer);
    }
    let message = format!(
        "Service {} is left over: the tenant no longer has its Service. {CHECK}",
        balancer.service_text()
    );
    State::Blocked.because("LEFT_OVER", message)
}

/// `is_searched` says whether the infra namespace of its load balancer could be listed.
pub fn of_service(
    service: &Service,
    balancer: Option<&v1::LoadBalancer>,
    is_searched: bool,
    now: Timestamp,
) -> Verdict {
    let meta = &service.meta;
    let is_recent =
        |time: Option<Timestamp>| time.is_some_and(|time| now.duration_since(time) < GRACE_PERIOD);
    if !service.wants_load_balancer() {
        if is_recent(meta.deletion_timestamp) {
            return State::Deleting.into();
        }
        let held = balancer.map(of_balancer).filter(|live| live.state == State::Deleting);
        let message = held.map_or_else(
            || format!("Its load balancer waits to be removed. {CHECK}"),
            |live| live.message,
        );
        return State::Blocked.because("DELETION_STUCK", message);
    }
    let condition = service.status.conditions.iter().find(|held| held.kind == tenant::CONDITION);
    // The tenant can write any text into the condition, so it is sanitized.
    let reported_problem = |state: State| {
        let held = condition.filter(|held| held.status != "True")?;
        let state =
            if held.reason.parse() == Ok(ReportReason::Pending) { State::Starting } else { state };
        let verdict =
            state.because(&relay(&held.reason), relay(&held.message.clone().unwrap_or_default()));
        Some(Verdict { since: held.last_transition_time, ..verdict })
    };
    let is_shown = !service.status.load_balancer.ingress.is_empty();
    let unserved = |what: &str| {
        let state =
            if is_recent(meta.creation_timestamp) { State::Starting } else { State::Blocked };
        state.because(ReportReason::NotServed.into(), format!("{what} {CHECK}"))
    };
    let Some(balancer) = balancer else {
        let is_ours = condition.is_some() || meta.has_finalizer(FINALIZER);
        return match reported_problem(State::Broken) {
            Some(verdict) => verdict,
            None if !is_ours && (is_shown || service.spec.load_balancer_class.is_some()) => {
                State::Unchecked.into()
            }
            None if !is_searched => State::Unknown.because(
                FindingReason::CannotInspect.into(),
                "Its load balancer could not be looked for.",
            ),
            None if is_shown => {
                let message =
                    format!("It shows an address, but its load balancer does not exist. {CHECK}");
                State::Broken.because(Reason::ServiceNotFound.into(), message)
            }
            None => unserved("It has no load balancer."),
        };
    };
    let live = of_balancer(balancer);
    if live.state == State::Broken || balancer.state() != v1::State::Ready {
        return live;
    }
    // Skips a condition that repeats a finding, since the reply's findings are newer.
    let is_finding = |verdict: &Verdict| {
        verdict.reason.parse::<FindingReason>().is_ok() && verdict.reason != "CONTESTED"
    };
    match reported_problem(State::Blocked).filter(|verdict| !is_finding(verdict)) {
        Some(verdict) => verdict,
        None if !tenant::shows_address_of(service, balancer) => {
            unserved("It does not show its load balancer's address.")
        }
        None => live,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_service_without_a_load_balancer_says_why() {
        let refused = json!([{"type": tenant::CONDITION, "status": "False", "reason": "HeldBack"}]);
        let shown = json!({"ingress": [{"ip": "192.0.2.1"}]});
        let ours = json!([FINALIZER]);
        let none = &json!([]);
        for (finalizers, status, class, minutes, expected) in [
            (none, json!({"conditions": refused}), Value::Null, 0, "Broken HELD_BACK"),
            (none, json!({}), Value::Null, 1, "Starting NOT_SERVED"),
            (none, json!({}), Value::Null, 3, "Blocked NOT_SERVED"),
            (none, json!({}), json!("example.net/own"), 3, "Unchecked "),
            (none, json!({"loadBalancer": shown}), Value::Null, 3, "Unchecked "),
            (&ours, json!({"loadBalancer": shown}), Value::Null, 0, "Broken SERVICE_NOT_FOUND"),
        ] {
            let created = Timestamp::UNIX_EPOCH;
            let metadata = json!({"creationTimestamp": created, "finalizers": finalizers});
            let spec = json!({"type": "LoadBalancer", "loadBalancerClass": class});
            let text = json!({"metadata": metadata, "spec": spec, "status": status}).to_string();
            let now = created + k8s_openapi::jiff::SignedDuration::from_mins(minutes);
            let verdict = of_service(&serde_json::from_str(&text).unwrap(), None, true, now);
            assert_eq!(format!("{} {}", verdict.state, verdict.reason), expected);
        }
    }
}
