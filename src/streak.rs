//! Detects that another writer keeps reverting a write, from how often the write has to be repeated.

use std::time::Duration;

use tokio::time::Instant;

use crate::backoff;

/// After this many equal writes in a row, each next one waits.
const REPEATS: u32 = 3;
pub const FIRST_BACKOFF: Duration = Duration::from_secs(5);
const LONGEST_BACKOFF: Duration = Duration::from_mins(5);
/// The streak ends if no further write is needed for this long after the backoff.
const WINDOW: Duration = Duration::from_secs(30);

/// Equal writes in a row.
#[derive(Clone, Copy, Debug)]
pub struct Streak {
    count: u32,
    pub last: Instant,
}

impl Streak {
    /// One without a write yet.
    pub fn new(now: Instant) -> Self {
        Self { count: 0, last: now }
    }

    pub fn wrote(&mut self, now: Instant) {
        *self = Self { count: self.count + 1, last: now };
    }

    pub fn is_contested(&self) -> bool {
        self.count >= REPEATS
    }

    /// When the write may be repeated.
    pub fn due(&self) -> Instant {
        let beyond = self.count.checked_sub(REPEATS);
        self.last
            + beyond.map_or(Duration::ZERO, |beyond| {
                backoff::doubled(FIRST_BACKOFF, beyond, LONGEST_BACKOFF)
            })
    }

    /// The time until the streak ends, if no further write comes. `None` once it has ended.
    pub fn left(&self, now: Instant) -> Option<Duration> {
        (self.due() + WINDOW).checked_duration_since(now)
    }
}
