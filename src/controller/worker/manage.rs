//! An object that is in service: its own Service, a user's, or a dry run of a take-over.

use std::time::Duration;

use super::{ClusterWorker, Result, Seen};
use crate::{
    api::{status::CallError, v1},
    controller::{intent::Intent, placement::Placement, status},
    model::Reason,
    reconcile::{Cause, Next, Status},
};

impl ClusterWorker {
    pub(super) async fn manage(&mut self, intent: &Intent<'_>) -> Result<Next> {
        let (shared, object) = (self.shared.clone(), intent.identity.object);
        let client = &shared.context.client;
        if let Some(theirs) = intent
            .options
            .placement
            .as_ref()
            .filter(|placement| placement.existing && placement.published.is_some())
        {
            let message = format!(
                "The endpoint is that of the Service {}/{}. Put infralb.io/existing-service back.",
                theirs.namespace, theirs.service
            );
            return self.refuse("WouldDisrupt", &message).await;
        }
        // The finalizer and the place are on record before anything exists that could leak.
        let mut placement = self.locate(intent).await?;
        let placed = match status::place(shared.adapter, object, &placement, false) {
            Some(patch) => Some(self.write(object, "", patch).await?),
            None => None,
        };
        let object = placed.as_deref().unwrap_or(object);

        self.follow.before_call(client, &intent.target(&placement)).await;
        let reply = client.ensure(intent.ensure(&placement)).await?;
        let balancer = reply.load_balancer.clone().unwrap_or_default();
        let exists = balancer.state() != v1::State::Deleting;
        let unpublished = placement.published.is_none();
        if unpublished && exists {
            placement.published = intent.published(&balancer);
        }
        if let Some(patch) = status::place(shared.adapter, object, &placement, exists) {
            self.write(object, "", patch).await?;
        }
        let seen = match (exists, unpublished && placement.published.is_some()) {
            (false, _) => Seen::No,
            (true, false) => Seen::Yes,
            (true, true) => Seen::JustPublished,
        };
        let next = self.report(&Cause::of_balancer(&balancer), seen).await?;

        let service = format!("Service {}/{}", placement.namespace, placement.service);
        match reply.outcome() {
            v1::EnsureOutcome::Adopted => {
                self.event(
                    object,
                    false,
                    "TakenOver",
                    &format!("Took over the {service} in place{}.", changes(&reply)),
                )
                .await;
            }
            v1::EnsureOutcome::Created if !unpublished => {
                self.event(object, true, "Remade", &format!("The {service} was gone. It was made again, and asks for its published address.")).await;
            }
            _ => {}
        }
        // Another pass stores the published address on the Service, after others have had their turn.
        Ok(if seen == Seen::JustPublished { Next::After(Duration::ZERO) } else { next })
    }

    /// The recorded place once a Service of this object's is there. Until then, edits can move it.
    async fn locate(&mut self, intent: &Intent<'_>) -> Result<Placement> {
        let identity = intent.identity;
        if let Some(recorded) =
            intent.options.placement.clone().filter(|recorded| !recorded.existing)
        {
            if recorded.published.is_some()
                || (identity.object.status.ready && identity.take_over().is_none())
            {
                return Ok(recorded);
            }
            let (_, found) = self.look_up(intent, recorded.clone()).await?;
            if found.is_some_and(|found| found.owner() == intent.target(&recorded).owner.as_ref()) {
                return Ok(recorded);
            }
        }
        let usual = identity.default_placement();
        // The stream's first message costs the infra cluster nothing, where a look-up that misses costs a read.
        if identity.take_over().is_none()
            && let Some(namespace) =
                self.follow.open(&self.shared.context.client, &intent.target(&usual)).await
        {
            return Ok(Placement { namespace, ..usual });
        }
        let (mut placement, found) = self.look_up(intent, usual).await?;
        // Known before the take-over, so that not even the first Ensure can drop it.
        let upstreams = found.filter(|found| {
            found.owner().is_none()
                && identity.take_over().is_some()
                && identity.object.endpoint().is_some()
        });
        placement.published = upstreams.and_then(|found| intent.published(&found));
        Ok(placement)
    }

