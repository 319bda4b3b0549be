//! Holds a `WatchEndpoint` stream open for one object.

use std::time::Duration;

use futures::FutureExt;
use tokio::time::{Instant, sleep_until};
use tonic::Streaming;

use super::Backoff;
use crate::api::{client::Client, status::CallError, v1};

/// A stream that has lasted this long was no failure, however it ended.
const STEADY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Follow {
    state: State,
    backoff: Backoff,
}

#[derive(Default)]
enum State {
    #[default]
    Idle,
    Open(Box<Open>),
    /// The next pass, which opens it again, is due then.
    Broken(Instant),
}

struct Open {
    /// With its namespace filled in.
    target: v1::LoadBalancerRef,
    /// Whether that namespace is the default one.
    by_default: bool,
    stream: Streaming<v1::WatchEndpointResponse>,
    since: Instant,
}

impl Open {
    fn follows(&self, target: &v1::LoadBalancerRef) -> bool {
        let ours = &self.target;
        (&ours.owner, &ours.name, &ours.kubeconfig_secret)
            == (&target.owner, &target.name, &target.kubeconfig_secret)
            && (ours.namespace == target.namespace
                || (self.by_default && target.namespace.is_empty()))
    }
}

impl Follow {
    /// Call this before reading or ensuring `target`: every later change then wakes [`Self::news`].
    /// A failure is not reported here, since the call that follows meets the same cause.
    pub async fn before_call(&mut self, client: &Client, target: &v1::LoadBalancerRef) {
        if let State::Open(open) = &mut self.state
            && open.follows(target)
        {
            // The call that follows sees all of this.
            while let Some(message) = open.stream.message().now_or_never() {
                if !matches!(message, Ok(Some(_))) {
                    self.state = State::Broken(Instant::now());
                    break;
                }
            }
            return;
        }
        self.open(client, target).await;
    }

    /// Starts to follow `target`, and returns its infra namespace with the default filled in.
    pub async fn open(&mut self, client: &Client, target: &v1::LoadBalancerRef) -> Option<String> {
        let opened = async {
            let mut stream = client.watch(target.clone()).await?;
            let first = stream.message().await?.and_then(|message| message.load_balancer);
            Ok::<_, CallError>((stream, first.unwrap_or_default().namespace().to_owned()))
        };
        match opened.await {
            Ok((stream, namespace)) => {
                let by_default = target.namespace.is_empty();
                let target = v1::LoadBalancerRef { namespace: namespace.clone(), ..target.clone() };
                self.state = State::Open(Box::new(Open {
                    target,
                    by_default,
                    stream,
                    since: Instant::now(),
                }));
                Some(namespace)
            }
            Err(error) => {
                tracing::debug!(%error, "cannot watch the load balancer");
                self.state = State::Broken(Instant::now() + self.backoff.next());
                None
            }
        }
    }

    pub fn stop(&mut self) {
        self.state = State::Idle;
    }

    pub async fn news(&mut self) {
        if let State::Open(open) = &mut self.state {
            if let Ok(Some(_)) = open.stream.message().await {
                return;
            }
            if open.since.elapsed() > STEADY {
                self.backoff = Backoff::default();
            }
            self.state = State::Broken(Instant::now() + self.backoff.next());
        }
        let State::Broken(due) = self.state else { return std::future::pending().await };
        Box::pin(sleep_until(due)).await;
        self.state = State::Idle;
    }
}
