//! Makes the calls for one load balancer. No reply is older than an earlier reply or watch event,
//! and a change wakes the caller.

use tokio::time::{Instant, sleep_until};

use super::{
    client::Client,
    status::CallError,
    v1,
    watches::{Subscription, summary},
};
use crate::backoff::Backoff;

type Result<T> = std::result::Result<T, CallError>;

pub struct Tracker {
    client: Client,
    followed: Option<Box<Followed>>,
}

/// The load balancer of the last call.
struct Followed {
    subscription: Subscription,
    /// The version in the last reply.
    version: String,
    /// The summary of the last reply. A watch event with the same summary is not a change.
    replied: Option<u64>,
    /// Set from a failed Ensure until the next [`Tracker::changed`]. Meanwhile `replied` keeps the
    /// state from before that Ensure, so that a Get cannot hide a change that would let a retry
    /// succeed.
    is_refused: bool,
    /// How many of the stream's failures have been acted on.
    failures: u32,
    backoff: Backoff,
    /// The time of the next poll, while the stream is not watching this load balancer.
    poll_at: Option<Instant>,
}

impl Tracker {
    pub fn new(client: &Client) -> Self {
        Self { client: client.clone(), followed: None }
    }

    pub async fn get(&mut self, mut request: v1::GetEndpointRequest) -> Result<v1::LoadBalancer> {
        let target = request.r#ref.clone();
        request.not_older_than = self.not_older_than(target.as_ref());
        let reply = self.client.get(request).await;
        self.replied(target, reply.as_ref().map(Some));
        reply
    }

    pub async fn ensure(
        &mut self,
        mut request: v1::EnsureLoadBalancerRequest,
    ) -> Result<v1::EnsureLoadBalancerResponse> {
        let target = request.r#ref.clone();
        request.not_older_than = self.not_older_than(target.as_ref());
        let before = self.followed.as_mut().and_then(|followed| {
            followed.is_refused = false;
            followed.subscription.seen.borrow().summary
        });
        let reply = self.client.ensure(request).await;
        self.replied(target, reply.as_ref().map(|reply| reply.load_balancer.as_ref()));
        if let (Some(followed), Err(_)) = (&mut self.followed, &reply) {
            (followed.replied, followed.is_refused) = (before, true);
        }
        reply
    }

    pub async fn delete(
        &mut self,
        request: v1::DeleteLoadBalancerRequest,
    ) -> Result<v1::DeleteLoadBalancerResponse> {
        let target = request.r#ref.clone();
        let reply = self.client.delete(request).await;
        self.replied(target, reply.as_ref().map(|_| None));
        if let (Some(followed), Ok(reply)) = (&mut self.followed, &reply) {
            followed.version.clone_from(&reply.version);
        }
        reply
    }

    /// The load balancer of the last call, in the namespace that the server named.
    pub fn followed(&self) -> Option<&v1::LoadBalancerRef> {
        Some(&self.followed.as_ref()?.subscription.target)
    }

    /// Stops watching the load balancer.
    pub fn forget(&mut self) {
        self.followed = None;
    }

    /// Returns when the load balancer may differ from the last reply.
    pub async fn changed(&mut self) {
        let Some(followed) = &mut self.followed else { return std::future::pending().await };
        followed.is_refused = false;
        let Followed { subscription, replied, failures, backoff, poll_at, .. } = &mut **followed;
        while poll_at.is_none() {
            let (is_new, summary, failed) = {
                let seen = subscription.seen.borrow_and_update();
                (seen.has_changed(), seen.summary, seen.failures)
            };
            if std::mem::replace(failures, failed) != failed || (summary.is_none() && failed > 0) {
                *poll_at = Some(Instant::now() + backoff.next());
            } else if is_new && summary != *replied {
                *backoff = Backoff::default();
                return;
            } else if subscription.seen.changed().await.is_ok() {
                subscription.seen.mark_changed();
            }
        }
        Box::pin(sleep_until(poll_at.unwrap_or_else(Instant::now))).await;
        *poll_at = None;
        if subscription.seen.borrow().summary.is_none() {
            subscription.renew();
        }
    }

    /// Empty if `target` uses another Secret, since versions of different clusters are not comparable.
    fn not_older_than(&self, target: Option<&v1::LoadBalancerRef>) -> Vec<String> {
        let secret = target.and_then(|target| target.kubeconfig_secret.as_ref());
        match &self.followed {
            Some(followed) if followed.subscription.target.kubeconfig_secret.as_ref() == secret => {
                vec![followed.version.clone(), followed.subscription.seen.borrow().version.clone()]
            }
            _ => Vec::new(),
        }
    }

    /// Watches the Service that the reply names. A placement can make that differ from `target`.
    fn replied(
        &mut self,
        target: Option<v1::LoadBalancerRef>,
        reply: std::result::Result<Option<&v1::LoadBalancer>, &CallError>,
    ) {
        let mut target = target.unwrap_or_default();
        let balancer = reply.ok().flatten();
        let followed = self.followed.as_ref().map(|followed| &*followed.subscription.target);
        if let Some(found) = balancer.and_then(|balancer| balancer.r#ref.as_ref()) {
            target.namespace.clone_from(&found.namespace);
            target.name.clone_from(&found.name);
        } else if let Some(namespace) = reply.err().and_then(|error| error.namespace.as_ref()) {
            target.namespace.clone_from(namespace);
        } else if let Some(earlier) = followed.filter(|earlier| earlier.name == target.name) {
            target.namespace.clone_from(&earlier.namespace);
        }
        self.followed.take_if(|followed| *followed.subscription.target != target);
        let followed = self.followed.get_or_insert_with(|| {
            Box::new(Followed {
                subscription: self.client.watches().subscribe(target),
                version: String::new(),
                replied: None,
                is_refused: false,
                failures: 0,
                backoff: Backoff::default(),
                poll_at: None,
            })
        });
        if !followed.is_refused {
            followed.replied = balancer.map(summary);
        }
        if let Some(balancer) = balancer {
            followed.version.clone_from(&balancer.version);
        }
    }
}
