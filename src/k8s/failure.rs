//! How a request to Kubernetes fails.

use std::{error::Error, time::Duration};

use kube::core::{Status, TypeMeta};

use crate::{descriptors, model::text};

/// All of its text is safe to pass on.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// The API server answered with an error Status.
    #[error("{}", .0.message)]
    Refused(Box<Status>),
    /// Priority and fairness turned the request away.
    #[error("it has too many requests, and asks for a pause of {0:?}")]
    Throttled(Duration),
    /// Nothing was sent.
    #[error("the request waited over {0:?} behind others with the same credentials")]
    Backlog(Duration),
    /// Nothing was sent.
    #[error("the placement's time for creating ran out while the request waited behind others")]
    Expired,
    /// No answer came, so a write may or may not have happened.
    #[error("{0}")]
    Unreachable(String),
    /// The server's certificate was refused, so nothing was sent.
    #[error("{0}")]
    Untrusted(String),
    /// The body is left out: a kubeconfig could point at anything that this process can reach.
    #[error("the reply (HTTP {0}) is not one of a Kubernetes API server")]
    Foreign(u16),
    /// The API server has an object with a value that infralb's types cannot hold.
    #[error("{0}")]
    Undecodable(String),
    #[error("the reply is over the limit of {} MiB", .0 >> 20)]
    TooLarge(usize),
    /// Nothing was sent.
    #[error("{0}")]
    OutOfDescriptors(descriptors::Exhausted),
}

impl Failure {
    /// Reads the body of a reply that has the error status `code`.
    pub fn of_reply(code: u16, body: &[u8]) -> Self {
        // `Status` alone would accept any JSON object, from any server.
        let types = serde_json::from_slice::<TypeMeta>(body);
        let is_status =
            types.is_ok_and(|types| types.kind == "Status" && types.api_version == "v1");
        match serde_json::from_slice::<Status>(body) {
            Ok(status) if is_status => {
                Self::Refused(Box::new(Status { message: text::relay(&status.message), ..status }))
            }
            _ => Self::Foreign(code),
        }
    }

    pub fn unreachable(error: &(dyn Error + 'static)) -> Self {
        for cause in std::iter::successors(Some(error), |&error| inner(error)) {
            if let Some(exhausted) = cause.downcast_ref() {
                return Self::OutOfDescriptors(*exhausted);
            }
            if let Some(refusal @ rustls::Error::InvalidCertificate(_)) = cause.downcast_ref() {
                return Self::Untrusted(text::relay(&refusal.to_string()));
            }
        }
        Self::Unreachable(text::chain(error))
    }

    /// The code, if the API server itself answered.
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused(status) => Some(status.code),
            _ => None,
        }
    }

    pub fn is_forbidden(&self) -> bool {
        self.code() == Some(403)
    }

    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    pub fn is_namespace_missing(&self) -> bool {
        let Self::Refused(status) = self else { return false };
        status.code == 404 && status.details.as_ref().is_some_and(|of| of.kind == "namespaces")
    }

    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }

    pub fn is_namespace_terminating(&self) -> bool {
        let Self::Refused(status) = self else { return false };
        status
            .details
            .iter()
            .flat_map(|details| &details.causes)
            .any(|cause| cause.reason == "NamespaceTerminating")
    }

    /// Whether RBAC denied the `watch` verb.
    pub fn is_watch_forbidden(&self) -> bool {
        self.is_forbidden() && self.says(&["cannot watch"])
    }

    /// Whether another Service has the cluster IP or the node port.
    pub fn is_already_allocated(&self) -> bool {
        self.says(&["already allocated"])
    }

    /// Matches the message's text. Only for errors that have no distinct code, reason or cause.
    pub fn says(&self, phrases: &[&str]) -> bool {
        matches!(self, Self::Refused(status) if phrases.iter().any(|phrase| status.message.contains(phrase)))
    }

    /// Whether a list failed because the kind is not served. That 404 can be plain text.
    pub fn is_unserved(&self) -> bool {
        self.is_not_found() || matches!(self, Self::Foreign(404))
    }
}

/// The `source` of an I/O error skips the error that it wraps.
fn inner<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a (dyn Error + 'static)> {
    match error.downcast_ref::<std::io::Error>() {
        Some(wrapper) => Some(wrapper.get_ref()?),
        None => error.source(),
    }
}
