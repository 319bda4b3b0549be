//! What the controller remembers of an object. None of it has to survive a restart.

use std::time::Duration;

use tokio::time::Instant;

use crate::{reconcile::Reporter, report::Report};

/// If `managed-by` returns within this time of a hand-back, another controller is assumed to reapply it.
const REAPPLY_WINDOW: Duration = Duration::from_mins(10);

#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub reporter: Reporter,
    pub deleted_extras: bool,
    /// When `hand-back` was last carried out.
    pub handed_back: Option<Instant>,
    pub serving: Option<Box<LastServing>>,
    /// For the metrics: the conditions of this pass, by their type.
    pub shown: Vec<(&'static str, Report)>,
}

/// The last `EndpointServing` report. Kept in memory, since a VirtinkCluster has no conditions.
#[derive(Clone, Debug)]
pub struct LastServing {
    pub report: Report,
    pub at: Instant,
    /// How many changes came in a row.
    pub changes: u32,
    pub has_served: bool,
}

impl Memory {
    pub fn reapply_window_left(&self, now: Instant) -> Option<Duration> {
        (self.handed_back? + REAPPLY_WINDOW).checked_duration_since(now)
    }
}
