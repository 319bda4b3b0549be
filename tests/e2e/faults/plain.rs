//! A caller that sends only refs and specs, and stores nothing.

use std::sync::Arc;

use fastrand::Rng;
use infralb::v1;
use testbed::eventually;
use tokio::{sync::Mutex, task::JoinSet};

use super::rival::assert_outage;
use crate::support::lab::*;

const BALANCERS: usize = 20;

/// Its calls run in the background, one at a time for each load balancer.
pub struct PlainCaller {
    rpc: Rpc,
    request: v1::EnsureLoadBalancerRequest,
    lives: Vec<Arc<Mutex<Life>>>,
    /// Each gives true if a change of address was refused.
    calls: parking_lot::Mutex<JoinSet<bool>>,
}

/// Each life has a new name: without a placement, nothing stops a late call from acting on a successor.
#[derive(Default)]
struct Life {
    number: usize,
    /// The first that a reply gave.
    endpoint: String,
}

impl PlainCaller {
    pub fn new(lab: &Lab) -> Self {
        let mut request = lab.request("");
        target(&mut request).owner.as_mut().unwrap().name = "plain".into();
        let lives = (0..BALANCERS).map(|_| Arc::default()).collect();
        Self { rpc: lab.rpc.clone(), request, lives, calls: parking_lot::Mutex::default() }
    }

    pub fn operate(&self, mut rng: Rng) {
        let index = rng.usize(..BALANCERS);
        let (mut rpc, mut request, life) =
            (self.rpc.clone(), self.request.clone(), self.lives[index].clone());
        self.calls.lock().spawn(async move {
            let mut life = life.lock().await;
            target(&mut request).name = format!("plain-{index}-{}", life.number);
            let spec = spec(&mut request);
            spec.ports.push(port(rng.i32(1..1000)));
            let choice = if life.endpoint.is_empty() { u8::MAX } else { rng.u8(..6) };
            match choice {
                0 => spec.set_type(v1::ServiceType::ClusterIp),
                1 => spec.load_balancer_ip = "203.0.113.1".into(),
                2 => {
                    *life = Life { number: life.number + 1, ..Life::default() };
                    let request = v1::DeleteLoadBalancerRequest {
                        r#ref: request.r#ref,
                        ..Default::default()
                    };
                    rpc.delete_load_balancer(request).await.err().inspect(assert_outage);
                    return false;
                }
                _ => {}
            }
            match rpc.ensure_load_balancer(request).await {
                Err(status) if choice < 2 && reason(&status) == "WOULD_DISRUPT" => return true,
                Err(status) => assert_outage(&status),
                Ok(reply) => {
                    let now = endpoint(&reply.into_inner().load_balancer.unwrap());
                    assert!(choice >= 2, "an edit that moves {} went through", life.endpoint);
                    if life.endpoint.is_empty() {
                        life.endpoint.clone_from(&now);
                    }
                    assert_eq!(life.endpoint, now);
                }
            }
            false
        });
    }

    /// Prunes what is left. Returns how many calls there were, and how many were refused.
    pub async fn finish(self, lab: &Lab) -> (usize, usize) {
        let results = self.calls.into_inner().join_all().await;
        let v1::LoadBalancerRef { owner, kubeconfig_secret, .. } = self.request.r#ref.unwrap();
        let request =
            v1::PruneLoadBalancersRequest { owner, kubeconfig_secret, ..Default::default() };
        eventually(async || {
            let reply = lab.rpc.clone().prune_load_balancers(request.clone()).await;
            let names = reply.map_err(|status| status.to_string())?.into_inner().names;
            names.is_empty().then_some(()).ok_or_else(|| format!("{names:?} were left"))
        })
        .await;
        (results.len(), results.into_iter().filter(|refused| *refused).count())
    }
}
