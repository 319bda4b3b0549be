//! `InstanceService`. Its state is read on demand, so a slow reader skips to the newest.

use std::sync::Arc;

use futures::StreamExt;
use tokio::sync::Notify;
use tonic::{Request, Response, Status};

use super::{
    auth::Verb,
    call::{Call, Handlers},
    stream::{Reader, Slot, Updates},
};
use crate::{
    api::v1::{self, instance_service_server::InstanceService},
    infra::{self, ClusterRegistry, Session},
    k8s::Subscription,
    model::{Instances, Result, WatchInstances, hash},
};

struct Stream {
    registry: Arc<ClusterRegistry>,
    reader: Reader,
    request: WatchInstances,
    wakeup: Arc<Notify>,
    subscriptions: Vec<Subscription>,
    /// A hash of the last message.
    sent: u64,
    _slot: Slot,
}

#[tonic::async_trait]
impl InstanceService for Handlers {
    type WatchInstancesStream = Updates<v1::WatchInstancesResponse>;

    async fn watch_instances(
        &self,
        request: Request<v1::WatchInstancesRequest>,
    ) -> Result<Response<Self::WatchInstancesStream>, Status> {
        let (mut call, request): (_, WatchInstances) = Call::parse(self, request)?;
        let session = call.open_for(Verb::Watch, &request.target).await?;
        let slot = Slot::take(self, &call.caller)?;
        let wakeup = Arc::default();
        let (first, subscriptions) = infra::instances(&session, &request, &wakeup).await?;
        let stream = Box::new(Stream {
            registry: self.registry.clone(),
            reader: Reader::new(self, call.caller.clone()),
            request,
            wakeup,
            subscriptions,
            sent: hash(&first),
            _slot: slot,
        });
        let rest = futures::stream::try_unfold(stream, async |mut stream| {
            stream.next().await.map(|next| Some((next, stream)))
        });
        let messages = futures::stream::iter([Ok(first)]).chain(rest);
        Ok(Response::new(messages.map(|next| Ok(next?.into())).boxed()))
    }
}

impl Stream {
    async fn next(&mut self) -> Result<Instances> {
        loop {
            let is_woken = self.reader.wait(self.wakeup.notified()).await?;
            if let Some(instances) = Box::pin(self.update(is_woken)).await? {
                return Ok(instances);
            }
        }
    }

    /// Checks the caller again. Returns the instances if they may have changed, and have.
    async fn update(&mut self, may_have_changed: bool) -> Result<Option<Instances>> {
        let target = &self.request.target;
        self.reader.authorize(&target.owner.namespace).await?;
        if !may_have_changed {
            return Ok(None);
        }
        let owners = Some(target.owner.namespace.as_str());
        let session = Session::open(&self.registry, owners, target.secret.as_ref()).await?;
        let instances;
        (instances, self.subscriptions) =
            infra::instances(&session, &self.request, &self.wakeup).await?;
        let before = std::mem::replace(&mut self.sent, hash(&instances));
        Ok((before != self.sent).then_some(instances))
    }
}
