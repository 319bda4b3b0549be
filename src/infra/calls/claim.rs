//! Records this management cluster on a Service, or on all of an owner's.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::read;
use crate::{
    infra::{
        Session,
        objects::service::Service,
        ownership::{
            management::{self, Claim, MANAGEMENT, NotOurs},
            placement::Placement,
        },
    },
    model::{ClaimAll, Place, Result, Target},
};

/// Returns the Service as it is afterwards. `caller` is for the log.
pub async fn record(
    session: &Session,
    service: Arc<Service>,
    claim: &Claim,
    caller: &str,
) -> Result<Arc<Service>> {
    if Claim::of(&service.meta).as_ref() == Some(claim) {
        return Ok(service);
    }
    let written = session.cluster.annotate(&service, json!({MANAGEMENT: claim.stored()})).await?;
    if session.is_elsewhere(&service) {
        let Place { namespace, service } = service.place();
        tracing::info!(
            caller,
            namespace,
            service,
            "took the Service from another management cluster"
        );
    }
    Ok(written)
}

/// Returns the owner's placement, and the time for which its create token may still create a Service.
pub async fn claim_all(
    session: &Session,
    request: &ClaimAll,
    caller: &str,
) -> Result<(String, Option<Duration>)> {
    let ClaimAll { owner, namespace, secret, placement: text, reclaim } = request;
    let now = Timestamp::now();
    let here = &*session.management;
    let sent = Placement::read(text, owner, None)?.for_owner();
    let asked = Target {
        owner: owner.clone(),
        name: owner.name.clone(),
        namespace: namespace.clone(),
        secret: secret.clone(),
    };
    let target = sent.target(&asked);
    let place = session.place(&target)?;
    let mut services = read::of_owner(session, owner, &place.namespace).await?;
    services.retain(|service| {
        match management::check(Claim::of(&service.meta).as_ref(), here, sent.claim.as_ref()) {
            Ok(()) => true,
            Err(why) => *reclaim && why == NotOurs::Elsewhere,
        }
    });
    if services.is_empty() && sent.is_empty() {
        return Ok((String::new(), None));
    }

    let mut next = sent.clone();
    next.set_location(&target, &place);
    let held: Vec<_> = services.iter().filter_map(|service| Claim::of(&service.meta)).collect();
    if !services.is_empty() {
        // A Service without a claim does not prove that this is the same infra cluster.
        if held.is_empty() {
            session
                .cluster
                .require_same(sent.infra.as_ref(), &format!("Each Service of {owner}"))
                .await?;
        }
        next.infra = Some(session.infra_id(sent.infra.as_ref()).await);
    }
    let first = management::take(None, here, sent.claim.as_ref(), now);
    let claim = held
        .iter()
        .fold(first, |claim, held| management::take(Some(held), here, Some(&claim), now));
    next.claim = Some(claim.clone());
    if next.for_owner() != sent {
        return Ok((next.for_owner().write(), sent.unsettled_for(now)));
    }
    for service in services {
        record(session, service, &claim, caller).await?;
    }
    Ok((text.clone(), sent.unsettled_for(now)))
}
