//! Decides where a tenant's load balancers belong. A Service reaches only the VMs of its namespace.

use std::sync::Arc;

use super::objects::Machine;
use crate::{
    api::v1,
    capi::{InfraCluster, TenantPlacement},
    model::SecretRef,
};

/// The distinct locations of the worker machines, or of the other machines if there are no workers.
pub fn of_machines(object: &InfraCluster, machines: &[Arc<Machine>]) -> Vec<TenantPlacement> {
    let has_workers = machines.iter().any(|machine| machine.facts.is_worker);
    let chosen = machines.iter().filter(|machine| machine.facts.is_worker == has_workers);
    let places = distinct(object, chosen).into_iter();
    places.map(|place| TenantPlacement { provisional: !has_workers, ..place }).collect()
}

/// Every location that can have a VM of the cluster.
pub fn of_vms(object: &InfraCluster, machines: &[Arc<Machine>]) -> Vec<TenantPlacement> {
    if machines.is_empty() { vec![guess(object)] } else { distinct(object, machines.iter()) }
}

/// An empty namespace is the default one of the credentials.
fn distinct<'a>(
    object: &InfraCluster,
    machines: impl Iterator<Item = &'a Arc<Machine>>,
) -> Vec<TenantPlacement> {
    let in_full = |namespace: &str, name: &str| SecretRef {
        namespace: if namespace.is_empty() { &object.meta.namespace } else { namespace }.into(),
        name: name.into(),
    };
    let cluster_secret = object.secret().map(|secret| in_full(&secret.namespace, &secret.name));
    let mut places = Vec::new();
    for machine in machines {
        let own =
            machine.facts.secret.as_ref().map(|secret| in_full(&secret.namespace, &secret.name));
        let place = TenantPlacement {
            namespace: machine.facts.vm_namespace.clone(),
            secret: if own == cluster_secret { None } else { own },
            ..TenantPlacement::default()
        };
        if !places.contains(&place) {
            places.push(place);
        }
    }
    places
}

/// For a cluster that has no machine yet, as with a hosted control plane.
pub fn guess(object: &InfraCluster) -> TenantPlacement {
    TenantPlacement {
        namespace: object.template_namespace(),
        provisional: true,
        ..TenantPlacement::default()
    }
}

/// Whether `balancers`, which are at `recorded`, may be deleted and made again elsewhere. That
/// changes their addresses, so it is only for those that were placed on a guess and reach no VM.
pub fn may_move(recorded: &TenantPlacement, balancers: &[v1::LoadBalancer]) -> bool {
    balancers.iter().all(|balancer| {
        balancer.state() == v1::State::Deleting
            || (recorded.provisional && balancer.backends.is_some_and(|count| count.total == 0))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn load_balancers_move_only_from_a_guess_and_only_if_they_are_known_to_reach_no_vm() {
        for (provisional, totals, moves) in [
            (false, &[][..], true),
            (false, &[Some(0)], false),
            (true, &[Some(0), Some(0)], true),
            (true, &[Some(0), Some(1)], false),
            (true, &[None], false),
        ] {
            let balancers = totals.iter().map(|total| v1::LoadBalancer {
                backends: total.map(|total| v1::BackendCount { ready: 0, total }),
                ..Default::default()
            });
            let recorded = TenantPlacement { provisional, ..TenantPlacement::default() };
            assert_eq!(may_move(&recorded, &balancers.collect::<Vec<_>>()), moves, "{totals:?}");
        }
    }
}
