//! The calls: parse, authorize, call, convert.

use std::sync::Arc;

use tonic::{Request, Response, Status, Streaming};

use super::{
    auth::Verb,
    call::{Call, Handlers, require_visible},
    stream::{self, Updates},
    streams,
};
use crate::{
    api::v1::{self, load_balancer_service_server::LoadBalancerService},
    infra::{self, Session},
    model::{
        CheckCredentials, ClaimAll, Delete, DeleteOutcome, Ensure, EnsureOutcome, Error, Get, List,
        Prune, Reason, Result, State, Target,
    },
};

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl LoadBalancerService for Handlers {
    async fn ensure_load_balancer(
        &self,
        request: Request<v1::EnsureLoadBalancerRequest>,
    ) -> Reply<v1::EnsureLoadBalancerResponse> {
        let (mut call, request): (_, Ensure) = Call::parse(self, request)?;
        if request.adopt.is_some() || request.reclaim {
            call.caller.require(Verb::Adopt, &request.target.owner.namespace).await?;
        }
        let session = call.open_for(Verb::Update, &request.target).await?;
        let request = session.apply_policy(request)?;
        let mut ensured = ensure(&call, &session, &request).await?;
        if request.dry_run || request.wait.is_zero() {
            return Ok(Response::new(ensured.into()));
        }
        let (target, wait) = (&request.target, request.wait);
        if ensured.balancer.state == State::Deleting {
            let now =
                Box::pin(call.wait_while(&session, target, ensured.balancer.clone(), wait)).await?;
            if now.state == State::Deleting {
                ensured.balancer.findings = now.findings;
            } else {
                ensured = Box::pin(ensure(&call, &session, &request)).await?;
            }
        }
        if ensured.balancer.state == State::Pending && ensured.outcome != EnsureOutcome::Deferred {
            let now = call.await_address(&session, target, ensured.balancer.clone(), wait).await?;
            Box::pin(infra::finish_wait(&session, &request, &mut ensured, now)).await?;
        }
        Ok(Response::new(ensured.into()))
    }

    async fn delete_load_balancer(
        &self,
        request: Request<v1::DeleteLoadBalancerRequest>,
    ) -> Reply<v1::DeleteLoadBalancerResponse> {
        let (mut call, mut request): (_, Delete) = Call::parse(self, request)?;
        if request.adopt.is_some() {
            call.caller.require(Verb::Adopt, &request.target.owner.namespace).await?;
        }
        let session = call.open_for(Verb::Delete, &request.target).await;
        let session = session.map_err(|error| infra::at_placement(error, &request))?;
        let (mut deleted, held) =
            infra::delete(&session, request.clone(), &call.caller.name).await?;
        if request.wait.is_zero() || request.dry_run || deleted.outcome != DeleteOutcome::Deleting {
            return Ok(Response::new(deleted.into()));
        }
        let keeps_service = request.keep_service;
        // The placement keeps the later deletes off a new Service that is created under this name meanwhile.
        request.placement = Some(deleted.placement.clone());
        if let Some(held) = held {
            let now = call.wait_while(&session, &request.target, held, request.wait).await?;
            deleted.version = now.version;
            if now.state == State::Deleting {
                deleted.findings = now.findings;
            } else {
                deleted = infra::delete(&session, request.clone(), &call.caller.name).await?.0;
            }
        }
        if let Some(pause) = deleted.retry_after
            && call.pause(pause, request.wait).await?
        {
            deleted = infra::delete(&session, request, &call.caller.name).await?.0;
        }
        if deleted.outcome != DeleteOutcome::Deleting && !keeps_service {
            deleted.outcome = DeleteOutcome::Deleted;
        }
        Ok(Response::new(deleted.into()))
    }

    async fn get_endpoint(
        &self,
        request: Request<v1::GetEndpointRequest>,
    ) -> Reply<v1::GetEndpointResponse> {
        let (mut call, request): (_, Get) = Call::parse(self, request)?;
        let session = call.open_for(Verb::Get, &request.target).await?;
        let mut balancer = infra::get(&session, &request).await?;
        require_visible(&call.caller, &session, &request.target, &balancer).await?;
        if balancer.state == State::Pending && !request.wait.is_zero() {
            let infra_id = balancer.infra_id.take();
            balancer =
                call.await_address(&session, &request.target, balancer, request.wait).await?;
            balancer.infra_id = infra_id;
            if request.explain || request.placement.is_some() || request.endpoint_in_use.is_some() {
                balancer = Box::pin(infra::get(&session, &request)).await?;
                require_visible(&call.caller, &session, &request.target, &balancer).await?;
            }
        }
        Ok(Response::new(v1::GetEndpointResponse { load_balancer: Some(balancer.into()) }))
    }

    type WatchEndpointStream = Updates<v1::WatchEndpointResponse>;

    async fn watch_endpoint(
        &self,
        request: Request<v1::WatchEndpointRequest>,
    ) -> Reply<Self::WatchEndpointStream> {
        Ok(Response::new(stream::open(self, Call::parse(self, request)?).await?))
    }

    type WatchLoadBalancersStream = Updates<v1::WatchLoadBalancersResponse>;

    async fn watch_load_balancers(
        &self,
        request: Request<Streaming<v1::WatchLoadBalancersRequest>>,
    ) -> Reply<Self::WatchLoadBalancersStream> {
        Ok(Response::new(streams::open(self, request)?))
    }

    async fn claim_load_balancers(
        &self,
        request: Request<v1::ClaimLoadBalancersRequest>,
    ) -> Reply<v1::ClaimLoadBalancersResponse> {
        let (mut call, request): (_, ClaimAll) = Call::parse(self, request)?;
        if request.reclaim {
            call.caller.require(Verb::Adopt, &request.owner.namespace).await?;
        }
        let session = call
            .open(Verb::Update, Some(&request.owner.namespace), request.secret.as_ref())
            .await?;
        let (placement, left) = infra::claim_all(&session, &request, &call.caller.name).await?;
        let creates_end_in = left.and_then(|left| left.try_into().ok());
        Ok(Response::new(v1::ClaimLoadBalancersResponse { placement, creates_end_in }))
    }

    async fn check_credentials(
        &self,
        request: Request<v1::CheckCredentialsRequest>,
    ) -> Reply<v1::CheckCredentialsResponse> {
        let (mut call, request): (_, CheckCredentials) = Call::parse(self, request)?;
        let session = call.open_for(Verb::Get, &request.target).await?;
        let access = infra::missing_permissions(&session, &request).await?;
        Ok(Response::new(v1::CheckCredentialsResponse {
            namespace: access.namespace,
            missing: access.missing.into_iter().map(Into::into).collect(),
            user: access.user.unwrap_or_default(),
            api_server: access.api_server,
        }))
    }

    async fn list_load_balancers(
        &self,
        request: Request<v1::ListLoadBalancersRequest>,
    ) -> Reply<v1::ListLoadBalancersResponse> {
        let (mut call, request): (_, List) = Call::parse(self, request)?;
        let session = call
            .open(Verb::List, request.owner.namespace.as_deref(), request.secret.as_ref())
            .await?;
        Ok(Response::new(infra::list(&session, &request).await?.into()))
    }

    async fn prune_load_balancers(
        &self,
        request: Request<v1::PruneLoadBalancersRequest>,
    ) -> Reply<v1::PruneLoadBalancersResponse> {
        let (mut call, request): (_, Prune) = Call::parse(self, request)?;
        let session = call
            .open(Verb::Delete, Some(&request.owner.namespace), request.secret.as_ref())
            .await?;
        Ok(Response::new(infra::prune(&session, &request, &call.caller.name).await?.into()))
    }
}

