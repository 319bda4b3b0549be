//! Ensure: plan from the cache, write with a precondition, and plan again after a conflict.

mod call;
mod create;
mod limit;
mod prepare;
mod refusal;
mod write;

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::{
    call::{Done, EnsureCall},
    prepare::{Deferral, Prepared, prepare},
    write::is_refusal,
};
use super::{ATTEMPTS, inspect, run_to_completion, slice_sync, upkeep};
use crate::{
    infra::{
        Session,
        access::{cluster::Read, contest},
        address::address_policy,
        diagnosis::describe,
        objects::service::Service,
        ownership::placement::Placement,
        rendering::render,
    },
    model::{
        CreateToken, Ensure, EnsureOutcome, Ensured, Error, FindingReason, LoadBalancer, Place,
        Reason, Result, State,
    },
};

/// Takes a request from [`Session::apply_policy`].
pub async fn ensure(
    session: &Session,
    request: &Arc<Ensure>,
    caller: &Arc<str>,
) -> Result<Ensured> {
    let sent = read_placement(request, request.placement.as_deref())?;
    let cached = Read::NotOlderThan(request.view.not_older_than.service);
    let prepared = match prepare(session, request, &sent, cached).await {
        // The cache may be stale, so confirm a refusal with a read from the API server.
        Err(error) if is_refusal(&error) => {
            Box::pin(prepare(session, request, &sent, Read::Fresh)).await?
        }
        prepared => prepared?,
    };
    // Most Ensures are repeats, so a Service remembers the request that it satisfies.
    let satisfied = prepared
        .found
        .service
        .clone()
        .filter(|service| service.satisfies.get() == Some(&prepared.hash));
    let (prepared, done) = if satisfied.is_some() {
        (prepared, Done { service: satisfied, ..Done::default() })
    } else {
        let cancellation = CancellationToken::new();
        let _waiting = cancellation.clone().drop_guard();
        let owned = (session.clone(), request.clone(), sent.clone(), caller.clone());
        run_to_completion(Box::pin(async move {
            let (session, request, sent, caller) = owned;
            converge(&session, &request, &sent, prepared, &caller, &cancellation).await
        }))
        .await?
    };
    let is_missing = done.service.is_none() && !request.dry_run;
    let (mut ensured, placement) = match prepared.deferral.or(is_missing.then_some(Deferral::Store))
    {
        Some(deferral) => defer(prepared, deferral),
        None => reply(session, prepared, done).await?,
    };
    write_placements(request, &sent, placement, &mut ensured);
    Ok(ensured)
}

/// Parses the placement `own`, merged with the request's `owner_placement` if it has one.
fn read_placement(request: &Ensure, own: Option<&str>) -> Result<Placement> {
    let owner = &request.target.owner;
    let own = Placement::read(own.unwrap_or_default(), owner, request.endpoint_in_use.as_ref())?;
    match &request.owner_placement {
        Some(owners) => own.under(&Placement::read(owners, owner, None)?, request),
        None => Ok(own),
    }
}

/// A placement that has not changed comes back as it was sent, so that the caller stores nothing.
fn write_placements(
    request: &Ensure,
    sent: &Placement,
    mut next: Placement,
    ensured: &mut Ensured,
) {
    if let Some(text) = &request.owner_placement {
        let is_same = request.dry_run || sent.for_owner() == next.for_owner();
        ensured.owner_placement = if is_same { text.clone() } else { next.for_owner().write() };
        next.create_token = None;
    }
    if let Some(text) = &request.placement {
        let is_same = request.dry_run || *sent == next;
        ensured.balancer.placement = if is_same { text.clone() } else { next.write() };
    }
}

async fn converge(
    session: &Session,
    request: &Ensure,
    sent: &Placement,
    mut prepared: Prepared,
    caller: &Arc<str>,
    cancellation: &CancellationToken,
) -> Result<(Prepared, Done)> {
    let _lock = session.cluster.lock(&prepared.found.place).await;
    let mut attempt = 1;
    while prepared.deferral.is_none() {
        match EnsureCall::new(session, &prepared, caller, cancellation).attempt(&prepared).await {
            Ok(done) => {
                if done.outcome != EnsureOutcome::Unchanged && !request.dry_run {
                    let Place { namespace, service } = &prepared.found.place;
                    let (caller, owner) = (&**caller, &request.target.owner);
                    let changed = done.changed.join(",");
                    tracing::info!(caller, %owner, namespace, service, changed, "{} the Service", done.outcome);
                }
                return Ok((prepared, done));
            }
            Err(error) if error.reason == Reason::Conflict && attempt < ATTEMPTS => {}
            Err(error) if attempt == 1 && is_refusal(&error) => {}
            Err(error) => return Err(name_orphan(error, &prepared).at(&prepared.found.place)),
        }
        attempt += 1;
        prepared = prepare(session, request, sent, Read::Fresh).await?;
    }
    Ok((prepared, Done::default()))
}

/// Adds a hint to a refusal if the Service was left behind by an earlier owner of the same name.
fn name_orphan(error: Error, Prepared { request, placement, found, .. }: &Prepared) -> Error {
    let is_orphan = request.placement.is_some()
        && request.owner_placement.is_none()
        && request.endpoint_in_use.is_none()
        && placement.published.is_none()
        && found.service.as_ref().is_some_and(|service| service.published().is_some());
    if !is_orphan || !matches!(error.reason, Reason::WouldDisrupt | Reason::ImmutableField) {
        return error;
    }
    let message = format!(
        "{error} That Service is an orphan of an earlier {}. If nothing uses it, delete it on the infra cluster, and a new one is made.",
        request.target.owner
    );
    Error { message, ..error }
}

