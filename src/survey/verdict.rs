//! The state of a control plane's load balancer: object + reply → state and cause.

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::{
    fleet::{Manager, Member},
    listing::Lookup,
};
use crate::{
    api::v1,
    capi::{
        self, AVAILABLE, Intent, MANAGED_BY, SERVING, ServingCondition,
        options::{HAND_BACK, is_on},
    },
    model::{FindingReason, Reason, text::upper_snake_case},
    report::{ReportReason, Status, sentences},
};

/// How long a controller has to act on a new or deleted object before that needs attention.
pub const GRACE_PERIOD: SignedDuration = SignedDuration::from_mins(2);

/// Worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
pub enum State {
    Broken,
    Unknown,
    /// Something that was asked for is not happening.
    Blocked,
    Orphan,
    Warning,
    Deleting,
    Starting,
    Serving,
    /// Another manager's.
    Unchecked,
}

impl State {
    pub fn needs_attention(self) -> bool {
        self <= Self::Orphan
    }

    pub fn because(self, reason: &str, message: impl Into<String>) -> Verdict {
        Verdict { reason: upper_snake_case(reason), message: message.into(), ..self.into() }
    }

    pub fn of_finding(self, finding: &v1::Finding) -> Verdict {
        self.because(&finding.reason, sentences(finding))
    }
}

#[derive(Debug, Serialize)]
pub struct Verdict {
    pub state: State,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// Known only where the object has a condition that says the same.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Timestamp>,
}

impl From<State> for Verdict {
    fn from(state: State) -> Self {
        Self { state, reason: String::new(), message: String::new(), since: None }
    }
}

pub fn of_control_plane(member: Member, seen: Option<&Lookup>, now: Timestamp) -> Verdict {
    let object = member.subject.object;
    if let Some(deleted) = object.meta.deletion_timestamp {
        return Verdict {
            since: Some(deleted),
            ..of_deletion(member, now.duration_since(deleted))
        };
    }
    let mut verdict = of_running(member, seen, now);
    let reason = if verdict.state == State::Serving { "SERVING" } else { &verdict.reason };
    let says_the_same = |kind: &str| {
        let mut conditions = object.status.conditions.iter();
        conditions.find(|held| held.kind == kind && upper_snake_case(&held.reason) == reason)
    };
    let condition = says_the_same(AVAILABLE).or_else(|| says_the_same(SERVING));
    verdict.since = condition.and_then(|condition| condition.last_transition_time);
    verdict
}

fn of_running(member: Member, seen: Option<&Lookup>, now: Timestamp) -> Verdict {
    let subject = member.subject;
    let created = subject.object.meta.creation_timestamp;
    let is_new = subject.object.endpoint().is_none()
        && created.is_some_and(|created| now.duration_since(created) < GRACE_PERIOD);
    let unless_new = |state| if is_new { State::Starting } else { state };
    let balancer = match seen {
        Some(Ok(balancer)) => balancer,
        Some(Err(error)) => return State::Unknown.because(&error.reason, &error.message),
        None if matches!(member.manager(), Manager::Other(_)) => return State::Unchecked.into(),
        None => {
            let message = "No Cluster owns it. Check its Cluster's infrastructureRef.";
            return unless_new(State::Blocked).because("NO_CLUSTER", message);
        }
    };
    let service = balancer.service_text();
    if balancer.state() == v1::State::Absent {
        return refusal(member, State::Broken).unwrap_or_else(|| {
            let message = format!("Service {service} does not exist. Check that the cluster is not paused, and that its manager's controller runs.");
            unless_new(State::Broken).because(Reason::ServiceNotFound.into(), message)
        });
    }
    let is_users_own = subject.existing_service().is_some();
    if !is_users_own && balancer.owner().is_some_and(|owner| *owner != subject.owner()) {
        let owner = balancer.owner_text();
        let message = format!("Service {service} belongs to {owner}. Use another infra namespace.");
        return State::Broken.because(Reason::NameTaken.into(), message);
    }
    if !is_users_own && balancer.managed_elsewhere && member.manager() != Manager::Upstream {
        return refusal(member, State::Broken).unwrap_or_else(|| {
            let message = format!("Service {service} belongs to another management cluster. After a move, check that the cluster is not paused and that infralb's controller runs.");
            State::Broken.because(Reason::OwnedElsewhere.into(), message)
        });
    }
    let live = of_service(member, balancer, now);
    if live.state == State::Broken {
        return live;
    }
    // Without an endpoint the rejected request was the create, so no load balancer works.
    let refused = if subject.object.endpoint().is_some() { State::Blocked } else { State::Broken };
    refusal(member, refused).or_else(|| unfinished_move(member)).unwrap_or(live)
}

fn of_service(member: Member, balancer: &v1::LoadBalancer, now: Timestamp) -> Verdict {
    let Member { subject, cluster } = member;
    let ServingCondition { report, is_expected_at_startup } =
        capi::serving(subject, cluster, balancer);
    let is_reached = cluster.is_some_and(|cluster| cluster.facts.probe == Some(true));
    let state = match report.status {
        Status::True => return with_warning(balancer),
        Status::False if is_expected_at_startup && capi::is_coming_up(subject, cluster, now) => {
            State::Starting
        }
        Status::False => State::Broken,
        Status::Unknown if is_reached => State::Warning,
        Status::Unknown => State::Unknown,
    };
    state.because(&report.event.reason, &*report.event.message)
}

/// For a load balancer that works.
pub fn with_warning(balancer: &v1::LoadBalancer) -> Verdict {
    let warning = balancer.findings.iter().find(|found| found.severity() == v1::Severity::Warning);
    warning.map_or(State::Serving.into(), |finding| State::Warning.of_finding(finding))
}

