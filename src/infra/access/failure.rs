//! Turns a failed request into the error that names its cause and its remedy.

use crate::{
    k8s::{Api, Failure},
    model::{Error, Reason},
};

/// What infralb was doing when a request failed.
#[derive(Clone, Copy)]
pub struct Attempt<'a> {
    pub api: &'a Api,
    /// "the infra cluster" or "the management cluster".
    pub cluster: &'static str,
    /// As RBAC spells them, in backticks.
    pub verbs: &'static str,
    pub resource: &'static str,
    pub object: &'a (dyn std::fmt::Display + Sync),
}

impl Attempt<'_> {
    pub fn failed(self, failure: &Failure) -> Error {
        let Self { api, cluster, verbs, resource, object } = self;
        let reason = classify(failure);
        let (what, remedy) = match (reason, failure) {
            (_, Failure::OutOfDescriptors(_)) => (
                "was not asked",
                "Raise the process's hard limit on open files, or add a replica.".into(),
            ),
            (_, Failure::Backlog(_) | Failure::Expired) => (
                "was not asked",
                "Try again shortly. If it lasts, look for what slows that API server or its admission webhooks.".into(),
            ),
            (_, Failure::Untrusted(_)) => (
                "has a certificate that the kubeconfig does not trust",
                "Put the CA that signed it into certificate-authority-data, and a name that it has into server or tls-server-name. Renew it if it has expired.".into(),
            ),
            (_, Failure::Undecodable(_)) => (
                "has an object that infralb cannot read",
                "Correct that value, which `kubectl get -o yaml --show-managed-fields` shows, or delete the object.".into(),
            ),
            (Reason::InfraUnauthorized, _) => (
                "does not accept the credentials",
                "Renew the token or certificate in the kubeconfig.".into(),
            ),
            (Reason::InfraForbidden, _) => (
                "forbids it",
                format!(
                    "Grant {verbs} on `{resource}` to the credentials, and check that the namespace exists."
                ),
            ),
            (Reason::NamespaceTerminating, _) => (
                "is deleting the namespace",
                "Wait until it is gone, when it is made again, or use another.".into(),
            ),
            (Reason::QuotaExceeded, _) => (
                "has no room for it",
                "Raise the quota or widen the range, or delete a Service that is no longer needed."
                    .into(),
            ),
            (Reason::ImmutableField, _) => (
                "cannot change that field",
                "Undo the edit, or delete the load balancer and make it again, with a new address."
                    .into(),
            ),
            (Reason::InfraRejected, _) => ("rejects it", "Correct what the message names.".into()),
            (Reason::Conflict, _) => (
                "has it changed by others each time",
                "Try again, and check what else keeps writing it.".into(),
            ),
            (Reason::Overloaded, _) => ("is shedding load", "Try again shortly.".into()),
            _ => (
                "gives no usable answer",
                format!(
                    "Check that the API server at {} is healthy, reachable, and the one that the kubeconfig means.",
                    api.server()
                ),
            ),
        };
        let mut error = reason.error(format!("{object}: {cluster} {what} ({failure}). {remedy}"));
        if let Failure::Throttled(pause) = failure {
            error.retry_after = Some(*pause);
        }
        error
    }
}

fn classify(failure: &Failure) -> Reason {
    let status = match failure {
        Failure::Refused(status) => status,
        Failure::Throttled(_)
        | Failure::Backlog(_)
        | Failure::Expired
        | Failure::OutOfDescriptors(_) => {
            return Reason::Overloaded;
        }
        Failure::Untrusted(_) => return Reason::KubeconfigInvalid,
        Failure::Undecodable(_) => return Reason::InfraRejected,
        Failure::Unreachable(_) | Failure::Foreign(_) | Failure::TooLarge(_) => {
            return Reason::InfraUnreachable;
        }
    };
    let says = |words: &[&str]| failure.says(words);
    match status.code {
        401 => Reason::InfraUnauthorized,
        403 if failure.is_namespace_terminating() => Reason::NamespaceTerminating,
        403 if says(&["exceeded quota", "failed quota"]) => Reason::QuotaExceeded,
        403 if says(&["status unknown for quota"]) => Reason::Conflict,
        403 if says(&["\" cannot "]) => Reason::InfraForbidden,
        404 | 409 => Reason::Conflict,
        422 if says(&["may not change once set", "field is immutable"]) => Reason::ImmutableField,
        429 => Reason::Overloaded,
        _ if says(&["range is full"]) => Reason::QuotaExceeded,
        _ if says(&["denied the request"]) => Reason::InfraRejected,
        400 | 403 | 413 | 422 => Reason::InfraRejected,
        _ => Reason::InfraUnreachable,
    }
}