/// The reply of an Ensure that has written nothing. It has no endpoint.
fn defer(
    Prepared { request, found, mut placement, .. }: Prepared,
    deferral: Deferral,
) -> (Ensured, Placement) {
    let mut balancer = describe::absent(&request.target, &found.place, found.as_of);
    let mut retry_after = None;
    match (deferral, &found.service) {
        (Deferral::Settle(left), _) => {
            retry_after = Some(left);
            balancer.state = State::Pending;
            balancer.findings.push(FindingReason::CreatePending.finding(
                format!(
                    "An earlier call could still make the {}, so none is made elsewhere yet.",
                    found.place
                ),
                "Wait: this passes by itself within half a minute.",
            ));
        }
        (Deferral::Store, None) => {
            placement.create_token = Some(CreateToken::issue(Timestamp::now()));
        }
        (Deferral::Store, Some(service)) => {
            balancer.state = State::Pending;
            balancer.findings.push(FindingReason::PlacementPending.finding(
                format!("Nothing was done to {} yet.", found.place),
                "Store this reply's placement, and call again with it.",
            ));
            // Clients already use this address, so record it even if the next call fails.
            if request.endpoint_in_use.is_some() && placement.is_bound() {
                placement.published.clone_from(&request.published);
            }
            if placement.published.is_some() && service.is_owned_by(&request.target.owner) {
                placement.remember(service);
            }
        }
    }
    balancer.published.clone_from(&placement.published);
    let ensured = Ensured { retry_after, ..Ensured::new(balancer, EnsureOutcome::Deferred) };
    (ensured, placement)
}

async fn reply(session: &Session, prepared: Prepared, done: Done) -> Result<(Ensured, Placement)> {
    let Prepared { request, hash, found, mut placement, forfeited, .. } = prepared;
    let target = &request.target;
    let Some(mut service) = done.service else {
        let balancer = describe::absent(target, &found.place, found.as_of);
        return Ok((
            Ensured { warnings: done.warnings, ..Ensured::new(balancer, done.outcome) },
            placement,
        ));
    };
    let is_managed = service.is_owned_by(&target.owner) && !request.dry_run;
    if is_managed {
        refusal::store(session, &request, &mut service).await;
        service = upkeep::record_address(session, service).await;
        upkeep::follow(session, target, &service);
    }
    if is_managed && service.has_own_slices() {
        Box::pin(slice_sync::sync(&session.cluster, &service)).await?;
    }
    let published = request.published.as_ref().filter(|_| !done.released);
    let mut balancer = session.describe(&service, published, request.view.not_older_than).await;
    balancer.secret.clone_from(&target.secret);
    balancer.managed_elsewhere = false;
    balancer.infra_id = Some(session.infra_id(placement.infra.as_ref()).await);
    if is_managed && !request.is_plain() {
        remember(&request, &service, &mut balancer, &mut placement);
    }
    if !service.is_owned_by(&target.owner) {
        // A dry run of a take-over.
        balancer.findings.extend(session.registry.policy().of(&target.owner).findings(&service));
    }
    if request.view.backends {
        inspect::from_caches(session, &service, request.view.not_older_than.slices, &mut balancer)
            .await;
    }
    let now = Timestamp::now();
    let mut retry_after = (done.retry_after)
        .or(address_policy::moving_for(&service, now))
        .or(address_policy::waiting_for(&request, &service, now));
    if let Some((finding, left)) =
        contest::finding(&session.cluster.contests.lock(), &service, hash, Instant::now())
    {
        balancer.findings.push(finding);
        retry_after.get_or_insert(left);
    }
    let ensured = Ensured {
        changed_fields: done.changed,
        unmanaged_fields: render::unmanaged_fields(&request, &service),
        warnings: done.warnings,
        forfeited: forfeited.or(done.forfeited),
        retry_after,
        ..Ensured::new(balancer, done.outcome)
    };
    Ok((ensured, placement))
}

/// Records in `placement` what must outlive `service`, and publishes a newly assigned address.
fn remember(
    request: &Ensure,
    service: &Service,
    balancer: &mut LoadBalancer,
    placement: &mut Placement,
) {
    if service.meta.is_deleting() {
        return;
    }
    if balancer.published.is_none() && request.endpoint_in_use.is_none() && request.spec.publishes()
    {
        balancer.published = address_policy::present(service, balancer, Timestamp::now());
    }
    placement.published.clone_from(&balancer.published);
    placement.infra.clone_from(&balancer.infra_id);
    if balancer.state == State::Ready {
        placement.remember(service);
    }
}

/// Updates `ensured` with the state after a wait. The spec is not reapplied, since a later Ensure may have
/// changed it.
pub async fn finish_wait(
    session: &Session,
    request: &Ensure,
    ensured: &mut Ensured,
    mut now: LoadBalancer,
) -> Result<()> {
    now.placement = std::mem::take(&mut ensured.balancer.placement);
    now.infra_id = ensured.balancer.infra_id.take();
    now.published = ensured.balancer.published.take().or(now.published);
    if request.placement.is_some()
        && let Some(service) = session
            .cluster
            .find(now.place.clone(), Read::NotOlderThan(now.version.service))
            .await?
            .service
        && Some(service.incarnation()) == now.version.incarnation
    {
        let mut placement = Placement::read(&now.placement, &request.target.owner, None)?;
        remember(request, &service, &mut now, &mut placement);
        now.placement = placement.write();
    }
    ensured.balancer = now;
    Ok(())
}
