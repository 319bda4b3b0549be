//! `WatchLoadBalancers`: a task for each load balancer, all sending into one stream.
//!
//! Each task queues at most one message, in a fair channel. So a load balancer that changes all the
//! time delays no other, and neither does one whose infra cluster hangs.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::StreamExt;
use tokio::{
    sync::{Semaphore, mpsc},
    time::sleep,
};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Status, Streaming};

use super::{
    auth::{Caller, Verb},
    call::{Admitted, Handlers},
    stream::{Slot, States, Updates, shutting_down},
};
use crate::{
    api::v1,
    backoff::Backoff,
    infra::Session,
    model::{Error, LoadBalancer, Reason, Result, Watch, text},
};

/// The size limit of one request message. The stream counts as a request of this size.
pub const MAX_MESSAGE: usize = 16 << 10;
/// How many of a stream's load balancers ask the management cluster at once, for a Secret or a permission.
const PARALLEL_OPENS: usize = 16;

/// What the tasks of one stream share.
struct Stream {
    handlers: Handlers,
    caller: Arc<Caller>,
    opens: Semaphore,
    messages: mpsc::Sender<Result<Box<v1::WatchLoadBalancersResponse>, Status>>,
}

pub fn open(
    handlers: &Handlers,
    mut request: Request<Streaming<v1::WatchLoadBalancersRequest>>,
) -> Result<Updates<v1::WatchLoadBalancersResponse>> {
    let Admitted { caller, .. } =
        request.extensions_mut().remove().expect("the admission layer is in front");
    let permit = handlers.budgets.bytes.take(&caller.name, MAX_MESSAGE)?;
    let (messages, mut received) = mpsc::channel(16);
    let stream = Arc::new(Stream {
        handlers: handlers.clone(),
        caller,
        opens: Semaphore::new(PARALLEL_OPENS),
        messages,
    });
    let dispatcher = AbortOnDropHandle::new(tokio::spawn(async move {
        let _permit = permit;
        let stop = &stream.handlers.stop;
        let end = stop.run_until_cancelled(dispatch(&stream, request.into_inner())).await;
        let end = end.unwrap_or_else(|| shutting_down().into());
        stream.messages.send(Err(end)).await.ok();
    }));
    let messages = futures::stream::poll_fn(move |context| {
        let _ends_with_the_stream = &dispatcher;
        received.poll_recv(context)
    });
    Ok(messages.map(|message| message.map(|message| *message)).boxed())
}

/// Starts and stops tasks as the caller asks. Returns only if one of its messages is bad.
async fn dispatch(
    stream: &Arc<Stream>,
    mut requests: Streaming<v1::WatchLoadBalancersRequest>,
) -> Status {
    let mut tasks = HashMap::new();
    loop {
        let request = match requests.message().await {
            Ok(Some(request)) => request,
            Ok(None) => return std::future::pending().await,
            Err(status) => return status,
        };
        for target in request.forget.iter().chain(&request.follow) {
            if let Some(task) = tasks.remove(target) {
                // Waits for the task to free its `Slot` before a replacement takes one.
                AbortOnDropHandle::abort(&task);
                task.await.ok();
            }
        }
        for target in request.follow {
            let target = Arc::new(target);
            match parse(&target, request.backends)
                .and_then(|_| Slot::take(&stream.handlers, &stream.caller))
            {
                Ok(slot) => {
                    let task = tokio::spawn(follow(
                        stream.clone(),
                        target.clone(),
                        request.backends,
                        slot,
                    ));
                    tasks.insert(target, AbortOnDropHandle::new(task));
                }
                Err(error) => stream.send(&target, Err(&error)).await,
            }
        }
    }
}

fn parse(target: &v1::LoadBalancerRef, backends: bool) -> Result<Watch> {
    v1::WatchEndpointRequest { r#ref: Some(target.clone()), backends }.try_into()
}

async fn follow(
    stream: Arc<Stream>,
    target: Arc<v1::LoadBalancerRef>,
    backends: bool,
    _slot: Slot,
) {
    let mut backoff = Backoff::default();
    // The reason of the last message, if that was an error.
    let mut last_error = None;
    loop {
        let error = match Box::pin(stream.start(&target, backends)).await {
            Ok((mut states, mut state)) => {
                (last_error, backoff) = (None, Backoff::default());
                loop {
                    Box::pin(stream.send(&target, Ok(state))).await;
                    match states.next().await {
                        Ok(next) => state = next,
                        Err(error) => break Box::new(error),
                    }
                }
            }
            Err(error) => Box::new(error),
        };
        // An expired token ends the stream, so that the caller opens one with its new token.
        if error.reason == Reason::CallerUnknown {
            stream.messages.send(Err((*error).into())).await.ok();
            return;
        }
        if last_error.replace(error.reason) != Some(error.reason) {
            Box::pin(stream.send(&target, Err(&error))).await;
        }
        Box::pin(sleep(backoff.next().max(error.retry_after.unwrap_or(Duration::ZERO)))).await;
    }
}

impl Stream {
    /// Authorizes the caller, and only then touches a Secret.
    async fn start(
        &self,
        target: &v1::LoadBalancerRef,
        backends: bool,
    ) -> Result<(Box<States>, Box<LoadBalancer>)> {
        let watch = parse(target, backends)?;
        let Handlers { registry, authenticator, .. } = &self.handlers;
        let namespace = &watch.target.owner.namespace;
        let opening = self.opens.acquire().await;
        let caller = authenticator.again(&self.caller).await?;
        caller.require(Verb::Watch, namespace).await?;
        let session =
            Session::open(registry, Some(namespace), watch.target.secret.as_ref()).await?;
        drop(opening);
        let mut states = Box::new(States::new(&self.handlers, caller, &session, watch)?);
        let permit = session.cluster.api_server.first_reads.acquire().await;
        let first = permit.run(Box::pin(states.update()), Result::is_ok).await?;
        Ok((states, first.expect("the first state differs from none")))
    }

    async fn send(&self, target: &v1::LoadBalancerRef, state: Result<Box<LoadBalancer>, &Error>) {
        let mut message = Box::new(v1::WatchLoadBalancersResponse {
            r#ref: Some(target.clone()),
            ..Default::default()
        });
        match state {
            Ok(balancer) => message.load_balancer = Some((*balancer).into()),
            Err(Error { reason, message: words, .. }) => {
                message.error = Some(v1::WatchError {
                    reason: <&str>::from(reason).into(),
                    message: text::plain(words),
                });
            }
        }
        self.messages.send(Ok(message)).await.ok();
    }
}
