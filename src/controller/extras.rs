//! Deletes CAPK's extra resources with their cluster.

use serde::Deserialize;

use crate::{
    capi::{CLUSTER_NAME, FINALIZER, KUBEVIRT, Subject, extras},
    k8s::{Api, Failure, Kind, Meta, Mode, Source},
    reconcile::{Error, record_event},
    report::{Event, ReportReason},
};

#[derive(Deserialize)]
struct Extra {
    metadata: Meta,
}

/// Whether the object is being deleted, and it falls to infralb to finish that.
pub fn are_due(Subject { adapter, object }: Subject) -> bool {
    let meta = &object.meta;
    adapter.kind.name == KUBEVIRT.kind.name
        && meta.is_deleting()
        && object.is_managed()
        && (meta.has_finalizer(FINALIZER) || meta.has_finalizer(adapter.upstream_finalizer))
}

/// A lack of permission is reported, and does not hold the cluster's deletion.
pub async fn delete(api: &Api, subject: Subject<'_>) -> Result<(), Error> {
    let meta = &subject.object.meta;
    let Some(cluster) = subject.cluster_name() else { return Ok(()) };
    let selector = format!("{CLUSTER_NAME}={cluster},{}", extras::SELECTOR);
    for kind in extras::KINDS {
        match delete_all(api, kind, &meta.namespace, &selector).await {
            Err(failure) if failure.is_forbidden() => {
                let message = format!(
                    "The {} with the labels {selector} were left behind: {failure}. Delete them, and grant the controller `list` and `delete` on that kind.",
                    kind.plural
                );
                let event = Event::warning(ReportReason::Abandoned, &message);
                record_event(api, subject.adapter.kind, meta, &event).await;
            }
            result => result.map_err(|failure| Error::Write(kind.name, failure))?,
        }
    }
    Ok(())
}

async fn delete_all(api: &Api, kind: Kind, namespace: &str, selector: &str) -> Result<(), Failure> {
    let source = Source::new(kind, namespace).labels(selector).only_metadata();
    for Extra { metadata } in api.list(&source).await? {
        api.delete(&kind.one(namespace, &metadata.name), &metadata, Mode::Store).await?;
    }
    Ok(())
}
