//! Prune: a Delete for each of an owner's Services, from a fresh list.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::jiff::Timestamp;

use super::delete::{delete_with, left_alone, unsettled};
use crate::{
    infra::{
        Session,
        objects::service::{MANAGED_BY, MANAGER, OWNER, Service},
        ownership::{
            management::{self, Claim},
            placement::Placement,
        },
    },
    k8s::{Kind, Meta, Source, cluster_wide_or},
    model::{Delete, DeleteOutcome, Deleted, Prune, Pruned, Result, Target},
};

const PARALLEL_DELETES: usize = 8;
const MAX_FINDINGS: usize = 20;
/// The requeue delay while finalizers block a deletion.
const FINALIZER_REQUEUE: Duration = Duration::from_secs(1);

pub async fn prune(session: &Session, request: &Prune, caller: &Arc<str>) -> Result<Pruned> {
    let now = Timestamp::now();
    let here = &*session.management;
    let placement =
        Placement::read(request.placement.as_deref().unwrap_or_default(), &request.owner, None)?;
    let claim = placement.claim.clone().unwrap_or_else(|| Claim::until(here, now));
    let unsettled = unsettled(&placement, now);
    let mut services = owned(session, request).await?;
    if services.iter().all(|service| Claim::of(&service.meta).is_none()) {
        let missing = format!("Each Service of {}", request.owner);
        session.cluster.require_same(placement.infra.as_ref(), &missing).await?;
    }
    services.retain(|service| !request.keep.iter().any(|name| name == service.request_name()));
    let mut spared = Vec::new();
    services.retain(|service| {
        let verdict = management::check_deletion(Claim::of(&service.meta).as_ref(), here, &claim);
        spared.extend(verdict.err().map(|why| left_alone(&service.place(), why)));
        verdict.is_ok()
    });
    spared.truncate(MAX_FINDINGS);
    let mut deletes = Vec::new();
    for service in &services {
        let target = Target {
            owner: request.owner.clone(),
            name: service.meta.name.clone(),
            namespace: Some(service.meta.namespace.clone()),
            secret: request.secret.clone(),
        };
        let request = Delete { target, dry_run: request.dry_run, ..Delete::default() };
        deletes.push(delete_with(session, request, Placement::default(), claim.clone(), caller));
    }
    let replies: Vec<(Deleted, _)> =
        stream::iter(deletes).buffered(PARALLEL_DELETES).try_collect().await?;

    let mut pruned = Pruned {
        outcome: if services.is_empty() { DeleteOutcome::Absent } else { DeleteOutcome::Deleted },
        names: services.iter().map(|service| service.request_name().to_owned()).collect(),
        findings: spared,
        retry_after: None,
    };
    if let Some((held, _)) =
        replies.into_iter().find(|(reply, _)| reply.outcome == DeleteOutcome::Deleting)
    {
        pruned.findings = held.findings;
        pruned.retry_after = Some(FINALIZER_REQUEUE);
    } else if let Some((finding, left)) = unsettled {
        pruned.findings = vec![finding];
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
    let services = match &request.namespace {
        Some(namespace) => {
            session.may_reach(namespace)?;
            list(namespace).await
        }
        None => cluster_wide_or(&session.default_namespace, list).await,
    };
    let mut services = services.map_err(|failure| {
        cluster.attempt("`list`", "services", &"Listing Services").failed(&failure)
    })?;
    services.retain(|service| {
        service.is_owned_by(&request.owner) && session.reaches(&service.meta.namespace)
    });
    Ok(services)
}
