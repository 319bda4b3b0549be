//! One object's calls to the server.

use super::health::Blocker;
use crate::{
    api::{Tracker, client::Client, status::CallError, v1},
    model::Reason,
};

/// Bounds the calls of one pass that repeat because the server returned a new placement.
pub const MAX_CALLS: usize = 5;

/// Makes the process unready while the server is down, or refuses this controller.
pub struct Caller {
    tracker: Tracker,
    blocker: Option<Blocker>,
}

impl Caller {
    pub fn new(client: &Client) -> Self {
        Self { tracker: Tracker::new(client), blocker: None }
    }

    pub async fn get(
        &mut self,
        request: v1::GetEndpointRequest,
    ) -> Result<v1::LoadBalancer, CallError> {
        let reply = Box::pin(self.tracker.get(request)).await;
        self.update_readiness(reply)
    }

    /// The load balancer is taken out of the reply.
    pub async fn ensure(
        &mut self,
        request: v1::EnsureLoadBalancerRequest,
    ) -> Result<(v1::EnsureLoadBalancerResponse, v1::LoadBalancer), CallError> {
        let reply = Box::pin(self.tracker.ensure(request)).await;
        let mut reply = self.update_readiness(reply)?;
        let balancer = reply.load_balancer.take().unwrap_or_default();
        Ok((reply, balancer))
    }

    pub async fn delete(
        &mut self,
        request: v1::DeleteLoadBalancerRequest,
    ) -> Result<v1::DeleteLoadBalancerResponse, CallError> {
        let reply = Box::pin(self.tracker.delete(request)).await;
        self.update_readiness(reply)
    }

    /// Returns when the load balancer of the last call may have changed.
    pub async fn changed(&mut self) {
        self.tracker.changed().await;
    }

    pub fn followed(&self) -> Option<&v1::LoadBalancerRef> {
        self.tracker.followed()
    }

    pub fn forget(&mut self) {
        self.tracker.forget();
        self.blocker = None;
    }

    fn update_readiness<T>(&mut self, reply: Result<T, CallError>) -> Result<T, CallError> {
        let blocks_all_calls = |error: &&CallError| {
            error.is_server_unreachable()
                || error.is(Reason::CallerUnknown)
                || error.is(Reason::CallerForbidden)
        };
        self.blocker = reply
            .as_ref()
            .err()
            .filter(blocks_all_calls)
            .map(|error| Blocker::new(error.message.clone()));
        reply
    }
}
