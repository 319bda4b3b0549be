//! Gives a tenant's load balancers back to cloud-provider-kubevirt.
//!
//! It checks all of them first, and they are kept up as before while one cannot go.

use std::{collections::HashMap, sync::Arc, time::Duration};

use serde_json::json;

use super::TenantWorker;
use crate::{
    api::{retry_after, v1},
    capi::{
        self, InfraCluster, TENANT_PLACEMENT, TenantPlacement,
        options::{ABANDON, HAND_BACK, is_on},
        tenants,
    },
    k8s::{Api, Key, Kind, Meta, Mode, Source},
    model::text::quote,
    reconcile::{Error, Next},
    report::{Event, ReportReason},
    tenant::{
        balancer,
        mapping::{Tenant, infra_name},
        objects::Service,
    },
};

/// No watch tells this task that an obstacle has gone.
const RECHECK: Duration = Duration::from_secs(10);
const FINALIZER_REQUEUE: Duration = Duration::from_secs(1);

pub fn is_due(object: &Meta) -> bool {
    is_on(object, HAND_BACK) && tenants::are_leaving(object)
}

/// `served` is the result of the pass so far, which stands while the tenant cannot be read.
pub async fn hand_back(
    worker: &mut TenantWorker,
    object: &Arc<InfraCluster>,
    cluster: &str,
    served: Result<Next, Error>,
) -> Result<Next, Error> {
    let management = worker.management.clone();
    let client = &management.context.client;
    let session = worker.connection.as_ref().map(|connection| &connection.session);
    let session = session.filter(|session| session.nodes.store.is_live());
    let api = session.map(|session| session.api.clone());
    if api.is_none() && !is_on(&object.meta, ABANDON) {
        return served;
    }
    let has_workers = session.is_none_or(|session| {
        session.nodes.store.under(&Key::default()).iter().any(|node| node.facts.is_worker)
    });
    let tenant = Tenant {
        has_namesake: management.clusters.has_namesake(&object.meta.namespace, cluster),
        ..Tenant::new(object, cluster, &TenantPlacement::of(&object.meta))
    };
    let unsettled = worker.placement.claim(client, &tenant).await?;
    let release = |name: &str| tenant.release(name.into(), worker.placement.get(), has_workers);

    if !worker.is_handing_back {
        let (names, services) = read(worker, &tenant, api.as_ref()).await?;
        let mut obstacle = api.as_ref().and_then(|_| unfit(&names, &services));
        for name in &names {
            let request = v1::DeleteLoadBalancerRequest { dry_run: true, ..release(name) };
            match client.delete(request).await {
                Err(error) if error.needs_an_edit() => obstacle = Some(error.message),
                reply => drop(reply?),
            }
        }
        if let Some(obstacle) = obstacle {
            let message = format!("The tenant's load balancers stay with infralb. {obstacle}");
            worker.warn(object, Event::warning(ReportReason::HandBackBlocked, &message)).await;
            return Ok(served?.within(Some(RECHECK)));
        }
        worker.is_handing_back = true;
        if let Some(connection) = &mut worker.connection {
            connection.session.stop_serving().await;
        }
        return Ok(Next::After(Duration::ZERO));
    }
    // A create that is still on its way would make a load balancer that nobody manages.
    if let Some(delay) = unsettled {
        return Ok(Next::After(delay));
    }

    let (names, services) = read(worker, &tenant, api.as_ref()).await?;
    let mut delay = None;
    for name in names {
        let stays = api.is_none() || services.get(&name).is_some_and(Service::wants_load_balancer);
        let request =
            if stays { release(&name) } else { tenant.delete(name, worker.placement.get()) };
        let reply = client.delete(request).await?;
        if reply.outcome() == v1::DeleteOutcome::Deleting {
            delay = retry_after(reply.retry_after).or(Some(FINALIZER_REQUEUE));
        }
    }
    if let Some(delay) = delay {
        return Ok(Next::After(delay));
    }
    let event = if let Some(api) = &api {
        for service in services.into_values() {
            leave(api, service).await?;
        }
        Event::normal(
            ReportReason::HandedBack,
            "The tenant's load balancers are ready for cloud-provider-kubevirt, with their addresses.",
        )
    } else {
        let message = format!(
            "The tenant's load balancers were released, but the tenant cannot be read. Remove the finalizer {} from its Services.",
            capi::FINALIZER
        );
        Event::warning(ReportReason::Abandoned, &message)
    };
    let object = worker.latest(object);
    let finalizers = object.meta.finalizers_with(None, &[tenants::FINALIZER]);
    let mut patch =
        json!({"metadata": {"finalizers": finalizers, "annotations": {TENANT_PLACEMENT: null}}});
    // Otherwise the controller has its own part to hand back, and removes the option then.
    if !object.is_managed() {
        patch["metadata"]["annotations"][HAND_BACK] = json!(null);
    }
    worker.patch(object.clone(), patch).await?;
    worker.warn(&object, event).await;
    Ok(Next::After(Duration::ZERO))
}

/// The names of the tenant's load balancers, and its Services under such names.
async fn read(
    worker: &TenantWorker,
    tenant: &Tenant,
    api: Option<&Api>,
) -> Result<(Vec<String>, HashMap<String, Service>), Error> {
    let request = v1::ListLoadBalancersRequest { backends: false, ..tenant.list() };
    let balancers = worker.management.context.client.list(request).await?.into_iter();
    let names = balancers.filter(|balancer| !balancer.managed_elsewhere);
    let services: Vec<Service> = match api {
        Some(api) => api.list(&Source::new(Kind::SERVICE, "")).await.map_err(Error::Tenant)?,
        None => Vec::new(),
    };
    Ok((
        names.map(|balancer| balancer.service_name).collect(),
        services.into_iter().map(|service| (infra_name(&service), service)).collect(),
    ))
}

/// Why cloud-provider-kubevirt could not carry on with the load balancers `names`.
fn unfit(names: &[String], services: &HashMap<String, Service>) -> Option<String> {
    let mut served = names.iter().filter_map(|name| services.get(name));
    if served.clone().next().is_none() && !names.is_empty() {
        return Some(
            "The tenant has none of their Services. If this lasts, check its kubeconfig Secret."
                .into(),
        );
    }
    let classed = served.find(|service| {
        service.wants_load_balancer() && service.spec.load_balancer_class.is_some()
    })?;
    Some(format!(
        "The Service {} has a loadBalancerClass, and cloud-provider-kubevirt serves no such Service. Delete it, or make it again without one.",
        quote(&classed.meta.key().to_string())
    ))
}

/// Removes infralb's condition, and then its finalizer.
async fn leave(api: &Api, mut service: Service) -> Result<(), Error> {
    let path = Kind::SERVICE.one(&service.meta.namespace, &service.meta.name);
    let write = async |path: &str, meta: &Meta, patch| {
        let written = api.patch::<Service>(path, meta, patch, Mode::Store).await;
        written.map(|written| written.object).map_err(|failure| Error::Write("Service", failure))
    };
    let is_held = service.meta.has_finalizer(capi::FINALIZER);
    let stays = service.wants_load_balancer();
    let status = if is_held && !stays {
        balancer::clear_status(&service)
    } else {
        balancer::drop_condition(&service)
    };
    if let Some(patch) = status {
        service = write(&format!("{path}/status"), &service.meta, patch).await?;
    }
    if is_held {
        let patch = if stays {
            balancer::hand_back_finalizer(&service)
        } else {
            balancer::remove_finalizers(&service)
        };
        write(&path, &service.meta, patch).await?;
    }
    Ok(())
}
