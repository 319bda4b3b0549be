//! Debounces status writes and deduplicates Events.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    api::v1,
    backoff,
    model::{FindingReason, hash},
    report::{Event, Report, ReportReason, Status},
};

/// A new Service often gets its address within this time, so Pending is not reported before.
const ADDRESS_GRACE: Duration = Duration::from_secs(2);
const SECOND: Duration = Duration::from_secs(1);

/// What one object's task has observed and reported. None of it has to survive a restart.
#[derive(Clone, Debug, Default)]
pub struct Reporter {
    /// The published address while it is lost, and since when.
    lost: Option<Box<(v1::Address, Instant)>>,
    pending_since: Option<Instant>,
    outage_since: Option<Instant>,
    announced: Option<Announced>,
}

/// The report that had an Event last, as hashes.
#[derive(Clone, Copy, Debug)]
struct Announced {
    reason: u64,
    report: u64,
    at: Instant,
    /// How often the message has changed while the reason stayed the same.
    rewordings: u32,
}

impl Reporter {
    /// How much longer to wait for the address of `balancer` before reporting Pending.
    pub fn address_grace(&mut self, balancer: &v1::LoadBalancer, now: Instant) -> Option<Duration> {
        if balancer.state() != v1::State::Pending {
            self.pending_since = None;
            return None;
        }
        (*self.pending_since.get_or_insert(now) + ADDRESS_GRACE).checked_duration_since(now)
    }

    /// The Event for an address that was lost and is back.
    pub fn track_address(&mut self, balancer: &v1::LoadBalancer, now: Instant) -> Option<Event> {
        let published = balancer.published_address.as_ref();
        self.lost.take_if(|lost| Some(&lost.0) != published);
        if balancer.has_finding(FindingReason::AddressChanged) {
            self.lost.get_or_insert(Box::new((published?.clone(), now)));
            return None;
        }
        let endpoint =
            self.lost.take_if(|_| balancer.state() == v1::State::Ready)?.0.to_model()?.endpoint;
        let message =
            format!("The load balancer had lost the address {endpoint}, and has it back.");
        Some(Event::normal(ReportReason::AddressRestored, &message))
    }

    pub fn lost_since(&self) -> Option<Instant> {
        self.lost.as_ref().map(|lost| lost.1)
    }

    /// How long to hold `report` back. An outage gets `grace`.
    pub fn delay(&mut self, report: &Report, grace: Duration, now: Instant) -> Option<Duration> {
        self.outage_since =
            (report.status == Status::Unknown).then(|| self.outage_since.unwrap_or(now));
        // A provider that puts a request's ID in each message rewords the cause at every retry.
        let reworded = self.announced.filter(|last| {
            last.reason == hash(&report.event.reason) && last.report != hash(report)
        });
        let paced = reworded
            .map(|last| last.at + backoff::doubled(SECOND, last.rewordings, 256 * SECOND) - SECOND);
        let due = self.outage_since.map(|since| since + grace).max(paced)?;
        (due > now).then(|| due - now)
    }

    /// The Event for `report`, unless it has had one. `is_shown` says whether the object itself
    /// shows it, which is all there is to go by after a restart.
    pub fn announce(&mut self, report: &Report, is_shown: bool, now: Instant) -> Option<Event> {
        let last = self.announced;
        let mut next = Announced {
            reason: hash(&report.event.reason),
            report: hash(report),
            at: now,
            rewordings: 0,
        };
        match last {
            Some(last) if last.report == next.report => return None,
            Some(last) if last.reason == next.reason && now - last.at < Duration::from_mins(10) => {
                next.rewordings = last.rewordings + 1;
            }
            _ => {}
        }
        self.announced = Some(next);
        (last.is_some() || !is_shown).then(|| report.event.clone())
    }

    /// Leaves the Event to the next pass, although the object will show the report by then.
    pub fn announce_later(&mut self, now: Instant) {
        self.announced = Some(Announced { reason: 0, report: 0, at: now, rewordings: 0 });
    }
}
