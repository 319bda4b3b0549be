//! What a controller's pure functions get and give. They see the object, the [`Replies`] of this
//! pass and the [`Memory`] of earlier ones, and answer with an [`Action`].

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    time::Duration,
};

use serde_json::Value;
use tokio::time::Instant;

use super::Next;
use crate::{
    api::{status::CallError, v1},
    report::{Event, Report, Status},
};

/// A value that a decision needs, or the action that has to come first. `?` passes that up.
pub type Step<T> = Result<T, Box<Action>>;

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "it is passed up in a box")]
pub enum Action {
    Get(v1::GetEndpointRequest),
    List(v1::ListLoadBalancersRequest),
    Ensure(v1::EnsureLoadBalancerRequest),
    Delete(v1::DeleteLoadBalancerRequest),
    /// A merge patch of the object.
    Patch(Value),
    /// The merge patch with which the controller lets go of the object, and the Event for that.
    Release(Value, Option<Event>),
    PatchStatus(Value),
    /// A call of this pass has failed. The controller turns that into an outcome.
    Fail(CallError),
}

impl Action {
    pub fn first<T>(self) -> Step<T> {
        Err(Box::new(self))
    }
}

/// How a pass ends.
#[derive(Debug, Default)]
pub struct Outcome {
    /// A merge patch of the status.
    pub status: Option<Value>,
    pub events: Vec<Event>,
    pub next: Next,
}

impl From<Next> for Outcome {
    fn from(next: Next) -> Self {
        Self { next, ..Self::default() }
    }
}

impl Outcome {
    /// Has the next pass come after `delay` at the latest.
    pub fn within(mut self, delay: Option<Duration>) -> Self {
        match (self.next, delay) {
            (Next::OnChange, Some(delay)) => self.next = Next::After(delay),
            (Next::After(due), Some(delay)) => self.next = Next::After(due.min(delay)),
            _ => {}
        }
        self
    }

    /// For a pass that has reported `error`.
    pub fn after_error(self, error: &CallError) -> Self {
        if error.needs_an_edit() {
            return self.within(error.retry_after);
        }
        let least =
            if error.is(crate::model::Reason::Overloaded) { error.retry_after } else { None };
        Self { next: Next::Retry(least.unwrap_or_default()), ..self }
    }
}

pub fn retry_after(delay: Option<prost_types::Duration>) -> Option<Duration> {
    delay?.try_into().ok()
}

/// The answers to this pass's calls. Asking for one that has not been made yet gives the action.
#[derive(Debug, Default)]
pub struct Replies {
    pub gets: Vec<(v1::LoadBalancerRef, Result<v1::GetEndpointResponse, CallError>)>,
    pub list: Option<Result<Vec<v1::LoadBalancer>, CallError>>,
    /// The latest.
    pub ensure: Option<Result<v1::EnsureLoadBalancerResponse, CallError>>,
    pub delete: Option<Result<v1::DeleteLoadBalancerResponse, CallError>>,
}

fn answer<T>(reply: Option<&Result<T, CallError>>, call: impl FnOnce() -> Action) -> Step<&T> {
    match reply {
        Some(Ok(reply)) => Ok(reply),
        Some(Err(error)) => Action::Fail(error.clone()).first(),
        None => call().first(),
    }
}

