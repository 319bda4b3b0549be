//! The read phase of an Ensure: where the Service is, who owns it, and which address it keeps.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;

use crate::{
    infra::{
        Session,
        access::cluster::{Found, Read},
        address::address_policy,
        calls::{
            locate::{Located, locate},
            namespace,
        },
        objects::service::Service,
        ownership::{
            management::{self, Claim, MANAGEMENT, NotOurs},
            placement::Placement,
        },
        rendering::plan,
    },
    model::{Address, AddressPolicy, Ensure, Error, FindingReason, Place, Reason, Result, Target},
};

pub struct Prepared {
    /// The request with the placement's name and namespace, and the server-side fields filled in.
    pub request: Arc<Ensure>,
    /// See [`plan::request_hash`].
    pub hash: u64,
    pub found: Found,
    pub claim: Claim,
    /// The caller's placement, as updated by this call.
    pub placement: Placement,
    /// Set where nothing may be written yet.
    pub deferral: Option<Deferral>,
    /// A lost address that is given up.
    pub forfeited: Option<Address>,
}

#[derive(Clone, Copy)]
pub enum Deferral {
    /// The caller has to store the placement first.
    Store,
    /// The ref has changed, and for this long an in-flight create can still arrive at the old location.
    Settle(Duration),
}

/// `sent` is the caller's placement, which is empty for a plain call.
pub async fn prepare(
    session: &Session,
    request: &Ensure,
    sent: &Placement,
    read: Read,
) -> Result<Prepared> {
    let now = Timestamp::now();
    let (located, unsettled) = place(session, request, sent, read).await?;
    let owned = located.owned();
    let place = &located.found.place;
    namespace::may_write(place)?;
    if owned.is_none() {
        session
            .cluster
            .require_same(located.placement.infra.as_ref(), place)
            .await
            .map_err(|error| error.at(place))?;
    }
    let claim = claim(session, request, &located, now).map_err(|error| error.at(place))?;

    let mut resolved = Ensure { target: located.target.clone(), ..request.clone() };
    let forfeited = choose_address(session, &mut resolved, &located, now).await;
    resolved.behind_name = match &located.found.service {
        Some(service) => address_policy::behind_name(&resolved, service),
        None => (located.placement.last_run()?)
            .and_then(|ran| address_policy::behind_name(&resolved, &ran.service(&resolved, place))),
    };
    resolved.marks = address_policy::marks(&resolved);
    resolved.marks.push((MANAGEMENT, Some(claim.stored())));

    let mut placement = located.placement.clone();
    let mut deferral = None;
    if !request.is_plain() {
        placement.set_location(&located.target, place);
        placement.claim = Some(claim.clone());
        let is_taken_over = request.endpoint_in_use.is_some()
            && located.found.service.as_deref().is_some_and(|service| adopts(request, service));
        if owned.is_some() || is_taken_over || request.owner_placement.is_some() {
            placement.infra = Some(session.infra_id(placement.infra.as_ref()).await);
        }
        let is_superseded = match request.owner_placement {
            Some(_) => sent.for_owner() != placement.for_owner(),
            None => sent.is_superseded_by(&placement),
        };
        deferral = unsettled.map(Deferral::Settle).or(is_superseded.then_some(Deferral::Store));
    }
    Ok(Prepared {
        hash: plan::request_hash(&resolved),
        request: Arc::new(resolved),
        found: located.found,
        claim,
        placement,
        deferral: deferral.filter(|_| !request.dry_run),
        forfeited,
    })
}

fn adopts(request: &Ensure, service: &Service) -> bool {
    request.adopt.as_ref().is_some_and(|wanted| service.is_adoptable(wanted))
}

