//! How a request to Kubernetes fails.

use std::time::Duration;

use serde::Deserialize;

use crate::model::text;

/// All of its text is safe to pass on.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// The API server said no.
    #[error("{}", .0.message)]
    Refused(Box<Status>),
    /// Priority and fairness turned the request away.
    #[error("it has too many requests, and asks for a pause of {0:?}")]
    Throttled(Duration),
    /// No answer came, so a write may or may not have happened.
    #[error("{0}")]
    Unreachable(String),
    /// The body is left out: a kubeconfig could point at anything that this process can reach.
    #[error("the reply (HTTP {0}) is not one of a Kubernetes API server")]
    Foreign(u16),
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    kind: String,
    api_version: String,
    pub code: u16,
    pub message: String,
    pub details: Details,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Details {
    pub kind: String,
}

impl Failure {
    /// Reads the body of a reply that has the error status `code`.
    pub fn of_reply(code: u16, body: &[u8]) -> Self {
        match serde_json::from_slice::<Status>(body) {
            Ok(status) if status.kind == "Status" && status.api_version == "v1" => {
                Self::Refused(Box::new(Status { message: text::relay(&status.message), ..status }))
            }
            _ => Self::Foreign(code),
        }
    }

    pub fn unreachable(error: &(dyn std::error::Error + 'static)) -> Self {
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

    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }

    /// Whether a list failed because the kind is not served. That 404 can be plain text.
    pub fn is_unserved(&self) -> bool {
        self.is_not_found() || matches!(self, Self::Foreign(404))
    }
}
