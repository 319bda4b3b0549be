//! The part of an Ensure that makes a missing Service, and its namespace.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    ensure::{Done, EnsureCall},
    limit,
};
use crate::{
    infra::{cluster::key, contest::Write, namespace, plan, service::Service},
    k8s::{Failure, Kind, Mode, Written},
    model::{Create, EnsureOutcome, Error, Place, Reason, Result},
};

/// The pauses, in milliseconds, before a published address counts as taken by another.
const RELEASE: [u64; 5] = [20, 80, 300, 600, 1_000];

/// The reply to one create, and whether that was stored.
struct Reply {
    result: Result<Written<Service>, Failure>,
    mode: Mode,
}

pub async fn create(call: &EnsureCall, place: &Place) -> Result<Done> {
    let request = &call.request;
    let cluster = &call.session.cluster;
    let creation = plan::create(request, place)?;
    let reservation = limit::reserve(call, place).await?;
    if matches!(request.create, Create::Never) && !request.dry_run {
        return Ok(Done::default());
    }
    let write = Write { request: call.hash, fields: 0 };
    if let Some(backoff) = call.backoff(place, write) {
        let message = format!(
            "{place} is deleted by another writer each time that it is made, so infralb is backing off. Find what deletes it."
        );
        return Err(Error { retry_after: Some(backoff), ..Reason::Conflict.error(message) });
    }

    let mut reply = send(call, place, &creation.wished).await?;
    if reply.result.as_ref().is_err_and(Failure::is_namespace_missing) {
        let mode = mode(call);
        namespace::create(&call.session, place, &request.target.owner, mode, &call.caller).await?;
        if mode == Mode::DryRun {
            let warning = format!(
                "namespace {:?} would be created; until it is, the infra cluster cannot check the Service",
                place.namespace
            );
            return Ok(checked(call, vec![warning]));
        }
        reply = send(call, place, &creation.wished).await?;
    }
    // Kubernetes frees a deleted Service's addresses only after its deletion shows.
    for pause in RELEASE {
        let is_taken = reply
            .result
            .as_ref()
            .is_err_and(|failure| failure.to_string().contains("already allocated"));
        if !is_taken || request.published.is_none() {
            break;
        }
        sleep(Duration::from_millis(pause)).await;
        reply = send(call, place, &creation.wished).await?;
    }
    let mut warnings = Vec::new();
    if let Err(failure) = &reply.result
        && failure.code() == Some(422)
    {
        // Addresses are allocated before the name is checked, so a lost race can look like this.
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
    // Only a Service that is made again can be part of a fight.
    if request.published.is_some() || request.infra_id.is_some() {
        cluster.contests.lock().wrote(key(place), write, Instant::now());
    }
    Ok(Done {
        service: Some(service),
        outcome: EnsureOutcome::Created,
        warnings,
        ..Done::default()
    })
}

/// With a token that has run out, the create is only checked. The caller then learns of a refusal
/// without storing a new token first.
fn mode(call: &EnsureCall) -> Mode {
    let expired = matches!(call.request.create, Create::With(token) if !token.allows_create(Timestamp::now()));
    Mode::of(call.request.dry_run || expired)
}

async fn send(call: &EnsureCall, place: &Place, manifest: &Value) -> Result<Reply> {
    call.require_caller()?;
    let mode = mode(call);
    let result =
        call.session.cluster.api.create(&Kind::SERVICE.all(&place.namespace), manifest, mode).await;
    Ok(Reply { result, mode })
}

/// What a create that was checked and not stored has done.
fn checked(call: &EnsureCall, warnings: Vec<String>) -> Done {
    if call.request.dry_run {
        Done { outcome: EnsureOutcome::Created, warnings, ..Done::default() }
    } else {
        Done::default()
    }
}
