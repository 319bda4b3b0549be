//! The tenant's kubeconfig Secret, and the session that runs on it.

use super::TenantWorker;
use crate::{
    api::status::CallError,
    capi::{InfraCluster, tenants},
    k8s::{
        ResourceVersion,
        kubeconfig::{Credentials, Fingerprint},
    },
    reconcile::Error,
    report::{Event, ReportReason},
    tenant::session::TenantSession,
};

pub struct TenantConnection {
    secret_version: ResourceVersion,
    fingerprint: Fingerprint,
    pub session: TenantSession,
}

/// Takes the worker's connection, made anew if the credentials have changed. `None` until there are any.
pub async fn take(
    worker: &mut TenantWorker,
    object: &InfraCluster,
    cluster: &str,
) -> Result<Option<TenantConnection>, Error> {
    let secrets = &worker.management.clone().secrets;
    let name = tenants::kubeconfig_secret(&object.meta, cluster);
    let unreadable = |failure| Error::Read("the tenant's kubeconfig Secret", failure);
    worker.subscriptions.push(secrets.subscribe(&name, &worker.wakeup));
    secrets.watch(&name).await.map_err(unreadable)?;
    if let Some(connection) = &worker.connection
        && secrets.is_current(&name, connection.secret_version).await
    {
        return Ok(worker.connection.take());
    }
    let Some(secret) = secrets.read(&name).await.map_err(unreadable)? else {
        worker.connection = None;
        let message = tenants::missing_secret(&name);
        worker.warn(object, Event::warning(ReportReason::SecretNotFound, &message)).await;
        return Ok(None);
    };
    let credentials =
        Credentials::read(&secret, tenants::KUBECONFIG_KEY).map_err(CallError::from)?;
    let fingerprint = credentials.fingerprint;
    let session = match worker.connection.take() {
        Some(connection) if connection.fingerprint == fingerprint => connection.session,
        _ => TenantSession::new(
            credentials.single_connection_client().await.map_err(CallError::from)?,
            worker.wakeup.clone(),
        ),
    };
    Ok(Some(TenantConnection {
        secret_version: secret.metadata.resource_version,
        fingerprint,
        session,
    }))
}
