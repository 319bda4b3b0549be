//! Keeps the API's `owner_placement` on the KubevirtCluster. Nothing is stored on a tenant's own
//! Services, where the tenant could change it.

use std::{sync::Arc, time::Duration};

use tokio::sync::Mutex;

use super::mapping::Tenant;
use crate::{
    api::{client::Client, retry_after},
    capi::{InfraCluster, TenantPlacement, tenants::FINALIZER},
    k8s::Key,
    reconcile::{Error, Handle, MAX_CALLS, Objects, Writer},
};

pub struct OwnerPlacement {
    objects: Arc<Objects<InfraCluster>>,
    key: Key,
    /// Held during a write, so that the tasks of many new Services make only one.
    writer: Mutex<Writer>,
}

impl OwnerPlacement {
    pub fn new(objects: Arc<Objects<InfraCluster>>, key: Key) -> Self {
        Self { objects, key, writer: Mutex::default() }
    }

    pub fn get(&self) -> String {
        let object = self.objects.store.get(&self.key);
        object.map(|object| TenantPlacement::of(&object.meta).placement).unwrap_or_default()
    }

    /// Stores `reply`, unless another task has replaced `sent` meanwhile.
    pub async fn replace(&self, sent: &str, reply: String) -> Result<(), Error> {
        let writer = &mut *self.writer.lock().await;
        let object = self.objects.get(&self.key).await?;
        let object =
            object.filter(|object| object.meta.has_finalizer(FINALIZER)).ok_or(Error::Unsettled)?;
        let recorded = TenantPlacement::of(&object.meta);
        let is_due = recorded.placement == sent && reply != sent;
        let patch = is_due.then(|| TenantPlacement { placement: reply, ..recorded }.patch());
        Handle { objects: &self.objects, object, writer }.patch(patch).await
    }

    /// Claims the tenant's load balancers for this management cluster, as after `clusterctl move`.
    /// Returns how much longer an Ensure can still create one.
    pub async fn claim(&self, client: &Client, tenant: &Tenant) -> Result<Option<Duration>, Error> {
        for _ in 0..MAX_CALLS {
            let sent = self.get();
            let reply = client.claim(tenant.claim(&sent)).await?;
            if reply.placement == sent {
                return Ok(retry_after(reply.creates_end_in));
            }
            self.replace(&sent, reply.placement).await?;
        }
        Err(Error::Unsettled)
    }
}
