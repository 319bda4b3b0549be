//! Owners with an Ensure that got no answer, and so may still create a Service after a Delete.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

/// How long such an Ensure is expected once the way is open again. A server starts no write for a
/// caller that has left, and gives up on a request to Kubernetes after 10 seconds.
const STRAGGLER: Duration = Duration::from_secs(15);

/// When each doubt ends, by the hash of its owner. That is unknown until a call gets through.
#[derive(Default)]
pub struct Doubts(HashMap<u64, Option<Instant>>);

impl Doubts {
    pub fn raise(&mut self, owner: u64, now: Instant) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, end| end.is_none_or(|end| end > now));
        }
        self.0.insert(owner, None);
    }

    pub fn answered(&mut self, owner: u64, now: Instant) {
        self.0.get_mut(&owner).map(|end| end.get_or_insert(now + STRAGGLER));
    }

    /// The least time that the doubt will last.
    pub fn left(&self, owner: u64, now: Instant) -> Option<Duration> {
        self.0.get(&owner)?.map_or(Some(STRAGGLER), |end| end.checked_duration_since(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_doubt_outlasts_the_outage_and_the_answers_that_follow_it() {
        let (mut doubts, start) = (Doubts::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        doubts.raise(1, at(0));
        (2..100).for_each(|other| doubts.raise(other, at(500)));
        assert_eq!((doubts.left(0, at(600)), doubts.left(1, at(600))), (None, Some(STRAGGLER)));

        doubts.answered(1, at(600));
        doubts.answered(1, at(610));
        assert_eq!(doubts.left(1, at(611)), Some(Duration::from_secs(4)));
        assert_eq!(doubts.left(1, at(616)), None);
    }
}
