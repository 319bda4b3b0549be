//! Delete: always from a fresh read, since a caller forgets the load balancer on this answer.

use std::sync::Arc;

use serde::de::IgnoredAny;

use super::{ATTEMPTS, to_the_end};
use crate::{
    infra::{Session, namespace, plan, service::Service},
    k8s::{Kind, Mode},
    model::{Delete, DeleteOutcome, Deleted, LoadBalancer, Place, Reason, Result},
};

impl Session {
    /// Also returns the load balancer while finalizers hold it. `caller` is for the log.
    pub async fn delete(
        &self,
        request: Delete,
        caller: &Arc<str>,
    ) -> Result<(Deleted, Option<LoadBalancer>)> {
        let (session, place, caller) = (self.clone(), self.place(&request.target)?, caller.clone());
        to_the_end(Box::pin(async move {
            let _lock = session.cluster.lock(&place).await;
            let mut attempt = 1;
            loop {
                match session.delete_once(&request, &place, &caller).await {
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
        &self,
        request: &Delete,
        place: &Place,
        caller: &str,
    ) -> Result<(Deleted, Option<LoadBalancer>)> {
        let owner = &request.target.owner;
        let log = |what: &str| tracing::info!(caller, %owner, namespace = place.namespace, service = place.service, "{what}");
        let adoptable = |service: &Service| {
            !request.keep_service
                && request.adopt.as_ref().is_some_and(|wanted| service.is_adoptable(wanted))
        };
        let path = Kind::SERVICE.one(&place.namespace, &place.service);
        let failed = |verb, failure| self.cluster.attempt(verb, "services", place).failed(&failure);

        let outcome = match self.cluster.read_service(place).await? {
            None => DeleteOutcome::Absent,
            Some(service) if !service.is_owned_by(owner) && !adoptable(&service) => {
                DeleteOutcome::NotOwned
            }
            Some(service) if request.keep_service => {
                namespace::may_write(place)?;
                let released = self
                    .cluster
                    .api
                    .patch(&path, &service.meta, plan::release(&service), Mode::Store)
                    .await;
                self.cluster
                    .remember(released.map_err(|failure| failed("`patch`", failure))?.object);
                log("released the Service");
                DeleteOutcome::Released
            }
            Some(service) if service.meta.is_deleting() => {
                return Ok(self.deleting(&service).await);
            }
            Some(service) => {
                namespace::may_write(place)?;
                self.cluster
                    .api
                    .delete::<IgnoredAny>(&path, &service.meta)
                    .await
                    .map_err(|failure| failed("`delete`", failure))?;
                log("deleted the Service");
                if !service.meta.finalizers.is_empty()
                    && let Some(held) = self
                        .cluster
                        .read_service(place)
                        .await?
                        .filter(|held| held.meta.uid == service.meta.uid)
                {
                    return Ok(self.deleting(&held).await);
                }
                self.cluster.services.each(&place.namespace, |cache| cache.deleted(&service));
                DeleteOutcome::Deleted
            }
        };
        Ok((Deleted { outcome, ..self.finish_delete(request, caller).await? }, None))
    }

    /// What follows once the Service is gone.
    pub async fn finish_delete(&self, request: &Delete, caller: &str) -> Result<Deleted> {
        let (owner, place, mut findings) =
            (&request.target.owner, self.place(&request.target)?, Vec::new());
        if request.empty_namespace_too {
            match self.delete_namespace(&place, owner).await? {
                Ok(true) => {
                    tracing::info!(caller, %owner, namespace = place.namespace, "deleted the namespace");
                }
                Ok(false) => {}
                Err(kept) => findings.push(kept),
            }
        }
        Ok(Deleted { outcome: DeleteOutcome::Deleted, findings })
    }

    async fn deleting(&self, service: &Service) -> (Deleted, Option<LoadBalancer>) {
        let held = self.cluster.describe(service, None).await;
        (Deleted { outcome: DeleteOutcome::Deleting, findings: held.findings.clone() }, Some(held))
    }
}
