//! Counts the load balancers whose owner is gone.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    time::Duration,
};

use tokio::time::sleep;

use crate::{
    api::v1,
    capi::{Adapter, InfraCluster, Subject, TenantPlacement, orphans},
    k8s::{Failure, Key},
    reconcile::{Context, Store},
    telemetry::metrics::METRICS,
};

const FIRST: Duration = Duration::from_secs(10);
const PERIOD: Duration = Duration::from_mins(1);

type Stores<'a> = [(&'static Adapter, &'a Store<InfraCluster>)];

/// The infra namespaces that objects use, by their own namespace and their Secret.
type Places = HashMap<(String, Option<v1::SecretRef>), BTreeSet<String>>;

/// The load balancers whose owner no store has, as that owner and the Service.
type Suspects = HashSet<(v1::Owner, Key)>;

pub async fn count(context: &Context, stores: &Stores<'_>) {
    // Kept, since an orphan can be the last user of its credentials.
    let mut places = Places::new();
    // Each namespace of `--namespace` adds its own count.
    let mut counted = 0;
    sleep(FIRST.min(context.resync)).await;
    loop {
        for (adapter, store) in stores {
            for object in store.under(&Key::default()) {
                let mut add = |secret, namespace| {
                    places
                        .entry((object.meta.namespace.clone(), secret))
                        .or_default()
                        .insert(namespace);
                };
                if let Some(placement) = (Subject { adapter, object: &object }).recorded() {
                    add(object.secret(), placement.namespace);
                }
                let tenants = TenantPlacement::of(&object.meta);
                if !tenants.namespace.is_empty() {
                    add(tenants.credentials(&object), tenants.namespace);
                }
            }
        }
        match count_gone(context, &suspects(context, stores, &mut places).await).await {
            Ok(count) => {
                let count = count.try_into().unwrap_or(i64::MAX);
                METRICS.orphans.inc_by(count - counted);
                counted = count;
            }
            Err(failure) => tracing::warn!(%failure, "cannot count the orphans"),
        }
        sleep(PERIOD.min(context.resync)).await;
    }
}

/// Credentials that fail have their own alerts.
async fn suspects(context: &Context, stores: &Stores<'_>, places: &mut Places) -> Suspects {
    let mut suspects = Suspects::new();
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
        let mut has_any = false;
        let listed = context.client.list_each(request, |balancer| {
            has_any = true;
            if let Some(owner) = balancer.owner()
                && !is_stored(stores, owner)
            {
                let service = Key::new(balancer.namespace(), &balancer.service_name);
                suspects.insert((owner.clone(), service));
            }
        });
        match listed.await {
            Err(error) if error.is_outage() => tracing::debug!(%error, "cannot look for orphans"),
            Ok(()) if has_any => {}
            _ => drop(places.remove(&(namespace, secret))),
        }
    }
    suspects
}

fn is_stored(stores: &Stores<'_>, owner: &v1::Owner) -> bool {
    let kind = orphans::adapter_of(owner).map(|adapter| adapter.kind.name);
    let key = Key::new(&owner.namespace, &owner.name);
    stores
        .iter()
        .any(|(adapter, store)| kind == Some(adapter.kind.name) && store.get(&key).is_some())
}

/// The stores have only the objects that are infralb's, and an owner can have stopped being so.
async fn count_gone(context: &Context, suspects: &Suspects) -> Result<usize, Failure> {
    let owners: Vec<_> = suspects.iter().map(|(owner, _)| owner).collect();
    let namespace = context.namespace.as_deref().unwrap_or_default();
    let gone = orphans::gone(&context.api, namespace, &owners).await?;
    Ok(owners.iter().filter(|owner| gone.contains(*owner)).count())
}
