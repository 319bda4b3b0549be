//! `explain`: the chain from credentials to backends, with the broken link marked.

use std::fmt::Write;

use serde::Serialize;

use super::{
    Exit,
    args::{Chosen, Named},
    output::{self, BAD, DIM, Format, GOOD, WARN},
};
use crate::{
    api::{status::CallError, v1},
    model::{
        FindingReason, Reason,
        text::{camel_case, plain},
    },
};

const LINKS: [&str; 5] = ["credentials", "namespace", "Service", "address", "backends"];
const CREDENTIALS: usize = 0;
const NAMESPACE: usize = 1;
const SERVICE: usize = 2;
const ADDRESS: usize = 3;
const BACKENDS: usize = 4;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Mark {
    #[default]
    Unchecked,
    Ok,
    Warning,
    Broken,
}

#[derive(Default, Serialize)]
struct Link {
    link: &'static str,
    status: Mark,
    summary: String,
    findings: Vec<Note>,
}

#[derive(Serialize)]
struct Note {
    reason: String,
    message: String,
    remedy: String,
}

impl Link {
    fn holds(&mut self, summary: &str) {
        (self.status, self.summary) = (Mark::Ok, plain(summary));
    }

    fn note(&mut self, status: Mark, finding: &v1::Finding) {
        self.status = self.status.max(status);
        self.findings.push(Note {
            reason: plain(&finding.reason),
            message: plain(&finding.message),
            remedy: plain(&finding.remedy),
        });
    }
}

pub async fn run(args: Named) -> anyhow::Result<Exit> {
    let chosen = args.choose().await?;
    let request = v1::GetEndpointRequest {
        r#ref: Some(chosen.target.clone()),
        explain: true,
        published_address: chosen.published.clone().map(Into::into),
        ..Default::default()
    };
    let links = chain(
        &chosen,
        args.common
            .client()?
            .get(request)
            .await
            .map(|reply| reply.load_balancer.unwrap_or_default()),
    )?;
    output::print(&match args.common.output {
        Format::Table => draw(&links),
        Format::Json => serde_json::to_string_pretty(&links)? + "\n",
        Format::Yaml => serde_saphyr::to_string(&links)?,
    })?;
    Ok(if links.iter().any(|link| link.status == Mark::Broken) {
        Exit::NotWorking
    } else {
        Exit::Done
    })
}

/// Fails with an error that is about the call, and not about a link.
fn chain(
    chosen: &Chosen,
    reply: Result<v1::LoadBalancer, CallError>,
) -> Result<[Link; 5], CallError> {
    let mut links = LINKS.map(|link| Link { link, ..Link::default() });
    let target = &chosen.target;
    links[CREDENTIALS].holds(
        &target
            .kubeconfig_secret
            .as_ref()
            .map_or("the server's own".into(), |secret| format!("Secret {}", secret.name)),
    );
    let broken = match reply {
        Ok(balancer) => {
            describe(&mut links, &balancer);
            None
        }
        Err(error) => {
            let link = link_of(&error.reason).ok_or_else(|| error.clone())?;
            if link > NAMESPACE {
                links[NAMESPACE].holds(error.namespace.as_deref().unwrap_or(&target.namespace));
            }
            Some((
                link,
                v1::Finding { reason: error.reason, message: error.message, ..Default::default() },
            ))
        }
    };
    // The controller's failed Ensure says why a Service is missing, or is not as it was asked for.
    let told = |reason: &str| {
        links.iter().flat_map(|link| &link.findings).any(|note| camel_case(&note.reason) == reason)
    };
    let complaint = chosen
        .complaint
        .clone()
        .filter(|complaint| !told(&complaint.reason) && !is_finding(&complaint.reason));
    match (broken, complaint) {
        (Some((link, finding)), complaint) => {
            let better = complaint.filter(|_| link == SERVICE);
            let (link, finding) = better.map_or((link, finding), |better| {
                (link_of(&better.reason).unwrap_or(SERVICE), better)
            });
            links[link].note(Mark::Broken, &finding);
            links[link + 1..]
                .iter_mut()
                .for_each(|later| *later = Link { link: later.link, ..Link::default() });
        }
        (None, Some(complaint)) => links[SERVICE].note(
            if complaint.reason == "NotManaged" { Mark::Warning } else { Mark::Broken },
            &complaint,
        ),
        (None, None) => {}
    }
    Ok(links)
}

