//! Whether a control plane's endpoint works: reply + Cluster API's probe → condition.

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::{Cluster, Subject};
use crate::{
    api::v1,
    model::{
        AddressKind,
        text::{camel_case, some_of},
    },
    report::{Event, Report, ReportReason, Status, sentences},
};

/// The condition's type.
pub const SERVING: &str = "EndpointServing";
/// How long a new cluster may take to serve before that is reported as a problem.
const STARTUP_GRACE: SignedDuration = SignedDuration::from_mins(20);

pub struct ServingCondition {
    /// The Event is Normal, since only the caller knows whether the cluster is still starting.
    pub report: Report,
    /// Whether every new cluster shows this for a while.
    pub is_expected_at_startup: bool,
}

impl ServingCondition {
    fn new(status: Status, reason: ReportReason, message: &str) -> Self {
        let report = Report { status, event: Event::normal(reason, message) };
        Self { report, is_expected_at_startup: reason == ReportReason::EndpointUnreachable }
    }

    fn of_finding(status: Status, finding: &v1::Finding) -> Self {
        use crate::model::FindingReason::{BackendsNotReady, NoBackends};
        let event = Event::new(camel_case(&finding.reason), &sentences(finding));
        Self {
            report: Report { status, event },
            is_expected_at_startup: finding.severity() == v1::Severity::Info
                || matches!(finding.reason.parse(), Ok(NoBackends | BackendsNotReady)),
        }
    }
}

/// Whether the cluster is so new that it need not serve yet.
pub fn is_coming_up(subject: Subject, cluster: Option<&Cluster>, now: Timestamp) -> bool {
    let created = subject.object.meta.creation_timestamp;
    created.is_none_or(|created| now.duration_since(created) < STARTUP_GRACE)
        && !cluster.is_some_and(|cluster| cluster.facts.initialized)
}

/// `balancer` has to be from a call with `backends`.
pub fn serving(
    subject: Subject,
    cluster: Option<&Cluster>,
    balancer: &v1::LoadBalancer,
) -> ServingCondition {
    let service = balancer.title();
    let mut findings = balancer.findings.iter();
    if balancer.state() != v1::State::Ready {
        if let Some(finding) = findings.next() {
            return ServingCondition::of_finding(Status::False, finding);
        }
        let message = format!("{service} does not exist.");
        return ServingCondition::new(Status::False, ReportReason::ServiceNotFound, &message);
    }
    if let Some(finding) =
        findings.clone().find(|finding| finding.severity() == v1::Severity::Error)
    {
        return ServingCondition::of_finding(Status::False, finding);
    }
    if balancer.backends.is_none()
        && let Some(finding) = findings.find(|finding| finding.stage() == v1::Stage::Backends)
    {
        return ServingCondition::of_finding(Status::Unknown, finding);
    }
    let seen = format!("{service} has its address and a ready backend");
    let message = match cluster.and_then(|cluster| cluster.facts.probe) {
        None => format!("{seen}."),
        Some(true) => format!("{seen}, and Cluster API reaches the API server."),
        Some(false) => {
            let message = format!(
                "{seen}, but Cluster API cannot reach the API server. Check that {}.",
                suspects(subject, balancer).join(", and that ")
            );
            return ServingCondition::new(
                Status::False,
                ReportReason::EndpointUnreachable,
                &message,
            );
        }
    };
    ServingCondition::new(Status::True, ReportReason::Serving, &message)
}

/// Possible reasons why Cluster API cannot reach a ready backend. Each completes "Check that …".
pub fn suspects(subject: Subject, balancer: &v1::LoadBalancer) -> Vec<String> {
    let mut suspects = Vec::new();
    let published = subject.published(balancer);
    match (published, subject.object.endpoint()) {
        (Some(published), _)
            if published.kind == AddressKind::ClusterIP && subject.object.secret().is_some() =>
        {
            suspects.push(format!("the management cluster has a route to {}, which is a cluster IP of the infra cluster", published.endpoint.host));
        }
        (Some(published), _) if published.kind.is_name() && balancer.gateway.is_empty() => {
            suspects
                .push(format!("{}, from advertise-host, leads to the Service", published.endpoint));
        }
        (Some(published), _) if !balancer.gateway.is_empty() => {
            suspects.push(format!(
                "DNS leads {} to the Gateway {}",
                published.endpoint.host, balancer.gateway
            ));
        }
        (None, Some(endpoint)) => {
            suspects.push(format!("your own endpoint, {endpoint}, leads to the Service"));
        }
        _ => {}
    }
    if !balancer.source_ranges.is_empty() {
        suspects.push(format!(
            "the source ranges, {}, include the management cluster",
            some_of(&balancer.source_ranges)
        ));
    }
    suspects.push("the API server runs in the VMs".into());
    suspects
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        capi::KUBEVIRT,
        model::{Finding, FindingReason, Stage},
    };

    fn serving_report(findings: &[FindingReason], counted: bool, probe: &str) -> Report {
        let spec = json!({"controlPlaneEndpoint": {"host": "api.test", "port": 6443}});
        let object = serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap();
        let status = json!({"conditions": [{"type": "RemoteConnectionProbe", "status": probe}]});
        let cluster = serde_json::from_value(json!({"metadata": {}, "status": status})).unwrap();
        let finding = |reason: FindingReason| match reason {
            FindingReason::CannotInspect => {
                Finding { stage: Stage::Backends, ..reason.finding("", "") }
            }
            _ => reason.finding("", ""),
        };
        let balancer = v1::LoadBalancer {
            state: v1::State::Ready.into(),
            findings: findings.iter().map(|&reason| finding(reason).into()).collect(),
            backends: counted.then(v1::BackendCount::default),
            source_ranges: vec!["192.0.2.0/24".into()],
            ..Default::default()
        };
        serving(Subject { adapter: &KUBEVIRT, object: &object }, Some(&cluster), &balancer).report
    }

    #[test]
    fn the_first_broken_link_gives_the_reason() {
        use FindingReason::*;
        for (findings, counted, probe, status, reason) in [
            (&[][..], true, "True", Status::True, "Serving"),
            (&[PolicyDeferred], true, "Unknown", Status::True, "Serving"),
            (&[AddressChanged, NoBackends], true, "False", Status::False, "AddressChanged"),
            (&[NodeAddressUnstable, NoBackends], true, "False", Status::False, "NoBackends"),
            (&[], true, "False", Status::False, "EndpointUnreachable"),
            (&[CannotInspect], false, "True", Status::Unknown, "CannotInspect"),
        ] {
            let report = serving_report(findings, counted, probe);
            assert_eq!((report.status, report.event.reason.as_str()), (status, reason));
        }
        let message = serving_report(&[], true, "False").event.message;
        assert!(
            message.contains("api.test:6443")
                && message.contains("192.0.2.0/24")
                && !message.contains("cluster IP"),
            "{message}"
        );
    }
}
