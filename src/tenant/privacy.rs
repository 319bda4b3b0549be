//! What a tenant may be told. It learns nothing of its neighbours or of the infra cluster's inside.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

use crate::{
    api::{status::CallError, v1},
    model::{FindingReason, Reason, name::DNS_LABEL},
    report::Report,
};

pub const CAUSE: &str = "the cause in the Events of this cluster's KubevirtCluster";

/// URLs, `namespace/name` pairs and their like, other tenants' Services, and addresses.
static IDENTIFYING: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(concat!(
        r#"\w+://[^\s"]+|[\w.-]+(?:/[\w.-]*\w)+|\ba[0-9a-f]{31}\b|\b[a-z0-9][a-z0-9-]*-lb\b"#,
        r"|\b\d{1,3}(?:\.\d{1,3}){3}\b|(?:\b[0-9a-fA-F]{1,4})?(?::[0-9a-fA-F]{0,4}){2,7}\b"
    ))
    .expect("the pattern is constant and tested")
});

/// A provider's words, without whatever could name another's object. `own` is the tenant's text.
fn redact(text: &str, own: &[&str]) -> String {
    let replace = |found: &Captures| {
        let found = &found[0];
        // An annotation's key has a domain before its slash, which no namespace can be.
        let is_key = found.split_once('/').is_some_and(|(prefix, name)| {
            prefix.contains('.')
                && prefix.ends_with(char::is_alphabetic)
                && !(DNS_LABEL.holds)(prefix)
                && !name.contains('/')
        });
        if is_key || own.contains(&found) { found.to_owned() } else { "[hidden]".to_owned() }
    };
    IDENTIFYING.replace_all(text, replace).into_owned()
}

/// The state of `balancer`, for its tenant. `asked` is the address that the tenant asked for.
pub fn of_balancer(mut balancer: v1::LoadBalancer, asked: &str) -> Report {
    let service = balancer.place();
    // These are the operator's business, and say nothing of whether the load balancer works.
    let is_pending = balancer.state() == v1::State::Pending;
    balancer.findings.retain(|finding| match finding.reason.parse() {
        Ok(FindingReason::PolicyDeferred) => false,
        Ok(FindingReason::CannotInspect) => is_pending,
        _ => true,
    });
    for finding in &mut balancer.findings {
        if let Ok(FindingReason::CannotInspect | FindingReason::Contested) = finding.reason.parse()
        {
            finding.message = if is_pending {
                "The load balancer has no address yet."
            } else {
                "The load balancer may be out of date."
            }
            .into();
            finding.remedy = format!("The platform's operator finds {CAUSE}.");
            continue;
        }
        finding.message = redact(&finding.message.replace(&service, "The load balancer"), &[asked]);
        finding.remedy = format!("For the platform's operator: {}", finding.remedy);
    }
    let report = Report::of_balancer(&balancer);
    let message = report.event.message.replace(&service, "The load balancer");
    Report { event: report.event.with_message(&message), ..report }
}

/// What [`of_balancer`] keeps from the tenant, and promises that the operator finds.
pub fn for_operator(balancer: &v1::LoadBalancer) -> Option<String> {
    let is_withheld = |finding: &&v1::Finding| match finding.reason.parse() {
        Ok(FindingReason::Contested) => true,
        Ok(FindingReason::CannotInspect) => balancer.state() == v1::State::Pending,
        _ => false,
    };
    let finding = balancer.findings.iter().find(is_withheld)?;
    Some(format!("{} {}", finding.message, finding.remedy))
}

/// An error about the tenant's own Service is passed on. Of any other it learns only the reason.
pub fn of_error(error: &CallError) -> Report {
    let report = Report::of_error(error);
    let own_doing = [Reason::InvalidField, Reason::InfraRejected, Reason::ImmutableField];
    let message = if quotes_only_the_tenant(error) {
        error.message.clone()
    } else if own_doing.into_iter().any(|reason| error.is(reason)) {
        redact(&error.message, &[])
    } else if error.is(Reason::WouldDisrupt) {
        format!(
            "The load balancer was not changed, because that would cost it its address or its backends. If you want another address, remove the annotation or loadBalancerIP, and add it again. The platform's operator finds {CAUSE}."
        )
    } else if error.is(Reason::PolicyDenied) && !error.fields.is_empty() {
        format!(
            "The platform's policy denies the address or an annotation that this Service asks for. Remove that, or ask the platform's operator, who finds {CAUSE}."
        )
    } else {
        format!("The platform cannot provide this load balancer now. Its operator finds {CAUSE}.")
    };
    Report { event: report.event.with_message(&message), ..report }
}

/// The server's check of a request quotes nothing but the fields that it names.
fn quotes_only_the_tenant(error: &CallError) -> bool {
    const COPIED: [&str; 4] =
        ["spec.ports", "spec.annotations", "spec.source_ranges", "spec.load_balancer_ip"];
    let is_copied = |field: &String| COPIED.iter().any(|copied| field.starts_with(copied));
    error.is(Reason::InvalidField) && !error.fields.is_empty() && error.fields.iter().all(is_copied)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_in_the_tenants_own_field_is_quoted_and_one_in_the_platforms_is_not() {
        let words = r#""010.0.0.0/8" must be a CIDR, such as 192.0.2.0/24"#;
        for (fields, is_quoted) in [
            (&["spec.source_ranges[1]", "spec.load_balancer_ip"][..], true),
            (&["spec.source_ranges[1]", "spec.selector"], false),
            (&[], false),
        ] {
            let error = CallError {
                fields: fields.iter().map(ToString::to_string).collect(),
                ..Reason::InvalidField.error(words).into()
            };
            assert_eq!(of_error(&error).event.message == words, is_quoted, "{fields:?}");
        }
    }

    #[test]
    fn neighbours_are_hidden_and_the_cause_is_kept() {
        let said = "can't change sharing key for \"vms/a745dceb5000047eaa64aef73003cb85\", address 192.0.2.7 also in use by \
            vms/bank-lb,a000dceb5000047eaa64aef73003cb85 at 2001:db8::7 or 10.0.0.0/8 via https://cloud.test/x; wanted 192.0.2.9";
        assert_eq!(
            redact(said, &["192.0.2.9"]),
            "can't change sharing key for \"[hidden]\", address [hidden] also in use by [hidden],[hidden] at [hidden] or [hidden] via [hidden] wanted 192.0.2.9"
        );
        let hetzner = "neither load-balancer.hetzner.cloud/location nor load-balancer.hetzner.cloud/network-zone set";
        assert_eq!(redact(hetzner, &[]), hetzner);
    }
}
