//! The context that the steps of an Ensure share, and their result.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::prepare::Prepared;
use crate::{
    infra::{
        Session,
        access::{cluster::key, contest::Write},
        address::sharing::{self, Partners},
        objects::service::Service,
        ownership::management::Claim,
        rendering::{
            plan,
            render::{Keys, render},
        },
    },
    model::{Address, CreateToken, Ensure, EnsureOutcome, Place, Reason, Result, Spec},
};

/// The context of an Ensure's write phase.
#[derive(Clone)]
pub struct EnsureCall {
    pub session: Session,
    pub request: Arc<Ensure>,
    /// See [`plan::request_hash`].
    pub hash: u64,
    pub claim: Claim,
    pub create_token: Option<CreateToken>,
    /// Settings from the last run that a recreated Service gets in addition to the request.
    pub inherited: Arc<Spec>,
    /// For the log.
    pub caller: Arc<str>,
    /// Cancelled when the client disconnects.
    pub cancellation: CancellationToken,
}

/// The result of the write phase.
#[derive(Default)]
pub struct Done {
    /// `None` where the Service is missing still.
    pub service: Option<Arc<Service>>,
    pub outcome: EnsureOutcome,
    pub changed: Vec<String>,
    pub warnings: Vec<String>,
    pub retry_after: Option<Duration>,
    /// Whether the published address was released, as `ADDRESS_POLICY_PREFER` allows.
    pub released: bool,
    /// The released address, unless the caller's own edit released it.
    pub forfeited: Option<Address>,
}

impl EnsureCall {
    pub fn new(
        session: &Session,
        prepared: &Prepared,
        caller: &Arc<str>,
        cancellation: &CancellationToken,
    ) -> Self {
        Self {
            session: session.clone(),
            request: prepared.request.clone(),
            hash: prepared.hash,
            claim: prepared.claim.clone(),
            create_token: prepared.placement.create_token,
            inherited: Arc::default(),
            caller: caller.clone(),
            cancellation: cancellation.clone(),
        }
    }

    pub fn with(&self, request: Ensure) -> Self {
        Self { hash: plan::request_hash(&request), request: Arc::new(request), ..self.clone() }
    }

    /// Fails if the client has disconnected, since it may have deleted the Service through another replica.
    pub fn require_caller(&self) -> Result<()> {
        if self.cancellation.is_cancelled() {
            Err(Reason::Conflict.error("the caller has left"))
        } else {
            Ok(())
        }
    }

    /// Lists the Services with the same sharing key. `None` if there is no key, or no change affects
    /// sharing.
    pub async fn partners(
        &self,
        place: &Place,
        current: Option<&Service>,
    ) -> Result<Option<Partners>> {
        let mut keys = Keys::of_caller(&self.request.spec);
        keys.annotations.extend(self.request.imposed.annotations.clone());
        let next = render(&self.request, &keys, current, &[]);
        let keys: Vec<_> =
            [Some(&next), current].into_iter().flatten().filter_map(sharing::key).collect();
        if keys.is_empty() || current.is_some_and(|current| sharing::is_same(current, &next)) {
            return Ok(None);
        }
        Box::pin(self.session.partners(place, &keys)).await.map(Some)
    }

    /// How long `write` has to wait because another writer keeps undoing it.
    pub fn backoff(&self, place: &Place, write: Write) -> Option<Duration> {
        if self.request.dry_run {
            return None;
        }
        self.session.cluster.contests.lock().backoff(&key(place), write, Instant::now())
    }
}
