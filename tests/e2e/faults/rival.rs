//! Another owner, and a namesake in another management cluster, who try to take and to delete the Services.

use infralb::v1::{self, DeleteOutcome, State};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tonic::{Code, Status};

use crate::support::lab::*;

/// Its calls run in the background, since a fault can hold them up.
pub struct Rival {
    rpc: Rpc,
    abroad: Rpc,
    request: v1::EnsureLoadBalancerRequest,
    /// Each gives true if it was refused a Service that exists.
    calls: Mutex<JoinSet<bool>>,
}

impl Rival {
    pub fn new(lab: &Lab, abroad: &Lab) -> Self {
        let request =
            v1::EnsureLoadBalancerRequest { adopt: true, dry_run: true, ..lab.request("") };
        Self { rpc: lab.rpc.clone(), abroad: abroad.rpc.clone(), request, calls: Mutex::default() }
    }

    pub fn meddle(&self, index: usize, adopt: bool) {
        let mut request = self.request.clone();
        target(&mut request).name = format!("c{index}-lb");
        // Anyone may adopt a Service that has no owner.
        if adopt && !super::settled::is_nobodys(index) {
            self.calls.lock().spawn(try_to_take(self.rpc.clone(), request));
        } else {
            self.calls.lock().spawn(try_to_delete(self.rpc.clone(), request.r#ref));
        }
    }

    /// Calls as the object's own owner, through the management cluster that it is not in.
    pub fn impersonate(&self, index: usize, ensure: bool) {
        let mut request = v1::EnsureLoadBalancerRequest {
            adopt: false,
            dry_run: false,
            placement: Some(String::new()),
            ..self.request.clone()
        };
        let target = target(&mut request);
        target.name = format!("c{index}-lb");
        let owner = target.owner.as_mut().unwrap();
        (owner.kind, owner.name) = ("KubevirtCluster".into(), format!("c{index}"));
        if ensure {
            self.calls.lock().spawn(try_to_take(self.abroad.clone(), request));
        } else {
            self.calls.lock().spawn(try_to_delete(self.abroad.clone(), request.r#ref));
        }
    }

    /// Checks every result. Returns how many calls there were, and how many were refused.
    pub async fn finish(self) -> (usize, usize) {
        let results = self.calls.into_inner().join_all().await;
        (results.len(), results.into_iter().filter(|refused| *refused).count())
    }
}

async fn try_to_take(mut rpc: Rpc, request: v1::EnsureLoadBalancerRequest) -> bool {
    match rpc.ensure_load_balancer(request).await {
        Err(status) if ["NAME_TAKEN", "OWNED_ELSEWHERE"].contains(&&*reason(&status)) => {
            return true;
        }
        Err(status) => assert_outage(&status),
        Ok(reply) => {
            let reply = reply.into_inner();
            let state = reply.load_balancer.as_ref().unwrap().state();
            assert!(
                [State::Absent, State::Deleting].contains(&state)
                    || reply.outcome() == v1::EnsureOutcome::Created,
                "{reply:?}"
            );
        }
    }
    false
}

async fn try_to_delete(mut rpc: Rpc, target: Option<v1::LoadBalancerRef>) -> bool {
    let request = v1::DeleteLoadBalancerRequest { r#ref: target.clone(), ..Default::default() };
    match rpc.delete_load_balancer(request).await.map(|reply| reply.into_inner().outcome()) {
        Ok(DeleteOutcome::NotOwned) => return true,
        Ok(outcome) => assert_eq!(outcome, DeleteOutcome::Absent, "{target:?}"),
        Err(status) => assert_outage(&status),
    }
    false
}

/// An error without a reason comes from the connection to a server that was killed.
pub fn assert_outage(status: &Status) {
    assert!(status.code() == Code::Unavailable || reason(status).is_empty(), "{status}");
}
