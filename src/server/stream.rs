//! The streams of the two watch calls. One looks only when the reader asks, so a slow one skips to the newest.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use futures::{StreamExt, future::OptionFuture, stream::BoxStream};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::{
    auth::{Authenticator, Caller, Verb},
    budget::Permit,
    call::{Call, Handlers, require_visible},
};
use crate::{
    api::v1,
    infra::Watcher,
    model::{LoadBalancer, Reason, Result, Watch},
    telemetry::metrics::METRICS,
};

pub type Updates<T> = BoxStream<'static, Result<T, Status>>;

struct Stream {
    watcher: Watcher,
    caller: Arc<Caller>,
    authenticator: Arc<Authenticator>,
    stop: CancellationToken,
    /// A hash of the last message, and of its Service's version.
    sent: Option<u64>,
    _permit: Permit,
}

/// Fails, rather than opening, if not even the first state can be had.
pub async fn open<T: 'static>(
    handlers: &Handlers,
    (mut call, request): (Call<'_>, Watch),
    message: fn(Option<v1::LoadBalancer>) -> T,
) -> Result<Updates<T>> {
    let session = call.open_for(Verb::Watch, &request.target).await?;
    let mut stream = Box::new(Stream {
        _permit: handlers.budgets.streams.take(&call.caller.name, 1)?,
        watcher: Watcher::new(&session, request)?,
        caller: call.caller.clone(),
        authenticator: handlers.authenticator.clone(),
        stop: handlers.stop.clone(),
        sent: None,
    });
    METRICS.streams.inc();
    let first = stream.update().await?.map(Ok);
    let rest = futures::stream::unfold(Some(stream), async |stream| {
        let mut stream = stream?;
        let next = stream.next().await;
        let stream = next.is_ok().then_some(stream);
        Some((next, stream))
    });
    let messages = futures::stream::iter(first).chain(rest);
    Ok(messages.map(move |next| Ok(message(Some((*next?).into())))).boxed())
}

impl Stream {
    async fn next(&mut self) -> Result<Box<LoadBalancer>> {
        loop {
            tokio::select! {
                () = self.watcher.changed() => {}
                Some(()) = OptionFuture::from(self.authenticator.period().map(sleep)) => {}
                () = self.stop.cancelled() => return Err(Reason::WatchEnded.error("the server is shutting down. Call again.")),
            }
            if let Some(balancer) = Box::pin(self.update()).await? {
                return Ok(balancer);
            }
        }
    }

    /// The state, unless it is the one that was sent last.
    async fn update(&mut self) -> Result<Option<Box<LoadBalancer>>> {
        self.caller = self.authenticator.again(&self.caller).await?;
        self.caller.require(Verb::Watch, &self.watcher.target().owner.namespace).await?;
        let mut balancer = Box::new(self.watcher.look().await?);
        require_visible(&self.caller, self.watcher.session(), self.watcher.target(), &balancer)
            .await?;
        // The version also moves with repeated Events and with other objects, which is no change.
        let version = std::mem::take(&mut balancer.version);
        let mut hasher = DefaultHasher::new();
        (&balancer, version.incarnation.map(|_| (version.service, version.routes)))
            .hash(&mut hasher);
        balancer.version = version;
        let hash = Some(hasher.finish());
        Ok((std::mem::replace(&mut self.sent, hash) != hash).then_some(balancer))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        METRICS.streams.dec();
    }
}
