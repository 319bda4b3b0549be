//! The watch subscriptions of a task that follows one load balancer.

use std::sync::Arc;

use tokio::sync::Notify;

use crate::{
    infra::{Session, access::cluster},
    k8s::{Key, Subscription},
    model::{Place, Target},
};

/// Notifies `wakeup` of changes to the Service of `target`, and to its Secret.
pub(super) fn subscribe(
    session: &Session,
    target: &Target,
    place: &Place,
    wakeup: &Arc<Notify>,
) -> Vec<Subscription> {
    let services = keys(target, place).map(|key| session.cluster.signals.subscribe(key, wakeup));
    let secret =
        target.secret.as_ref().map(|secret| session.registry.secrets.subscribe(secret, wakeup));
    services.chain(secret).collect()
}

/// Like [`subscribe`], for the Service's EndpointSlices and the VMIs of its namespace.
pub(super) fn subscribe_to_backends(
    session: &Session,
    target: &Target,
    place: &Place,
    wakeup: &Arc<Notify>,
) -> impl Iterator<Item = Subscription> {
    keys(target, place).map(|key| session.cluster.backend_signals.subscribe(key, wakeup))
}

fn keys(target: &Target, place: &Place) -> impl Iterator<Item = Key> + use<> {
    let underived = Session::underived_place(target, place);
    [cluster::key(place)].into_iter().chain(underived.as_ref().map(cluster::key))
}