/// Whether a condition's reason is a finding's, which the reply has in a newer state.
fn is_finding(reason: &str) -> bool {
    <FindingReason as strum::IntoEnumIterator>::iter()
        .any(|cause| camel_case(cause.into()) == reason)
}

/// Takes a reason as an error or as a condition spells it.
fn link_of(reason: &str) -> Option<usize> {
    use Reason::*;
    let spelt =
        |known: &Reason| <&str>::from(known) == reason || camel_case(known.into()) == reason;
    match <Reason as strum::IntoEnumIterator>::iter().find(spelt)? {
        SecretNotAllowed | SecretNotFound | KubeconfigInvalid | KubeconfigUnsafe
        | InfraUnauthorized | InfraForbidden | InfraUnreachable | InfraChanged => Some(CREDENTIALS),
        PolicyDenied | NamespaceMissing | NamespaceTerminating => Some(NAMESPACE),
        ServiceNotFound | NameTaken | InfraRejected | ImmutableField | WouldDisrupt
        | QuotaExceeded => Some(SERVICE),
        InvalidField | CallerForbidden | CallerUnknown | Conflict | Overloaded | WatchEnded => None,
    }
}

fn describe(links: &mut [Link; 5], balancer: &v1::LoadBalancer) {
    links[NAMESPACE].holds(balancer.namespace());
    links[SERVICE].holds(&format!(
        "{} ({}, owner {})",
        balancer.service_name,
        output::service_type(balancer),
        output::owner(balancer)
    ));
    links[ADDRESS].holds(&output::endpoint(balancer));
    if let Some(backends) = balancer.backends {
        links[BACKENDS].holds(&format!("{} of {} ready", backends.ready, backends.total));
    }
    let address = if balancer.state() == v1::State::Pending { Mark::Broken } else { Mark::Warning };
    for finding in &balancer.findings {
        let (link, status) = match finding.reason.parse() {
            Ok(FindingReason::FinalizerPending) => (SERVICE, Mark::Broken),
            Ok(FindingReason::AddressChanged) => (ADDRESS, Mark::Broken),
            Ok(
                FindingReason::NoBackends
                | FindingReason::BackendsNotReady
                | FindingReason::BackendsInOtherNamespace,
            ) => (BACKENDS, Mark::Broken),
            // The server puts what it could not see of the backends last.
            Ok(FindingReason::CannotInspect)
                if address != Mark::Broken || links[ADDRESS].status == Mark::Broken =>
            {
                (BACKENDS, Mark::Warning)
            }
            _ => (ADDRESS, address),
        };
        links[link].note(status, finding);
    }
}

fn draw(links: &[Link]) -> String {
    let mut text = String::new();
    for link in links {
        let (style, sign) = match link.status {
            Mark::Unchecked => (DIM, '·'),
            Mark::Ok => (GOOD, '✓'),
            Mark::Warning => (WARN, '!'),
            Mark::Broken => (BAD, '✗'),
        };
        let summary = if link.status == Mark::Unchecked { "not checked" } else { &link.summary };
        let mut lines = vec![format!("{style}{sign}{style:#} {:12} {summary}", link.link)];
        for note in &link.findings {
            lines.push(format!("│   {style}{}{style:#}: {}", note.reason, note.message));
            lines.extend((!note.remedy.is_empty()).then(|| format!("│   Remedy: {}", note.remedy)));
        }
        for line in lines {
            writeln!(text, "{}", line.trim_end()).expect("a String takes any text");
        }
    }
    text
}
