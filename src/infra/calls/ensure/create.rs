//! The part of an Ensure that makes a missing Service, and its namespace.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    call::{Done, EnsureCall},
    limit,
};
use crate::{
    infra::{
        access::{cluster::key, contest::Write},
        calls::{namespace, slice_sync},
        objects::service::Service,
        rendering::plan,
    },
    k8s::{Failure, Kind, Mode, Written},
    model::{EnsureOutcome, Error, Place, Reason, Result},
};

/// The retry delays while the published address is "already allocated".
const ALLOCATION_RETRY_MILLIS: [u64; 5] = [20, 80, 300, 600, 1_000];

/// The response to one create, and whether it was a dry run.
struct Reply {
    result: Result<Written<Service>, Failure>,
    mode: Mode,
}

pub async fn create(call: &EnsureCall, place: &Place) -> Result<Done> {
    let request = &call.request;
    let cluster = &call.session.cluster;
    let creation =
        plan::create(request, place, &call.inherited, call.partners(place, None).await?.as_ref())?;
    if request.spec.vm_backends.is_some() {
        Box::pin(slice_sync::require_readable(cluster, place)).await?;
    }
    let reservation = limit::reserve(call, place).await?;
    let write = Write { request: call.hash, fields: 0 };
    if let Some(backoff) = call.backoff(place, write) {
        let message = format!(
            "{place} is deleted by another writer each time that it is made, so infralb is backing off. Find what deletes it."
        );
        return Err(Error { retry_after: Some(backoff), ..Reason::Conflict.error(message) });
    }

    let mut reply = send(call, place, &creation.desired).await?;
    if reply.result.as_ref().is_err_and(Failure::is_namespace_missing) {
        let mode = mode(call);
        namespace::create(
            &call.session,
            place,
            &request.target.owner,
            &call.claim,
            mode,
            &call.caller,
        )
        .await?;
        if mode == Mode::DryRun {
            let warning = format!(
                "namespace {:?} would be created; until it is, the infra cluster cannot check the Service",
                place.namespace
            );
            return Ok(checked(call, vec![warning]));
        }
        reply = send(call, place, &creation.desired).await?;
    }
    // Kubernetes frees a deleted Service's addresses only after its deletion shows.
    for pause in ALLOCATION_RETRY_MILLIS {
        let is_taken = reply.result.as_ref().is_err_and(Failure::is_already_allocated);
        if !is_taken || request.published.is_none() {
            break;
        }
        sleep(Duration::from_millis(pause)).await;
        reply = send(call, place, &creation.desired).await?;
    }
    let mut warnings = Vec::new();
    if let Err(failure) = &reply.result
        && failure.code() == Some(422)
    {
        // The API server allocates addresses before it checks the name, so a concurrent create can cause a
        // 422.
        if cluster.read_service(place).await?.is_some() {
            return Err(Reason::Conflict
                .error(format!("{place} keeps being made and deleted by others. Try again.")));
        }
        if let Some(plain) = &creation.plain {
            warnings.push(format!(
                "the preferred address, node port or family was refused ({failure})"
            ));
            reply = send(call, place, plain).await?;
        }
    }
    if matches!(reply.result, Err(Failure::Expired)) {
        return Ok(Done::default());
    }
    let written = reply
        .result
        .map_err(|failure| cluster.attempt("`create`", "services", place).failed(&failure))?;
    warnings.extend(written.warnings);
    if reply.mode == Mode::DryRun {
        return Ok(checked(call, warnings));
    }
    let service = cluster.remember(written.object);
    if let Some(reservation) = reservation {
        reservation.confirm(call, &service).await?;
    }
    // Without a placement, repeated creates may be intentional, so they do not count as a conflict.
    if !request.is_plain() {
        cluster.contests.lock().wrote(key(place), write, Instant::now());
    }
    Ok(Done {
        service: Some(service),
        outcome: EnsureOutcome::Created,
        warnings,
        ..Done::default()
    })
}

/// Without a valid create token the create is a dry run, so that the caller sees a rejection without
/// storing a new placement first.
fn mode(call: &EnsureCall) -> Mode {
    let may_create = call.request.is_plain()
        || call.create_token.is_some_and(|token| token.allows_create(Timestamp::now()));
    Mode::of(call.request.dry_run || !may_create)
}

async fn send(call: &EnsureCall, place: &Place, manifest: &Value) -> Result<Reply> {
    call.require_caller()?;
    let mode = mode(call);
    let token = call.create_token.filter(|_| mode == Mode::Store);
    let path = Kind::SERVICE.all(&place.namespace);
    Ok(Reply {
        result: call.session.cluster.api.create_with(token, &path, manifest, mode).await,
        mode,
    })
}

/// The result of a dry-run create.
fn checked(call: &EnsureCall, warnings: Vec<String>) -> Done {
    if call.request.dry_run {
        Done { outcome: EnsureOutcome::Created, warnings, ..Done::default() }
    } else {
        Done::default()
    }
}
