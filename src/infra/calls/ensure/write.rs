//! The write phase of an Ensure: one attempt to make the Service match the request.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use super::{
    call::{Done, EnsureCall},
    create::create,
    prepare::Prepared,
};
use crate::{
    infra::{
        access::{cluster::key, contest::Write},
        address::{address_policy, pools},
        calls::{claim, routing, slice_sync},
        objects::service::{REVISION, Service, UNDONE},
        ownership::placement::LastRun,
        rendering::{
            plan::{self, Facts},
            render::Patch,
        },
    },
    k8s::{Kind, Mode, Written},
    model::{AddressPolicy, Ensure, EnsureOutcome, Error, Phase, Place, Reason, Result, hash},
};

/// Whether only a change to the request, the policy or another object can help.
pub fn is_refusal(error: &Error) -> bool {
    use Reason::{
        ImmutableField, InfraChanged, NameTaken, OwnedElsewhere, PolicyDenied, WouldDisrupt,
    };
    matches!(
        error.reason,
        NameTaken | OwnedElsewhere | WouldDisrupt | ImmutableField | InfraChanged | PolicyDenied
    )
}

impl EnsureCall {
    pub async fn attempt(&self, prepared: &Prepared) -> Result<Done> {
        self.require_caller()?;
        let place = &prepared.found.place;
        let Some(mut service) = prepared.found.service.clone() else {
            return match prepared.placement.last_run()? {
                Some(last_run) => Box::pin(self.remake(place, &last_run)).await,
                None => self.make(place).await,
            };
        };
        // Record the claim first, so that ownership moves even if the edit is refused.
        if service.is_owned_by(&self.request.target.owner) && !self.request.dry_run {
            service = claim::record(&self.session, service, &self.claim, &self.caller).await?;
        }
        match self.write(place, Some(&service)).await {
            Err(error) if error.reason == Reason::WouldDisrupt => {
                let Some(request) =
                    address_policy::release(&self.request, &service, Timestamp::now())
                else {
                    return Err(error);
                };
                Ok(Done {
                    released: true,
                    ..Box::pin(self.with(request).write(place, Some(&service))).await?
                })
            }
            result => result,
        }
    }

    /// Makes a missing Service.
    async fn make(&self, place: &Place) -> Result<Done> {
        match self.write(place, None).await {
            // The policy forbids requesting the Service's previous address.
            Err(error) if error.violations.iter().any(|denied| denied.field == "placement") => {
                let mut request = Ensure::clone(&self.request);
                if request.behind_name.take().is_some() {
                    let mut done = Box::pin(self.with(request).write(place, None)).await?;
                    done.warnings.push(format!("it may get another address, since {error}"));
                    return Ok(done);
                }
                let forfeited = request
                    .published
                    .take_if(|_| request.spec.address_policy == AddressPolicy::Prefer);
                if forfeited.is_none() {
                    return Err(error);
                }
                let done = Box::pin(self.with(request).write(place, None)).await?;
                Ok(Done { released: true, forfeited, ..done })
            }
            result => result,
        }
    }

    /// Recreates a deleted Service. If the request is refused, the Service is restored from `last_run`.
    async fn remake(&self, place: &Place, last_run: &LastRun) -> Result<Done> {
        let policy = self.session.registry.policy();
        let policy = policy.of(&self.request.target.owner);
        let mut request = Ensure::clone(&self.request);
        request.marks.push((UNDONE, last_run.undone()));
        let call = Self {
            inherited: Arc::new(policy.admit_inherited(last_run.inherited())?),
            ..self.with(request)
        };
        let ran = last_run.service(&call.request, place);

        // Validate against the previous binding. The live Gateway is checked during the create.
        let binding = ran.binding().filter(|_| call.request.spec.gateway.is_some());
        let to_validate = Ensure { binding, ..Ensure::clone(&call.request) };
        let restore_last_run = async || {
            let mut request =
                Ensure { spec: last_run.spec(&self.request.spec), ..Ensure::clone(&call.request) };
            request.marks.push((REVISION, request.spec.revision.clone()));
            policy.admit_spec(&request.spec)?;
            call.with(request).make(place).await
        };
        // If the gateway is to change, restore the last working configuration first. It serves traffic
        // until the new one is ready.
        let active_binding = ran.binding().filter(|binding| binding.phase == Phase::Behind);
        if active_binding.map(|binding| binding.gateway) != self.request.spec.gateway
            && !self.request.dry_run
        {
            return Ok(Done { retry_after: Some(Duration::ZERO), ..restore_last_run().await? });
        }
        let made =
            match plan::check_remake(&to_validate, place, &ran, &call.facts(place, &ran).await?) {
                Ok(()) => call.make(place).await,
                Err(refusal) => {
                    match address_policy::release(&call.request, &ran, Timestamp::now()) {
                        Some(request) => call
                            .with(request)
                            .make(place)
                            .await
                            .map(|done| Done { released: true, ..done }),
                        None => Err(refusal),
                    }
                }
            };
        let refusal = match made {
            Err(refusal) if is_refusal(&refusal) && !self.request.dry_run => refusal,
            made => return made,
        };
        match restore_last_run().await? {
            Done { service: Some(_), .. } => Err(refusal),
            deferred => Ok(deferred),
        }
    }

    async fn write(&self, place: &Place, service: Option<&Arc<Service>>) -> Result<Done> {
        let request = &self.request;
        let current = service.map(Arc::as_ref);
        self.session.registry.policy().of(&request.target.owner).admit(request, current)?;
        if request.spec.gateway.is_some()
            || current.is_some_and(|service| service.binding().is_some())
        {
            return Box::pin(self.write_with_routes(place, service)).await;
        }
        self.write_service(place, service).await
    }

    async fn write_with_routes(
        &self,
        place: &Place,
        service: Option<&Arc<Service>>,
    ) -> Result<Done> {
        let current = service.map(Arc::as_ref);
        let request = routing::prepare(&self.session, &self.request, place, current).await?;
        let call = Self { request: Arc::new(request), ..self.clone() };
        let mut done = call.write_service(place, service).await?;
        if let (Some(before), Some(written)) = (current.and_then(Service::binding), &done.service) {
            let (cluster, owner) = (&self.session.cluster, &self.request.target.owner);
            routing::release_names(cluster, place, owner, &before, written.binding().as_ref())
                .await?;
        }
        // Write routes only once the Service has the request's binding.
        let Some(written) = done.service.as_ref().filter(|written| {
            !written.meta.is_deleting()
                && (self.request.dry_run || written.binding() == call.request.binding)
        }) else {
            return Ok(done);
        };
        let synced = routing::write_routes(&self.session, &call.request, written).await?;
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
            Some(refusal) => Err(Error { retry_after: done.retry_after, ..refusal }),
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
        facts.partners = self.partners(place, Some(current)).await?;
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
        let fields = hash(&(&patch.changed, &next.spec.load_balancer_ip));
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
        let outcome = match (adopts, patch.changed.is_empty()) {
            (true, _) => EnsureOutcome::Adopted,
            (false, true) => EnsureOutcome::Unchanged,
            (false, false) => EnsureOutcome::Updated,
        };
        if mode == Mode::DryRun {
            return Ok(Done { outcome, changed: patch.changed, warnings, ..unchanged });
        }
        // An admission webhook can undo the whole patch.
        if object.meta.resource_version == current.meta.resource_version {
            return Ok(Done { warnings, ..unchanged });
        }
        cluster.contests.lock().wrote(key(place), write, Instant::now());
        let service = Some(cluster.remember(object));
        Ok(Done { service, outcome, changed: patch.changed, warnings, ..Done::default() })
    }
}
