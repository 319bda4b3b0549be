//! Creating takes a token, and a Delete that names it outlasts every Ensure that carried it.

use std::time::{Duration, Instant};

use infralb::v1::{self, DeleteOutcome, EnsureOutcome, State};
use serde_json::Value;
use testbed::{Webhook, path, until};
use tonic::{Code, Status};

use crate::lab::*;

/// The longest that a deletion may take after its token was issued, with room for a busy machine.
const SETTLED: Duration = Duration::from_secs(35);

async fn ensure(lab: &Lab, token: &str) -> Result<v1::EnsureLoadBalancerResponse, Status> {
    lab.try_ensure("lb", |request| {
        request.only_existing = true;
        request.create_token = token.into();
    })
    .await
}

/// Checks that `token` creates nothing, and returns the new one.
pub async fn new_token(lab: &Lab, token: &str) -> String {
    let reply = ensure(lab, token).await.unwrap();
    assert_eq!(reply.outcome(), EnsureOutcome::Unchanged);
    assert_eq!(reply.load_balancer.unwrap().state(), State::Absent);
    assert!(lab.infra.get(&lab.service("lb")).await.is_null());
    assert!(!reply.create_token.is_empty() && reply.create_token != token);
    reply.create_token
}

/// Repeats a call after each delay that it asks for, until its outcome is final.
pub async fn settle(
    call: impl AsyncFn() -> (DeleteOutcome, Option<prost_types::Duration>),
) -> DeleteOutcome {
    let started = Instant::now();
    for _ in 0..30 {
        let (outcome, retry_after) = call().await;
        assert!(started.elapsed() < SETTLED, "still {outcome:?} after {SETTLED:?}");
        if outcome != DeleteOutcome::Deleting {
            return outcome;
        }
        let delay: Duration = retry_after.expect("DELETING says when").try_into().unwrap();
        tokio::time::sleep(delay.min(SETTLED)).await;
    }
    panic!("`retry_after` has its caller poll");
}

async fn delete(lab: &Lab, token: &str) -> (DeleteOutcome, Option<prost_types::Duration>) {
    let reply = lab.delete("lb", |request| request.settle_token = token.into()).await;
    (reply.outcome(), reply.retry_after)
}

#[tokio::test]
async fn only_existing_creates_only_with_a_token_which_any_replica_takes() {
    let mut lab = Lab::new("token-create").await;
    let token = new_token(&lab, "").await;
    assert!(lab.infra.get(&path("namespaces", "", lab.ns)).await.is_null());

    let second = lab.replica().await;
    lab.rpc = connect(&second);
    assert_eq!(ensure(&lab, &token).await.unwrap().outcome(), EnsureOutcome::Created);
    assert_eq!(ensure(&lab, &token).await.unwrap().outcome(), EnsureOutcome::Unchanged);
    let edited = lab.try_ensure("lb", |request| {
        request.only_existing = true;
        spec(request).client_ip_affinity = true;
    });
    let edited = edited.await.unwrap();
    assert_eq!((edited.outcome(), edited.create_token.as_str()), (EnsureOutcome::Updated, ""));
    assert_eq!(delete(&lab, "").await, (DeleteOutcome::Deleted, None));
}

#[tokio::test]
async fn a_token_that_has_settled_creates_nothing_but_still_shows_a_refusal() {
    let lab = Lab::new("token-expired").await;
    lab.infra.namespace(lab.ns).await;
    let token = new_token(&lab, "").await;
    assert_eq!(delete(&lab, &token).await.0, DeleteOutcome::Deleting);
    assert_eq!(settle(async || delete(&lab, &token).await).await, DeleteOutcome::Absent);

    let refused = lab.try_ensure("lb", |request| {
        request.only_existing = true;
        request.create_token.clone_from(&token);
        let ranges = "service.beta.kubernetes.io/load-balancer-source-ranges";
        spec(request).annotations.insert(ranges.into(), "nonsense".into());
    });
    assert_error(refused.await, Code::InvalidArgument, "INFRA_REJECTED", &["nonsense"]);
    let fresh = new_token(&lab, &token).await;
    assert_eq!(ensure(&lab, &fresh).await.unwrap().outcome(), EnsureOutcome::Created);
}

#[tokio::test]
async fn a_delete_with_the_token_outlasts_a_create_that_another_replica_has_under_way() {
    let mut lab = Lab::new("token-settle").await;
    lab.infra.namespace(lab.ns).await;
    let admission = Webhook::start(&lab.infra, lab.ns, "CREATE", &["services"]).await;
    let second = lab.replica().await;
    let token = new_token(&lab, "").await;
    let request = v1::EnsureLoadBalancerRequest {
        only_existing: true,
        create_token: token.clone(),
        ..lab.request("lb")
    };
    admission.hold(Duration::from_secs(9));
    let mut first = std::mem::replace(&mut lab.rpc, connect(&second));
    let create = tokio::spawn(async move { first.ensure_load_balancer(request).await });
    until("the create is held", async || admission.held() == 1).await;

    assert_eq!(delete(&lab, &token).await.0, DeleteOutcome::Deleting);
    admission.release();
    assert_eq!(create.await.unwrap().unwrap().into_inner().outcome(), EnsureOutcome::Created);
    settle(async || delete(&lab, &token).await).await;
    assert_eq!(lab.infra.list(&lab.service("")).await, [Value::Null; 0]);
}
