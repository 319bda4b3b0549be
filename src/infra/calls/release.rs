//! A Delete with `keep_service`: gives up the Service, and leaves nothing that needs a manager.

use std::{sync::Arc, time::Duration};

use super::upkeep;
use crate::{
    infra::{Session, address::sharing, objects::service::Service, rendering::ownership},
    k8s::Mode,
    model::{Delete, Finding, FindingReason, Reason, Result},
};

const SLICES_REQUEUE: Duration = Duration::from_millis(500);

/// Returns what it waits for, and when to call again.
pub async fn release(
    session: &Session,
    request: &Delete,
    service: &Arc<Service>,
) -> Result<Option<(Finding, Duration)>> {
    let (place, mode) = (service.place(), Mode::of(request.dry_run));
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
        session.cluster.patch(service, ownership::release(service), mode).await?;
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
        service = session.cluster.patch(&service, patch, mode).await?;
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
