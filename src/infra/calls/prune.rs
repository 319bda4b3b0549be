//! Prune: a Delete for each of an owner's Services, from a fresh list.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};

use super::delete::{delete, unsettled};
use crate::{
    infra::{
        Session,
        service::{MANAGED_BY, MANAGER, OWNER, Service},
    },
    k8s::{Failure, Kind, Meta, Source},
    model::{Delete, DeleteOutcome, Deleted, Prune, Pruned, Result, Target},
};

const PARALLEL_DELETES: usize = 8;
/// How soon to look again at Services that finalizers hold.
const HELD: Duration = Duration::from_secs(1);

pub async fn prune(session: &Session, request: &Prune, caller: &Arc<str>) -> Result<Pruned> {
    let unsettled = unsettled(request.settle);
    let mut services = owned(session, request).await?;
    if services.is_empty() {
        let missing = format!("Each Service of {}", request.owner);
        session.cluster.require_same(request.infra_id.as_ref(), &missing).await?;
    }
    services.retain(|service| !request.keep.iter().any(|name| name == service.request_name()));
    let mut deletes = Vec::new();
    for service in &services {
        let target = Target {
            owner: request.owner.clone(),
            name: service.meta.name.clone(),
            namespace: Some(service.meta.namespace.clone()),
            secret: request.secret.clone(),
        };
        deletes.push(delete(
            session,
            Delete { target, dry_run: request.dry_run, ..Delete::default() },
            caller,
        ));
    }
    let replies: Vec<(Deleted, _)> =
        stream::iter(deletes).buffered(PARALLEL_DELETES).try_collect().await?;

    let mut pruned = Pruned {
        outcome: if services.is_empty() { DeleteOutcome::Absent } else { DeleteOutcome::Deleted },
        names: services.iter().map(|service| service.request_name().to_owned()).collect(),
        findings: Vec::new(),
        retry_after: None,
    };
    if let Some((held, _)) =
        replies.into_iter().find(|(reply, _)| reply.outcome == DeleteOutcome::Deleting)
    {
        pruned.findings = held.findings;
        pruned.retry_after = Some(HELD);
    } else if let Some((finding, left)) = unsettled {
        pruned.findings.push(finding);
        pruned.retry_after = Some(left);
    }
    if pruned.retry_after.is_some() {
        pruned.outcome = DeleteOutcome::Deleting;
    }
    Ok(pruned)
}

async fn owned(session: &Session, request: &Prune) -> Result<Vec<Service>> {
    let cluster = &session.cluster;
    let list = async |namespace: &str| {
        let source =
            Source::new(Kind::SERVICE, namespace).labels(format!("{MANAGED_BY}={MANAGER}"));
        let is_owned = |meta: &Meta| meta.annotation(OWNER) == Some(&request.owner.to_string());
        cluster.api.list_decodable::<Service>(&source, is_owned).await
    };
    if let Some(namespace) = &request.namespace {
        session.may_reach(namespace)?;
    }
    let mut services = list(request.namespace.as_deref().unwrap_or_default()).await;
    if request.namespace.is_none() && services.as_ref().is_err_and(Failure::is_forbidden) {
        services = list(&session.default_namespace).await;
    }
    let mut services = services.map_err(|failure| {
        cluster.attempt("`list`", "services", &"Listing Services").failed(&failure)
    })?;
    services.retain(|service| {
        service.is_owned_by(&request.owner) && session.reaches(&service.meta.namespace)
    });
    Ok(services)
}
