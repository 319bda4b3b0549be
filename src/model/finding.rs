//! What keeps a load balancer from working, in a call that succeeds.

/// A finding's stable reason.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    strum::IntoStaticStr,
    strum::EnumString,
    strum::EnumIter,
)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum FindingReason {
    NoProviderResponse,
    ProviderWorking,
    AddressPoolExhausted,
    NoNodes,
    ProviderError,
    NoAddress,
    NoBackends,
    BackendsNotReady,
    BackendsInOtherNamespace,
    AddressChanged,
    NodeAddressUnstable,
    FinalizerPending,
    NamespaceKept,
    CannotInspect,
}

impl FindingReason {
    pub fn finding(self, message: impl Into<String>, remedy: impl Into<String>) -> Finding {
        Finding { reason: self, message: message.into(), remedy: remedy.into() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Finding {
    pub reason: FindingReason,
    pub message: String,
    pub remedy: String,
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