async fn ensure(
    call: &Call<'_>,
    session: &Session,
    request: &Arc<Ensure>,
) -> Result<crate::model::Ensured> {
    match infra::ensure(session, request, &call.caller.name).await {
        // With a violation, the conflict is over a gateway hostname, and the error already omits its owner.
        Err(taken) if taken.reason == Reason::NameTaken && !taken.violations.is_empty() => {
            Err(taken)
        }
        Err(taken) if taken.reason == Reason::NameTaken && session.is_borrowed() => {
            Err(Box::pin(redact(session, &request.target, taken)).await)
        }
        result => result,
    }
}

/// Removes an owner in another namespace from the message of `taken`. This applies to every caller,
/// since a controller with cluster-wide access copies the error to an object that users can read.
async fn redact(session: &Session, target: &Target, taken: Error) -> Error {
    let mut target = target.clone();
    if let Some(place) = &taken.place {
        target.name.clone_from(&place.service);
        target.namespace = Some(place.namespace.clone());
    }
    let request = Get { target: target.clone(), ..Get::default() };
    match infra::get(session, &request).await {
        Ok(held)
            if held
                .owner
                .as_ref()
                .is_some_and(|owner| owner.namespace != target.owner.namespace) =>
        {
            let message = format!(
                "{} already exists and belongs to an owner in another namespace, so it was left alone. Use another name.",
                held.place
            );
            Error { message, ..taken }
        }
        Ok(_) => taken,
        Err(gone) if gone.reason == Reason::ServiceNotFound => {
            Error { reason: Reason::Conflict, ..gone }
        }
        Err(other) => other,
    }
}
