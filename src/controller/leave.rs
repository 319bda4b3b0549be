//! Finalizes a deleted object, or hands an object back to upstream's controller.

use std::time::Duration;

use serde_json::json;

use super::{
    decide,
    pass::{Outcome, Pass},
    patches, status,
};
use crate::{
    api::{client::Client, retry_after, v1},
    capi::{
        MANAGED_BY,
        options::{ABANDON, HAND_BACK, is_on},
        tenants,
    },
    model::name::service_name,
    reconcile::{Error, Next},
    report::{Event, Report, ReportReason},
};

pub async fn finalize(pass: &mut Pass<'_>) -> Result<Outcome, Error> {
    let mut namespace = pass.subject().default_target().namespace;
    let (report, next) = match delete(pass, &mut namespace).await {
        Ok(Outcome::Show { report, next, .. }) => (report, next),
        Err(Error::Call(error)) => {
            namespace = error.namespace.clone().unwrap_or(namespace);
            (decide::explain(&error), Next::OnChange.after_error(&error))
        }
        done => return done,
    };
    let cause = &report.event.message;
    if is_on(&pass.handle.object.meta, ABANDON) {
        let service = service_name(&pass.subject().default_target().name);
        let message = format!(
            "The Service {namespace}/{service} may be left behind on the infra cluster: {cause}"
        );
        return release(pass, Some(Event::warning(ReportReason::Abandoned, &message))).await;
    }
    let message =
        format!("Deletion waits: {cause} To give up on the Service, set {ABANDON}: \"true\".");
    Ok(Outcome::show(Report { event: report.event.with_message(&message), ..report }).then(next))
}

/// Tries once to delete the tenant's load balancers, and removes the tenant controller's finalizer.
pub async fn abandon_tenant(pass: &mut Pass<'_>, client: &Client) -> Result<Outcome, Error> {
    let object = pass.handle.object.clone();
    let pruned = match tenants::prune(&object) {
        Some(request) => client.prune(request).await,
        None => Ok(v1::PruneLoadBalancersResponse::default()),
    };
    let left_behind = match tenants::abandon(&pruned) {
        Ok(event) => event,
        Err(delay) => return Ok(Outcome::Wait(Next::After(delay))),
    };
    let finalizers = object.meta.finalizers_with(None, &[tenants::FINALIZER]);
    pass.handle.patch(json!({"metadata": {"finalizers": finalizers}})).await?;
    pass.handle.record(left_behind).await;
    Ok(Outcome::Wait(Next::After(Duration::ZERO)))
}

/// Deletes the Service and removes the finalizer, or reports what blocks that. Sets `namespace` to
/// the Service's.
async fn delete(pass: &mut Pass<'_>, namespace: &mut String) -> Result<Outcome, Error> {
    // Refreshes the placement first, so that after a change of credentials a deleted Service is not
    // mistaken for one on another cluster.
    if !pass.subject().placement().is_empty() {
        match pass.get().await {
            Ok(found) => {
                found.namespace().clone_into(namespace);
                pass.handle.patch(patches::refresh(pass.subject(), &found)).await?;
            }
            // If the error matters, the Delete below fails with it too.
            Err(error) => tracing::debug!(%error, "cannot read the Service that is to be deleted"),
        }
    }
    let Some(request) = decide::deletion(pass.subject()) else { return release(pass, None).await };
    let was_upstreams = request.adopt_if.is_some();
    let reply = pass.caller.delete(request).await?;
    match (reply.outcome(), retry_after(reply.retry_after)) {
        (v1::DeleteOutcome::Deleting, Some(delay)) => Ok(Outcome::Wait(Next::After(delay))),
        (v1::DeleteOutcome::Deleting, None) => {
            Ok(Outcome::show(Report::of_deletion(&reply.findings)))
        }
        // Upstream would have deleted this Service whatever its selector, so warn that it stays.
        (v1::DeleteOutcome::NotOwned, _) if was_upstreams => {
            let left = get_default(pass).await.ok().filter(|left| left.owner().is_none()).map(|left| {
                let message = format!(
                    "The {} stays on the infra cluster, because infralb could not take it over. Delete it if nothing else uses it.",
                    left.title()
                );
                Event::warning(ReportReason::Abandoned, &message)
            });
            release(pass, left.or(Event::of_findings(&reply.findings))).await
        }
        _ => release(pass, Event::of_findings(&reply.findings)).await,
    }
}

async fn release(pass: &mut Pass<'_>, event: Option<Event>) -> Result<Outcome, Error> {
    pass.handle.patch_status(status::after_deletion(pass.subject())).await?;
    pass.handle.patch(patches::release(pass.subject())).await?;
    pass.handle.record(event).await;
    Ok(Outcome::Wait(Next::Forget))
}

/// Reads the Service at upstream's default name and namespace.
async fn get_default(pass: &mut Pass<'_>) -> Result<v1::LoadBalancer, Error> {
    let request = v1::GetEndpointRequest {
        r#ref: Some(pass.subject().default_target()),
        allow_absent: true,
        ..Default::default()
    };
    Ok(pass.caller.get(request).await?)
}

/// For an object that has lost `managed-by`, or has `hand-back`.
pub async fn hand_back(pass: &mut Pass<'_>) -> Result<Outcome, Error> {
    let is_managed = pass.handle.object.is_managed();
    if !pass.subject().placement().is_empty() {
        if pass.subject().cluster_name().is_none() {
            return Ok(Outcome::Wait(Next::OnChange));
        }
        let default_service = get_default(pass).await?;
        let ours = pass.get().await?;
        if let Some(why) = pass.subject().hand_back_obstacle(&ours, default_service.namespace()) {
            let undo = if is_managed {
                format!("remove {HAND_BACK}")
            } else {
                format!("set {MANAGED_BY} to infralb again")
            };
            let message = format!(
                "The cluster was not handed back to upstream's controller, because {why}. Put that right, or {undo}."
            );
            return Ok(Outcome::refuse(ReportReason::WouldDisrupt, &message));
        }
        let request =
            v1::DeleteLoadBalancerRequest { keep_service: true, ..pass.subject().delete() };
        if let Some(delay) = retry_after(pass.caller.delete(request).await?.retry_after) {
            return Ok(Outcome::Wait(Next::After(delay)));
        }
    }
    pass.handle.patch_status(patches::drop_conditions(pass.subject())).await?;
    pass.handle.patch(patches::hand_back(pass.subject())).await?;
    if is_managed {
        pass.memory.handed_back = Some(pass.now);
    }
    let message = "The cluster and its Service are with upstream's controller again.";
    pass.handle.record([Event::normal(ReportReason::HandedBack, message)]).await;
    Ok(Outcome::Wait(Next::Forget))
}
