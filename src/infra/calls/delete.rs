//! Delete: always from a fresh read, since a caller forgets the load balancer on this answer.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;

use super::{
    ATTEMPTS,
    locate::{Located, locate},
    namespace,
    release::release,
    routing, run_to_completion,
};
use crate::{
    infra::{
        Session,
        access::cluster::{Read, key},
        objects::service::Service,
        ownership::{
            management::{self, Claim, NotOurs},
            placement::Placement,
        },
    },
    k8s::{Kind, Mode},
    model::{
        Delete, DeleteOutcome, Deleted, Error, Finding, FindingReason, LoadBalancer, Place, Reason,
        Result, Version,
    },
};

/// What a Delete did, with the load balancer while finalizers hold it.
type Deletion = (Deleted, Option<LoadBalancer>);

/// `caller` is for the log.
pub async fn delete(session: &Session, request: Delete, caller: &Arc<str>) -> Result<Deletion> {
    let read = |text: &str| Placement::read(text, &request.target.owner, None);
    let mut placement = match &request.owner_placement {
        Some(text) => read(text)?.for_owner(),
        None => read(request.placement.as_deref().unwrap_or_default())?,
    };
    placement.create_token.take_if(|_| request.owner_placement.is_some());
    // The user's own Service is never deleted.
    if placement.existing {
        placement = Placement::default();
    }
    let claim = placement
        .claim
        .clone()
        .unwrap_or_else(|| Claim::until(&session.management, Timestamp::now()));
    delete_with(session, request, placement, claim, caller).await
}

/// Adds to `error` the Service named in `request`'s placement, which is opaque to the caller.
pub fn at_placement(error: Error, request: &Delete) -> Error {
    let placement = Placement::read(
        request.placement.as_deref().unwrap_or_default(),
        &request.target.owner,
        None,
    );
    match placement.ok().and_then(|placement| placement.service()) {
        Some(place) => error.at(&place),
        None => error,
    }
}

/// Deletes the Service, unless its claim is newer than `claim` or is another management cluster's.
pub(super) async fn delete_with(
    session: &Session,
    request: Delete,
    placement: Placement,
    mut claim: Claim,
    caller: &Arc<str>,
) -> Result<Deletion> {
    let place = session.place(&placement.target(&request.target))?;
    let session = session.clone();
    let caller = caller.clone();
    run_to_completion(Box::pin(async move {
        let _lock = session.cluster.lock(&place).await;
        let mut attempt = 1;
        loop {
            match delete_once(&session, &request, &placement, &mut claim, &caller).await {
                Err(error) if error.reason == Reason::Conflict && attempt < ATTEMPTS => {
                    attempt += 1;
                }
                result => return result.map_err(|error| error.at(&place)),
            }
        }
    }))
    .await
}

async fn delete_once(
    session: &Session,
    request: &Delete,
    sent: &Placement,
    claim: &mut Claim,
    caller: &str,
) -> Result<Deletion> {
    // Take the time before the read: "not found" is final only if the create token had expired by then.
    let now = Timestamp::now();
    let mut unsettled = unsettled(sent, now);
    let adopts = |service: &Service| {
        !request.keep_service
            && request.adopt.as_ref().is_some_and(|wanted| service.is_adoptable(wanted))
    };
    let located = locate(session, &request.target, sent.clone(), None, Read::Fresh, adopts).await?;
    let held = located.owned().and_then(|service| Claim::of(&service.meta));
    let Located { mut placement, target, found } = located;
    let place = &found.place;
    // A Service without a claim does not prove that this is the same infra cluster.
    if held.is_none() {
        session.cluster.require_same(placement.infra.as_ref(), place).await?;
    }
    let spared = management::check_deletion(held.as_ref(), &session.management, claim).err();
    // Pin the claim, so that a retry does not delete a Service that is created after this read.
    if placement.claim.is_none() && spared.is_none() {
        *claim = held.unwrap_or_else(|| Claim::new(&session.management, now));
    }

    let mut deleted = Deleted {
        outcome: DeleteOutcome::Deleted,
        findings: Vec::new(),
        retry_after: None,
        version: Version { service: found.as_of, ..Version::default() },
        placement: String::new(),
    };
    let mut going = None;
    match (found.service, spared) {
        (_, Some(why)) => {
            deleted.outcome = DeleteOutcome::NotOwned;
            deleted.findings.push(left_alone(place, why));
        }
        (Some(service), None) if service.is_owned_by(&target.owner) || adopts(&service) => {
            namespace::may_write(place)?;
            if !request.dry_run {
                deleted.version.service = service.meta.resource_version.0 + 1;
            }
            if request.keep_service {
                deleted.outcome = DeleteOutcome::Released;
                // The Service stays, so an in-flight create would fail with `AlreadyExists`.
                unsettled = release(session, request, &service).await?;
                if unsettled.is_none() && !request.dry_run {
                    log(request, place, caller, "released the Service");
                }
            } else if let Some(held) = remove(session, request, service, caller).await? {
                going = Some(session.describe(&held, None, Version::default()).await);
            }
        }
        (others, None) => {
            if !request.keep_service {
                let mode = Mode::of(request.dry_run);
                let binding = placement.last_run()?.and_then(|ran| ran.binding());
                routing::delete_routes(&session.cluster, place, &target.owner, None, binding, mode)
                    .await?;
            }
            deleted.outcome =
                if others.is_some() { DeleteOutcome::NotOwned } else { DeleteOutcome::Absent };
            deleted.findings.extend(session.in_other_namespace(&target, place).await);
        }
    }
    if let Some(going) = &going {
        deleted.findings.clone_from(&going.findings);
        deleted.version = going.version;
    } else if let Some((finding, left)) = unsettled {
        deleted.findings = vec![finding];
        deleted.retry_after = Some(left);
    } else {
        if request.empty_namespace_too && spared.is_none() {
            deleted
                .findings
                .extend(delete_namespace(session, request, place, claim, caller).await?);
        }
        return Ok((deleted, None));
    }
    placement.set_location(&target, place);
    placement.claim = Some(claim.clone());
    Ok((
        Deleted { outcome: DeleteOutcome::Deleting, placement: placement.write(), ..deleted },
        going,
    ))
}

