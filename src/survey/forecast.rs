//! What would happen to one cluster's Service: a dry run's reply → outcome.

use serde::Serialize;

use super::fleet::Manager;
use crate::{
    api::v1,
    model::{Endpoint, FindingReason, Reason},
    report::changes_beside_owner,
};

/// Worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
pub enum Outcome {
    Refused,
    /// The infra cluster did not answer.
    Unknown,
    Create,
    Change,
    TakeOver,
    Unchanged,
    Skipped,
}

#[derive(Serialize)]
pub struct Forecast {
    pub outcome: Outcome,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// The Service's fields that would change, except ownership labels and annotations.
    pub changes: Vec<String>,
    /// Warnings that do not fail the check.
    pub notes: Vec<Note>,
}

#[derive(Serialize)]
pub struct Note {
    pub reason: String,
    pub message: String,
}

impl From<Outcome> for Forecast {
    fn from(outcome: Outcome) -> Self {
        outcome.because("", "")
    }
}

impl Outcome {
    pub fn because(self, reason: &str, message: impl Into<String>) -> Forecast {
        Forecast {
            outcome: self,
            reason: reason.into(),
            message: message.into(),
            changes: Vec::new(),
            notes: Vec::new(),
        }
    }
}

impl Forecast {
    /// `in_use` is the endpoint that clients have.
    pub fn of_dry_run(in_use: Option<Endpoint>, reply: &v1::EnsureLoadBalancerResponse) -> Self {
        let balancer = reply.load_balancer.clone().unwrap_or_default();
        let service = balancer.service_text();
        let changes: Vec<String> =
            changes_beside_owner(reply).into_iter().map(Into::into).collect();
        let mut forecast = match reply.outcome() {
            v1::EnsureOutcome::Created => Outcome::Create.because("", format!("Service {service}")),
            v1::EnsureOutcome::Adopted if changes.is_empty() => {
                Outcome::TakeOver.because("", "only its owner changes")
            }
            v1::EnsureOutcome::Adopted => Outcome::TakeOver.into(),
            _ if changes.is_empty() => Outcome::Unchanged.into(),
            _ => Outcome::Change.into(),
        };
        if forecast.outcome != Outcome::Create {
            forecast.changes = changes;
        } else if let Some(endpoint) = in_use {
            forecast.note(
                Reason::ServiceNotFound.into(),
                format!("The cluster has the endpoint {endpoint}, but Service {service} does not exist. A new one may get another address. Check the template's namespace and the Secret."),
            );
        }
        for warning in &reply.warnings {
            forecast.note("WARNING", warning.clone());
        }
        forecast.note_deferred(&[balancer]);
        forecast
    }

    /// For `existing-service`, whose Service is never written.
    pub fn of_users_service(manager: &Manager, service: &str) -> Self {
        let outcome =
            if *manager == Manager::Infralb { Outcome::Unchanged } else { Outcome::TakeOver };
        outcome.because("", format!("follows your Service {service}"))
    }

    pub fn note(&mut self, reason: &str, message: String) {
        self.notes.push(Note { reason: reason.into(), message });
    }

    /// Notes the parts of the policy that would be left off `balancers`.
    pub fn note_deferred(&mut self, balancers: &[v1::LoadBalancer]) {
        for finding in balancers.iter().flat_map(|balancer| &balancer.findings) {
            if finding.reason.parse() == Ok(FindingReason::PolicyDeferred) {
                self.note(&finding.reason, finding.message.clone());
            }
        }
    }
}
