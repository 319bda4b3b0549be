//! Holds a `WatchEndpoint` stream open for one object.

use std::time::Duration;

use futures::FutureExt;
use tokio::time::{Instant, sleep_until};
use tonic::Streaming;

use super::Backoff;
use crate::api::{client::Client, v1};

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
    target: v1::LoadBalancerRef,
    stream: Streaming<v1::WatchEndpointResponse>,
    since: Instant,
}

impl Follow {
    /// Call this before reading or ensuring `target`: every later change then wakes [`Self::news`].
    /// A failure is not reported here, since the call that follows meets the same cause.
    pub async fn before_call(&mut self, client: &Client, target: &v1::LoadBalancerRef) {
        if let State::Open(open) = &mut self.state
            && open.target == *target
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
        let opened = async {
            let mut stream = client.watch(target.clone()).await?;
            stream.message().await?;
            Ok::<_, crate::api::status::CallError>(stream)
        };
        self.state = match opened.await {
            Ok(stream) => State::Open(Box::new(Open {
                target: target.clone(),
                stream,
                since: Instant::now(),
            })),
            Err(error) => {
                tracing::debug!(%error, "cannot watch the load balancer");
                State::Broken(Instant::now() + self.backoff.next())
            }
        };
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
