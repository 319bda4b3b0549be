//! Ensure: plan from the cache, write with a precondition, and plan again after a lost race.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{ATTEMPTS, create::create, inspect, refusal, slice_sync, to_the_end};
use crate::{
    infra::{
        Session,
        cluster::{Found, Read, key},
        contest::{self, Write},
        describe, gateway, namespace,
        plan::{self, Facts},
        pools,
        render::{self, Patch},
        service::Service,
    },
    k8s::{Kind, Mode, Written},
    model::{Create, CreateToken, Ensure, EnsureOutcome, Ensured, Place, Reason, Result},
};

/// One Ensure on its way through the writing part.
#[derive(Clone)]
pub(super) struct EnsureCall {
    pub session: Session,
    pub request: Arc<Ensure>,
    /// See [`plan::request_hash`].
    pub hash: u64,
    /// For the log.
    pub caller: Arc<str>,
    /// Cancelled when the caller has left.
    pub left: CancellationToken,
}

/// What the writing part did.
#[derive(Default)]
pub(super) struct Done {
    /// `None` where the Service is missing still.
    pub service: Option<Arc<Service>>,
    pub outcome: EnsureOutcome,
    pub changed: Vec<String>,
    pub warnings: Vec<String>,
    pub retry_after: Option<Duration>,
}

/// Takes a request from [`Session::apply_policy`].
pub async fn ensure(
    session: &Session,
    request: &Arc<Ensure>,
    caller: &Arc<str>,
) -> Result<Ensured> {
    namespace::may_write(&session.place(&request.target)?)?;
    let found =
        locate(session, request, Read::NotOlderThan(request.view.not_older_than.service)).await?;
    let request = &with_published(session, request, &found).await;
    let hash = plan::request_hash(request);
    let place = found.place.clone();
    let as_of = found.as_of;
    // Most Ensures are repeats, so a Service remembers the request that it satisfies.
    let mut done =
        if found.service.as_ref().is_some_and(|service| service.satisfies.get() == Some(&hash)) {
            Done { service: found.service, ..Done::default() }
        } else {
            let left = CancellationToken::new();
            let _waiting = left.clone().drop_guard();
            let call = EnsureCall {
                session: session.clone(),
                request: request.clone(),
                hash,
                caller: caller.clone(),
                left,
            };
            to_the_end(Box::pin(async move { call.converge(found).await }))
                .await
                .map_err(|error| error.at(&place))?
        };
    if let Some(service) = &mut done.service {
        refusal::store(session, request, service).await;
    }

    let mut ensured = Ensured {
        balancer: match &done.service {
            Some(service) => {
                session
                    .describe(service, request.published.as_ref(), request.view.not_older_than)
                    .await
            }
            None => describe::absent(&request.target, &place, as_of),
        },
        outcome: done.outcome,
        changed_fields: done.changed,
        unmanaged_fields: Vec::new(),
        warnings: done.warnings,
        create_token: None,
        retry_after: done.retry_after,
    };
    let Some(service) = &done.service else {
        if !matches!(request.create, Create::Always) {
            ensured.create_token = Some(CreateToken::issue(Timestamp::now()));
        }
        return Ok(ensured);
    };
    ensured.unmanaged_fields = render::unmanaged_fields(request, service);
    let balancer = &mut ensured.balancer;
    balancer.secret.clone_from(&request.target.secret);
    balancer.infra_id = Some(session.infra_id(request.infra_id.as_ref()).await);
    if !service.is_owned_by(&request.target.owner) {
        // A dry run of a take-over.
        balancer
            .findings
            .extend(session.registry.policy().of(&request.target.owner).findings(service));
    } else if service.has_own_slices() && !request.dry_run {
        Box::pin(slice_sync::start(session, &request.target, service)).await?;
    }
    if request.view.backends {
        inspect::from_caches(session, service, request.view.not_older_than.slices, balancer).await;
    }
    if let Some((finding, left)) =
        contest::finding(&session.cluster.contests.lock(), service, hash, Instant::now())
    {
        balancer.findings.push(finding);
        ensured.retry_after.get_or_insert(left);
    }
    Ok(ensured)
}

