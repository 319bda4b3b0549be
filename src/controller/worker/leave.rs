//! The two ways out: deletion, and the hand-back to upstream's controller.

use serde_json::json;

use super::{ClusterWorker, Result, Seen};
use crate::{
    api::v1,
    controller::{
        intent::{Identity, Intent, owner, target},
        object::{FINALIZER, InfraCluster},
        options::{ABANDON, DELETE_NAMESPACE, switch},
        placement::Placement,
        status,
    },
    reconcile::{Cause, Next, Status},
};

impl ClusterWorker {
    pub(super) async fn finalize(&mut self, object: &InfraCluster) -> Result<Next> {
        let (shared, meta) = (self.shared.clone(), &object.meta);
        let identity = Identity::new(shared.adapter, object);
        let users = meta.annotation("infralb.io/existing-service").map(str::trim);
        let recorded = Placement::of(meta).ok().flatten().filter(|recorded| !recorded.existing);
        let placement = recorded.or_else(|| {
            identity
                .map(Identity::default_placement)
                .filter(|usual| Some(usual.service.as_str()) != users)
        });
        if let Some(placement) = placement {
            let abandon = switch(meta, ABANDON) == Ok(true);
            let target = target(shared.adapter, object, &placement);
            if !abandon {
                self.follow.before_call(&shared.context.client, &target).await;
            }
            let request = v1::DeleteLoadBalancerRequest {
                r#ref: Some(target),
                delete_empty_namespace: switch(meta, DELETE_NAMESPACE) == Ok(true),
                adopt_if: identity.and_then(Identity::take_over).filter(|_| object.is_managed()),
                ..Default::default()
            };
            let doubt =
                shared.context.client.in_doubt(&owner(shared.adapter, object)).filter(|_| !abandon);
            let reply = shared.context.client.delete(request).await;
            let findings = reply
                .as_ref()
                .ok()
                .and_then(|reply| Cause::of_findings(Status::False, &reply.findings));
            let obstacle = match (reply.map(|reply| reply.outcome()), findings, doubt) {
                (Err(error), ..) => Some((Cause::of_error(&error), Some(Next::Retry))),
                (Ok(v1::DeleteOutcome::Deleting), held, _) => Some((
                    held.unwrap_or_else(|| {
                        Cause::new(Status::False, "FinalizerPending", "The Service is going.")
                    }),
                    None,
                )),
                (_, _, Some(left)) => return Ok(Next::After(left)),
                (Ok(_), kept, _) => {
                    if let Some(kept) = kept {
                        self.event(object, true, &kept.reason, &kept.message).await;
                    }
                    None
                }
            };
            match obstacle {
                Some((cause, _)) if abandon => {
                    let message = format!(
                        "The Service {}/{} may be left behind on the infra cluster: {}",
                        placement.namespace, placement.service, cause.message
                    );
                    self.event(object, true, "Abandoned", &message).await;
                }
                Some((cause, next)) => {
                    let message = format!(
                        "Deletion waits: {} To give up on the Service, set {ABANDON}: \"true\".",
                        cause.message
                    );
                    let reported = self
                        .report(&Cause::new(cause.status, &cause.reason, &message), Seen::No)
                        .await?;
                    return Ok(next.unwrap_or(reported));
                }
                None => {}
            }
        }
        // With `managed-by` set, upstream would never remove its own.
        let done: &[&str] = if object.is_managed() {
            &[FINALIZER, shared.adapter.upstream_finalizer]
        } else {
            &[FINALIZER]
        };
        self.write(
            object,
            "",
            json!({"metadata": {"finalizers": meta.finalizers_with(None, done)}}),
        )
        .await?;
        Ok(Next::Forget)
    }

    /// Cleans up after an object that went in spite of the finalizer. `None` once that is done.
    pub(super) async fn delete_what_is_owed(&self) -> Result<Option<Next>> {
        let (client, owed) = (&self.shared.context.client, &self.shared.owed);
        let Some(request) = owed.lock().get(&self.key).cloned() else { return Ok(None) };
        let doubt =
            request.r#ref.as_ref().and_then(|target| client.in_doubt(target.owner.as_ref()?));
        match client.delete(request).await {
            Err(error) if error.is_outage() => return Err(error.into()),
            // There is no object left to show it on, and a successor must not wait for ever.
            Err(error) => {
                tracing::warn!(object = %self.key, %error, "the object is gone, and its Service may be left behind");
            }
            Ok(_) if let Some(left) = doubt => return Ok(Some(Next::After(left))),
            Ok(_) => {}
        }
        owed.lock().remove(&self.key);
        Ok(None)
    }

    pub(super) async fn hand_back(&mut self, intent: &Intent<'_>) -> Result<Next> {
        let object = intent.identity.object;
        if let Some(placement) = &intent.options.placement {
            let (usual, _) = self.look_up(intent, intent.identity.default_placement()).await?;
            if let Some(why) = intent.hand_back_obstacle(placement, &usual) {
                let message = format!(
                    "The cluster was not handed back to upstream's controller, because {why}. Put that right, or remove infralb.io/hand-back."
                );
                return self.refuse("WouldDisrupt", &message).await;
            }
            let request = v1::DeleteLoadBalancerRequest {
                r#ref: Some(intent.target(placement)),
                keep_service: true,
                ..Default::default()
            };
            self.shared.context.client.delete(request).await?;
        }
        self.write(object, "", status::hand_back(self.shared.adapter, object)).await?;
        self.event(
            object,
            false,
            "HandedBack",
            "The cluster and its Service are with upstream's controller again.",
        )
        .await;
        Ok(Next::Forget)
    }
}
