//! Reads a cluster's VMs from the shared watches.

use std::sync::Arc;

use tokio::sync::Notify;

use super::slice_sync::vmis_in;
use crate::{
    infra::{Session, backends::instances, diagnosis::describe::cannot_inspect},
    k8s::{Key, Subscription},
    model::{Instances, Result, WatchInstances},
};

/// Until the subscriptions are dropped, `wakeup` is notified when the result may have changed.
pub async fn instances(
    session: &Session,
    request: &WatchInstances,
    wakeup: &Arc<Notify>,
) -> Result<(Instances, Vec<Subscription>)> {
    let cluster = &session.cluster;
    let target = &request.target;
    let namespace = session.place(target)?.namespace;
    let scope = Key::scope(&namespace);
    let mut subscriptions: Vec<_> = [&cluster.signals, &cluster.backend_signals]
        .map(|signals| signals.subscribe(scope.clone(), wakeup))
        .into();
    let secrets = &session.registry.secrets;
    subscriptions.extend(target.secret.iter().map(|secret| secrets.subscribe(secret, wakeup)));

    let subject = format!("The VMs in the namespace {namespace}");
    let mut vmis = vmis_in(cluster, &namespace, &subject).await?;
    let is_shared = session.is_borrowed() && namespace != target.owner.namespace;
    vmis.retain(|vmi| instances::belongs(vmi, request, is_shared));
    let (hosts, finding) = match cluster.nodes.cache("").await {
        Ok(hosts) => (Some(hosts), None),
        Err(failure) if failure.is_forbidden() => {
            (None, Some(cannot_inspect("the VMs' zones and regions", "nodes", &failure)))
        }
        Err(failure) => {
            return Err(cluster.attempt("`list` and `watch`", "nodes", &subject).failed(&failure));
        }
    };
    let instances = vmis.iter().map(|vmi| {
        let host = hosts.as_ref().zip(vmi.status.node_name.as_ref());
        let host = host.and_then(|(hosts, name)| hosts.get(&Key::new("", name)));
        let topology = host.map(|host| host.metadata.labels.clone()).unwrap_or_default();
        instances::describe(vmi, request.interface.as_deref(), topology)
    });
    Ok((Instances { instances: instances.collect(), finding }, subscriptions))
}
