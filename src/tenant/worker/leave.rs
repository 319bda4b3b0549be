//! The deletion of a cluster.

use serde_json::json;

use super::{FINALIZER, Result, TenantWorker, placement::tenant};
use crate::{
    api::{status::CallError, v1},
    controller::{ABANDON, InfraCluster, switch},
    reconcile::{Cause, Next, Status},
    tenant::mapping::Tenant,
};

impl TenantWorker {
    /// Deletes the cluster's load balancers without asking the tenant, whose API may be gone.
    pub(super) async fn finalize(&mut self, object: &InfraCluster) -> Result<Next> {
        if let Some((.., mut session)) = self.session.take() {
            session.stop_serving().await;
        }
        let abandon = switch(&object.meta, ABANDON) == Ok(true);
        let tenant = tenant(object, "");
        let doubt = self.shared.context.client.in_doubt(&tenant.owner).filter(|_| !abandon);
        let obstacle = match self.delete_all(&tenant).await {
            Err(error) if !abandon => return Err(error.into()),
            Err(error) => Some(Cause::of_error(&error)),
            Ok(held) => held,
        };
        match obstacle {
            Some(cause) if abandon => {
                let message = format!(
                    "The load balancers of tenant Services may be left behind on the infra cluster: {}",
                    cause.message
                );
                self.tell(object, "Abandoned", &message).await;
            }
            Some(cause) => {
                self.tell(object, &cause.reason, &format!("Deletion waits: {}", cause.message))
                    .await;
                return Ok(Next::OnChange);
            }
            None if let Some(left) = doubt => return Ok(Next::After(left)),
            None => {}
        }
        self.write(
            object,
            json!({"metadata": {"finalizers": object.meta.finalizers_with(None, &[FINALIZER])}}),
        )
        .await?;
        Ok(Next::Forget)
    }

    /// Returns what holds one of them, and then follows that one.
    async fn delete_all(
        &mut self,
        tenant: &Tenant,
    ) -> std::result::Result<Option<Cause>, CallError> {
        let client = &self.shared.context.client;
        let mut held = None;
        for balancer in client.list(tenant.list()).await? {
            let target = v1::LoadBalancerRef {
                namespace: balancer.namespace().to_owned(),
                ..tenant.target(balancer.service_name)
            };
            if held.is_none() {
                self.follow.before_call(client, &target).await;
            }
            let reply = client
                .delete(v1::DeleteLoadBalancerRequest { r#ref: Some(target), ..Default::default() })
                .await?;
            held = held.or(Cause::of_findings(Status::False, &reply.findings));
        }
        Ok(held)
    }
}