impl Replies {
    /// The load balancer, and a create token.
    pub fn get(&self, request: v1::GetEndpointRequest) -> Step<(v1::LoadBalancer, &str)> {
        let reply = self.gets.iter().find(|(target, _)| Some(target) == request.r#ref.as_ref());
        let reply = answer(reply.map(|(_, reply)| reply), || Action::Get(request))?;
        Ok((reply.load_balancer.clone().unwrap_or_default(), &reply.create_token))
    }

    pub fn list(&self, request: v1::ListLoadBalancersRequest) -> Step<&Vec<v1::LoadBalancer>> {
        answer(self.list.as_ref(), || Action::List(request))
    }

    /// The reply, unless the Service is missing: the Ensure is then to be sent with [`Self::create_token`].
    pub fn ensure(
        &self,
        request: impl FnOnce() -> v1::EnsureLoadBalancerRequest,
    ) -> Step<(&v1::EnsureLoadBalancerResponse, v1::LoadBalancer)> {
        let reply = if self.create_token().is_some() { None } else { self.ensure.as_ref() };
        let reply = answer(reply, || Action::Ensure(request()))?;
        Ok((reply, reply.load_balancer.clone().unwrap_or_default()))
    }

    /// Set where the latest Ensure found the Service missing, and did not make it.
    pub fn create_token(&self) -> Option<&str> {
        let reply = self.ensure.as_ref()?.as_ref().ok()?;
        let is_missing =
            !reply.create_token.is_empty() && reply.outcome() == v1::EnsureOutcome::Unchanged;
        is_missing.then_some(&reply.create_token)
    }

    /// Reads the load balancer first, so that the Delete can hit no later one of its name.
    pub fn delete(
        &self,
        request: v1::DeleteLoadBalancerRequest,
    ) -> Step<&v1::DeleteLoadBalancerResponse> {
        let get = v1::GetEndpointRequest {
            r#ref: request.r#ref.clone(),
            allow_absent: true,
            ..Default::default()
        };
        let seen_version = match self.get(get).map_err(|action| *action) {
            Ok((seen, _)) => seen.version,
            // It is another's, which Delete leaves alone.
            Err(Action::Fail(error)) if error.is(crate::model::Reason::CallerForbidden) => {
                String::new()
            }
            Err(action) => return action.first(),
        };
        answer(self.delete.as_ref(), || {
            Action::Delete(v1::DeleteLoadBalancerRequest { seen_version, ..request })
        })
    }
}

/// What one object's task remembers. None of it has to survive a restart.
#[derive(Clone, Debug)]
pub struct Memory {
    /// When this pass began.
    pub now: Instant,
    /// Whether an Ensure that could create, of this process or an earlier one, may have gone unanswered.
    pub unanswered: bool,
    /// The published address while it is lost, and since when.
    pub lost: Option<(v1::Address, Instant)>,
    /// The Events of [`Event::of_write`], until a pass ends. No later reply would repeat them.
    pub written: Vec<Event>,
    pending_since: Option<Instant>,
    outage_since: Option<Instant>,
    announced: Option<Announced>,
}

/// The report that had an Event last, as hashes.
#[derive(Clone, Copy, Debug)]
struct Announced {
    reason: u64,
    report: u64,
    at: Instant,
    /// How often its words have changed under one reason.
    rewordings: u32,
}

pub fn hash(value: &impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            now: Instant::now(),
            unanswered: false,
            lost: None,
            written: Vec::new(),
            pending_since: None,
            outage_since: None,
            announced: None,
        }
    }
}

impl Memory {
    /// A new Service's address often comes within this, and then "pending" was not worth its writes.
    const PATIENCE: Duration = Duration::from_secs(2);

    /// How much longer to wait in silence for the first address of `balancer`.
    pub fn patience(&mut self, balancer: &v1::LoadBalancer) -> Option<Duration> {
        if balancer.state() != v1::State::Pending {
            self.pending_since = None;
            return None;
        }
        (*self.pending_since.get_or_insert(self.now) + Self::PATIENCE)
            .checked_duration_since(self.now)
    }

    /// How long to hold `report` back. An outage gets `grace`.
    pub fn delay(&mut self, report: &Report, grace: Duration) -> Option<Duration> {
        self.outage_since =
            (report.status == Status::Unknown).then(|| self.outage_since.unwrap_or(self.now));
        // A provider that puts a request's ID in each message rewords the cause at every retry.
        let reworded = self.announced.filter(|last| {
            last.reason == hash(&report.event.reason) && last.report != hash(report)
        });
        let paced =
            reworded.map(|last| last.at + Duration::from_secs((1 << last.rewordings.min(8)) - 1));
        let due = self.outage_since.map(|since| since + grace).max(paced)?;
        (due > self.now).then(|| due - self.now)
    }

    /// The Event for `report`, unless it has had one. `is_shown` says whether the object itself
    /// shows it, which is all there is to go by after a restart.
    pub fn announce(&mut self, report: &Report, is_shown: bool) -> Option<Event> {
        let last = self.announced;
        let mut next = Announced {
            reason: hash(&report.event.reason),
            report: hash(report),
            at: self.now,
            rewordings: 0,
        };
        match last {
            Some(last) if last.report == next.report => return None,
            Some(last)
                if last.reason == next.reason && self.now - last.at < Duration::from_mins(10) =>
            {
                next.rewordings = last.rewordings + 1;
            }
            _ => {}
        }
        self.announced = Some(next);
        (last.is_some() || !is_shown).then(|| report.event.clone())
    }

    /// Leaves the Event to the next pass, although the object will show the report by then.
    pub fn announce_later(&mut self) {
        self.announced = Some(Announced { reason: 0, report: 0, at: self.now, rewordings: 0 });
    }
}
