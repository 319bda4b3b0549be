//! Whether a control plane's endpoint works: reply + Cluster API's probe → condition.

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::{Cluster, Subject};
use crate::{
    api::v1,
    model::{
        AddressKind,
        text::{camel_case, some_of},
    },
};

/// The condition's type.
pub const SERVING: &str = "EndpointServing";
/// A cluster that has not served within this time is no longer just coming up.
const COMING_UP: SignedDuration = SignedDuration::from_mins(20);

#[derive(Debug, PartialEq)]
pub struct ServingCondition {
    /// `None` where infralb cannot tell.
    pub is_serving: Option<bool>,
    /// In CamelCase.
    pub reason: String,
    pub message: String,
    /// Whether every new cluster shows this for a while.
    pub is_usual_at_first: bool,
}

impl ServingCondition {
    fn of_finding(is_serving: Option<bool>, finding: &v1::Finding) -> Self {
        use crate::model::FindingReason::{BackendsNotReady, NoBackends};
        Self {
            is_serving,
            reason: camel_case(&finding.reason),
            message: format!("{}. {}", finding.message.trim_end_matches('.'), finding.remedy),
            is_usual_at_first: finding.severity() == v1::Severity::Info
                || matches!(finding.reason.parse(), Ok(NoBackends | BackendsNotReady)),
        }
    }
}

/// Whether the cluster is so new that it need not serve yet.
pub fn is_coming_up(subject: Subject, cluster: Option<&Cluster>, now: Timestamp) -> bool {
    let created = subject.object.meta.creation_timestamp;
    created.is_none_or(|created| now.duration_since(created) < COMING_UP)
        && !cluster.is_some_and(|cluster| cluster.facts.initialized)
}

/// `balancer` has to be from a call with `backends`.
pub fn serving(
    subject: Subject,
    cluster: Option<&Cluster>,
    balancer: &v1::LoadBalancer,
) -> ServingCondition {
    let service = balancer.place();
    let said = |is_serving, reason: &str, message: String| ServingCondition {
        is_serving,
        reason: reason.into(),
        message,
        is_usual_at_first: false,
    };
    let mut findings = balancer.findings.iter();
    if balancer.state() != v1::State::Ready {
        return match findings.next() {
            Some(finding) => ServingCondition::of_finding(Some(false), finding),
            None => said(Some(false), "ServiceNotFound", format!("{service} does not exist.")),
        };
    }
    if let Some(finding) =
        findings.clone().find(|finding| finding.severity() == v1::Severity::Error)
    {
        return ServingCondition::of_finding(Some(false), finding);
    }
    let probe = cluster.and_then(|cluster| cluster.facts.probe);
    if balancer.backends.is_none() {
        return match findings.find(|finding| finding.stage() == v1::Stage::Backends) {
            Some(finding) => ServingCondition::of_finding(None, finding),
            None => said(
                None,
                "CannotInspect",
                "The infralb server does not report backends. Upgrade it.".into(),
            ),
        };
    }
    let seen = format!("{service} has its address and a ready backend");
    match probe {
        None => said(Some(true), "Serving", format!("{seen}.")),
        Some(true) => {
            said(Some(true), "Serving", format!("{seen}, and Cluster API reaches the API server."))
        }
        Some(false) => {
            let message = format!(
                "{seen}, but Cluster API cannot reach the API server. Check that {}.",
                suspects(subject, balancer).join(", and that ")
            );
            ServingCondition {
                is_usual_at_first: true,
                ..said(Some(false), "EndpointUnreachable", message)
            }
        }
    }
}

/// What could be between Cluster API and a ready backend, each as the end of "Check that …".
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
    use crate::{capi::KUBEVIRT, model::FindingReason};

    fn judge(findings: &[FindingReason], counted: bool, probe: &str) -> ServingCondition {
        let spec = json!({"controlPlaneEndpoint": {"host": "api.test", "port": 6443}});
        let object = serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap();
        let status = json!({"conditions": [{"type": "RemoteConnectionProbe", "status": probe}]});
        let cluster = serde_json::from_value(json!({"metadata": {}, "status": status})).unwrap();
        let balancer = v1::LoadBalancer {
            state: v1::State::Ready.into(),
            findings: findings.iter().map(|reason| reason.finding("", "").into()).collect(),
            backends: counted.then(v1::BackendCount::default),
            source_ranges: vec!["192.0.2.0/24".into()],
            ..Default::default()
        };
        serving(Subject { adapter: &KUBEVIRT, object: &object }, Some(&cluster), &balancer)
    }

    #[test]
    fn the_first_broken_link_gives_the_reason() {
        use FindingReason::*;
        for (findings, counted, probe, status, reason) in [
            (&[][..], true, "True", Some(true), "Serving"),
            (&[PolicyDeferred], true, "Unknown", Some(true), "Serving"),
            (&[AddressChanged, NoBackends], true, "False", Some(false), "AddressChanged"),
            (&[NodeAddressUnstable, NoBackends], true, "False", Some(false), "NoBackends"),
            (&[], true, "False", Some(false), "EndpointUnreachable"),
            (&[], false, "True", None, "CannotInspect"),
        ] {
            let serving = judge(findings, counted, probe);
            assert_eq!((serving.is_serving, serving.reason.as_str()), (status, reason));
        }
        let message = judge(&[], true, "False").message;
        assert!(
            message.contains("api.test:6443")
                && message.contains("192.0.2.0/24")
                && !message.contains("cluster IP"),
            "{message}"
        );
    }
}
