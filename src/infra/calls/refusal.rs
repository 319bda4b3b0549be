//! Keeps an implementation's refusal on the Service, where it outlasts its Event and this process.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use crate::{
    infra::{
        Session,
        provider::{self, REFUSAL},
        service::Service,
    },
    k8s::{Kind, Mode},
    model::Ensure,
};

/// Updates `service` if it writes. A failure costs only the record, so it does not fail the call.
pub async fn store(session: &Session, request: &Ensure, service: &mut Arc<Service>) {
    if !request.dry_run
        && provider::may_store_refusal(service)
        && service.is_owned_by(&request.target.owner)
        && let Some(written) = Box::pin(write(session, request, service)).await
    {
        *service = written;
    }
}

async fn write(session: &Session, request: &Ensure, service: &Service) -> Option<Arc<Service>> {
    let cluster = &session.cluster;
    let seen = cluster.surroundings(service, None, request.view.not_older_than).await;
    let events = seen.events.unwrap_or_default();
    let refusal = provider::refusal_to_store(service, &events, Timestamp::now());
    if refusal == service.stored(REFUSAL) {
        return None;
    }
    let value = refusal.map(|refusal| json!(refusal).to_string());
    let patch = json!({"metadata": {"annotations": {REFUSAL: value}}});
    let path = Kind::SERVICE.one(&service.meta.namespace, &service.meta.name);
    match cluster.api.patch(&path, &service.meta, patch, Mode::Store).await {
        Ok(written) => Some(cluster.remember(written.object)),
        // The change that came first brings another Ensure.
        Err(failure) if failure.is_conflict() => None,
        Err(failure) => {
            tracing::warn!(service = %service.meta.key(), %failure, "cannot store the implementation's refusal");
            None
        }
    }
}
