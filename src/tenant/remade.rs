//! Remembers the placements of deleted Services, so that one that is made again asks for its address.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use crate::k8s::Key;

const WINDOW: Duration = Duration::from_mins(10);

struct Deleted {
    key: Key,
    /// The name of its infra Service.
    name: String,
    placement: String,
    at: Instant,
}

/// The oldest first.
#[derive(Default)]
pub struct Predecessors(VecDeque<Deleted>);

impl Predecessors {
    /// Keeps at most `limit`, since the tenant chooses how many it deletes.
    pub fn add(&mut self, key: &Key, name: String, placement: String, limit: usize, now: Instant) {
        self.0.retain(|deleted| deleted.key != *key && now < deleted.at + WINDOW);
        self.0.push_back(Deleted { key: key.clone(), name, placement, at: now });
        self.0.drain(..self.0.len().saturating_sub(limit));
    }

    /// The placement of an earlier Service at `key`. `name` is the present one's infra Service.
    pub fn of(&self, key: &Key, name: &str, now: Instant) -> Option<&str> {
        let deleted = self.0.iter().find(|deleted| deleted.key == *key)?;
        (deleted.name != name && now < deleted.at + WINDOW).then_some(&deleted.placement)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_deletions_of_ten_minutes_count() {
        let (mut deleted, now) = (Predecessors::default(), Instant::now());
        let key = |name| Key::new("default", name);
        for name in ["a", "b", "c"] {
            deleted.add(&key(name), "old".into(), name.into(), 2, now);
        }
        assert_eq!(deleted.of(&key("b"), "new", now + WINDOW / 2), Some("b"));
        assert_eq!(deleted.of(&key("b"), "new", now + WINDOW), None);
        assert_eq!(deleted.of(&key("b"), "old", now), None);
        assert_eq!(deleted.of(&key("a"), "new", now), None);
    }
}
