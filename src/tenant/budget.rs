//! Limits on one tenant's use of the controller's memory and the management cluster's Events.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// The memory for one tenant's Services.
pub const MAX_BYTES: usize = 32 << 20;
const MAX_EVENTS: u32 = 30;
const PERIOD: Duration = Duration::from_mins(10);

/// Limits the Events that a tenant causes in the management cluster.
#[derive(Default)]
pub struct EventBudget(Mutex<Option<Period>>);

struct Period {
    start: Instant,
    events: u32,
}

impl EventBudget {
    /// Whether there is room for one more.
    pub fn take(&self, now: Instant) -> bool {
        let mut period = self.0.lock();
        period.take_if(|period| now > period.start + PERIOD);
        let period = period.get_or_insert(Period { start: now, events: 0 });
        period.events = period.events.saturating_add(1);
        period.events <= MAX_EVENTS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_runs_out_and_comes_back() {
        let budget = EventBudget::default();
        let now = Instant::now();
        assert_eq!((0..100).filter(|_| budget.take(now)).count(), 30);
        assert!(budget.take(now + PERIOD * 2));
    }
}