async fn locate(session: &Session, request: &Ensure, read: Read) -> Result<Found> {
    let adopts = |service: &Service| {
        request.adopt.as_ref().is_some_and(|wanted| service.is_adoptable(wanted))
    };
    session.locate(&request.target, read, adopts).await
}

/// The request with the address that its endpoint names as the published one.
async fn with_published(session: &Session, request: &Arc<Ensure>, found: &Found) -> Arc<Ensure> {
    if let (None, Some(endpoint), Some(service)) =
        (&request.published, &request.endpoint_in_use, &found.service)
        && let Some(address) = Box::pin(session.match_endpoint(service, endpoint)).await
    {
        return Arc::new(Ensure { published: Some(address), ..Ensure::clone(request) });
    }
    request.clone()
}

impl EnsureCall {
    async fn converge(&self, mut found: Found) -> Result<Done> {
        let _lock = self.session.cluster.lock(&found.place).await;
        let mut attempt = 1;
        loop {
            self.require_caller()?;
            let place = &found.place;
            match self.attempt(&found).await {
                Ok(done) => {
                    if done.outcome != EnsureOutcome::Unchanged && !self.request.dry_run {
                        let Place { namespace, service } = place;
                        let caller = &*self.caller;
                        let owner = &self.request.target.owner;
                        let changed = done.changed.join(",");
                        tracing::info!(caller, %owner, namespace, service, changed, "{} the Service", done.outcome);
                    }
                    return Ok(done);
                }
                Err(error) if error.reason == Reason::Conflict && attempt < ATTEMPTS => {}
                // A refusal that rests on the cache is checked against the API server.
                Err(error) if attempt == 1 && rests_on_cache(error.reason) => {}
                Err(error) => return Err(error),
            }
            attempt += 1;
            found = locate(&self.session, &self.request, Read::Fresh).await?;
        }
    }

    /// A caller that has left may have deleted the Service through another replica by now.
    pub fn require_caller(&self) -> Result<()> {
        if self.left.is_cancelled() {
            Err(Reason::Conflict.error("the caller has left"))
        } else {
            Ok(())
        }
    }

    async fn attempt(&self, Found { place, service, .. }: &Found) -> Result<Done> {
        let request = &self.request;
        if !service.as_ref().is_some_and(|service| service.is_owned_by(&request.target.owner)) {
            self.session.cluster.require_same(request.infra_id.as_ref(), place).await?;
        }
        self.session
            .registry
            .policy()
            .of(&request.target.owner)
            .admit(request, service.as_deref())?;
        if request.spec.gateway.is_some()
            || service.as_ref().is_some_and(|service| service.binding().is_some())
        {
            return Box::pin(self.write_with_routes(place, service.as_ref())).await;
        }
        self.write_service(place, service.as_ref()).await
    }

    async fn write_with_routes(
        &self,
        place: &Place,
        service: Option<&Arc<Service>>,
    ) -> Result<Done> {
        let current = service.map(Arc::as_ref);
        let request = gateway::prepare(&self.session, &self.request, place, current).await?;
        let call = Self { request: Arc::new(request), ..self.clone() };
        let mut done = call.write_service(place, service).await?;
        // Routes follow only a Service that has taken the request.
        let Some(written) = done.service.as_ref().filter(|written| {
            !written.meta.is_deleting()
                && (self.request.dry_run || written.binding() == call.request.binding)
        }) else {
            return Ok(done);
        };
        let synced = gateway::write_routes(&self.session, &call.request, written).await?;
        if done.outcome == EnsureOutcome::Unchanged && !synced.changed.is_empty() {
            done.outcome = EnsureOutcome::Updated;
        }
        done.changed.extend(synced.changed);
        done.service = synced.service.or(done.service);
        done.retry_after = done.retry_after.or(synced.retry_after);
        Ok(done)
    }

