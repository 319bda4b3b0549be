//! The calls: parse, authorize, call, convert.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use tonic::{Request, Response, Status};

use super::{
    auth::Verb,
    call::{Call, Handlers, require_visible},
    stream::{self, Updates},
};
use crate::{
    api::v1::{self, load_balancer_service_server::LoadBalancerService},
    infra::{self, Session},
    model::{
        CheckCredentials, CreateToken, Delete, DeleteOutcome, Ensure, Error, Get, List, Prune,
        Reason, Result, State, Target,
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
        if request.adopt.is_some() {
            call.caller.require(Verb::Adopt, &request.target.owner.namespace).await?;
        }
        let session = call.open_for(Verb::Update, &request.target).await?;
        let request = session.apply_policy(request)?;
        let mut ensured = ensure(&call, &session, &request).await?;
        if !request.dry_run && !request.wait.is_zero() {
            if ensured.balancer.state == State::Deleting {
                ensured.balancer = Box::pin(call.wait_while(
                    &session,
                    &request.target,
                    ensured.balancer,
                    request.wait,
                ))
                .await?;
                if ensured.balancer.state != State::Deleting {
                    ensured = Box::pin(ensure(&call, &session, &request)).await?;
                }
            }
            ensured.balancer = call
                .await_address(&session, &request.target, ensured.balancer, request.wait)
                .await?;
        }
        Ok(Response::new(ensured.into()))
    }

    async fn delete_load_balancer(
        &self,
        request: Request<v1::DeleteLoadBalancerRequest>,
    ) -> Reply<v1::DeleteLoadBalancerResponse> {
        let (mut call, request): (_, Delete) = Call::parse(self, request)?;
        if request.adopt.is_some() {
            call.caller.require(Verb::Adopt, &request.target.owner.namespace).await?;
        }
        let session = call.open_for(Verb::Delete, &request.target).await?;
        let is_unsettled =
            request.settle.is_some_and(|token| token.unsettled_for(Timestamp::now()).is_some());
        let (mut deleted, held) =
            infra::delete(&session, request.clone(), &call.caller.name).await?;
        if request.wait.is_zero() || request.dry_run {
            return Ok(Response::new(deleted.into()));
        }
        if let Some(held) = held {
            let now = call.wait_while(&session, &request.target, held, request.wait).await?;
            deleted.version = now.version;
            if now.state == State::Deleting {
                deleted.findings = now.findings;
            } else if is_unsettled {
                deleted = infra::delete(&session, request.clone(), &call.caller.name).await?.0;
            } else {
                // The Service is gone, and perhaps made again, so only its namespace is left to do.
                deleted.outcome = DeleteOutcome::Deleted;
                deleted.findings =
                    infra::finish_delete(&session, &request, &call.caller.name).await?;
            }
        }
        if let Some(pause) = deleted.retry_after
            && call.pause(pause, request.wait).await?
        {
            deleted = infra::delete(&session, request, &call.caller.name).await?.0;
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
            balancer =
                call.await_address(&session, &request.target, balancer, request.wait).await?;
            if request.explain || request.published.is_some() || request.endpoint_in_use.is_some() {
                balancer = Box::pin(infra::get(&session, &request)).await?;
                require_visible(&call.caller, &session, &request.target, &balancer).await?;
            }
        }
        let token = request.allow_absent.then(|| CreateToken::issue(Timestamp::now()).to_string());
        Ok(Response::new(v1::GetEndpointResponse {
            load_balancer: Some(balancer.into()),
            create_token: token.unwrap_or_default(),
        }))
    }

    type WatchEndpointStream = Updates<v1::WatchEndpointResponse>;

    async fn watch_endpoint(
        &self,
        request: Request<v1::WatchEndpointRequest>,
    ) -> Reply<Self::WatchEndpointStream> {
        let message = |load_balancer| v1::WatchEndpointResponse { load_balancer };
        Ok(Response::new(stream::open(self, Call::parse(self, request)?, message).await?))
    }

    type WatchLoadBalancerStream = Updates<v1::WatchLoadBalancerResponse>;

    async fn watch_load_balancer(
        &self,
        request: Request<v1::WatchLoadBalancerRequest>,
    ) -> Reply<Self::WatchLoadBalancerStream> {
        let message = |load_balancer| v1::WatchLoadBalancerResponse { load_balancer };
        Ok(Response::new(stream::open(self, Call::parse(self, request)?, message).await?))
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
        // One that names a field is about a name on a gateway, and hides its holder already.
        Err(taken) if taken.reason == Reason::NameTaken && !taken.violations.is_empty() => {
            Err(taken)
        }
        Err(taken) if taken.reason == Reason::NameTaken && session.is_borrowed() => {
            Err(Box::pin(redact(session, &request.target, taken)).await)
        }
        result => result,
    }
}

/// Keeps a holder in another namespace out of `taken`. That holds for any caller, since a
/// controller that may see everything copies the error to an object whose user may not.
async fn redact(session: &Session, target: &Target, taken: Error) -> Error {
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
