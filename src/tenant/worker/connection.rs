//! The tenant's kubeconfig Secret, and the session that runs on it.

use super::{Result, TenantWorker};
use crate::{
    api::status::CallError,
    controller::{InfraCluster, KUBEVIRT},
    k8s::{
        Failure, ResourceVersion,
        kubeconfig::{Credentials, Fingerprint},
    },
    model::SecretRef,
    reconcile::{Next, Subject, emit},
    tenant::session::Session,
};

impl TenantWorker {
    pub(super) async fn unreachable(
        &mut self,
        object: &InfraCluster,
        session: &Session,
        failure: &Failure,
    ) -> Next {
        let message = format!(
            "The tenant cluster at {} cannot be read ({failure}). Its load balancers stay as they are. This passes once its API server is up and accepts its kubeconfig Secret.",
            session.api.server()
        );
        // By reason alone: the words of a dead connection vary.
        if self.is_news("TenantUnreachable") {
            emit(
                &self.shared.context.api,
                Subject(KUBEVIRT.kind, &object.meta),
                true,
                "TenantUnreachable",
                &message,
            )
            .await;
        }
        Next::Retry
    }

    /// Takes the session, made anew if the credentials have changed. `None` until there are any.
    pub(super) async fn connect(
        &mut self,
        object: &InfraCluster,
        cluster: &str,
    ) -> Result<Option<(ResourceVersion, Fingerprint, Session)>> {
        let (secrets, name) = (
            &self.shared.secrets,
            SecretRef {
                namespace: object.meta.namespace.clone(),
                name: format!("{cluster}-kubeconfig"),
            },
        );
        self.changes.push(secrets.subscribe(&name, &self.wakeup));
        secrets.watch(&name).await?;
        if let Some((version, ..)) = self.session
            && secrets.is_current(&name, version).await
        {
            return Ok(self.session.take());
        }
        let Some(secret) = secrets.read(&name).await? else {
            self.session = None;
            let message = format!(
                "Tenant Services wait for {name}, which Cluster API makes with the control plane."
            );
            self.tell(object, "SecretNotFound", &message).await;
            return Ok(None);
        };
        let as_call = |error| CallError::from(tonic::Status::from(error));
        let credentials = Credentials::read(&secret, "value").map_err(as_call)?;
        let session = match self.session.take() {
            Some((_, fingerprint, session)) if fingerprint == credentials.fingerprint => session,
            _ => Session::new(credentials.client().await.map_err(as_call)?, self.wakeup.clone()),
        };
        Ok(Some((secret.metadata.resource_version, credentials.fingerprint, session)))
    }
}
