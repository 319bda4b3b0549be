//! What keeps a load balancer from working, in a call that succeeds.

use strum::{EnumIter, EnumString, IntoStaticStr};

/// A finding's stable reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, EnumString, EnumIter)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum FindingReason {
    NoProviderResponse,
    ProviderWorking,
    AddressPoolExhausted,
    NoNodes,
    ProviderError,
    NoAddress,
    GatewayNotFound,
    GatewayNotReady,
    RouteNotAccepted,
    RouteMissing,
    NoBackends,
    BackendsNotReady,
    BackendsInOtherNamespace,
    BackendsStale,
    AddressChanged,
    AddressUnavailable,
    NodeAddressUnstable,
    PolicyDeferred,
    OverQuota,
    SharingConflict,
    Contested,
    FinalizerPending,
    CreatePending,
    PlacementPending,
    LeftAlone,
    InOtherNamespace,
    NamespaceKept,
    CannotInspect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Severity {
    Info,
    Warning,
    Error,
}

/// The links of the chain from credentials to backends, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stage {
    Credentials,
    Namespace,
    Service,
    Route,
    Address,
    Backends,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Finding {
    pub reason: FindingReason,
    pub message: String,
    pub remedy: String,
    pub severity: Severity,
    pub stage: Stage,
}

impl Finding {
    /// On a Service that has an address, what an implementation reports need not stop traffic.
    pub fn severity_when_ready(&self) -> Severity {
        use FindingReason::{AddressPoolExhausted, NoNodes, ProviderError};
        match self.reason {
            AddressPoolExhausted | NoNodes | ProviderError => Severity::Warning,
            _ => self.severity,
        }
    }
}

impl FindingReason {
    /// A finding with this reason's usual severity and stage.
    pub fn finding(self, message: impl Into<String>, remedy: impl Into<String>) -> Finding {
        use FindingReason::*;
        let (severity, stage) = match self {
            NamespaceKept | InOtherNamespace => (Severity::Warning, Stage::Namespace),
            CreatePending | PlacementPending => (Severity::Info, Stage::Service),
            PolicyDeferred | OverQuota | Contested | LeftAlone => {
                (Severity::Warning, Stage::Service)
            }
            FinalizerPending => (Severity::Error, Stage::Service),
            GatewayNotFound | GatewayNotReady | RouteNotAccepted | RouteMissing => {
                (Severity::Error, Stage::Route)
            }
            ProviderWorking => (Severity::Info, Stage::Address),
            NodeAddressUnstable | CannotInspect => (Severity::Warning, Stage::Address),
            NoProviderResponse | AddressPoolExhausted | NoNodes | ProviderError | NoAddress
            | AddressChanged | AddressUnavailable | SharingConflict => {
                (Severity::Error, Stage::Address)
            }
            NoBackends | BackendsNotReady | BackendsInOtherNamespace | BackendsStale => {
                (Severity::Error, Stage::Backends)
            }
        };
        Finding { reason: self, message: message.into(), remedy: remedy.into(), severity, stage }
    }
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn the_manual_has_every_finding() {
        let page = include_str!("../../docs/troubleshooting.md");
        for name in FindingReason::iter().map(<&str>::from) {
            assert!(page.contains(&format!("`{name}`")), "{name}");
        }
    }
}
