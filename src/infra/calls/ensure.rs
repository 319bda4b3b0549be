//! Ensure: plan from the cache, write with a precondition, and plan again after a lost race.

use std::{sync::Arc, time::Duration};

use serde_json::Value;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{ATTEMPTS, to_the_end};
use crate::{
    infra::{
        Session, describe, namespace,
        plan::{Plan, is_satisfied, plan},
        service::Service,
    },
    k8s::{Failure, Kind, Mode, Written},
    model::{Ensure, EnsureOutcome, Ensured, Place, Reason, Result},
};

/// The pauses, in milliseconds, before a published address counts as taken by another.
const RELEASE: [u64; 5] = [20, 80, 300, 600, 1_000];

/// What the writing part of an Ensure did.
struct Done {
    /// `None` in a dry run of a creation.
    service: Option<Arc<Service>>,
    outcome: EnsureOutcome,
    changed: Vec<String>,
    warnings: Vec<String>,
}

impl Done {
    fn new(service: Option<Arc<Service>>, outcome: EnsureOutcome) -> Self {
        Self { service, outcome, changed: Vec::new(), warnings: Vec::new() }
    }
}

impl Session {
    /// The request as the operator's policy would have it.
    pub fn apply_policy(&self, mut request: Ensure) -> Result<Arc<Ensure>> {
        self.registry.settings.policy.apply(&mut request.spec, &request.target.owner.namespace)?;
        Ok(Arc::new(request))
    }

    /// Takes a request from [`Self::apply_policy`]. `caller` is for the log.
    pub async fn ensure(&self, request: &Arc<Ensure>, caller: &Arc<str>) -> Result<Ensured> {
        let place = self.place(&request.target)?;
        namespace::may_write(&place)?;
        let cached = self.cluster.service(&place).await?;
        let done = if cached.as_ref().is_some_and(|cached| is_satisfied(request, &place, cached)) {
            Done::new(cached, EnsureOutcome::Unchanged)
        } else {
            let (session, request, place, caller) =
                (self.clone(), request.clone(), place.clone(), caller.clone());
            let left = CancellationToken::new();
            let _waiting = left.clone().drop_guard();
            to_the_end(Box::pin(async move {
                session
                    .converge(&request, &place, cached, &caller, &left)
                    .await
                    .map_err(|error| error.at(&place))
            }))
            .await?
        };
        let balancer = match &done.service {
            Some(service) => {
                if request.spec.vm_backends.is_some()
                    && !request.dry_run
                    && service.is_owned_by(&request.target.owner)
                {
                    Box::pin(self.keep_slices(&request.target, service)).await?;
                }
                self.present(&request.target, service, request.published.as_ref()).await
            }
            None => describe::absent(&request.target, &place),
        };
        Ok(Ensured {
            balancer,
            outcome: done.outcome,
            changed_fields: done.changed,
            warnings: done.warnings,
        })
    }

    async fn converge(
        &self,
        request: &Ensure,
        place: &Place,
        mut current: Option<Arc<Service>>,
        caller: &str,
        left: &CancellationToken,
    ) -> Result<Done> {
        let _lock = self.cluster.lock(place).await;
        let mut attempt = 1;
        loop {
            // It may have deleted the Service through another replica by now.
            if left.is_cancelled() {
                return Err(Reason::Conflict.error("the caller has left"));
            }
            let (planned, cached) =
                (plan(request, place, current.as_deref()), attempt == 1 && current.is_some());
            // A refusal that rests on the cache is checked against the API server.
            let (retry, result) = match planned {
                Ok(plan) => {
                    let result = self.carry_out(request, place, current, plan, caller).await;
                    (
                        result.as_ref().is_err_and(|error| error.reason == Reason::Conflict)
                            && attempt < ATTEMPTS,
                        result,
                    )
                }
                Err(error) => (cached, Err(error)),
            };
            if !retry {
                return result.inspect(|done| {
                    if done.outcome != EnsureOutcome::Unchanged && !request.dry_run {
                        let (owner, changed) = (&request.target.owner, done.changed.join(","));
                        tracing::info!(caller, %owner, namespace = place.namespace, service = place.service, changed, "{} the Service", done.outcome);
                    }
                });
            }
            attempt += 1;
            current = self.cluster.read_service(place).await?;
        }
    }

