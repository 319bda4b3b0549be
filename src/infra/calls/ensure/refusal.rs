//! Stores an implementation's error in an annotation, so that it survives Event expiry and restarts.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use crate::{
    infra::{
        Session,
        diagnosis::provider::{self, REFUSAL},
        objects::service::Service,
    },
    model::{Ensure, Reason},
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
    let seen = cluster.observations(service, None, request.view.not_older_than).await;
    let events = seen.events.unwrap_or_default();
    let refusal = provider::refusal_to_store(service, &events, Timestamp::now());
    if refusal == service.stored(REFUSAL) {
        return None;
    }
    let value = refusal.map(|refusal| json!(refusal).to_string());
    match cluster.annotate(service, json!({REFUSAL: value})).await {
        Ok(written) => Some(written),
        // The conflicting change triggers another Ensure.
        Err(error) if error.reason == Reason::Conflict => None,
        Err(error) => {
            tracing::warn!(%error, "cannot store the implementation's refusal");
            None
        }
    }
}
