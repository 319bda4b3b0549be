//! Holds a watch open for one object, and knows which versions it has seen.

use std::time::Duration;

use futures::StreamExt;
use tokio::time::{Instant, sleep_until};

use super::{Backoff, hash};
use crate::api::{
    client::{Client, Updates},
    v1,
};

/// A stream that has lasted this long was no failure, however it ended.
const STEADY: Duration = Duration::from_secs(5);

pub struct Watch {
    target: v1::LoadBalancerRef,
    /// The versions of the last reply and of the last message.
    versions: [String; 2],
    /// A hash of the last reply. A message that says the same needs no pass.
    replied: Option<u64>,
    stream: Option<(Updates, Instant)>,
    backoff: Backoff,
    /// Set while the stream is broken.
    retry_at: Option<Instant>,
}

fn summary(balancer: &v1::LoadBalancer) -> u64 {
    hash(&(&balancer.version, &balancer.findings, &balancer.addresses))
}

impl Watch {
    pub fn new(target: v1::LoadBalancerRef) -> Self {
        Self {
            target,
            versions: Default::default(),
            replied: None,
            stream: None,
            backoff: Backoff::default(),
            retry_at: None,
        }
    }

    /// A request without a namespace is taken to mean the same one.
    pub fn follows(&self, target: &v1::LoadBalancerRef) -> bool {
        let ours = &self.target;
        ours.name == target.name
            && ours.kubeconfig_secret == target.kubeconfig_secret
            && (ours.namespace == target.namespace || target.namespace.is_empty())
    }

    pub fn not_older_than(&self) -> Vec<String> {
        self.versions.iter().filter(|version| !version.is_empty()).cloned().collect()
    }

    /// `balancer` is `None` after a call that gave none.
    pub fn replied(&mut self, balancer: Option<&v1::LoadBalancer>, version: Option<&String>) {
        // A server of the first release has no versions, so each of its messages counts.
        self.replied = balancer.filter(|balancer| !balancer.version.is_empty()).map(summary);
        if let Some(version) = version {
            self.versions[0].clone_from(version);
        }
    }

    /// Returns the first message that differs from the last reply, or `None` some time after the
    /// stream has failed. The failure is not reported here, since the next call meets its cause too.
    pub async fn changed(&mut self, client: &Client) -> Option<v1::LoadBalancer> {
        if self.stream.is_none() && self.retry_at.is_none() {
            match Box::pin(client.watch_backends(self.target.clone())).await {
                Ok(stream) => self.stream = Some((stream, Instant::now())),
                Err(error) => tracing::debug!(%error, "cannot watch the load balancer"),
            }
        }
        if let Some((stream, opened)) = &mut self.stream {
            while let Some(Ok(balancer)) = stream.next().await {
                self.versions[1].clone_from(&balancer.version);
                if self.replied != Some(summary(&balancer)) {
                    return Some(balancer);
                }
            }
            if opened.elapsed() > STEADY {
                self.backoff = Backoff::default();
            }
        }
        self.stream = None;
        Box::pin(sleep_until(
            *self.retry_at.get_or_insert_with(|| Instant::now() + self.backoff.next()),
        ))
        .await;
        self.retry_at = None;
        None
    }
}
