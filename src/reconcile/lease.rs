//! Leader election. The leader counts `TERM` from before it sent its last renewal. Other candidates
//! count the longer `DURATION` from when they saw that renewal, so two terms never overlap.

use std::{future::poll_fn, pin::pin, task::Poll, time::Duration};

use anyhow::bail;
use k8s_openapi::{
    api::coordination::v1::LeaseSpec, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp,
};
use parking_lot::RwLock;
use serde::Deserialize;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::health::Blocker;
use crate::k8s::{Api, Failure, Kind, Meta, Mode, ResourceVersion};

const DURATION: Duration = Duration::from_secs(15);
const TERM: Duration = Duration::from_secs(11);
const RENEW: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(1);

/// When this process's term ends. `None` without leader election.
static TERM_END: RwLock<Option<Instant>> = RwLock::new(None);

/// Runs `work` only within the term. A process that was frozen wakes all its tasks at once, and
/// this keeps them from acting before the lease's own task has noticed.
pub async fn while_leading(work: impl Future<Output = ()>) {
    let mut work = pin!(work);
    poll_fn(|context| {
        let is_over = TERM_END.read().is_some_and(|end| end <= Instant::now());
        if is_over { Poll::Pending } else { work.as_mut().poll(context) }
    })
    .await;
}

#[derive(Deserialize)]
struct Lease {
    metadata: Meta,
    #[serde(default)]
    spec: LeaseSpec,
}

struct Candidate {
    /// A client of its own, so that renewals never queue behind the controller's requests.
    api: Api,
    namespace: String,
    name: String,
    identity: String,
    /// The `resourceVersion` of a Lease that another process holds, and when it was first seen.
    observed: Option<(ResourceVersion, Instant)>,
}

/// Runs `work` once this process leads. Losing the lease is an error, so that the process restarts.
pub async fn hold(
    config: kube::Config,
    name: String,
    stop: &CancellationToken,
    work: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let namespace = config.default_namespace.clone();
    let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "infralb".into());
    let identity = format!("{host}_{:x}", fastrand::u64(..));
    tracing::info!(lease = name, namespace, identity, "waiting for the lease");
    let api = Api::new(config).map_err(anyhow::Error::from_boxed)?;
    let mut candidate = Candidate { api, namespace, name, identity, observed: None };
    let Some(end) = stop.run_until_cancelled(candidate.acquire()).await else { return Ok(()) };
    tokio::select! {
        () = work => {}
        why = candidate.keep(end) => bail!("lost the Lease {}/{}: {why}", candidate.namespace, candidate.name),
    }
    *TERM_END.write() = Some(Instant::now());
    // The next leader then need not wait the lease out.
    if !matches!(timeout(RENEW, candidate.release()).await, Ok(Ok(()))) {
        tracing::warn!("cannot release the lease, so the next leader waits for it to run out");
    }
    Ok(())
}

impl Candidate {
    /// Returns the end of the first term.
    async fn acquire(&mut self) -> Instant {
        let mut blocker = None;
        loop {
            let now_blocked = match self.claim().await {
                Ok(Some(end)) => return end,
                Err(failure) if !failure.is_conflict() => {
                    tracing::warn!(%failure, "cannot take the lease; trying again");
                    Some(Blocker::new(format!("cannot take the lease: {failure}")))
                }
                _ => None,
            };
            drop(std::mem::replace(&mut blocker, now_blocked));
            sleep(2 * RETRY).await;
        }
    }

    /// Renews the lease until that fails, and says why.
    async fn keep(&mut self, mut end: Instant) -> String {
        let mut why = "no renewal got through in time".to_owned();
        let mut pause = RENEW;
        while end > Instant::now() {
            *TERM_END.write() = Some(end);
            let renewal = timeout_at(end, async {
                sleep(pause).await;
                self.claim().await
            });
            match renewal.await {
                // A process that was frozen can get its answer after the term.
                Ok(Ok(Some(next))) if end > Instant::now() => {
                    end = next;
                    pause = RENEW;
                }
                Ok(Ok(None)) => return "another process took it".into(),
                Ok(Err(failure)) => {
                    why = failure.to_string();
                    pause = RETRY;
                }
                _ => break,
            }
        }
        why
    }

    /// Takes or renews the lease, and returns the end of the term. `None` while it is another's.
    async fn claim(&mut self) -> Result<Option<Instant>, Failure> {
        let end = Instant::now() + TERM;
        let spec = json!({"holderIdentity": self.identity, "leaseDurationSeconds": DURATION.as_secs(), "renewTime": MicroTime(Timestamp::now())});
        let path = Kind::LEASE.one(&self.namespace, &self.name);
        let Some(lease) = self.api.get::<Lease>(&path).await? else {
            let manifest = json!({"metadata": {"name": self.name}, "spec": spec});
            self.api
                .create::<Lease>(&Kind::LEASE.all(&self.namespace), &manifest, Mode::Store)
                .await?;
            return Ok(Some(end));
        };
        if lease
            .spec
            .holder_identity
            .as_ref()
            .is_some_and(|holder| !holder.is_empty() && *holder != self.identity)
        {
            let version = lease.metadata.resource_version;
            self.observed.take_if(|(observed, _)| *observed != version);
            if self.observed.get_or_insert((version, Instant::now())).1.elapsed() < DURATION {
                return Ok(None);
            }
        }
        self.api.patch::<Lease>(&path, &lease.metadata, json!({"spec": spec}), Mode::Store).await?;
        Ok(Some(end))
    }

    async fn release(&self) -> Result<(), Failure> {
        let path = Kind::LEASE.one(&self.namespace, &self.name);
        let lease: Lease = self.api.document(&path).await?;
        if lease.spec.holder_identity.as_ref() == Some(&self.identity) {
            let patch = json!({"spec": {"holderIdentity": null, "leaseDurationSeconds": null, "renewTime": null}});
            self.api.patch::<Lease>(&path, &lease.metadata, patch, Mode::Store).await?;
        }
        Ok(())
    }
}
