//! Notices that another load balancer in the tenant keeps replacing the ingress, and backs off.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    model::text::quote,
    report::{Report, ReportReason},
    streak::{FIRST_BACKOFF, Streak},
};

/// Consecutive writes of the same `status.loadBalancer.ingress`.
#[derive(Clone, Debug)]
pub struct Contest {
    /// A hash of the ingress.
    ingress: u64,
    streak: Streak,
    /// Set once a write has had to wait.
    report: Option<Box<Report>>,
    /// Whether the status has had `report` since the last write of the ingress.
    is_reported: bool,
}

/// What to do about the status.
#[derive(Debug, PartialEq)]
pub enum StatusWrite {
    /// No other controller is overwriting the ingress, so write the status normally.
    Free,
    /// Show this report instead of the normal one, and requeue after the delay.
    Contested { report: Report, writes_ingress: bool, delay: Duration },
    /// Write nothing for this long, since the other writer may wipe conditions too.
    Wait(Duration),
}

/// `is_shown` says whether the status has `ingress`. `writer` is who wrote what it has instead.
pub fn detect_conflict(
    slot: &mut Option<Contest>,
    ingress: u64,
    is_shown: bool,
    writer: Option<&str>,
    now: Instant,
) -> StatusWrite {
    slot.take_if(|contest| contest.ingress != ingress || contest.streak.left(now).is_none());
    if is_shown {
        let Some(contest) = slot else { return StatusWrite::Free };
        return match (
            &contest.report,
            (contest.streak.last + FIRST_BACKOFF).checked_duration_since(now),
        ) {
            (Some(_), Some(left)) => StatusWrite::Wait(left),
            _ => StatusWrite::Free,
        };
    }
    let contest = slot.get_or_insert(Contest {
        ingress,
        streak: Streak::new(now),
        report: None,
        is_reported: false,
    });
    if contest.streak.due() <= now {
        contest.streak.wrote(now);
        contest.is_reported = false;
        let Some(report) = contest.report.as_deref().cloned() else { return StatusWrite::Free };
        return StatusWrite::Contested { report, writes_ingress: true, delay: FIRST_BACKOFF };
    }
    let delay = contest.streak.due() - now;
    if std::mem::replace(&mut contest.is_reported, true) {
        return StatusWrite::Wait(delay);
    }
    let report = report(writer);
    contest.report = Some(Box::new(report.clone()));
    StatusWrite::Contested { report, writes_ingress: false, delay }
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
            let verdict = detect_conflict(&mut slot, 1, false, Some("k3s"), at(second));
            matches!(
                verdict,
                StatusWrite::Free | StatusWrite::Contested { writes_ingress: true, .. }
            )
        });
        assert_eq!(written.collect::<Vec<_>>(), [0, 1, 2, 7, 17, 37, 77]);
        assert_eq!(detect_conflict(&mut slot.clone(), 2, false, None, at(100)), StatusWrite::Free);

        detect_conflict(&mut slot, 1, false, None, at(157));
        assert!(matches!(detect_conflict(&mut slot, 1, true, None, at(158)), StatusWrite::Wait(_)));
        assert_eq!(detect_conflict(&mut slot, 1, true, None, at(163)), StatusWrite::Free);
    }
}
