//! Picks what is due for an object.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::Instant;

use super::{existing, leave, manage, serving, status};
use crate::{
    api::status::CallError,
    capi::{
        Cluster, FINALIZER, Intent, MANAGED_BY, PLACEMENT, Subject,
        options::{DRY_RUN, HAND_BACK, is_on, source_of, switch},
    },
    model,
    reconcile::{Action, Memory, Next, Outcome, Replies, Step},
    report::{Report, ReportReason},
};

/// How long after a hand-back the return of `managed-by` is taken to be another program's doing.
const PUT_BACK: Duration = Duration::from_mins(10);

/// All that one decision is made from.
pub struct Pass<'a> {
    pub subject: Subject<'a>,
    pub cluster: Option<&'a Cluster>,
    pub replies: &'a Replies,
    pub memory: &'a mut Memory,
    pub state: &'a mut State,
    pub outage_grace: Duration,
}

/// What this controller remembers of an object.
#[derive(Clone, Debug, Default)]
pub struct State {
    /// Whether its Service has been seen, which fixes its place.
    pub has_service: bool,
    pub deleted_extras: bool,
    /// When `hand-back` was last carried out.
    pub handed_back: Option<Instant>,
    pub serving: Option<Box<serving::Last>>,
    /// For the metrics: the conditions of this pass, by their type.
    pub shown: Vec<(&'static str, Report)>,
}

impl State {
    /// For an object that is not infralb's. Its task stays while a hand-back could be undone.
    pub fn linger(&self) -> Next {
        let left = self.handed_back.and_then(|at| PUT_BACK.checked_sub(at.elapsed()));
        left.map_or(Next::Forget, Next::After)
    }
}

impl Pass<'_> {
    pub fn decide(mut self) -> Step<Outcome> {
        let mut outcome = match self.choose().map_err(|action| *action) {
            Err(Action::Fail(error)) => self.show_error(&error)?.after_error(&error),
            step => step?,
        };
        outcome.events.extend(std::mem::take(&mut self.memory.written));
        Ok(outcome)
    }

    fn show_error(&mut self, error: &CallError) -> Step<Outcome> {
        let mut report = Report::of_error(error);
        if error.is(model::Reason::InfraChanged) {
            let message = format!("{error} It is `infra` in the annotation {PLACEMENT}.");
            report.event = report.event.with_message(&message);
        }
        let sources: BTreeSet<_> =
            error.fields.iter().filter_map(|field| source_of(field)).collect();
        if error.is(model::Reason::InvalidField) && !sources.is_empty() {
            let message =
                format!("{error} On this object, see {}.", Vec::from_iter(sources).join(", "));
            report.event = report.event.with_message(&message);
        }
        if self.subject.object.meta.is_deleting() {
            return leave::held_up(self, report);
        }
        status::show(self, &report, status::Seen::Nothing)
    }

    fn choose(&mut self) -> Step<Outcome> {
        let Subject { adapter, object } = self.subject;
        let meta = &object.meta;
        if meta.is_deleting() {
            let holds = meta.has_finalizer(FINALIZER)
                || (object.is_managed() && meta.has_finalizer(adapter.upstream_finalizer));
            return if holds { leave::finalize(self) } else { Ok(Next::Forget.into()) };
        }
        if !object.is_managed() {
            if meta.has_finalizer(FINALIZER) || meta.annotation(PLACEMENT).is_some() {
                return leave::hand_back(self);
            }
            if meta.annotation(MANAGED_BY).is_some() || switch(meta, DRY_RUN) == Ok(false) {
                return Ok(Next::Forget.into());
            }
        }
        let Some(cluster) = self.cluster else { return Ok(Next::OnChange.into()) };
        let intent = match Intent::new(self.subject, &cluster.facts.control_plane_kind) {
            Ok(intent) => intent,
            Err(problems) => {
                let message = format!("Nothing was changed, because of {problems}. Correct that.");
                return self.refuse(ReportReason::InvalidOption, &message);
            }
        };
        if !object.is_managed() {
            manage::dry_run(self, &intent)
        } else if is_on(meta, HAND_BACK) && leave::hand_back_blocker(self).is_none() {
            leave::hand_back(self)
        } else if let Some(name) = &intent.options.existing_service {
            existing::publish(self, &intent, name)
        } else {
            manage::manage(self, &intent)
        }
    }

    pub fn refuse(&mut self, reason: ReportReason, message: &str) -> Step<Outcome> {
        status::show(self, &Report::broken(reason, message), status::Seen::Nothing)
    }
}
