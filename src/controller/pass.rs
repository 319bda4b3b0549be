//! The I/O of one pass over an object, and its last step: the status.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    memory::Memory,
    patches,
    serving::{self, Facts, Seen},
    status,
};
use crate::{
    api::v1,
    capi::{Adapter, Cluster, InfraCluster, Subject},
    reconcile::{Caller, Error, Handle, Next, StatusUpdate},
    report::{Report, ReportReason},
};

pub struct Pass<'a> {
    pub adapter: &'static Adapter,
    pub handle: Handle<'a, InfraCluster>,
    pub cluster: Option<&'a Cluster>,
    pub caller: &'a mut Caller,
    pub memory: &'a mut Memory,
    pub outage_grace: Duration,
    pub now: Instant,
}

/// The result of a pass, before the status is written.
pub enum Outcome {
    /// Leaves the status as it is.
    Wait(Next),
    Show {
        report: Report,
        seen: Seen,
        next: Next,
    },
}

impl Outcome {
    pub fn show(report: Report) -> Self {
        Self::Show { report, seen: Seen::Nothing, next: Next::OnChange }
    }

    pub fn refuse(reason: ReportReason, message: &str) -> Self {
        Self::show(Report::broken(reason, message))
    }

    pub fn then(mut self, due: Next) -> Self {
        let (Self::Wait(next) | Self::Show { next, .. }) = &mut self;
        *next = due;
        self
    }
}

impl Pass<'_> {
    /// The object as this pass has last written it.
    pub fn subject(&self) -> Subject<'_> {
        Subject { adapter: self.adapter, object: &self.handle.object }
    }

    /// Reads the object's load balancer.
    pub async fn get(&mut self) -> Result<v1::LoadBalancer, crate::api::status::CallError> {
        self.caller.get(self.subject().get()).await
    }

    pub async fn track_address(&mut self, balancer: &v1::LoadBalancer) {
        let restored = self.memory.reporter.track_address(balancer, self.now);
        self.handle.record(restored).await;
    }

    pub async fn finish(&mut self, outcome: Outcome) -> Result<Next, Error> {
        let (report, mut seen, next) = match outcome {
            Outcome::Wait(next) => {
                return self.handle.finish(StatusUpdate { next, ..StatusUpdate::default() }).await;
            }
            Outcome::Show { report, seen, next } => (report, seen, next),
        };
        // After a rejected edit the load balancer still runs, so read it for `EndpointServing`.
        if matches!(seen, Seen::Nothing) && serving::may_be_running(self.subject(), &report) {
            let current = self.get().await;
            if let Ok(balancer) = &current {
                let endpoint = self.handle.object.endpoint();
                self.handle.patch(patches::refresh(self.subject(), balancer)).await?;
                // The rejected request lacked the endpoint that was just restored, so retry at once.
                if self.handle.object.endpoint() != endpoint {
                    return Ok(Next::After(Duration::ZERO));
                }
                self.track_address(balancer).await;
            }
            seen = Seen::Unchanged(Box::new(current));
        }
        // Works on a copy, so that a report counts as sent only if the status write succeeds.
        let mut memory = self.memory.clone();
        let facts =
            Facts { subject: self.subject(), cluster: self.cluster, seen: &seen, now: self.now };
        let update = status::update(facts, &mut memory, &report, self.outage_grace);
        let due = self.handle.finish(update).await?;
        *self.memory = memory;
        Ok(next.within(if let Next::After(delay) = due { Some(delay) } else { None }))
    }
}
