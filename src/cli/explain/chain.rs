//! Sorts what is known of one load balancer into links: replies + objects → marks.

use serde::Serialize;

use crate::{
    api::{status::CallError, v1},
    capi::{Cluster, Subject, suspects},
    cli::output,
    k8s::Failure,
    model::{
        FindingReason, Reason, Stage,
        text::{plain, some_of, upper_snake_case},
    },
};

/// In the order of [`Stage`].
const LINKS: [&str; 6] = ["credentials", "namespace", "Service", "route", "address", "backends"];

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mark {
    #[default]
    Unchecked,
    Ok,
    Warning,
    Broken,
}

#[derive(Default, Serialize)]
pub struct Link {
    pub link: &'static str,
    pub status: Mark,
    pub summary: String,
    pub findings: Vec<Note>,
}

#[derive(Serialize)]
pub struct Note {
    pub reason: String,
    pub message: String,
    pub remedy: String,
}

impl Link {
    fn new(link: &'static str) -> Self {
        Self { link, ..Self::default() }
    }

    fn holds(&mut self, summary: &str) {
        self.status = Mark::Ok;
        self.summary = plain(summary);
    }

    fn note(&mut self, status: Mark, reason: &str, message: &str, remedy: &str) {
        self.status = self.status.max(status);
        self.findings.push(Note {
            reason: plain(reason),
            message: plain(message),
            remedy: plain(remedy),
        });
    }
}

pub struct Chain {
    links: Vec<Link>,
    /// Where a call failed. The links after it are not checked.
    failed_at: Option<Stage>,
}

impl Chain {
    /// Fails if the error belongs to no link, such as an invalid request.
    pub fn new(
        source: &str,
        credentials: &Result<v1::CheckCredentialsResponse, CallError>,
        reply: &Result<v1::LoadBalancer, CallError>,
    ) -> Result<Self, CallError> {
        let mut chain = Self { links: LINKS.map(Link::new).into(), failed_at: None };
        chain.at(Stage::Credentials).holds(source);
        match (credentials, reply) {
            (Err(error), Ok(_))
                if error.is(Reason::InfraUnauthorized) || error.is(Reason::InfraUnreachable) =>
            {
                chain.fail(Stage::Credentials, &error.reason, &error.message);
                return Ok(chain);
            }
            (Err(error), Ok(_)) => {
                let reason = FindingReason::CannotInspect.into();
                chain.at(Stage::Credentials).note(Mark::Warning, reason, &error.message, "");
            }
            (Err(_), Err(_)) => {}
            (Ok(access), _) => chain.add_access(source, access),
        }
        match reply {
            Ok(balancer) => chain.describe(balancer),
            Err(error) => {
                let stage = stage_of(&error.reason).ok_or_else(|| error.clone())?;
                chain.at(Stage::Namespace).holds(error.namespace.as_deref().unwrap_or_default());
                chain.fail(stage, &error.reason, &error.message);
            }
        }
        Ok(chain)
    }

    /// For a bare `name` that has no Service. `status` lists clusters under such names.
    pub fn suggest_cluster(&mut self, name: &str) {
        for note in &mut self.at(Stage::Service).findings {
            if note.reason.parse() == Ok(Reason::ServiceNotFound) {
                note.remedy = plain(&format!("If {name} is a cluster, give it as cluster/{name}."));
            }
        }
    }

    /// Only a load balancer behind a gateway has a link for its route.
    pub fn into_links(mut self) -> Vec<Link> {
        if self.at(Stage::Route).status == Mark::Unchecked {
            self.links.remove(Stage::Route as usize);
        }
        self.links
    }

    fn at(&mut self, stage: Stage) -> &mut Link {
        &mut self.links[stage as usize]
    }

    fn fail(&mut self, stage: Stage, reason: &str, message: &str) {
        self.at(stage).note(Mark::Broken, reason, message, "");
        for later in &mut self.links[stage as usize + 1..] {
            *later = Link::new(later.link);
        }
        self.failed_at = Some(stage);
    }

    fn add_access(&mut self, source: &str, access: &v1::CheckCredentialsResponse) {
        let link = self.at(Stage::Credentials);
        if !access.user.is_empty() {
            link.holds(&format!("{source}, as {}", access.user));
        }
        for (severity, mark) in
            [(v1::Severity::Error, Mark::Broken), (v1::Severity::Warning, Mark::Warning)]
        {
            let missing = access.missing.iter().filter(|missing| missing.severity() == severity);
            let missing: Vec<_> = missing
                .map(|missing| {
                    format!(
                        "{} {} (for {})",
                        missing.verbs.join(", "),
                        missing.resource,
                        missing.loses
                    )
                })
                .collect();
            if !missing.is_empty() {
                let message = format!("They may not {}.", missing.join("; "));
                let remedy = "Grant that. For a cluster, `infralb check --rbac` prints the RBAC.";
                link.note(mark, "PERMISSION_MISSING", &message, remedy);
            }
        }
    }