/// What keeps infralb's controller from doing as the object asks.
fn refusal(member: Member, state: State) -> Option<Verdict> {
    if !member.subject.object.is_managed() {
        return None;
    }
    // A VirtinkCluster has no condition to say this in.
    if let Err(problems) = Intent::new(member.subject, member.control_plane_kind()) {
        let message = format!("Nothing is changed, because of {problems}. Correct that.");
        return Some(state.because(ReportReason::InvalidOption.into(), message));
    }
    let reported_problem = member.subject.object.reported_problem()?;
    // Skips a condition that repeats a finding, since the reply's findings are newer.
    let is_finding = upper_snake_case(&reported_problem.reason).parse::<FindingReason>().is_ok();
    (!is_finding).then(|| state.because(&reported_problem.reason, reported_problem.message))
}

/// A take-over or a hand-back that was asked for and has not happened.
fn unfinished_move(member: Member) -> Option<Verdict> {
    const CHECK: &str = "Check that the cluster is not paused, that infralb's controller runs, and the object's Events.";
    let object = member.subject.object;
    match member.manager() {
        Manager::None => {
            let message =
                format!("It has {MANAGED_BY}: infralb, but infralb has not taken it over. {CHECK}");
            Some(State::Blocked.because("NOT_TAKEN_OVER", message))
        }
        Manager::Infralb if !object.is_managed() || is_on(&object.meta, HAND_BACK) => {
            let message = format!("It is to be handed back, but is still infralb's. {CHECK}");
            Some(State::Blocked.because("NOT_HANDED_BACK", message))
        }
        _ => None,
    }
}

fn of_deletion(member: Member, waited: SignedDuration) -> Verdict {
    let object = member.subject.object;
    let reported_problem = if object.is_managed() { object.reported_problem() } else { None };
    match reported_problem {
        // Only a wait for the Service's finalizers gets the grace period, since it can end by itself.
        Some(held)
            if waited >= GRACE_PERIOD
                || held.reason.parse() != Ok(ReportReason::FinalizerPending) =>
        {
            State::Blocked.because(&held.reason, held.message)
        }
        _ if waited >= GRACE_PERIOD => {
            let finalizers = object.meta.finalizers.join(", ");
            let message = format!(
                "Its deletion waits for the finalizers {finalizers}. Check that the cluster is not paused, and that their controllers run."
            );
            State::Blocked.because("DELETION_STUCK", message)
        }
        _ => State::Deleting.into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::capi::{FINALIZER, KUBEVIRT, Subject};

    /// The verdict on an object that was made at midnight, `minutes` later.
    fn verdict(mut metadata: Value, findings: Option<&[FindingReason]>, minutes: i64) -> String {
        let created: Timestamp = "2026-01-01T00:00:00Z".parse().unwrap();
        metadata["creationTimestamp"] = json!(created);
        metadata["labels"] = json!({capi::CLUSTER_NAME: "prod"});
        let object = serde_json::from_str(&json!({"metadata": metadata}).to_string()).unwrap();
        let member =
            Member { subject: Subject { adapter: &KUBEVIRT, object: &object }, cluster: None };
        let balancer = v1::LoadBalancer {
            state: if findings.is_some() { v1::State::Ready } else { v1::State::Absent }.into(),
            findings: findings
                .into_iter()
                .flatten()
                .map(|found| found.finding("", "").into())
                .collect(),
            backends: Some(v1::BackendCount::default()),
            ..Default::default()
        };
        let now = created + SignedDuration::from_mins(minutes);
        let verdict = of_control_plane(member, Some(&Ok(balancer)), now);
        format!("{} {}", verdict.state, verdict.reason).trim().into()
    }

    #[test]
    fn only_a_young_cluster_may_lack_its_service_or_its_vms() {
        let no_vms = Some(&[FindingReason::NoBackends][..]);
        assert_eq!(verdict(json!({}), None, 1), "Starting SERVICE_NOT_FOUND");
        assert_eq!(verdict(json!({}), None, 3), "Broken SERVICE_NOT_FOUND");
        assert_eq!(verdict(json!({}), no_vms, 19), "Starting NO_BACKENDS");
        assert_eq!(verdict(json!({}), no_vms, 21), "Broken NO_BACKENDS");
        let moved = Some(&[FindingReason::AddressChanged][..]);
        assert_eq!(verdict(json!({}), moved, 1), "Broken ADDRESS_CHANGED");
    }

    #[test]
    fn a_move_that_was_only_asked_for_is_blocked() {
        let managed = json!({MANAGED_BY: "infralb"});
        let upstreams = [KUBEVIRT.upstream_finalizer];
        for (metadata, expected) in [
            (json!({"finalizers": upstreams}), "Serving"),
            (json!({"finalizers": upstreams, "annotations": managed}), "Blocked NOT_TAKEN_OVER"),
            (json!({"finalizers": [FINALIZER], "annotations": managed}), "Serving"),
            (json!({"finalizers": [FINALIZER]}), "Blocked NOT_HANDED_BACK"),
        ] {
            assert_eq!(verdict(metadata, Some(&[]), 60), expected);
        }
    }

    #[test]
    fn a_deletion_needs_attention_once_it_has_lasted() {
        let deleted =
            json!({"deletionTimestamp": "2026-01-01T01:00:00Z", "finalizers": [FINALIZER]});
        assert_eq!(verdict(deleted.clone(), None, 61), "Deleting");
        assert_eq!(verdict(deleted, None, 63), "Blocked DELETION_STUCK");
    }
}
