//! Counts the load balancers whose owner is gone.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{
    api::v1,
    capi::{Adapter, InfraCluster, TenantPlacement, orphans},
    k8s::{Failure, Key},
    reconcile::{Context, Store},
    telemetry::metrics::METRICS,
};

const INITIAL_DELAY: Duration = Duration::from_secs(10);
const PERIOD: Duration = Duration::from_mins(1);

type Stores<'a> = [(&'static Adapter, &'a Store<InfraCluster>)];

/// The objects' own namespace, and their Secret.
type Users = (String, Option<v1::SecretRef>);

/// The infra namespace that objects use, which is empty if they use several. A cluster-wide List
/// would make the server cache the whole cluster, so that is asked for only then.
type Places = HashMap<Users, String>;

fn add(places: &mut Places, users: Users, namespace: &str) {
    let known = places.entry(users).or_insert_with(|| namespace.into());
    if known != namespace {
        known.clear();
    }
}

/// The owner and Service of each load balancer whose owner is in no store.
type Suspects = HashSet<(v1::Owner, Key)>;

/// The credentials and infra namespaces that reconciles have used since the last count.
#[derive(Default)]
pub struct Used(Mutex<Places>);

impl Used {
    pub fn add(&self, owners: &str, secret: Option<v1::SecretRef>, namespace: &str) {
        if !namespace.is_empty() {
            add(&mut self.0.lock(), (owners.into(), secret), namespace);
        }
    }
}

pub async fn count(context: &Context, stores: &Stores<'_>, used: &Used) {
    // Kept across counts, since no object may name an orphan's credentials any more.
    let mut places = Places::new();
    // This task's share of the gauge. There is one task for each `--namespace`.
    let mut counted = 0;
    sleep(INITIAL_DELAY.min(context.resync)).await;
    loop {
        for object in stores.iter().flat_map(|(_, store)| store.under(&Key::default())) {
            let tenants = TenantPlacement::of(&object.meta);
            used.add(&object.meta.namespace, tenants.credentials(&object), &tenants.namespace);
        }
        for (users, namespace) in std::mem::take(&mut *used.0.lock()) {
            add(&mut places, users, &namespace);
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

/// Skips credentials that fail, which other alerts cover.
async fn suspects(context: &Context, stores: &Stores<'_>, places: &mut Places) -> Suspects {
    let mut suspects = Suspects::new();
    for ((namespace, secret), infra_namespace) in places.clone() {
        let request = v1::ListLoadBalancersRequest {
            owner: Some(v1::Owner { namespace: namespace.clone(), ..Default::default() }),
            namespace: infra_namespace,
            kubeconfig_secret: secret.clone(),
            page_size: 250,
            ..Default::default()
        };
        let mut has_any = false;
        let listed = context.client.list_each(request, |balancer| {
            has_any = true;
            if let Some(owner) = balancer.owner()
                && !balancer.managed_elsewhere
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

/// Asks the API server, since the stores lack objects that still exist but are no longer managed.
async fn count_gone(context: &Context, suspects: &Suspects) -> Result<usize, Failure> {
    let owners: Vec<_> = suspects.iter().map(|(owner, _)| owner).collect();
    let namespace = context.namespace.as_deref().unwrap_or_default();
    let gone = orphans::gone(&context.api, namespace, &owners).await?;
    Ok(owners.iter().filter(|owner| gone.contains(*owner)).count())
}
