//! A Delete with `keep_service`: gives up the Service, and leaves nothing that needs a manager.

use std::{sync::Arc, time::Duration};

use serde_json::Value;

use super::upkeep;
use crate::{
    infra::{Session, address::sharing, objects::service::Service, rendering::ownership},
    k8s::{Kind, Mode},
    model::{Delete, Finding, FindingReason, Reason, Result},
};

const SLICES_REQUEUE: Duration = Duration::from_millis(500);

/// Returns what it waits for, and when to call again.
pub async fn release(
    session: &Session,
    request: &Delete,
    service: &Arc<Service>,
) -> Result<Option<(Finding, Duration)>> {
    let place = service.place();
    let refuse = |why: &str| {
        Err(Reason::WouldDisrupt.error(format!("{place} was not given up, because {why}.")))
    };
    if let Some(binding) = service.binding() {
        return refuse(&format!(
            "its routes on the Gateway {} would be left without a manager. Keep it with infralb, or first move it out from behind the gateway",
            binding.gateway
        ));
    }
    if request.selector.is_empty() || !service.has_own_slices() {
        write(session, request, service, ownership::release(service)).await?;
        return Ok(None);
    }

    let mut service = service.clone();
    if let Some(vms) = service.vm_backends() {
        if !vms.pod_network {
            return refuse(&format!(
                "a selector does not reach its VMs on the interface {:?}. Remove backend-interface first",
                vms.interface
            ));
        }
        if let Some(key) = sharing::key(&service).filter(|_| sharing::hides_backends(&service))
            && !session.partners(&place, &[key]).await?.seen.is_empty()
        {
            return refuse(
                "with the policy Local, a selector would cost it the address that it shares. Give the Services that share it the policy Cluster first",
            );
        }
        let patch = ownership::select(&service, &request.selector);
        service = write(session, request, &service, patch).await?;
    }
    if request.dry_run {
        return Ok(None);
    }
    upkeep::follow(session, &request.target, &service);
    let finding = FindingReason::BackendsStale.finding(
        format!(
            "{place} has a selector now, and waits for Kubernetes to write its EndpointSlices."
        ),
        "If this lasts, check the infra cluster's kube-controller-manager.",
    );
    Ok(Some((finding, SLICES_REQUEUE)))
}

async fn write(
    session: &Session,
    request: &Delete,
    service: &Arc<Service>,
    patch: Value,
) -> Result<Arc<Service>> {
    let cluster = &session.cluster;
    let place = service.place();
    let path = Kind::SERVICE.one(&place.namespace, &place.service);
    let written = cluster.api.patch(&path, &service.meta, patch, Mode::of(request.dry_run)).await;
    let written = written
        .map_err(|failure| cluster.attempt("`patch`", "services", &place).failed(&failure))?;
    Ok(if request.dry_run { service.clone() } else { cluster.remember(written.object) })
}
