//! Counts the load balancers whose owner is gone. They are never deleted unasked: after a
//! `clusterctl move` they are another management cluster's.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    time::Duration,
};

use tokio::time::sleep;

use crate::{
    api::v1,
    capi::{Adapter, InfraCluster, KUBEVIRT, Subject, TENANT_OWNER},
    k8s::{Failure, Key, Record, Source, Stamp},
    reconcile::{Context, Store},
    telemetry::metrics::METRICS,
};

const FIRST: Duration = Duration::from_secs(10);
const PERIOD: Duration = Duration::from_mins(1);

type Stores<'a> = [(&'static Adapter, &'a Store<InfraCluster>)];

/// The infra namespaces that objects use, by their own namespace and their Secret.
type Places = HashMap<(String, Option<v1::SecretRef>), BTreeSet<String>>;

pub async fn count(context: &Context, stores: &Stores<'_>) {
    // Kept, since an orphan can be the last user of its credentials.
    let mut places = Places::new();
    sleep(FIRST.min(context.resync)).await;
    loop {
        for (adapter, store) in stores {
            for object in store.under(&Key::default()) {
                if let Some(placement) = (Subject { adapter, object: &object }).recorded() {
                    places
                        .entry((object.meta.namespace.clone(), object.secret()))
                        .or_default()
                        .insert(placement.namespace);
                }
            }
        }
        match orphans(context, stores, &list(context, &mut places).await).await {
            Ok(count) => drop(METRICS.orphans.set(count.try_into().unwrap_or(i64::MAX))),
            Err(failure) => tracing::warn!(%failure, "cannot count the orphans"),
        }
        sleep(PERIOD.min(context.resync)).await;
    }
}

/// Each load balancer's owner, by its place. Credentials that fail have their own alerts.
async fn list(context: &Context, places: &mut Places) -> HashSet<(v1::Owner, String)> {
    let mut owned = HashSet::new();
    for ((namespace, secret), infra_namespaces) in places.clone() {
        // Listing every namespace would have credentials for one of them cache the whole cluster.
        let only =
            if infra_namespaces.len() == 1 { infra_namespaces.first().cloned() } else { None };
        let request = v1::ListLoadBalancersRequest {
            owner: Some(v1::Owner { namespace: namespace.clone(), ..Default::default() }),
            namespace: only.unwrap_or_default(),
            kubeconfig_secret: secret.clone(),
            page_size: 250,
            ..Default::default()
        };
        match context.client.list(request).await {
            Err(error) if error.is_outage() => tracing::debug!(%error, "cannot look for orphans"),
            Ok(balancers) if !balancers.is_empty() => {
                owned.extend(balancers.iter().filter_map(|balancer| {
                    Some((
                        balancer.owner()?.clone(),
                        format!("{}/{}", balancer.namespace(), balancer.service_name),
                    ))
                }))
            }
            _ => drop(places.remove(&(namespace, secret))),
        }
    }
    owned
}

async fn orphans(
    context: &Context,
    stores: &Stores<'_>,
    owned: &HashSet<(v1::Owner, String)>,
) -> Result<usize, Failure> {
    let mut count = 0;
    for (adapter, store) in stores {
        let is_of_kind = |owner: &v1::Owner| {
            owner.kind == adapter.kind.name
                || (owner.kind == TENANT_OWNER && adapter.kind.name == KUBEVIRT.kind.name)
        };
        let owners = owned.iter().filter(|(owner, _)| is_of_kind(owner));
        let mut missing: Vec<_> =
            owners.map(|(owner, _)| Key::new(&owner.namespace, &owner.name)).collect();
        missing.retain(|key| store.get(key).is_none());
        if missing.is_empty() {
            continue;
        }
        // The store has only the objects that are infralb's, and an owner can have stopped being so.
        let source = Source::new(adapter.kind, context.namespace.as_deref().unwrap_or_default());
        let existing: HashSet<_> = match context.api.list::<Stamp>(&source.only_metadata()).await {
            Err(failure) if failure.is_unserved() => HashSet::new(),
            objects => objects?.iter().map(Record::key).collect(),
        };
        count += missing.iter().filter(|key| !existing.contains(key)).count();
    }
    Ok(count)
}
