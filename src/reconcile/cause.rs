//! What a controller has to say about an object, and how that becomes a condition.

use k8s_openapi::jiff::{Timestamp, Unit};

use crate::{
    api::{status::CallError, v1},
    k8s::Condition,
    model::{self, text},
};

/// Every release of the CRDs accepts this much.
const MAX_MESSAGE: usize = 4_096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
pub enum Status {
    True,
    False,
    /// An outage hides the truth.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Cause {
    /// Whether the load balancer works.
    pub status: Status,
    /// In CamelCase.
    pub reason: String,
    pub message: String,
}

const AVAILABLE: &str = "Available";

pub fn camel_case(reason: &str) -> String {
    let words = reason.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.map(|word| word[..1].to_ascii_uppercase() + &word[1..].to_ascii_lowercase()).collect()
}

impl Cause {
    pub fn new(status: Status, reason: &str, message: &str) -> Self {
        Self {
            status,
            reason: reason.to_owned(),
            message: text::clip(&text::plain(message), MAX_MESSAGE),
        }
    }

    pub fn of_error(error: &CallError) -> Self {
        Self::new(
            if error.is_outage() { Status::Unknown } else { Status::False },
            &camel_case(&error.reason),
            &error.message,
        )
    }

    /// `None` if there are none. The first gives the reason.
    pub fn of_findings(status: Status, findings: &[v1::Finding]) -> Option<Self> {
        let words: Vec<_> = findings
            .iter()
            .map(|finding| format!("{} {}", sentence(&finding.message), finding.remedy))
            .collect();
        Some(Self::new(status, &camel_case(&findings.first()?.reason), &words.join(" ")))
    }

    pub fn of_balancer(balancer: &v1::LoadBalancer) -> Self {
        let moved = balancer
            .findings
            .iter()
            .any(|finding| finding.reason.parse() == Ok(model::FindingReason::AddressChanged));
        let endpoint = balancer.endpoint.as_ref().and_then(v1::Endpoint::to_model);
        let status = if endpoint.is_some() && !moved { Status::True } else { Status::False };
        let service = format!("Service {}/{}", balancer.namespace(), balancer.service_name);
        Self::of_findings(status, &balancer.findings).unwrap_or_else(|| match endpoint {
            Some(endpoint) => Self::available(&format!("{service} answers on {endpoint}.")),
            None => Self::new(status, "Pending", &format!("{service} has no address.")),
        })
    }

    pub fn available(message: &str) -> Self {
        Self::new(Status::True, AVAILABLE, message)
    }

    /// Whether it is what every new Service shows for a moment.
    pub fn is_patience(&self) -> bool {
        matches!(self.reason.as_str(), "NoProviderResponse" | "ProviderWorking")
    }

    pub fn is_warning(&self) -> bool {
        !matches!(self.reason.as_str(), AVAILABLE | "ProviderWorking" | "DryRun")
    }

    pub fn is_shown_by(&self, condition: &Condition) -> bool {
        condition.status == self.status.to_string()
            && condition.reason == self.reason
            && condition.message.as_ref() == Some(&self.message)
    }

    /// Puts this cause into `conditions` under `kind`, and says whether that changed them.
    pub fn set(
        &self,
        conditions: &mut Vec<Condition>,
        kind: &str,
        generation: Option<i64>,
    ) -> bool {
        let index = conditions.iter().position(|condition| condition.kind == kind);
        let held = index.map(|index| &conditions[index]);
        // Some CRD releases prune the generation, and then it must not count as a difference.
        if held.is_some_and(|held| {
            self.is_shown_by(held)
                && held.observed_generation.is_none_or(|seen| Some(seen) == generation)
        }) {
            return false;
        }
        let status = self.status.to_string();
        let since =
            held.filter(|held| held.status == status).and_then(|held| held.last_transition_time);
        let condition = Condition {
            kind: kind.to_owned(),
            status,
            reason: self.reason.clone(),
            message: Some(self.message.clone()),
            // Cluster API v1beta1 wants one; the other schemas prune it.
            severity: (self.status == Status::False).then(|| "Warning".into()),
            observed_generation: generation,
            last_transition_time: since.or_else(|| Timestamp::now().round(Unit::Second).ok()),
        };
        match index {
            Some(index) => conditions[index] = condition,
            None => conditions.push(condition),
        }
        true
    }
}

fn sentence(message: &str) -> String {
    if message.ends_with('.') { message.to_owned() } else { format!("{message}.") }
}
