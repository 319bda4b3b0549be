//! Errors on the wire, in both directions.

use std::{collections::HashMap, error::Error as _, time::Duration};

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::model::{Error, Reason, text};

const DOMAIN: &str = "infralb.io";
/// The reason that clients give a call which infralb's server never answered.
const SERVER_UNREACHABLE: &str = "SERVER_UNREACHABLE";

fn code(reason: Reason) -> Code {
    use Reason::*;
    match reason {
        InvalidField | InfraRejected => Code::InvalidArgument,
        ServiceNotFound => Code::NotFound,
        NameTaken | OwnedElsewhere => Code::AlreadyExists,
        SecretNotAllowed | PolicyDenied | CallerForbidden => Code::PermissionDenied,
        CallerUnknown => Code::Unauthenticated,
        SecretNotFound | KubeconfigInvalid | KubeconfigUnsafe | InfraUnauthorized
        | InfraForbidden | NamespaceMissing | NamespaceTerminating | ImmutableField
        | WouldDisrupt | InfraChanged => Code::FailedPrecondition,
        QuotaExceeded => Code::ResourceExhausted,
        Conflict => Code::Aborted,
        InfraUnreachable | Overloaded | WatchEnded => Code::Unavailable,
    }
}

/// The suggested retry delay of each transient error.
fn retry_delay(reason: Reason) -> Option<Duration> {
    match reason {
        Reason::Conflict | Reason::WatchEnded => Some(Duration::from_millis(100)),
        Reason::InfraUnreachable | Reason::Overloaded => Some(Duration::from_secs(1)),
        Reason::NamespaceTerminating => Some(Duration::from_secs(5)),
        _ => None,
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let place = error.place.map(|place| {
            [("namespace".into(), place.namespace), ("service".into(), place.service)]
        });
        let metadata: HashMap<String, String> = place.into_iter().flatten().collect();
        let mut details =
            ErrorDetails::with_error_info(<&str>::from(error.reason), DOMAIN, metadata);
        if let Some(delay) = error.retry_after.or(retry_delay(error.reason)) {
            details.set_retry_info(Some(delay));
        }
        for violation in error.violations {
            details.add_bad_request_violation(violation.field, violation.problem);
        }
        // The message travels twice in the trailers, which some clients cap at 8 KiB.
        Self::with_error_details(
            code(error.reason),
            text::clip(&text::plain(&error.message), 1_600),
            details,
        )
    }
}

/// A failed call, as a client sees it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct CallError {
    pub code: Code,
    /// A string, because a newer server can send reasons that this client does not know.
    pub reason: String,
    pub message: String,
    /// The infra namespace of the call, if the server had resolved it.
    pub namespace: Option<String>,
    /// The request fields that the server named as violations.
    pub fields: Vec<String>,
    pub retry_after: Option<Duration>,
}

impl CallError {
    /// For a failure without an `ErrorInfo` from the server.
    fn unanswered(code: Code, reason: &str, message: String) -> Self {
        let reason = reason.into();
        Self { code, reason, message, namespace: None, fields: Vec::new(), retry_after: None }
    }

    pub fn is(&self, reason: Reason) -> bool {
        self.reason == <&str>::from(reason)
    }

    /// Whether only a change to the request or to the Service can help, so that retrying is no use.
    pub fn needs_an_edit(&self) -> bool {
        use Reason::{ImmutableField, InvalidField, NameTaken, OwnedElsewhere, WouldDisrupt};
        [InvalidField, NameTaken, OwnedElsewhere, WouldDisrupt, ImmutableField]
            .into_iter()
            .any(|reason| self.is(reason))
    }

    pub fn is_server_unreachable(&self) -> bool {
        self.reason == SERVER_UNREACHABLE
    }

    /// Whether the failure is transient, and so says nothing about the load balancer's state.
    pub fn is_outage(&self) -> bool {
        self.is_server_unreachable() || matches!(self.code, Code::Unavailable | Code::Aborted)
    }
}

impl From<Error> for CallError {
    fn from(error: Error) -> Self {
        Status::from(error).into()
    }
}

impl From<Status> for CallError {
    fn from(status: Status) -> Self {
        let code = status.code();
        let violations = status.get_details_bad_request().map(|bad| bad.field_violations);
        let fields: Vec<_> = violations.into_iter().flatten().map(|bad| bad.field).collect();
        // A server before 0.2 reads `min_server_version` as `infra_id`, and rejects it.
        if code == Code::Unimplemented || fields.iter().any(|field| field == "infra_id") {
            let message = "the infralb server is older than this program, so nothing was changed. Upgrade it. During an upgrade this passes by itself.";
            return Self::unanswered(Code::Unimplemented, SERVER_UNREACHABLE, message.into());
        }
        if let Some(mut info) = status.get_details_error_info().filter(|info| info.domain == DOMAIN)
        {
            let namespace = info.metadata.remove("namespace");
            return Self {
                fields,
                code,
                reason: text::plain(&info.reason),
                message: text::plain(status.message()),
                namespace,
                retry_after: status.get_details_retry_info().and_then(|info| info.retry_delay),
            };
        }
        let words = status.source().map_or_else(|| text::relay(status.message()), text::chain);
        let (reason, message) = match code {
            Code::OutOfRange => (
                Reason::InvalidField.into(),
                format!("the request is too large ({words}). Make it smaller."),
            ),
            _ => (
                SERVER_UNREACHABLE,
                format!(
                    "the infralb server did not answer ({words}). Check that it runs, and check --server and --server-ca."
                ),
            ),
        };
        Self::unanswered(code, reason, message)
    }
}