/// Locates the Service. Once it exists, the placement fixes its location. Until then the ref can change
/// that, but only after any in-flight create has expired; the duration is the time left.
async fn place(
    session: &Session,
    request: &Ensure,
    sent: &Placement,
    read: Read,
) -> Result<(Located, Option<Duration>)> {
    let asked = &request.target;
    let find = async |target: &Target, placement: Placement, read: Read| {
        let in_use = request.endpoint_in_use.as_ref();
        locate(session, target, placement, in_use, read, |service| adopts(request, service)).await
    };
    sent.require_same_mode(false)?;
    let mut located =
        find(asked, if sent.existing { Placement::default() } else { sent.clone() }, read).await?;
    if located.owned().is_some() || located.placement.is_bound() || request.is_plain() {
        return Ok((located, None));
    }
    if session.place(asked)? != session.place(&located.target)? {
        let unsettled = sent.unsettled_for(Timestamp::now()).filter(|_| !request.dry_run);
        located = Box::pin(find(asked, sent.clone(), Read::Fresh)).await?;
        if located.owned().is_some() || unsettled.is_some() {
            let unsettled = unsettled.filter(|_| located.owned().is_none());
            return Ok((located, unsettled));
        }
        located = Box::pin(find(asked, Placement::default(), read)).await?;
    }
    // An owner with an endpoint but no placement may have its Service in another namespace.
    if located.placement.is_empty()
        && located.found.service.is_none()
        && request.endpoint_in_use.is_some()
        && let Some(Place { namespace, .. }) =
            Box::pin(session.find_elsewhere(asked, &located.found.place)).await
    {
        let there = Target { namespace: Some(namespace), ..asked.clone() };
        located = Box::pin(find(&there, Placement::default(), Read::Fresh)).await?;
    }
    Ok((located, None))
}

/// The claim to record on the Service. Fails if another management cluster owns it.
fn claim(session: &Session, request: &Ensure, located: &Located, now: Timestamp) -> Result<Claim> {
    let here = &*session.management;
    let held = located.owned().and_then(|service| Claim::of(&service.meta));
    // A caller without a placement reuses this management cluster's existing claim.
    let carried_on = held.as_ref().filter(|held| request.is_plain() && held.is_at(here));
    let shown = located.placement.claim.as_ref().or(carried_on);
    match management::check(held.as_ref(), here, shown) {
        Err(NotOurs::Elsewhere) if request.reclaim => {}
        Err(why) => return Err(owned_elsewhere(&located.found.place, why)),
        Ok(()) => {}
    }
    Ok(management::take(held.as_ref(), here, shown, now))
}

fn owned_elsewhere(place: &Place, why: NotOurs) -> Error {
    Reason::OwnedElsewhere.error(if why == NotOurs::Lost {
        format!(
            "{place} has gone to another management cluster, by a move, a restore or a reclaim, so it was left alone. Deleting the owner here does it no harm. To have it back, move the owner back, or stop the other's controller and remove the annotation {MANAGEMENT} from the Service."
        )
    } else {
        format!(
            "{place} belongs to an owner of the same name in another management cluster, so it was left alone. Use another name or infra namespace. If this management cluster replaces that one, reclaim it, with the option infralb.io/reclaim: \"true\" or with --reclaim."
        )
    })
}

/// Fills in the address that `request` keeps. Returns a lost one that it gives up.
async fn choose_address(
    session: &Session,
    request: &mut Ensure,
    located: &Located,
    now: Timestamp,
) -> Option<Address> {
    let service = located.found.service.as_deref();
    let remembered = located.placement.published.as_ref();
    if let Some(endpoint) = &request.endpoint_in_use {
        request.published = session.match_endpoint(service, remembered, endpoint).await;
        return None;
    }
    request.published = address_policy::recorded(request, remembered, service);
    let service = service.filter(|_| request.published.is_some() || request.spec.publishes())?;
    let may_forfeit = request.spec.address_policy == AddressPolicy::Prefer;
    let may_be_outdated =
        |recorded| request.is_plain() && address_policy::is_outdated(recorded, service);
    let is_held = |recorded: &Address| service.has_ingress(&recorded.endpoint);
    if request
        .published
        .as_ref()
        .is_some_and(|recorded| !may_be_outdated(recorded) && (!may_forfeit || is_held(recorded)))
    {
        return None;
    }
    let seen = Box::pin(session.describe(
        service,
        request.published.as_ref(),
        request.view.not_older_than,
    ))
    .await;
    let present = address_policy::present(service, &seen, now);
    let Some(recorded) = &request.published else {
        request.defers_record = !request.is_plain();
        request.published = present;
        return None;
    };
    if may_forfeit && address_policy::is_forfeited(service, &seen, now) {
        return std::mem::replace(&mut request.published, present);
    }
    if may_be_outdated(recorded)
        && present.is_some()
        && !seen.has_finding(FindingReason::AddressChanged)
    {
        request.published = present;
    }
    None
}