    async fn carry_out(
        &self,
        request: &Ensure,
        place: &Place,
        current: Option<Arc<Service>>,
        plan: Plan,
        caller: &str,
    ) -> Result<Done> {
        let mode = if request.dry_run { Mode::DryRun } else { Mode::Store };
        match (plan, current) {
            (Plan::Create { wished, plain }, _) => {
                self.create(request, place, &wished, plain.as_ref(), mode, caller).await
            }
            (Plan::Update { patch, changed, adopts }, Some(current)) => {
                if current.vm_backends().is_some()
                    && request.spec.vm_backends.is_none()
                    && mode == Mode::Store
                {
                    // First, since afterwards nothing would record that there are slices to remove.
                    self.remove_slices(&current).await?;
                }
                let written = self
                    .cluster
                    .api
                    .patch(
                        &Kind::SERVICE.one(&place.namespace, &place.service),
                        &current.meta,
                        patch,
                        mode,
                    )
                    .await;
                let Written::<Service> { object, warnings } = written.map_err(|failure| {
                    self.cluster.attempt("`patch`", "services", place).failed(&failure)
                })?;
                // An admission webhook can undo the whole patch.
                if mode == Mode::Store
                    && object.meta.resource_version == current.meta.resource_version
                {
                    return Ok(Done {
                        warnings,
                        ..Done::new(Some(current), EnsureOutcome::Unchanged)
                    });
                }
                let service =
                    Some(if mode == Mode::Store { self.cluster.remember(object) } else { current });
                Ok(Done {
                    service,
                    outcome: if adopts { EnsureOutcome::Adopted } else { EnsureOutcome::Updated },
                    changed,
                    warnings,
                })
            }
            (_, current) => Ok(Done::new(current, EnsureOutcome::Unchanged)),
        }
    }

    async fn create(
        &self,
        request: &Ensure,
        place: &Place,
        wished: &Value,
        plain: Option<&Value>,
        mode: Mode,
        caller: &str,
    ) -> Result<Done> {
        let path = Kind::SERVICE.all(&place.namespace);
        let mut result = self.cluster.api.create(&path, wished, mode).await;
        if matches!(&result, Err(Failure::Refused(status)) if status.code == 404 && status.details.kind == "namespaces")
        {
            self.create_namespace(place, &request.target.owner, mode, caller).await?;
            if mode == Mode::DryRun {
                let warning = format!(
                    "namespace {:?} would be created; until it is, the infra cluster cannot check the Service",
                    place.namespace
                );
                return Ok(Done {
                    warnings: vec![warning],
                    ..Done::new(None, EnsureOutcome::Created)
                });
            }
            result = self.cluster.api.create(&path, wished, mode).await;
        }
        // Kubernetes frees a deleted Service's addresses only after its deletion shows.
        for pause in RELEASE.into_iter().filter(|_| request.published.is_some()) {
            if !result
                .as_ref()
                .is_err_and(|failure| failure.to_string().contains("already allocated"))
            {
                break;
            }
            sleep(Duration::from_millis(pause)).await;
            result = self.cluster.api.create(&path, wished, mode).await;
        }
        let mut warnings = Vec::new();
        if let Err(failure) = &result
            && failure.code() == Some(422)
        {
            // Addresses are allocated before the name is checked, so a lost race can look like this.
            if self.cluster.read_service(place).await?.is_some() {
                return Err(Reason::Conflict
                    .error(format!("{place} keeps being made and deleted by others. Try again.")));
            }
            if let Some(plain) = plain {
                warnings
                    .push(format!("the preferred address or node port was refused ({failure})"));
                result = self.cluster.api.create(&path, plain, mode).await;
            }
        }
        let written = result.map_err(|failure| {
            self.cluster.attempt("`create`", "services", place).failed(&failure)
        })?;
        warnings.extend(written.warnings);
        let service = (mode == Mode::Store).then(|| self.cluster.remember(written.object));
        Ok(Done { warnings, ..Done::new(service, EnsureOutcome::Created) })
    }
}
