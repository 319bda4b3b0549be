//! Events, and the pacing that keeps them and conditions from flooding.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::Instant;

use super::{Cause, Status};
use crate::k8s::{Api, Kind, Meta, Mode};

/// The object that an Event is about.
#[derive(Clone, Copy)]
pub struct Subject<'a>(pub Kind, pub &'a Meta);

/// A lost Event is logged, and stops nothing.
pub async fn emit(
    api: &Api,
    Subject(kind, meta): Subject<'_>,
    warning: bool,
    reason: &str,
    message: &str,
) {
    let now = format!("{:.0}", Timestamp::now());
    let event = json!({
        "metadata": {"generateName": format!("{}-", meta.name)},
        "involvedObject": {"apiVersion": kind.api_version, "kind": kind.name, "namespace": meta.namespace, "name": meta.name, "uid": meta.uid},
        "type": if warning { "Warning" } else { "Normal" },
        "reason": reason,
        "message": message,
        "source": {"component": "infralb"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    });
    tracing::info!(kind = kind.name, object = %meta.key(), reason, detail = message, "reporting");
    if let Err(failure) =
        api.create::<IgnoredAny>(&Kind::EVENT.all(&meta.namespace), &event, Mode::Store).await
    {
        tracing::warn!(kind = kind.name, object = %meta.key(), %failure, "cannot record an Event");
    }
}

/// Decides when one object's cause is told.
#[derive(Default)]
pub struct Reporter {
    /// Hashes of the reason and of the whole cause that were told last.
    told: Option<(u64, u64)>,
    /// When the cause was last told, and how often its words have changed under one reason.
    rewording: Option<(Instant, u32)>,
    /// Since when a cause that may pass by itself has been held back.
    holding: Option<(Instant, Status)>,
}

fn hash(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Reporter {
    /// A new Service's address often comes within this, and then "pending" was not worth two writes.
    const PATIENCE: Duration = Duration::from_secs(2);

    /// How long to hold `cause` back. `working` says that the object has had an endpoint.
    pub fn delay(
        &mut self,
        cause: &Cause,
        working: bool,
        outage_grace: Duration,
    ) -> Option<Duration> {
        let grace = match cause.status {
            Status::Unknown if working => Some(outage_grace),
            Status::False if cause.is_patience() => Some(Self::PATIENCE),
            _ => None,
        };
        let since = self
            .holding
            .filter(|(_, status)| *status == cause.status)
            .map_or_else(Instant::now, |(since, _)| since);
        self.holding = grace.map(|_| (since, cause.status));
        let held_until = grace.map(|grace| since + grace);
        // A provider that puts a request's ID in each message rewords the cause at every retry.
        let reworded = self
            .told
            .is_some_and(|(reason, whole)| reason == hash(&cause.reason) && whole != hash(cause));
        let paced_until = self
            .rewording
            .filter(|_| reworded)
            .map(|(last, times)| last + Duration::from_secs((1 << times.min(8)) - 1));
        held_until.max(paced_until)?.checked_duration_since(Instant::now())
    }

    /// Makes the next cause news, even if the object shows it by then.
    pub fn owe(&mut self) {
        self.told = Some((0, 0));
    }

    /// Records `cause` as told, and says whether it is news. `shown` says whether the object
    /// itself shows it, which is all there is to go by after a restart.
    pub fn is_news(&mut self, cause: &Cause, shown: bool) -> bool {
        let now = (hash(&cause.reason), hash(cause));
        let before = self.told.replace(now);
        if before != Some(now) {
            let recent = self.rewording.filter(|(last, _)| {
                before.is_some_and(|(reason, _)| reason == now.0)
                    && last.elapsed() < Duration::from_mins(10)
            });
            self.rewording = Some((Instant::now(), recent.map_or(0, |(_, times)| times + 1)));
        }
        before.map_or(!shown, |before| before != now)
    }
}