    /// `placement` with its namespace filled in, and what is there now.
    pub(super) async fn look_up(
        &self,
        intent: &Intent<'_>,
        placement: Placement,
    ) -> Result<(Placement, Option<v1::LoadBalancer>)> {
        let request =
            v1::GetEndpointRequest { r#ref: Some(intent.target(&placement)), ..Default::default() };
        let (namespace, found) = self.shared.context.client.find(request).await?;
        Ok((Placement { namespace, ..placement }, found))
    }

    /// Publishes the endpoint of the user's own Service.
    pub(super) async fn observe(&mut self, intent: &Intent<'_>, name: &str) -> Result<Next> {
        let (shared, object) = (self.shared.clone(), intent.identity.object);
        let client = &shared.context.client;
        let recorded = intent.options.placement.clone();
        if let Some(ours) = recorded.as_ref().filter(|recorded| !recorded.existing) {
            if ours.published.is_some() || object.status.ready {
                let message = format!(
                    "The cluster runs on the Service {}/{}. Remove infralb.io/existing-service.",
                    ours.namespace, ours.service
                );
                return self.refuse("WouldDisrupt", &message).await;
            }
            client
                .delete(v1::DeleteLoadBalancerRequest {
                    r#ref: Some(intent.target(ours)),
                    ..Default::default()
                })
                .await?;
        }
        let (namespace, published) = match recorded {
            Some(Placement { namespace, published: Some(published), .. }) => {
                (namespace, Some(published))
            }
            _ => (intent.identity.default_placement().namespace, None),
        };
        let mut placement =
            Placement { published, existing: true, ..Placement::new(name.to_owned(), namespace) };
        let target = intent.target(&placement);
        self.follow.before_call(client, &target).await;
        let published_address = placement.published.clone().map(Into::into);
        let balancer = match client
            .get(v1::GetEndpointRequest {
                r#ref: Some(target),
                published_address,
                ..Default::default()
            })
            .await
        {
            Err(error) if error.is(Reason::ServiceNotFound) => {
                let service = format!("{}/{name}", error.namespace.unwrap_or_default());
                let message = format!(
                    "The Service {service}, which infralb.io/existing-service names, does not exist on the infra cluster. Create it, or correct the name."
                );
                return self.refuse("ServiceNotFound", &message).await;
            }
            found => found?,
        };
        balancer.namespace().clone_into(&mut placement.namespace);
        placement.published = placement.published.or_else(|| intent.published(&balancer));
        if let Some(patch) = status::place(shared.adapter, object, &placement, false) {
            self.write(object, "", patch).await?;
        }
        self.report(&Cause::of_balancer(&balancer), Seen::Yes).await
    }

    pub(super) async fn dry_run(&mut self, intent: &Intent<'_>) -> Result<Next> {
        let message = if let Some(name) = &intent.options.existing_service {
            format!(
                "A take-over would write no Service, and would follow the existing Service {name}."
            )
        } else {
            let placement = self.locate(intent).await?;
            let request =
                v1::EnsureLoadBalancerRequest { dry_run: true, ..intent.ensure(&placement) };
            let service = format!("Service {}/{}", placement.namespace, placement.service);
            self.follow.before_call(&self.shared.context.client, &intent.target(&placement)).await;
            let reply = self.shared.context.client.ensure(request).await.map_err(|error| {
                CallError { message: format!("A take-over would fail: {error}"), ..error }
            })?;
            match reply.outcome() {
                v1::EnsureOutcome::Created => {
                    format!("A take-over would find no {service}, and would create it.")
                }
                _ => format!(
                    "A take-over would keep the {service} and its addresses{}.",
                    changes(&reply)
                ),
            }
        };
        self.report(&Cause::new(Status::True, "DryRun", &message), Seen::No).await
    }
}

/// What changed beside the marks of ownership, as the end of a sentence.
fn changes(reply: &v1::EnsureLoadBalancerResponse) -> String {
    let is_mark = |field: &str| {
        field.contains("[infralb.io/") || field.contains("[app.kubernetes.io/managed-by]")
    };
    let fields: Vec<_> =
        reply.changed_fields.iter().map(String::as_str).filter(|field| !is_mark(field)).collect();
    if fields.is_empty() {
        ", changing only its owner".into()
    } else {
        format!(", changing its owner and {}", fields.join(", "))
    }
}
