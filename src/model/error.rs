//! Why a call failed.

use std::time::Duration;

use super::Place;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error's stable reason.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::EnumString, strum::EnumIter,
)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Reason {
    InvalidField,
    InfraRejected,
    ServiceNotFound,
    NameTaken,
    OwnedElsewhere,
    SecretNotAllowed,
    PolicyDenied,
    CallerForbidden,
    CallerUnknown,
    SecretNotFound,
    KubeconfigInvalid,
    KubeconfigUnsafe,
    InfraUnauthorized,
    InfraForbidden,
    NamespaceMissing,
    NamespaceTerminating,
    ImmutableField,
    WouldDisrupt,
    InfraChanged,
    QuotaExceeded,
    Conflict,
    InfraUnreachable,
    Overloaded,
    WatchEnded,
}

impl Reason {
    pub fn error(self, message: impl Into<String>) -> Error {
        Error {
            reason: self,
            message: message.into(),
            violations: Vec::new(),
            place: None,
            retry_after: None,
        }
    }
}

/// A message that names the object, quotes the source and says what to do.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub reason: Reason,
    pub message: String,
    pub violations: Vec<Violation>,
    /// The Service of the call, if it had been resolved.
    pub place: Option<Box<Place>>,
    /// Overrides the reason's default retry delay.
    pub retry_after: Option<Duration>,
}

impl Error {
    /// Names the field of the request that it is about.
    pub fn about(self, field: &str, problem: &str) -> Self {
        Self {
            violations: vec![Violation { field: field.into(), problem: problem.into() }],
            ..self
        }
    }

    pub fn at(self, place: &Place) -> Self {
        Self { place: Some(Box::new(place.clone())), ..self }
    }
}

/// One bad field of a request.
#[derive(Clone, Debug)]
pub struct Violation {
    pub field: String,
    pub problem: String,
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn the_manual_has_every_reason() {
        let page = include_str!("../../docs/api.md");
        for name in Reason::iter().map(<&str>::from) {
            assert!(page.contains(&format!("`{name}`")), "{name}");
        }
    }
}
