//! Holds on to the address that a tenant has been given.

use std::time::Duration;

use tokio::time::Instant;

use super::Pass;
use crate::{
    api::v1,
    model::FindingReason,
    reconcile::{Next, Outcome},
    report::{Event, ReportReason},
    tenant::mapping,
};

/// How long an address gets to come back, or to move as its tenant has asked.
const ADDRESS_PATIENCE: Duration = Duration::from_secs(10);

impl Pass<'_> {
    /// Keeps [`State::address`]. Gives the time to the next pass, or an outcome that shows nothing yet.
    pub(super) fn follow_address(
        &mut self,
        reply: &v1::EnsureLoadBalancerResponse,
        balancer: &v1::LoadBalancer,
    ) -> Result<Option<Duration>, Outcome> {
        let now = self.memory.now;
        let left = |since: Instant| (since + ADDRESS_PATIENCE).checked_duration_since(now);
        let give_up = |message: &str| Outcome {
            events: vec![Event::warning(ReportReason::AddressChanged, message)],
            ..Next::After(Duration::ZERO).into()
        };
        if let Some(lost) = self.state.address.clone()
            && balancer.has_finding(FindingReason::AddressChanged)
        {
            let is_hopeless = balancer.has_finding(FindingReason::AddressUnavailable);
            if let Some(left) = left(self.memory.lost.as_ref().map_or(now, |(_, since)| *since))
                && !is_hopeless
            {
                return Err(Next::After(left).into());
            }
            // The first finding is the cause. Later ones can be about the EndpointSlices.
            let is_refused = matches!(
                balancer.findings.first().map(|cause| cause.reason.parse()),
                Some(Ok(FindingReason::ProviderError | FindingReason::AddressPoolExhausted))
            );
            if is_hopeless || is_refused || balancer.state() == v1::State::Ready {
                self.state.address = None;
                self.memory.lost = None;
                return Err(give_up(&format!(
                    "The load balancer has lost the address {lost}, and cannot have it back. It takes another."
                )));
            }
        }
        if self.state.address.is_some() {
            return Ok(None);
        }
        let shown = &self.service.status.load_balancer.ingress;
        if reply.outcome() == v1::EnsureOutcome::Created && !shown.is_empty() {
            return Err(give_up(
                "The load balancer was gone and was made again, so its address may change.",
            ));
        }
        if let Some(left) = self.state.moving.and_then(left) {
            return Ok(Some(left));
        }
        // Another pass stores it on the infra Service.
        self.state.address = mapping::ingress_hosts(balancer).next();
        Ok(self.state.address.as_ref().map(|_| Duration::ZERO))
    }
}