    fn describe(&mut self, balancer: &v1::LoadBalancer) {
        self.at(Stage::Namespace).holds(balancer.namespace());
        self.at(Stage::Service).holds(&format!(
            "{} ({}, owner {})",
            balancer.service_name,
            output::service_type(balancer),
            balancer.owner_text()
        ));
        let mut address = output::endpoint(balancer);
        if !balancer.source_ranges.is_empty() {
            address = format!("{address}, only from {}", balancer.source_ranges.join(", "));
        }
        let is_routed = !balancer.gateway.is_empty();
        if is_routed {
            let mut route = format!("Gateway {}", balancer.gateway);
            if !balancer.gateway_hostnames.is_empty() {
                route = format!("{route}, for {}", some_of(&balancer.gateway_hostnames));
            }
            self.at(Stage::Route).holds(&route);
        }
        // Behind a gateway the address follows from the route.
        if !is_routed || balancer.endpoint.is_some() {
            self.at(Stage::Address).holds(&address);
        }
        if let Some(backends) = balancer.backends {
            self.at(Stage::Backends)
                .holds(&format!("{} of {} ready", backends.ready, backends.total));
        }
        for finding in &balancer.findings {
            let stage = match finding.stage() {
                v1::Stage::Credentials => Stage::Credentials,
                v1::Stage::Namespace => Stage::Namespace,
                v1::Stage::Service => Stage::Service,
                v1::Stage::Route => Stage::Route,
                v1::Stage::Address | v1::Stage::Unspecified => Stage::Address,
                v1::Stage::Backends => Stage::Backends,
            };
            let is_awaited = matches!(stage, Stage::Route | Stage::Address)
                && balancer.state() == v1::State::Pending;
            let is_broken = is_awaited || finding.severity() == v1::Severity::Error;
            let mark = if is_broken { Mark::Broken } else { Mark::Warning };
            self.at(stage).note(mark, &finding.reason, &finding.message, &finding.remedy);
        }
    }

    /// Adds the object's condition, which says why the Service is missing or differs from its spec.
    pub fn add_reported_problem(&mut self, subject: Subject) {
        let Some(v1::Finding { reason, message, remedy, .. }) = subject.object.reported_problem()
        else {
            return;
        };
        let spelt = upper_snake_case(&reason);
        let is_reported =
            self.links.iter().flat_map(|link| &link.findings).any(|note| note.reason == spelt);
        // Skips a condition that repeats a finding, since the reply's findings are newer.
        if is_reported || spelt.parse::<FindingReason>().is_ok() {
            return;
        }
        match self.failed_at {
            None | Some(Stage::Service) if !subject.object.is_managed() => {
                self.at(Stage::Service).note(Mark::Warning, &reason, &message, &remedy);
            }
            None => self.at(Stage::Service).note(Mark::Broken, &reason, &message, &remedy),
            Some(Stage::Service) => {
                self.at(Stage::Service).findings.clear();
                self.fail(stage_of(&spelt).unwrap_or(Stage::Service), &reason, &message);
            }
            Some(_) => {}
        }
    }

    /// The last link: whether Cluster API reaches the API server, and what could be in between.
    pub fn add_probe(
        &mut self,
        subject: Subject,
        cluster: &Result<Option<Cluster>, Failure>,
        balancer: Option<&v1::LoadBalancer>,
    ) {
        let carries_traffic = self.failed_at.is_none()
            && [Stage::Route, Stage::Address, Stage::Backends]
                .into_iter()
                .all(|stage| self.at(stage).status != Mark::Broken);
        let suspects = match balancer {
            Some(found) if carries_traffic => suspects(subject, found),
            _ => Vec::new(),
        };
        let remedy = format!("Check that {}.", suspects.join(", and that "));
        let mut link = Link::new("probe");
        match cluster.as_ref().map(|cluster| cluster.as_ref().and_then(|found| found.facts.probe)) {
            Ok(Some(true)) => link.holds("Cluster API reaches the API server"),
            Ok(Some(false)) => {
                link.summary = "Cluster API does not reach the API server".into();
                link.status = Mark::Broken;
                if carries_traffic {
                    let message = "The load balancer has its address, so the cause is on the way to it, or behind it.";
                    link.note(Mark::Broken, "ENDPOINT_UNREACHABLE", message, &remedy);
                }
            }
            Ok(None) => link.summary = "Cluster API reports none".into(),
            Err(failure) => link.summary = plain(&format!("cannot read the Cluster: {failure}")),
        }
        // `suspects` always ends with the API server itself, which alone deserves no warning.
        if link.status == Mark::Unchecked && suspects.len() > 1 {
            let message = "Nothing shows that the management cluster reaches the endpoint.";
            link.note(Mark::Warning, "ENDPOINT_UNPROVEN", message, &remedy);
        }
        self.links.push(link);
    }
}

/// `None` for an error that belongs to no link.
fn stage_of(reason: &str) -> Option<Stage> {
    use Reason::*;
    match reason.parse().ok()? {
        SecretNotAllowed | SecretNotFound | KubeconfigInvalid | KubeconfigUnsafe
        | InfraUnauthorized | InfraForbidden | InfraUnreachable | InfraChanged => {
            Some(Stage::Credentials)
        }
        PolicyDenied | NamespaceMissing | NamespaceTerminating => Some(Stage::Namespace),
        ServiceNotFound | NameTaken | OwnedElsewhere | InfraRejected | ImmutableField
        | WouldDisrupt | QuotaExceeded => Some(Stage::Service),
        InvalidField | CallerForbidden | CallerUnknown | Conflict | Overloaded | WatchEnded => None,
    }
}
