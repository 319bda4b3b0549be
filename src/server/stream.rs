//! The watch of one load balancer. Its state is read on demand, so a slow reader skips to the newest.

use std::sync::Arc;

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
    infra::{Session, Watcher},
    model::{Error, LoadBalancer, Reason, Result, Watch, hash},
    telemetry::metrics::METRICS,
};

pub type Updates<T> = BoxStream<'static, Result<T, Status>>;

pub struct States {
    watcher: Watcher,
    reader: Reader,
    /// A hash of the last message, and of its Service's version.
    sent: Option<u64>,
}

/// The caller of a stream, whose permission can end while the stream is open.
pub struct Reader {
    caller: Arc<Caller>,
    authenticator: Arc<Authenticator>,
    stop: CancellationToken,
}

pub fn shutting_down() -> Error {
    Reason::WatchEnded.error("the server is shutting down. Call again.")
}

impl Reader {
    pub fn new(handlers: &Handlers, caller: Arc<Caller>) -> Self {
        Self { caller, authenticator: handlers.authenticator.clone(), stop: handlers.stop.clone() }
    }

    /// Returns true on `change`, and false when the caller is due to be authorized again.
    pub async fn wait(&self, change: impl Future<Output = ()>) -> Result<bool> {
        let recheck = self.authenticator.period().map(|period| Box::pin(sleep(period)));
        tokio::select! {
            () = change => Ok(true),
            Some(()) = OptionFuture::from(recheck) => Ok(false),
            () = self.stop.cancelled() => Err(shutting_down()),
        }
    }

    pub async fn authorize(&mut self, namespace: &str) -> Result<()> {
        self.caller = self.authenticator.again(&self.caller).await?;
        self.caller.require(Verb::Watch, namespace).await
    }
}

/// Counts one watched load balancer against its caller's budget.
pub struct Slot {
    _permit: Permit,
}

impl Slot {
    pub fn take(handlers: &Handlers, caller: &Caller) -> Result<Self> {
        let permit = handlers.budgets.streams.take(&caller.name, 1)?;
        METRICS.streams.inc();
        Ok(Self { _permit: permit })
    }
}

/// Fails the call if the first state cannot be read.
pub async fn open(
    handlers: &Handlers,
    (mut call, request): (Call<'_>, Watch),
) -> Result<Updates<v1::WatchEndpointResponse>> {
    let session = call.open_for(Verb::Watch, &request.target).await?;
    let slot = Slot::take(handlers, &call.caller)?;
    let mut states = Box::new(States::new(handlers, call.caller.clone(), &session, request)?);
    let first = states.update().await?.map(Ok);
    let rest = futures::stream::unfold(Some((states, slot)), async |open| {
        let (mut states, slot) = open?;
        let next = states.next().await;
        let open = next.is_ok().then_some((states, slot));
        Some((next, open))
    });
    let messages = futures::stream::iter(first).chain(rest);
    Ok(messages
        .map(|next| Ok(v1::WatchEndpointResponse { load_balancer: Some((*next?).into()) }))
        .boxed())
}

impl States {
    /// `caller` has been authorized for `session`.
    pub fn new(
        handlers: &Handlers,
        caller: Arc<Caller>,
        session: &Session,
        request: Watch,
    ) -> Result<Self> {
        let watcher = Watcher::new(session, request)?;
        Ok(Self { watcher, reader: Reader::new(handlers, caller), sent: None })
    }

    pub async fn next(&mut self) -> Result<Box<LoadBalancer>> {
        loop {
            self.reader.wait(self.watcher.changed()).await?;
            if let Some(balancer) = Box::pin(self.update()).await? {
                return Ok(balancer);
            }
        }
    }

    /// The state, unless it is the one that was sent last.
    pub async fn update(&mut self) -> Result<Option<Box<LoadBalancer>>> {
        self.reader.authorize(&self.watcher.target().owner.namespace).await?;
        let mut balancer = Box::new(self.watcher.look().await?);
        require_visible(
            &self.reader.caller,
            self.watcher.session(),
            self.watcher.target(),
            &balancer,
        )
        .await?;
        // The version also moves with repeated Events and with other objects, which is no change.
        let version = std::mem::take(&mut balancer.version);
        let next = hash(&(
            &balancer,
            version.incarnation.map(|_| (version.service, version.tls_routes, version.http_routes)),
        ));
        balancer.version = version;
        Ok((self.sent.replace(next) != Some(next)).then_some(balancer))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        METRICS.streams.dec();
    }
}