    async fn write_service(&self, place: &Place, service: Option<&Arc<Service>>) -> Result<Done> {
        let request = &self.request;
        let Some(current) = service else { return create(self, place).await };
        let update = plan::update(request, place, current, &self.facts(place, current).await?)?;
        let mut done = Done { service: Some(current.clone()), ..Done::default() };
        match update.write {
            Some((next, patch)) => done = self.patch(place, current, &next, patch).await?,
            // Routes can change while the Service does not.
            None if request.binding.is_some() => {}
            None if update.refusal.is_none() && update.retry_after.is_none() => {
                current.satisfies.get_or_init(|| self.hash);
            }
            None => {}
        }
        done.retry_after = done.retry_after.or(update.retry_after);
        match update.refusal {
            Some(refusal) => Err(crate::model::Error { retry_after: done.retry_after, ..refusal }),
            None => Ok(done),
        }
    }

    async fn facts(&self, place: &Place, current: &Service) -> Result<Facts> {
        let cluster = &self.session.cluster;
        let mut facts = Facts { now: Timestamp::now(), ..Facts::default() };
        if let Some(allocator) = plan::needs_pools(&self.request, current) {
            let pools = pools::read(&cluster.api, allocator).await;
            facts.pools = pools.map_err(|failure| {
                cluster.attempt("`list`", "address pools", place).failed(&failure)
            })?;
        }
        if let Some(address) = plan::lost(&self.request, current) {
            facts.holder = self.session.holder(current, address).await;
        }
        Ok(facts)
    }

    async fn patch(
        &self,
        place: &Place,
        current: &Arc<Service>,
        next: &Service,
        patch: Patch,
    ) -> Result<Done> {
        let cluster = &self.session.cluster;
        let mode = Mode::of(self.request.dry_run);
        let unchanged = Done { service: Some(current.clone()), ..Done::default() };
        // The steps of a recovery change the same fields, and differ in the address that they ask for.
        let fields = BuildHasherDefault::<DefaultHasher>::default()
            .hash_one((&patch.changed, &next.spec.load_balancer_ip));
        let write = Write { request: self.hash, fields };
        if let Some(backoff) = self.backoff(place, write) {
            return Ok(Done { retry_after: Some(backoff), ..unchanged });
        }
        if next.vm_backends().is_some() && !current.spec.selector.is_empty() {
            slice_sync::require_writable(&self.session, next).await?;
        }
        let path = Kind::SERVICE.one(&place.namespace, &place.service);
        let written = cluster.api.patch(&path, &current.meta, patch.body, mode).await;
        let Written::<Service> { object, warnings } = written
            .map_err(|failure| cluster.attempt("`patch`", "services", place).failed(&failure))?;
        let adopts = !current.is_owned_by(&self.request.target.owner);
        let outcome = if adopts { EnsureOutcome::Adopted } else { EnsureOutcome::Updated };
        if mode == Mode::DryRun {
            return Ok(Done { outcome, changed: patch.changed, warnings, ..unchanged });
        }
        // An admission webhook can undo the whole patch.
        if object.meta.resource_version == current.meta.resource_version {
            return Ok(Done { warnings, ..unchanged });
        }
        cluster.contests.lock().wrote(key(place), write, Instant::now());
        let service = Some(cluster.remember(object));
        Ok(Done { service, outcome, changed: patch.changed, warnings, retry_after: None })
    }

    /// How long `write` has to wait because another writer keeps undoing it.
    pub fn backoff(&self, place: &Place, write: Write) -> Option<Duration> {
        if self.request.dry_run {
            return None;
        }
        self.session.cluster.contests.lock().backoff(&key(place), write, Instant::now())
    }
}

fn rests_on_cache(reason: Reason) -> bool {
    matches!(
        reason,
        Reason::NameTaken
            | Reason::WouldDisrupt
            | Reason::ImmutableField
            | Reason::InfraChanged
            | Reason::PolicyDenied
    )
}
