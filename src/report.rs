//! What infralb has to say about an object, as a condition or an Event. The CLI says the same.

use k8s_openapi::jiff::{Timestamp, Unit};

use crate::{
    api::{status::CallError, v1},
    k8s::Condition,
    model::{
        Interned,
        text::{camel_case, clip, plain},
    },
};

/// Every release of the CRDs accepts this much.
const MAX_MESSAGE: usize = 4_096;

/// The reasons that the controllers and the CLI give themselves. The others are the API's, in CamelCase.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::EnumString)]
pub enum ReportReason {
    Available,
    Pending,
    Serving,
    EndpointUnreachable,
    CannotInspect,
    NotManaged,
    InvalidOption,
    WouldDisrupt,
    ServiceNotFound,
    NameTaken,
    FinalizerPending,
    DryRun,
    TakenOver,
    HandedBack,
    HandBackBlocked,
    Remade,
    InfraWarning,
    AddressChanged,
    AddressRestored,
    Abandoned,
    CannotWrite,
    Deleting,
    Paused,
    NotPaused,
    // Only the tenant controller uses the rest.
    Unsupported,
    HeldBack,
    TooManyServices,
    NotServed,
    NoBackends,
    NoWorkers,
    SecretNotFound,
    TenantUnreachable,
    TenantChanged,
    TenantTooLarge,
    Contested,
    Moved,
    BackendsInOtherNamespace,
    ProviderIDMismatch,
    ProviderIDRepaired,
    NodeUninitialized,
    NodeInitialized,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
pub enum Status {
    True,
    False,
    /// The state cannot be read, because of an outage.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Event {
    pub is_warning: bool,
    pub reason: Interned,
    pub message: Interned,
}

impl Event {
    pub fn normal(reason: ReportReason, message: &str) -> Self {
        Self::new(<&str>::from(reason), message)
    }

    pub fn warning(reason: ReportReason, message: &str) -> Self {
        Self { is_warning: true, ..Self::normal(reason, message) }
    }

    pub fn of_error(error: &CallError) -> Self {
        Self { is_warning: true, ..Self::new(camel_case(&error.reason), &error.message) }
    }

    /// `None` if there are none. The first gives the reason.
    pub fn of_findings(findings: &[v1::Finding]) -> Option<Self> {
        let reason = camel_case(&findings.first()?.reason);
        let message = findings.iter().map(sentences).collect::<Vec<_>>().join(" ");
        let is_warning = findings.iter().any(|finding| finding.severity() != v1::Severity::Info);
        Some(Self { is_warning, ..Self::new(reason, &message) })
    }

    /// The Events for an Ensure that adopted or recreated the Service, or got warnings. `is_in_use`
    /// says whether clients had an address before.
    pub fn of_write(
        reply: &v1::EnsureLoadBalancerResponse,
        balancer: &v1::LoadBalancer,
        is_in_use: bool,
    ) -> Vec<Self> {
        let service = balancer.title();
        let mut events = Vec::new();
        match reply.outcome() {
            v1::EnsureOutcome::Adopted => {
                let message =
                    format!("Took over the {service} in place{}.", describe_changes(reply));
                events.push(Self::normal(ReportReason::TakenOver, &message));
            }
            v1::EnsureOutcome::Created if is_in_use && balancer.published_address.is_some() => {
                let message = format!(
                    "The {service} was gone. It was made again, and asks for its published address."
                );
                events.push(Self::warning(ReportReason::Remade, &message));
            }
            _ => {}
        }
        for warning in &reply.warnings {
            let message = format!("The {service} was written with a warning: {warning}");
            events.push(Self::warning(ReportReason::InfraWarning, &message));
        }
        events
    }

    pub fn with_message(self, message: &str) -> Self {
        Self { is_warning: self.is_warning, ..Self::new(self.reason, message) }
    }

    pub fn new(reason: impl Into<Interned>, message: &str) -> Self {
        let message = clip(&plain(message), MAX_MESSAGE).into();
        Self { is_warning: false, reason: reason.into(), message }
    }
}

/// The state of a load balancer: a condition's status, with the words for it and for its Event.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Report {
    pub status: Status,
    pub event: Event,
}

impl Report {
    pub fn fine(reason: ReportReason, message: &str) -> Self {
        Self { status: Status::True, event: Event::normal(reason, message) }
    }

    pub fn broken(reason: ReportReason, message: &str) -> Self {
        Self { status: Status::False, event: Event::warning(reason, message) }
    }

    pub fn of_error(error: &CallError) -> Self {
        let status = if error.is_outage() { Status::Unknown } else { Status::False };
        Self { status, event: Event::of_error(error) }
    }

    /// For a Service that finalizers hold.
    pub fn of_deletion(findings: &[v1::Finding]) -> Self {
        let going = || Event::warning(ReportReason::FinalizerPending, "The Service is going.");
        Self { status: Status::False, event: Event::of_findings(findings).unwrap_or_else(going) }
    }

    /// Whether it has its address. The backends do not count.
    pub fn of_balancer(balancer: &v1::LoadBalancer) -> Self {
        let service = balancer.title();
        let mut report = match balancer.endpoint.as_ref().and_then(v1::Endpoint::to_model) {
            Some(endpoint) => Self::fine(
                ReportReason::Available,
                &format!("{service} has the address {endpoint}."),
            ),
            None => Self::broken(ReportReason::Pending, &format!("{service} has no address.")),
        };
        let mut findings = balancer.findings.clone();
        findings.retain(|finding| finding.stage() != v1::Stage::Backends);
        if findings.iter().any(|finding| finding.severity() == v1::Severity::Error) {
            report.status = Status::False;
        }
        Self { event: Event::of_findings(&findings).unwrap_or(report.event), ..report }
    }

    pub fn is_shown_by(&self, condition: &Condition) -> bool {
        *condition.status == self.status.to_string()
            && condition.reason == self.event.reason
            && condition.message.as_ref() == Some(&self.event.message)
    }

    /// Puts this report into `conditions` under `kind`, and says whether that changed them.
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
        let status = Interned::from(self.status.to_string());
        let since =
            held.filter(|held| held.status == status).and_then(|held| held.last_transition_time);
        let condition = Condition {
            kind: kind.into(),
            status,
            reason: self.event.reason.clone(),
            message: Some(self.event.message.clone()),
            // Cluster API v1beta1 wants one; the other schemas prune it.
            severity: (self.status == Status::False)
                .then(|| if self.event.is_warning { "Warning" } else { "Info" }.into()),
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

/// The cause, and then the remedy.
pub fn sentences(finding: &v1::Finding) -> String {
    format!("{}. {}", finding.message.trim_end_matches('.'), finding.remedy)
}

/// The fields that an Ensure changed, except infralb's ownership labels and annotations.
pub fn changes_beside_owner(reply: &v1::EnsureLoadBalancerResponse) -> Vec<&str> {
    let is_mark = |field: &str| {
        field.contains("[infralb.io/") || field.contains("[app.kubernetes.io/managed-by]")
    };
    reply.changed_fields.iter().map(String::as_str).filter(|field| !is_mark(field)).collect()
}

/// [`changes_beside_owner`], as the end of a sentence.
pub fn describe_changes(reply: &v1::EnsureLoadBalancerResponse) -> String {
    let fields = changes_beside_owner(reply);
    if fields.is_empty() {
        ", changing only its owner".into()
    } else {
        format!(", changing its owner and {}", fields.join(", "))
    }
}
