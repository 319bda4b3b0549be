//! Notices that another writer keeps undoing the same write, and backs off.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use crate::{
    infra::objects::service::Service,
    k8s::{Key, Record},
    model::{Finding, FindingReason, text},
    streak::Streak,
};

/// The latest write to each object.
#[derive(Default)]
pub struct Contests(HashMap<Key, (Write, Streak)>);

/// Identifies a write by a hash of the request and a hash of the changed fields.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Write {
    pub request: u64,
    pub fields: u64,
}

impl Contests {
    /// How long `write` has to wait.
    pub fn backoff(&self, key: &Key, write: Write, now: Instant) -> Option<Duration> {
        let (last, streak) = self.0.get(key)?;
        streak.due().checked_duration_since(now).filter(|_| *last == write && streak.is_contested())
    }

    pub fn wrote(&mut self, key: Key, write: Write, now: Instant) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, (_, streak)| streak.left(now).is_some());
        }
        let earlier =
            self.0.get(&key).filter(|(last, streak)| *last == write && streak.left(now).is_some());
        let mut streak = earlier.map_or(Streak::new(now), |(_, streak)| *streak);
        streak.wrote(now);
        self.0.insert(key, (write, streak));
    }

    /// For how much longer the object counts as contested, if `request` is not undone again.
    pub fn standing(&self, key: &Key, request: u64, now: Instant) -> Option<Duration> {
        let (last, streak) = self.0.get(key)?;
        streak.left(now).filter(|_| last.request == request && streak.is_contested())
    }

    pub fn forget(&mut self, key: &Key) {
        self.0.remove(key);
    }
}

/// The key under which one kind of write to the EndpointSlices of `service` is counted.
pub fn slices_key(service: &Service, verb: &str) -> Key {
    service.key().child(verb)
}

/// The `Contested` finding for `service` or its EndpointSlices, and the time until it expires.
pub fn finding(
    contests: &Contests,
    service: &Service,
    request: u64,
    now: Instant,
) -> Option<(Finding, Duration)> {
    if contests.0.is_empty() {
        return None;
    }
    let place = service.place();
    if let Some(left) = contests.standing(&service.key(), request, now) {
        let writer = match &service.other_writer {
            Some(manager) => format!("Another writer, the field manager {},", text::quote(manager)),
            None => "Another writer, perhaps another caller with this owner's name,".into(),
        };
        let message = format!(
            "{writer} keeps undoing infralb's changes to {place}, so infralb is backing off."
        );
        let remedy = "Stop the other writer, or make the two agree.";
        return Some((FindingReason::Contested.finding(message, remedy), left));
    }
    slices_finding(contests, service, now)
}

/// Like [`finding`], for the EndpointSlices only. The server syncs them between calls, so watch streams
/// must report these conflicts too.
pub fn slices_finding(
    contests: &Contests,
    service: &Service,
    now: Instant,
) -> Option<(Finding, Duration)> {
    if !service.has_own_slices() {
        return None;
    }
    let verbs = ["create", "patch", "delete"];
    let left = verbs
        .iter()
        .filter_map(|verb| contests.standing(&slices_key(service, verb), 0, now))
        .max()?;
    let message = format!(
        "Another writer keeps undoing infralb's changes to the EndpointSlices of {}, so infralb is backing off.",
        service.place()
    );
    let remedy = "Stop the other writer. In cloud-provider-kubevirt, turn enableEPSController off.";
    Some((FindingReason::Contested.finding(message, remedy), left))
}

#[cfg(test)]
mod tests {
    use super::*;

    const WRITE: Write = Write { request: 1, fields: 1 };

    #[test]
    fn only_the_same_write_again_and_again_backs_off_and_for_ever_longer() {
        let key = Key::new("vms", "lb");
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut contests = Contests::default();
        for request in [1, 2, 1, 2, 1, 1] {
            contests.wrote(key.clone(), Write { request, ..WRITE }, at(0));
            assert_eq!(contests.standing(&key, request, at(0)), None);
        }
        contests.wrote(key.clone(), WRITE, at(0));
        assert_eq!(contests.backoff(&key, WRITE, at(1)), Some(Duration::from_secs(4)));
        assert_eq!(contests.backoff(&key, Write { request: 2, ..WRITE }, at(1)), None);

        contests.wrote(key.clone(), WRITE, at(6));
        assert_eq!(contests.backoff(&key, WRITE, at(6)), Some(Duration::from_secs(10)));
        assert!(
            contests.standing(&key, 1, at(45)).is_some()
                && contests.standing(&key, 1, at(47)).is_none()
        );

        contests.wrote(key.clone(), WRITE, at(47));
        assert_eq!(contests.backoff(&key, WRITE, at(47)), None);
    }
}
