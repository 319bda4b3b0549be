//! The pause before a retry.

use std::time::Duration;

/// `first`, doubled `times` times, and at most `longest`.
pub fn doubled(first: Duration, times: u32, longest: Duration) -> Duration {
    first.saturating_mul(2_u32.saturating_pow(times)).min(longest)
}

/// Doubles from 100 ms to 15 s, with jitter so that a fleet does not retry in step.
#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    pub fn next(&mut self) -> Duration {
        self.0 = self.0.saturating_add(1);
        doubled(Duration::from_millis(50), self.0, Duration::from_secs(15))
            .mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}
