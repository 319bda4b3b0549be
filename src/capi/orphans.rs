//! Which load balancers are orphans: those whose owner is an InfraCluster that no longer exists.
//! They are never deleted unasked: a restore can bring the owner back.

use std::collections::HashSet;

use super::{ADAPTERS, Adapter, KUBEVIRT, TENANT_OWNER};
use crate::{
    api::v1,
    k8s::{Api, Failure, Key, Record, Source, Stamp},
};

/// The kind of object that `owner` stands for. `None` for an owner that is another program's.
pub fn adapter_of(owner: &v1::Owner) -> Option<&'static Adapter> {
    let kind = if owner.kind == TENANT_OWNER { KUBEVIRT.kind.name } else { &owner.kind };
    ADAPTERS.into_iter().find(|adapter| adapter.kind.name == kind)
}

/// The `suspects` whose object does not exist. Call this after listing their load balancers, so
/// that a newly created cluster is not mistaken for a deleted one. `namespace` is empty for all.
pub async fn gone<'a>(
    api: &Api,
    namespace: &str,
    suspects: &[&'a v1::Owner],
) -> Result<HashSet<&'a v1::Owner>, Failure> {
    let mut gone = HashSet::new();
    for adapter in ADAPTERS {
        let mut owners = suspects.to_vec();
        owners
            .retain(|owner| adapter_of(owner).is_some_and(|of| of.kind.name == adapter.kind.name));
        if owners.is_empty() {
            continue;
        }
        let source = Source::new(adapter.kind, namespace).only_metadata();
        let existing: HashSet<_> = match api.list::<Stamp>(&source).await {
            Err(failure) if failure.is_unserved() => HashSet::new(),
            objects => objects?.iter().map(Record::key).collect(),
        };
        owners.retain(|owner| !existing.contains(&Key::new(&owner.namespace, &owner.name)));
        gone.extend(owners);
    }
    Ok(gone)
}
