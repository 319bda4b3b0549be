//! Creating takes a stored placement, and a Delete with it outlasts every Ensure that carried it.

use std::time::{Duration, Instant};

use infralb::v1::{self, DeleteOutcome, EnsureOutcome, State};
use serde_json::Value;
use testbed::{Webhook, path, until};
use tonic::{Code, Status};

use crate::support::lab::*;

/// The longest that a deletion may take after its placement was issued, with room for a busy machine.
const SETTLED: Duration = Duration::from_secs(35);

pub async fn ensure(lab: &Lab, placement: &str) -> Result<v1::EnsureLoadBalancerResponse, Status> {
    lab.try_ensure("lb", |request| request.placement = Some(placement.into())).await
}

/// Checks that `placement` creates nothing, and returns the new one.
pub async fn renew(lab: &Lab, placement: &str) -> String {
    let reply = ensure(lab, placement).await.unwrap();
    assert_eq!(reply.outcome(), EnsureOutcome::Deferred);
    let balancer = reply.load_balancer.unwrap();
    assert_eq!(balancer.state(), State::Absent);
    assert!(lab.infra.get(&lab.service("lb")).await.is_null());
    assert!(!balancer.placement.is_empty() && balancer.placement != placement);
    balancer.placement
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

pub async fn delete(lab: &Lab, placement: &str) -> (DeleteOutcome, Option<prost_types::Duration>) {
    let reply = lab.delete("lb", |request| request.placement = Some(placement.into())).await;
    (reply.outcome(), reply.retry_after)
}

#[tokio::test]
async fn creating_needs_a_stored_placement() {
    let mut lab = Lab::new("placement-create").await;
    let placement = renew(&lab, "").await;
    assert!(lab.infra.get(&path("namespaces", "", lab.ns)).await.is_null());

    let second = lab.replica().await;
    lab.rpc = connect(&second);
    let created = ensure(&lab, &placement).await.unwrap();
    assert_eq!(created.outcome(), EnsureOutcome::Created);
    let placement = created.load_balancer.unwrap().placement;
    let repeated = ensure(&lab, &placement).await.unwrap();
    assert_eq!(repeated.outcome(), EnsureOutcome::Unchanged);
    assert_eq!(repeated.load_balancer.unwrap().placement, placement);
}

#[tokio::test]
#[expect(deprecated, reason = "they are what is tested")]
async fn a_retired_field_asks_for_an_upgrade() {
    let lab = Lab::new("retired-fields").await;
    let edits: [fn(&mut v1::EnsureLoadBalancerRequest); 4] = [
        |request| request.only_existing = true,
        |request| request.create_token = "1".into(),
        |request| request.published_address = Some(v1::Address::default()),
        |request| request.min_server_version = "0a1b2c3d4e".into(),
    ];
    for edit in edits {
        assert_error(
            lab.try_ensure("lb", edit).await,
            Code::InvalidArgument,
            "INVALID_FIELD",
            &["pgrade"],
        );
    }
    lab.ensure("lb", |_| ()).await;
    let plain =
        v1::DeleteLoadBalancerRequest { r#ref: Some(lab.target("lb")), ..Default::default() };
    for request in [
        v1::DeleteLoadBalancerRequest { settle_token: "1".into(), ..plain.clone() },
        v1::DeleteLoadBalancerRequest { seen_version: "1".into(), ..plain.clone() },
    ] {
        let refused = lab.rpc.clone().delete_load_balancer(request).await;
        assert_error(refused, Code::InvalidArgument, "INVALID_FIELD", &["pgrade"]);
    }
    assert!(!lab.infra.get(&lab.service("lb")).await.is_null());
}

#[tokio::test]
async fn an_overdue_create_is_not_sent() {
    let lab = Lab::new("placement-late").await;
    lab.infra.namespace(lab.ns).await;
    let admission = Webhook::start(&lab.infra, lab.ns, "CREATE", &["services"]).await;
    let placement = renew(&lab, "").await;
    // The first has the Service's turn until the API server gives up on it.
    admission.hold(Duration::from_secs(25));
    let late = async {
        until("the first is held", async || admission.held() == 1).await;
        ensure(&lab, &placement).await
    };
    let (first, late) = tokio::join!(lab.try_ensure("lb", |_| ()), late);
    assert!(first.is_err());
    assert_eq!(late.unwrap().outcome(), EnsureOutcome::Deferred);
    assert_eq!(lab.infra.list(&lab.service("")).await, [Value::Null; 0]);
}

#[tokio::test]
async fn a_delete_outlasts_its_placement() {
    let mut lab = Lab::new("placement-settle").await;
    lab.infra.namespace(lab.ns).await;
    let admission = Webhook::start(&lab.infra, lab.ns, "CREATE", &["services"]).await;
    let second = lab.replica().await;
    let placement = renew(&lab, "").await;
    assert_eq!(delete(&lab, &placement).await.0, DeleteOutcome::Deleting);
    let request =
        v1::EnsureLoadBalancerRequest { placement: Some(placement.clone()), ..lab.request("lb") };
    admission.hold(Duration::from_secs(9));
    let mut first = std::mem::replace(&mut lab.rpc, connect(&second));
    let create = tokio::spawn(async move { first.ensure_load_balancer(request).await });
    until("the create is held", async || admission.held() == 1).await;

    assert_eq!(delete(&lab, &placement).await.0, DeleteOutcome::Deleting);
    admission.release();
    assert_eq!(create.await.unwrap().unwrap().into_inner().outcome(), EnsureOutcome::Created);
    settle(async || delete(&lab, &placement).await).await;
    assert_eq!(lab.infra.list(&lab.service("")).await, [Value::Null; 0]);
    assert_eq!(delete(&lab, &placement).await.0, DeleteOutcome::Absent);

    // The placement has expired, and creates nothing.
    let refused = lab.try_ensure("lb", |request| {
        request.placement = Some(placement.clone());
        let ranges = "service.beta.kubernetes.io/load-balancer-source-ranges";
        spec(request).annotations.insert(ranges.into(), "nonsense".into());
    });
    assert_error(refused.await, Code::InvalidArgument, "INFRA_REJECTED", &["nonsense"]);
    let fresh = renew(&lab, &placement).await;
    assert_eq!(ensure(&lab, &fresh).await.unwrap().outcome(), EnsureOutcome::Created);
}
