//! Keeps the EndpointSlices of a Service whose backends are VMs.

use std::{sync::Arc, time::Duration};

use serde::de::IgnoredAny;
use tokio::time::timeout;

use super::{ATTEMPTS, Watcher};
use crate::{
    infra::{
        Session,
        namespace::Object,
        observed::{SERVICE_NAME, Slice, VMI, Vmi},
        service::Service,
        slices::{Step, steps},
    },
    k8s::{Failure, Key, Kind, Mode, Record, Source},
    model::{Reason, Result, Target},
};

const ENDPOINTS: Kind = Kind::new("v1", "Endpoints", "endpoints");
const RETRY: Duration = Duration::from_secs(2);

impl Session {
    /// Brings the slices up to date, and leaves a task that follows the VMIs from then on.
    pub(super) async fn keep_slices(&self, target: &Target, service: &Service) -> Result<()> {
        let watcher = self.watch(target.clone())?;
        if self.cluster.kept.lock().insert(service.key()) {
            tokio::spawn(keep(watcher, service.key()));
        }
        self.sync_slices(service).await
    }

    pub(super) async fn remove_slices(&self, service: &Service) -> Result<()> {
        let bare = Service {
            meta: crate::k8s::Meta {
                annotations: crate::model::Labels::new(),
                ..service.meta.clone()
            },
            ..Service::default()
        };
        self.take_steps(&bare, &[], self.read_slices(service).await?).await
    }

    async fn sync_slices(&self, service: &Service) -> Result<()> {
        let (cluster, place) = (&self.cluster, service.place());
        let vmis = cluster.vmis.cache(&place.namespace).await.map_err(|failure| {
            if failure.is_unserved() {
                let message = format!("{place} has VMs as backends, but the infra cluster does not serve {}. Install KubeVirt there.", VMI.qualified());
                return Reason::InfraRejected.error(message);
            }
            cluster.attempt("`list` and `watch`", VMI.plural, &place).failed(&failure)
        })?;
        let slices = cluster.slices.cache(&place.namespace).await;
        let slices = slices.map_err(|failure| {
            cluster.attempt("`list` and `watch`", "endpointslices", &place).failed(&failure)
        })?;
        if steps(service, &vmis.under(&Key::scope(&place.namespace)), &slices.under(&service.key()))
            .is_empty()
        {
            return Ok(());
        }
        // An Ensure may have changed the backends while this waited for its turn.
        let _lock = cluster.lock(&place).await;
        let Some(service) = cluster
            .service(&place)
            .await?
            .filter(|now| now.meta.uid == service.meta.uid && now.owner() == service.owner())
        else {
            return Ok(());
        };
        let vmis = vmis.under(&Key::scope(&place.namespace));
        self.take_steps(&service, &vmis, slices.under(&service.key())).await
    }

    async fn read_slices(&self, service: &Service) -> Result<Vec<Arc<Slice>>> {
        let source = Source::new(Kind::SLICE, &service.meta.namespace)
            .labels(format!("{SERVICE_NAME}={}", service.meta.name));
        let slices = self.cluster.api.list(&source).await;
        slices.map_err(|failure| {
            self.cluster.attempt("`list`", "endpointslices", &service.place()).failed(&failure)
        })
    }

    async fn take_steps(
        &self,
        service: &Service,
        vmis: &[Arc<Vmi>],
        mut slices: Vec<Arc<Slice>>,
    ) -> Result<()> {
        let mut attempt = 1;
        loop {
            let mut result = Ok(());
            for step in steps(service, vmis, &slices) {
                result = result.and(self.take(service, step).await);
            }
            match result {
                Err(error) if error.reason == Reason::Conflict && attempt < ATTEMPTS => {
                    attempt += 1;
                }
                result => return result,
            }
            slices = self.read_slices(service).await?;
        }
    }

    async fn take(&self, service: &Service, step: Step) -> Result<()> {
        let (cluster, place) = (&self.cluster, service.place());
        let (api, namespace) = (&cluster.api, &place.namespace);
        let failed = |verb, resource, failure: Failure| {
            cluster.attempt(verb, resource, &place).failed(&failure)
        };
        let written = match step {
            Step::Create(manifest) => api
                .create(&Kind::SLICE.all(namespace), &manifest, Mode::Store)
                .await
                .map_err(|failure| ("`create`", failure)),
            Step::Patch(slice, patch) => {
                let path = Kind::SLICE.one(namespace, &slice.metadata.name);
                api.patch(&path, &slice.metadata, patch, Mode::Store)
                    .await
                    .map_err(|failure| ("`patch`", failure))
            }
            Step::Delete(slice) => {
                // Kubernetes would mirror the Endpoints from the time of the selector into a new slice.
                if service.vm_backends().is_some() {
                    self.delete_endpoints(service)
                        .await
                        .map_err(|failure| failed("`get` and `delete`", "endpoints", failure))?;
                }
                let deleted = api
                    .delete::<IgnoredAny>(
                        &Kind::SLICE.one(namespace, &slice.metadata.name),
                        &slice.metadata,
                    )
                    .await;
                deleted.map_err(|failure| failed("`delete`", "endpointslices", failure))?;
                cluster.slices.each(namespace, |cache| cache.deleted(&slice));
                return Ok(());
            }
        };
        let slice: Arc<Slice> =
            written.map_err(|(verb, failure)| failed(verb, "endpointslices", failure))?.object;
        tracing::info!(
            namespace,
            service = place.service,
            slice = slice.metadata.name,
            backends = slice.endpoints.len(),
            "wrote the EndpointSlice"
        );
        cluster.slices.each(namespace, |cache| cache.wrote(&slice));
        Ok(())
    }

    async fn delete_endpoints(&self, service: &Service) -> Result<(), Failure> {
        let path = ENDPOINTS.one(&service.meta.namespace, &service.meta.name);
        if let Some(endpoints) = self.cluster.api.get::<Object>(&path).await? {
            self.cluster.api.delete::<IgnoredAny>(&path, &endpoints.metadata).await?;
        }
        Ok(())
    }
}

/// Ends when the Service no longer has VM backends or this owner, or the credentials change.
async fn keep(mut watcher: Watcher, key: Key) {
    let cluster = watcher.session.cluster.clone();
    let _backends = cluster.backend_signals.subscribe(key.clone(), &watcher.wakeup);
    let mut failing = false;
    while watcher.check_credentials().await.is_ok() {
        let result = match cluster.service(&watcher.place).await {
            Ok(Some(service))
                if service.is_owned_by(&watcher.target.owner)
                    && service.vm_backends().is_some() =>
            {
                watcher.session.sync_slices(&service).await
            }
            Ok(_) => break,
            Err(error) => Err(error),
        };
        if let Err(error) = &result {
            if !failing {
                tracing::warn!(%error, "cannot keep the EndpointSlices; trying again");
            }
            timeout(RETRY, watcher.changed()).await.ok();
        } else {
            watcher.changed().await;
        }
        failing = result.is_err();
    }
    cluster.kept.lock().remove(&key);
}
