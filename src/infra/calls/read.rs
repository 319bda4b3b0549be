//! Get and List.

use std::sync::Arc;

use crate::{
    infra::{
        Session, backends, cluster,
        describe::cannot_inspect,
        observed::{POD, Pod, SERVICE_NAME, Slice},
        service::Service,
    },
    k8s::{Failure, Key, Kind, Record, Source},
    model::{Address, Get, List, LoadBalancer, Page, Reason, Result, Target, selector_text},
};

impl Session {
    pub async fn get(&self, request: &Get) -> Result<LoadBalancer> {
        let place = self.place(&request.target)?;
        // Another replica may have made it a moment ago.
        let service = match self.cluster.service(&place).await? {
            None => self.cluster.read_service(&place).await?,
            found => found,
        };
        let Some(service) = service else {
            let message = format!(
                "{place} does not exist on the infra cluster. Check the name, the namespace and the Secret, or ensure it first."
            );
            return Err(Reason::ServiceNotFound.error(message).at(&place));
        };
        let mut balancer =
            self.present(&request.target, &service, request.published.as_ref()).await;
        if request.explain {
            Box::pin(self.explain(&service, &mut balancer)).await;
        }
        Ok(balancer)
    }

    pub(super) async fn present(
        &self,
        target: &Target,
        service: &Service,
        published: Option<&Address>,
    ) -> LoadBalancer {
        LoadBalancer {
            secret: target.secret.clone(),
            ..self.cluster.describe(service, published).await
        }
    }

    async fn explain(&self, service: &Service, balancer: &mut LoadBalancer) {
        let source = Source::new(Kind::SLICE, &service.meta.namespace)
            .labels(format!("{SERVICE_NAME}={}", service.meta.name));
        match self.cluster.api.list::<Slice>(&source).await {
            Ok(slices) => {
                let count = balancer.backends.insert(backends::count(&slices));
                if count.ready == 0 {
                    balancer.findings.extend(backends::diagnose(
                        service,
                        &slices,
                        &self.find_pods(service).await,
                    ));
                }
            }
            Err(failure) => balancer.findings.push(cannot_inspect(
                &format!("the backends of {}", service.place()),
                "endpointslices",
                &failure,
            )),
        }
    }

    /// The pods that the selector matches: in the Service's namespace, else wherever the caller may look.
    async fn find_pods(&self, service: &Service) -> Result<Vec<Pod>, Failure> {
        if service.spec.selector.is_empty() {
            return Ok(Vec::new());
        }
        let list = async |namespace: &str| {
            self.cluster
                .api
                .list::<Pod>(
                    &Source::new(POD, namespace).labels(selector_text(&service.spec.selector)),
                )
                .await
        };
        let here = list(&service.meta.namespace).await?;
        if !here.is_empty() {
            return Ok(here);
        }
        let mut elsewhere = list("").await;
        // The default namespace is where VMs go unless their template says otherwise.
        if elsewhere.as_ref().is_err_and(Failure::is_forbidden) {
            elsewhere = list(&self.default_namespace).await;
        }
        match elsewhere {
            Err(failure) if failure.is_forbidden() => Ok(Vec::new()),
            pods => {
                Ok(pods?.into_iter().filter(|pod| self.reaches(&pod.metadata.namespace)).collect())
            }
        }
    }

    pub async fn list(&self, request: &List) -> Result<Page> {
        let namespace = request.namespace.as_deref();
        namespace.map_or(Ok(()), |namespace| self.may_reach(namespace))?;
        let mut services = self.page(request, namespace.unwrap_or_default()).await;
        if namespace.is_none() && services.as_ref().is_err_and(Failure::is_forbidden) {
            services = self.page(request, &self.default_namespace).await;
        }
        let mut services = services.map_err(|failure| {
            self.cluster.attempt("`list`", "services", &"Listing Services").failed(&failure)
        })?;
        let more = services.len() > request.page_size;
        services.truncate(request.page_size);
        let mut balancers = Vec::with_capacity(services.len());
        for service in services {
            balancers.push(LoadBalancer {
                secret: request.secret.clone(),
                ..self.cluster.describe(&service, None).await
            });
        }
        Ok(Page { balancers, more })
    }

    /// A page, and at least one Service more if there is another page.
    async fn page(&self, request: &List, namespace: &str) -> Result<Vec<Arc<Service>>, Failure> {
        let after = request.after.as_ref().map(cluster::key);
        let keep = |service: &Service| {
            service.owner().is_some_and(|owner| request.owner.matches(&owner))
                && self.reaches(&service.meta.namespace)
        };
        match self.cluster.services.cache(namespace).await {
            Ok(cache) => Ok(cache.select(
                &Key::scope(namespace),
                after.as_ref(),
                request.page_size + 1,
                keep,
            )),
            // The credentials may still have `list` without `watch`.
            Err(failure)
                if failure.is_forbidden() && failure.to_string().contains("cannot watch") =>
            {
                let mut services: Vec<Arc<Service>> =
                    self.cluster.api.list(&Source::new(Kind::SERVICE, namespace)).await?;
                services.retain(|service| keep(service) && Some(service.key()) > after);
                services.sort_by_cached_key(|service| service.key());
                Ok(services)
            }
            Err(failure) => Err(failure),
        }
    }
}
