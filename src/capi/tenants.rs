//! What both controllers and the CLI know of a cluster's own Services, and of leaving them.

use std::time::Duration;

use super::{
    InfraCluster, TENANT_OWNER, TenantPlacement,
    options::{TENANT_SERVICES, switch},
};
use crate::{
    api::{retry_after, status::CallError, v1},
    k8s::Meta,
    model::{FindingReason, SecretRef},
    report::{Event, ReportReason},
};

/// On a KubevirtCluster whose tenant may have load balancers.
pub const FINALIZER: &str = "infralb.io/tenant-services";
/// The key of the kubeconfig in [`kubeconfig_secret`].
pub const KUBECONFIG_KEY: &str = "value";

/// The Secret in which Cluster API keeps the tenant's kubeconfig.
pub fn kubeconfig_secret(object: &Meta, cluster: &str) -> SecretRef {
    SecretRef { namespace: object.namespace.clone(), name: format!("{cluster}-kubeconfig") }
}

pub fn missing_secret(secret: &SecretRef) -> String {
    format!(
        "The tenant is not read until {secret} exists, which Cluster API makes with the control plane."
    )
}

/// Whether a hand-back covers the tenant's load balancers.
pub fn are_leaving(object: &Meta) -> bool {
    object.has_finalizer(FINALIZER) && switch(object, TENANT_SERVICES) == Ok(false)
}

pub fn owner(object: &Meta) -> v1::Owner {
    v1::Owner {
        kind: TENANT_OWNER.into(),
        namespace: object.namespace.clone(),
        name: object.name.clone(),
    }
}

/// The call that deletes the tenant's load balancers. Without a placement it never had one, and a
/// Prune could delete those of a new cluster with the same name.
pub fn prune(object: &InfraCluster) -> Option<v1::PruneLoadBalancersRequest> {
    let recorded = TenantPlacement::of(&object.meta);
    let has_none = !recorded.namespace.is_empty() && recorded.placement.is_empty();
    (!has_none).then(|| v1::PruneLoadBalancersRequest {
        owner: Some(owner(&object.meta)),
        kubeconfig_secret: recorded.credentials(object),
        namespace: recorded.namespace,
        placement: Some(recorded.placement),
        ..Default::default()
    })
}

/// Reads the result of [`prune`] for a cluster with `abandon`. Returns the Event about what is left
/// behind, or the time until no late create can arrive.
pub fn abandon(
    pruned: &Result<v1::PruneLoadBalancersResponse, CallError>,
) -> Result<Option<Event>, Duration> {
    let passes = |finding: &v1::Finding| finding.reason.parse() == Ok(FindingReason::CreatePending);
    let cause = match pruned {
        Ok(reply) if reply.outcome() != v1::DeleteOutcome::Deleting => None,
        Ok(reply) if reply.findings.iter().any(passes) => {
            return Err(retry_after(reply.retry_after).unwrap_or(Duration::from_secs(1)));
        }
        Ok(reply) => Event::of_findings(&reply.findings),
        Err(error) => Some(Event::of_error(error)),
    };
    Ok(cause.map(|cause| {
        let message = format!(
            "The load balancers of tenant Services may be left behind on the infra cluster: {}",
            cause.message
        );
        Event::warning(ReportReason::Abandoned, &message)
    }))
}
