//! What every handler needs: the caller, its permits, its deadline, and a way to wait.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;
use tonic::Request;

use super::{
    auth::{Authenticator, Caller, Verb},
    budget::{Budgets, FREE_BYTES_IN_FLIGHT, FREE_BYTES_WAITING, Permit},
};
use crate::{
    infra::{ClusterRegistry, Session, Watcher},
    model::{Error, FindingReason, LoadBalancer, Reason, Result, SecretRef, State, Target, Watch},
};

/// What all calls share. `handlers` implements the API on it.
#[derive(Clone)]
pub struct Handlers {
    pub registry: Arc<ClusterRegistry>,
    pub authenticator: Arc<Authenticator>,
    pub budgets: Arc<Budgets>,
    pub stop: CancellationToken,
}

/// What the admission layer adds to a request.
#[derive(Clone)]
pub struct Admitted {
    pub caller: Arc<Caller>,
    pub call: Arc<Permit>,
    pub bytes: Arc<Permit>,
    pub message_size: usize,
}

pub struct Call<'a> {
    handlers: &'a Handlers,
    pub caller: Arc<Caller>,
    started: Instant,
    timeout: Option<Duration>,
    message_size: usize,
    _bytes: Arc<Permit>,
    in_flight: InFlight,
}

/// The permits of a call that does not wait.
#[derive(Default)]
struct InFlight {
    _of_caller: Option<Arc<Permit>>,
    of_server: Option<Permit>,
    of_cluster: Option<OwnedSemaphorePermit>,
}

impl<'a> Call<'a> {
    pub fn parse<Wire, T: TryFrom<Wire, Error = Error>>(
        handlers: &'a Handlers,
        request: Request<Wire>,
    ) -> Result<(Self, T)> {
        let (metadata, mut extensions, message) = request.into_parts();
        let Admitted { caller, call, bytes, message_size } =
            extensions.remove().expect("the admission layer is in front");
        let call = Self {
            handlers,
            caller,
            started: Instant::now(),
            timeout: metadata
                .get("grpc-timeout")
                .and_then(|value| parse_timeout(value.to_str().ok()?)),
            message_size,
            _bytes: bytes,
            in_flight: InFlight { _of_caller: Some(call), ..InFlight::default() },
        };
        Ok((call, message.try_into()?))
    }

    /// Authorizes the caller, and only then touches a Secret.
    pub async fn open(
        &mut self,
        verb: Verb,
        owner_namespace: Option<&str>,
        secret: Option<&SecretRef>,
    ) -> Result<Session> {
        self.caller.require(verb, owner_namespace.unwrap_or_default()).await?;
        self.in_flight.of_server = Some(self.handlers.budgets.calls.take(&self.caller.name, 1)?);
        let session = Session::open(&self.handlers.registry, owner_namespace, secret).await?;
        self.in_flight.of_cluster = Some(session.admit()?);
        Ok(session)
    }

    pub async fn open_for(&mut self, verb: Verb, target: &Target) -> Result<Session> {
        self.open(verb, Some(&target.owner.namespace), target.secret.as_ref()).await
    }

    /// When a `wait` from the call's start ends. That is early enough for the reply to arrive.
    fn end_of(&self, wait: Duration) -> Instant {
        let left = self
            .timeout
            .map(|timeout| timeout.saturating_sub((timeout / 5).min(Duration::from_secs(1))));
        self.started + left.map_or(wait, |left| left.min(wait))
    }

    /// A call that waits counts as a stream, and no longer as a call in flight.
    fn begin_wait(&mut self) -> Result<[Permit; 2]> {
        let budgets = &self.handlers.budgets;
        let uncounted = self.message_size.min(FREE_BYTES_IN_FLIGHT);
        let permits = [
            budgets.streams.take(&self.caller.name, 1)?,
            budgets.bytes.take(&self.caller.name, uncounted.saturating_sub(FREE_BYTES_WAITING))?,
        ];
        self.in_flight = InFlight::default();
        Ok(permits)
    }

    /// Sleeps for `pause` if that fits in `wait`, and says whether it did.
    pub async fn pause(&mut self, pause: Duration, wait: Duration) -> Result<bool> {
        let until = Instant::now() + pause;
        if until > self.end_of(wait) {
            return Ok(false);
        }
        let _stream = self.begin_wait()?;
        Ok(self.handlers.stop.run_until_cancelled(sleep_until(until)).await.is_some())
    }

    /// Follows `balancer` while it stays in its state, for at most `wait` from the call's start.
    pub async fn wait_while(
        &mut self,
        session: &Session,
        target: &Target,
        mut balancer: LoadBalancer,
        wait: Duration,
    ) -> Result<LoadBalancer> {
        let end = self.end_of(wait);
        let _stream = self.begin_wait()?;
        let mut watcher = Watcher::new(
            session,
            Watch { target: balancer.target(target), backends: balancer.backends.is_some() },
        )?;
        let state = balancer.state;
        loop {
            match watcher.look().await {
                Ok(now) => balancer = now,
                Err(error) if error.reason == Reason::InfraForbidden => {
                    let message = format!("infralb cannot wait for a change: {error}");
                    balancer.findings.push(FindingReason::CannotInspect.finding(
                        message,
                        "Grant `list` and `watch` on `services`, or call again later.",
                    ));
                    return Ok(balancer);
                }
                Err(error) => return Err(error),
            }
            if balancer.state != state {
                return Ok(balancer);
            }
            tokio::select! {
                () = watcher.changed() => {}
                () = sleep_until(end) => return Ok(balancer),
                () = self.handlers.stop.cancelled() => return Ok(balancer),
            }
        }
    }

    /// Waits for a pending load balancer's address.
    pub async fn await_address(
        &mut self,
        session: &Session,
        target: &Target,
        balancer: LoadBalancer,
        wait: Duration,
    ) -> Result<LoadBalancer> {
        if balancer.state != State::Pending || wait.is_zero() {
            return Ok(balancer);
        }
        let owner = balancer.owner.clone();
        let now = Box::pin(self.wait_while(session, target, balancer, wait)).await?;
        if now.state == State::Absent || now.owner != owner {
            let message = format!(
                "{} was deleted or changed hands while this call waited for its address. Call again.",
                now.place
            );
            return Err(Reason::ServiceNotFound.error(message).at(&now.place));
        }
        Ok(now)
    }
}

/// Borrowed credentials can reach a namespace that several owners share. There, a caller sees
/// another namespace's load balancer only with permission for that namespace.
pub async fn require_visible(
    caller: &Caller,
    session: &Session,
    target: &Target,
    balancer: &LoadBalancer,
) -> Result<()> {
    let others = balancer
        .owner
        .as_ref()
        .filter(|owner| session.is_borrowed() && owner.namespace != target.owner.namespace);
    match others {
        Some(owner) if !caller.may(Verb::Get, &owner.namespace).await? => Err(Reason::CallerForbidden.error(format!(
            "{} belongs to an owner in another namespace, where {} may not get load balancers. Use another name.",
            balancer.place, caller.name
        ))),
        _ => Ok(()),
    }
}

fn parse_timeout(header: &str) -> Option<Duration> {
    let (count, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_hours(1),
        "M" => Duration::from_mins(1),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}
