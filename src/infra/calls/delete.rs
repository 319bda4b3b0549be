//! Delete: always from a fresh read, since a caller forgets the load balancer on this answer.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;

use super::{ATTEMPTS, to_the_end};
use crate::{
    infra::{
        Session,
        cluster::{Found, Read, key},
        gateway, namespace, ownership,
        service::Service,
    },
    k8s::{Kind, Mode},
    model::{
        CreateToken, Delete, DeleteOutcome, Deleted, Finding, FindingReason, LoadBalancer, Place,
        Reason, Result, Version,
    },
};

/// Also returns the load balancer while finalizers hold it. `caller` is for the log.
pub async fn delete(
    session: &Session,
    request: Delete,
    caller: &Arc<str>,
) -> Result<(Deleted, Option<LoadBalancer>)> {
    let place = session.place(&request.target)?;
    let session = session.clone();
    let caller = caller.clone();
    to_the_end(Box::pin(async move {
        let _lock = session.cluster.lock(&place).await;
        let mut attempt = 1;
        loop {
            match delete_once(&session, &request, &caller).await {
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
    caller: &str,
) -> Result<(Deleted, Option<LoadBalancer>)> {
    // Before the read, which is final only if no create can follow it.
    let unsettled = unsettled(request.settle);
    let adopts = |service: &Service| {
        !request.keep_service
            && request.adopt.as_ref().is_some_and(|wanted| service.is_adoptable(wanted))
    };
    let Found { place, service, mut as_of } =
        session.locate(&request.target, Read::Fresh, adopts).await?;
    let outcome = match service {
        Some(service) if service.is_owned_by(&request.target.owner) || adopts(&service) => {
            if request.seen.is_some_and(|seen| seen.incarnation != Some(service.incarnation())) {
                return Err(Reason::Conflict.error(format!(
                    "{place} has been made since seen_version, so it was left alone. Read it, and call again if it is to go."
                )));
            }
            namespace::may_write(&place)?;
            if !request.dry_run {
                as_of = service.meta.resource_version.0 + 1;
            }
            if request.keep_service {
                release(session, request, &service, caller).await?;
                DeleteOutcome::Released
            } else if let Some(held) = remove(session, request, service, caller).await? {
                let held = session.describe(&held, None, Version::default()).await;
                let findings = held.findings.clone();
                let deleting = Deleted {
                    outcome: DeleteOutcome::Deleting,
                    findings,
                    retry_after: None,
                    version: held.version,
                };
                return Ok((deleting, Some(held)));
            } else {
                DeleteOutcome::Deleted
            }
        }
        others => {
            session.cluster.require_same(request.infra_id.as_ref(), &place).await?;
            if !request.keep_service {
                let mode = Mode::of(request.dry_run);
                gateway::delete_routes(&session.cluster, &place, &request.target.owner, None, mode)
                    .await?;
            }
            if others.is_some() { DeleteOutcome::NotOwned } else { DeleteOutcome::Absent }
        }
    };
    let version = Version { service: as_of, ..Version::default() };
    let deleted = match unsettled {
        Some((finding, left)) => Deleted {
            outcome: DeleteOutcome::Deleting,
            findings: vec![finding],
            retry_after: Some(left),
            version,
        },
        None => Deleted {
            outcome,
            findings: finish_delete(session, request, caller).await?,
            retry_after: None,
            version,
        },
    };
    Ok((deleted, None))
}

/// Says for how much longer an Ensure with `token` could still make a Service.
pub(super) fn unsettled(token: Option<CreateToken>) -> Option<(Finding, Duration)> {
    let left = token?.unsettled_for(Timestamp::now())?;
    let finding = FindingReason::CreatePending.finding(
        "An earlier call got no answer, and could still make a Service.",
        "Wait: this passes by itself within half a minute.",
    );
    Some((finding, left))
}

async fn release(
    session: &Session,
    request: &Delete,
    service: &Service,
    caller: &str,
) -> Result<()> {
    let cluster = &session.cluster;
    let place = service.place();
    if let Some(binding) = service.binding() {
        return Err(Reason::WouldDisrupt.error(format!(
            "{place} was not given up, because its TLSRoutes on the Gateway {} would be left without a manager. Keep it with infralb, or first move it out from behind the gateway.",
            binding.gateway
        )));
    }
    let path = Kind::SERVICE.one(&place.namespace, &place.service);
    let released = cluster
        .api
        .patch(&path, &service.meta, ownership::release(service), Mode::of(request.dry_run))
        .await;
    let released = released
        .map_err(|failure| cluster.attempt("`patch`", "services", &place).failed(&failure))?;
    if !request.dry_run {
        cluster.remember(released.object);
        log(request, &place, caller, "released the Service");
    }
    Ok(())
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
    // The routes go first, while the Service still says that there are some.
    let mode = Mode::of(request.dry_run);
    gateway::delete_routes(cluster, &place, &request.target.owner, Some(&service), mode).await?;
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

/// What follows once the Service is gone.
pub async fn finish_delete(
    session: &Session,
    request: &Delete,
    caller: &str,
) -> Result<Vec<Finding>> {
    if !request.empty_namespace_too {
        return Ok(Vec::new());
    }
    let place = session.place(&request.target)?;
    match namespace::delete(session, &place, &request.target.owner, Mode::of(request.dry_run))
        .await?
    {
        Ok(true) if !request.dry_run => log(request, &place, caller, "deleted the namespace"),
        Ok(_) => {}
        Err(kept) => return Ok(vec![kept]),
    }
    Ok(Vec::new())
}

fn log(request: &Delete, Place { namespace, service }: &Place, caller: &str, what: &str) {
    tracing::info!(caller, owner = %request.target.owner, namespace, service, "{what}");
}