/// Says for how much longer an Ensure with `placement` could still make a Service.
pub(super) fn unsettled(placement: &Placement, now: Timestamp) -> Option<(Finding, Duration)> {
    let left = placement.unsettled_for(now)?;
    let finding = FindingReason::CreatePending.finding(
        "An earlier call may still be on its way, and could make a Service.",
        "Wait: this passes by itself within half a minute.",
    );
    Some((finding, left))
}

pub(super) fn left_alone(place: &Place, why: NotOurs) -> Finding {
    let (whose, remedy) = match why {
        NotOurs::Elsewhere | NotOurs::Lost => {
            ("belongs to another management cluster", "Delete it from there, if it is to go.")
        }
        NotOurs::Successor => (
            "was made for a later owner of the same name",
            "Nothing is needed: it goes with that owner.",
        ),
    };
    FindingReason::LeftAlone.finding(format!("{place} {whose}, so it was left alone."), remedy)
}

/// Returns the Service if finalizers hold it.
async fn remove(
    session: &Session,
    request: &Delete,
    service: Arc<Service>,
    caller: &str,
) -> Result<Option<Arc<Service>>> {
    let cluster = &session.cluster;
    let place = service.place();
    // Delete the routes first, while the Service's annotation still records them.
    let mode = Mode::of(request.dry_run);
    routing::delete_routes(cluster, &place, &request.target.owner, Some(&service), None, mode)
        .await?;
    if service.meta.is_deleting() {
        return Ok(Some(service));
    }
    let path = Kind::SERVICE.one(&place.namespace, &place.service);
    let deleted = cluster.api.delete(&path, &service.meta, mode).await;
    deleted.map_err(|failure| cluster.attempt("`delete`", "services", &place).failed(&failure))?;
    if request.dry_run {
        return Ok(None);
    }
    log(request, &place, caller, "deleted the Service");
    cluster.contests.lock().forget(&key(&place));
    if !service.meta.finalizers.is_empty()
        && let Some(held) = cluster.read_service(&place).await?
        && held.meta.uid == service.meta.uid
    {
        return Ok(Some(held));
    }
    cluster.services.each(&place.namespace, |cache| cache.deleted(&service));
    Ok(None)
}

/// Deletes the namespace, or returns a finding that says why it was kept.
async fn delete_namespace(
    session: &Session,
    request: &Delete,
    place: &Place,
    claim: &Claim,
    caller: &str,
) -> Result<Option<Finding>> {
    let mode = Mode::of(request.dry_run);
    let deleted = namespace::delete(session, place, &request.target.owner, claim, mode).await?;
    if deleted == Ok(true) && !request.dry_run {
        log(request, place, caller, "deleted the namespace");
    }
    Ok(deleted.err())
}

fn log(request: &Delete, Place { namespace, service }: &Place, caller: &str, what: &str) {
    tracing::info!(caller, owner = %request.target.owner, namespace, service, "{what}");
}
