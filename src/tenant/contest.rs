//! Notices that another load balancer in the tenant keeps replacing the ingress, and backs off.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    model::text::quote,
    report::{Report, ReportReason},
};

/// How often the same ingress is written before each further write waits.
const REPEATS: u32 = 3;
const FIRST_BACKOFF: Duration = Duration::from_secs(5);
const LONGEST_BACKOFF: Duration = Duration::from_mins(10);
/// A write that lasts this long beyond its back-off starts the count again.
const WINDOW: Duration = Duration::from_mins(1);

/// The writes of one ingress in a row.
#[derive(Clone, Debug)]
pub struct Contest {
    /// A hash of it.
    ingress: u64,
    writes: u32,
    last: Instant,
    /// Set once a write has had to wait.
    report: Option<Box<Report>>,
    /// Whether the status has had `report` since the last write of the ingress.
    is_told: bool,
}

/// What to do about the status.
#[derive(Debug, PartialEq)]
pub enum StatusWrite {
    /// There is no fight.
    Free,
    /// Show the report in place of the usual one, and look again after the delay.
    Contested { report: Report, writes_ingress: bool, delay: Duration },
    /// Write nothing for this long, since the other writer may wipe conditions too.
    Wait(Duration),
}

/// `is_shown` says whether the status has `ingress`. `writer` is who wrote what it has instead.
pub fn judge(
    slot: &mut Option<Contest>,
    ingress: u64,
    is_shown: bool,
    writer: Option<&str>,
    now: Instant,
) -> StatusWrite {
    slot.take_if(|contest| contest.ingress != ingress || now > contest.due() + WINDOW);
    if is_shown {
        let Some(contest) = slot else { return StatusWrite::Free };
        return match (&contest.report, (contest.last + FIRST_BACKOFF).checked_duration_since(now)) {
            (Some(_), Some(left)) => StatusWrite::Wait(left),
            _ => StatusWrite::Free,
        };
    }
    let contest =
        slot.get_or_insert(Contest { ingress, writes: 0, last: now, report: None, is_told: false });
    if contest.due() <= now {
        contest.writes += 1;
        contest.last = now;
        contest.is_told = false;
        let Some(report) = contest.report.as_deref().cloned() else { return StatusWrite::Free };
        return StatusWrite::Contested { report, writes_ingress: true, delay: FIRST_BACKOFF };
    }
    let delay = contest.due() - now;
    if std::mem::replace(&mut contest.is_told, true) {
        return StatusWrite::Wait(delay);
    }
    let report = report(writer);
    contest.report = Some(Box::new(report.clone()));
    StatusWrite::Contested { report, writes_ingress: false, delay }
}

impl Contest {
    /// When the ingress may be written next.
    fn due(&self) -> Instant {
        match self.writes.checked_sub(REPEATS) {
            Some(beyond) => {
                self.last + (FIRST_BACKOFF * (1 << beyond.min(10))).min(LONGEST_BACKOFF)
            }
            None => self.last,
        }
    }
}

fn report(writer: Option<&str>) -> Report {
    let who =
        writer.map(|name| format!(", the field manager {},", quote(name))).unwrap_or_default();
    let message = format!(
        "Another load balancer in this cluster{who} keeps replacing this Service's address, so infralb is backing off. Turn that one off, or have the platform's operator run infralb with --only-class."
    );
    Report::broken(ReportReason::Contested, &message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ingress_that_is_undone_at_once_is_written_ever_more_rarely_and_wins_once_it_stays() {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        let mut slot = None;
        let written = (0..100).filter(|&second| {
            let verdict = judge(&mut slot, 1, false, Some("k3s"), at(second));
            matches!(
                verdict,
                StatusWrite::Free | StatusWrite::Contested { writes_ingress: true, .. }
            )
        });
        assert_eq!(written.collect::<Vec<_>>(), [0, 1, 2, 7, 17, 37, 77]);
        assert_eq!(judge(&mut slot.clone(), 2, false, None, at(100)), StatusWrite::Free);

        judge(&mut slot, 1, false, None, at(157));
        assert!(matches!(judge(&mut slot, 1, true, None, at(158)), StatusWrite::Wait(_)));
        assert_eq!(judge(&mut slot, 1, true, None, at(163)), StatusWrite::Free);
    }
}
