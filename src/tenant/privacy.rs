//! Filters messages for a tenant, which must learn nothing about other tenants or the infra cluster.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

use super::{objects::HOSTNAMES, web::GATEWAY_PORTS};
use crate::{
    api::{status::CallError, v1},
    model::{FindingReason, Reason, name::DNS_LABEL},
    report::{Report, ReportReason},
};

pub const CAUSE: &str = "the cause in the Events of this cluster's KubevirtCluster";

const HOSTNAMES_FIELD: &str = "spec.gateway_hostnames";

/// URLs, `namespace/name` pairs and their like, other tenants' Services, and addresses.
static IDENTIFYING: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(concat!(
        r#"\w+://[^\s"]+|[\w.-]+(?:/[\w.-]*\w)+|\ba[0-9a-f]{31}\b|\b[a-z0-9][a-z0-9-]*-lb\b"#,
        r"|\b\d{1,3}(?:\.\d{1,3}){3}\b|(?:\b[0-9a-fA-F]{1,4})?(?::[0-9a-fA-F]{0,4}){2,7}\b"
    ))
    .expect("the pattern is constant and tested")
});

/// Hides whatever in `text` could identify another tenant's object, except the tenant's `own` values.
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
    let service = balancer.title();
    // Drops the findings that are only for the operator and do not affect traffic.
    let is_pending = balancer.state() == v1::State::Pending;
    balancer.findings.retain(|finding| match finding.reason.parse() {
        Ok(FindingReason::PolicyDeferred | FindingReason::OverQuota) => false,
        Ok(FindingReason::CannotInspect) => is_pending,
        _ => true,
    });
    let names = balancer.gateway_hostnames.join(", ");
    // A gateway's words can name its other users, so its findings become one in words of our own.
    balancer.findings.dedup_by(|one, other| is_gateways(one) && is_gateways(other));
    for finding in &mut balancer.findings {
        if is_gateways(finding) {
            finding.message =
                format!("The shared gateway does not confirm that it carries all of {names}.");
            finding.remedy = format!("If this lasts, the platform's operator finds {CAUSE}.");
            continue;
        }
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
    let message = if !names.is_empty() && report.event.reason.parse() == Ok(ReportReason::Available)
    {
        format!("The load balancer is behind the shared gateway, as {names}.")
    } else {
        report.event.message.replace(&service, "The load balancer")
    };
    Report { event: report.event.with_message(&message), ..report }
}

fn is_gateways(finding: &v1::Finding) -> bool {
    finding.stage() == v1::Stage::Route
}

/// The detail that [`of_balancer`] hides from the tenant, for an Event on the KubevirtCluster.
pub fn for_operator(balancer: &v1::LoadBalancer) -> Option<String> {
    let is_withheld = |finding: &&v1::Finding| match finding.reason.parse() {
        Ok(FindingReason::Contested) => true,
        Ok(FindingReason::CannotInspect) => balancer.state() == v1::State::Pending,
        _ => is_gateways(finding),
    };
    let finding = balancer.findings.iter().find(is_withheld)?;
    Some(format!("{} {}", finding.message, finding.remedy))
}

/// An error about the tenant's own Service is passed on. Of any other it learns only the reason.
/// `is_web` says whether the Service asks for the gateway.
pub fn of_error(error: &CallError, is_web: bool) -> Report {
    let report = Report::of_error(error);
    let own_doing = [Reason::InvalidField, Reason::InfraRejected, Reason::ImmutableField];
    let message = if let Some(message) = of_web_error(error).filter(|_| is_web) {
        message
    } else if quotes_only_the_tenant(error) {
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

/// The refusals of a Service's names or ports, in terms of its annotations.
fn of_web_error(error: &CallError) -> Option<String> {
    let about = |field: &str| error.fields.iter().find_map(|named| named.strip_prefix(field));
    if error.is(Reason::NameTaken) {
        let name = about(HOSTNAMES_FIELD)?.trim_matches(['[', ']']);
        return Some(format!(
            "The name {name} is in use on the shared gateway, or overlaps one that is. Choose another in {HOSTNAMES}, or take it off the Service that has it."
        ));
    }
    // These name the infra cluster's Gateway.
    if error.is(Reason::InfraRejected) {
        return Some(format!(
            "The platform cannot put this Service behind its gateway now. Its operator finds {CAUSE}."
        ));
    }
    if !quotes_only_the_tenant(error) && error.fields != [HOSTNAMES_FIELD] {
        return None;
    }
    let message = error.message.replace(HOSTNAMES_FIELD, HOSTNAMES);
    Some(match about("spec.ports") {
        Some(_) => {
            format!("{message} The annotation {GATEWAY_PORTS} lists the ports that go through.")
        }
        None => message,
    })
}

/// Whether `error` is a validation error only about fields copied from the tenant's Service. Such
/// an error quotes nothing else.
fn quotes_only_the_tenant(error: &CallError) -> bool {
    const COPIED: [&str; 6] = [
        HOSTNAMES_FIELD,
        "spec.client_ip_affinity",
        "spec.ports",
        "spec.annotations",
        "spec.source_ranges",
        "spec.load_balancer_ip",
    ];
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
            assert_eq!(of_error(&error, false).event.message == words, is_quoted, "{fields:?}");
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
