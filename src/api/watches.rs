//! One `WatchLoadBalancers` stream for all the load balancers that a process follows.

use std::{collections::HashMap, sync::Arc};

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::v1;
use crate::model::hash;

#[derive(Default)]
pub struct Watches(Mutex<Followed>);

#[derive(Default)]
struct Followed {
    senders: HashMap<Arc<v1::LoadBalancerRef>, watch::Sender<Seen>>,
    /// `None` while there is no stream.
    requests: Option<UnboundedSender<v1::WatchLoadBalancersRequest>>,
}

/// The latest state that the stream has delivered for one load balancer.
#[derive(Default)]
pub struct Seen {
    pub version: String,
    /// The [`summary`] of the last message. `None` before the first, and after a failure.
    pub summary: Option<u64>,
    /// How many times its watch has failed.
    pub failures: u32,
}

/// Follows one load balancer until it is dropped.
pub struct Subscription {
    watches: Arc<Watches>,
    pub target: Arc<v1::LoadBalancerRef>,
    pub seen: watch::Receiver<Seen>,
}

/// A hash of what a caller acts on.
pub fn summary(balancer: &v1::LoadBalancer) -> u64 {
    let parts = (&balancer.version, &balancer.findings, &balancer.addresses);
    hash(&parts)
}

impl Watches {
    pub fn subscribe(self: &Arc<Self>, target: v1::LoadBalancerRef) -> Subscription {
        let target = Arc::new(target);
        let mut followed = self.0.lock();
        followed.follow(&target);
        let seen = followed.senders.entry(target.clone()).or_default().subscribe();
        Subscription { watches: self.clone(), target, seen }
    }

    /// The requests for a new stream, starting with one for each existing subscription.
    pub fn requests(&self) -> UnboundedReceiver<v1::WatchLoadBalancersRequest> {
        let (sender, receiver) = unbounded();
        let mut followed = self.0.lock();
        followed.requests = Some(sender);
        followed.senders.keys().for_each(|target| followed.follow(target));
        receiver
    }

    pub fn deliver(&self, message: v1::WatchLoadBalancersResponse) {
        let followed = self.0.lock();
        let Some(sender) = message.r#ref.and_then(|target| followed.senders.get(&target)) else {
            return;
        };
        sender.send_modify(|seen| match message.load_balancer {
            Some(balancer) => {
                seen.summary = Some(summary(&balancer));
                seen.version = balancer.version;
            }
            None => seen.fail(),
        });
    }

    pub fn end(&self) {
        let mut followed = self.0.lock();
        followed.requests = None;
        followed.senders.values().for_each(|sender| sender.send_modify(Seen::fail));
    }
}

impl Seen {
    fn fail(&mut self) {
        self.summary = None;
        self.failures = self.failures.wrapping_add(1);
    }
}

impl Followed {
    fn follow(&self, target: &v1::LoadBalancerRef) {
        let follow = vec![target.clone()];
        self.send(v1::WatchLoadBalancersRequest { follow, backends: true, ..Default::default() });
    }

    /// A failed send is ignored, since the next stream starts by subscribing to everything again.
    fn send(&self, request: v1::WatchLoadBalancersRequest) {
        if let Some(requests) = &self.requests {
            requests.unbounded_send(request).ok();
        }
    }
}

impl Subscription {
    /// Makes the server retry the watch now, without waiting for its backoff.
    pub fn renew(&self) {
        self.watches.0.lock().follow(&self.target);
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut followed = self.watches.0.lock();
        // Drops this receiver under the lock, so that `is_closed` counts only the other subscribers.
        self.seen = watch::Sender::default().subscribe();
        if followed.senders.get(&self.target).is_some_and(watch::Sender::is_closed) {
            followed.senders.remove(&self.target);
            let forget = vec![(*self.target).clone()];
            followed.send(v1::WatchLoadBalancersRequest { forget, ..Default::default() });
        }
    }
}
