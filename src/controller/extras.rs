//! Deletes CAPK's extra resources with their cluster.

use futures::future::join_all;
use serde::Deserialize;

use crate::{
    capi::{CLUSTER_NAME, FINALIZER, KUBEVIRT, Subject, extras},
    k8s::{Api, Failure, Kind, Meta, Mode, Source},
    model::text::some_of,
    reconcile::{Error, record_event},
    report::{Event, ReportReason},
};

#[derive(Deserialize)]
struct Extra {
    metadata: Meta,
}

/// Whether this is a KubevirtCluster under deletion that infralb has to finalize.
pub fn are_due(Subject { adapter, object }: Subject) -> bool {
    let meta = &object.meta;
    adapter.kind.name == KUBEVIRT.kind.name
        && meta.is_deleting()
        && object.is_managed()
        && (meta.has_finalizer(FINALIZER) || meta.has_finalizer(adapter.upstream_finalizer))
}

/// What the controller may not list or delete is named in one Event, and does not block the
/// cluster's deletion.
pub async fn delete(api: &Api, subject: Subject<'_>) -> Result<(), Error> {
    let meta = &subject.object.meta;
    let Some(cluster) = subject.cluster_name() else { return Ok(()) };
    let selector = format!("{CLUSTER_NAME}={cluster},{}", extras::SELECTOR);
    let deletions = extras::KINDS.map(|kind| delete_all(api, kind, &meta.namespace, &selector));
    let mut left = Vec::new();
    for (kind, result) in extras::KINDS.iter().zip(join_all(deletions).await) {
        left.extend(result.map_err(|failure| Error::Write(kind.name, failure))?);
    }
    if let Some((_, failure)) = left.first() {
        let names: Vec<_> = left.iter().map(|(name, _)| name).collect();
        let message = format!(
            "Of CAPK's extra resources, which have the labels {selector}, these stay: {}. Delete them. Then grant the controller `list` and `delete` on those kinds, or start it with --delete-extra-resources=false. The first refusal was: {failure}",
            some_of(&names)
        );
        let event = Event::warning(ReportReason::Abandoned, &message);
        record_event(api, subject.adapter.kind, meta, &event).await;
    }
    Ok(())
}

/// Returns what stays because it is forbidden, each with its refusal.
async fn delete_all(
    api: &Api,
    kind: Kind,
    namespace: &str,
    selector: &str,
) -> Result<Vec<(String, Failure)>, Failure> {
    let source = Source::new(kind, namespace).labels(selector).only_metadata();
    let found = match api.list(&source).await {
        Err(failure) if failure.is_forbidden() => {
            return Ok(vec![(format!("any {}", kind.name), failure)]);
        }
        found => found?,
    };
    let mut left = Vec::new();
    for Extra { metadata } in found {
        match api.delete(&kind.one(namespace, &metadata.name), &metadata, Mode::Store).await {
            Err(failure) if failure.is_forbidden() => {
                left.push((format!("the {} {}", kind.name, metadata.name), failure));
            }
            Err(failure) if failure.is_not_found() => {}
            result => result?,
        }
    }
    Ok(left)
}
