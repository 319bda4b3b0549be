//! Calls to a lab's server, and their requests and replies.

use infralb::v1::{self, load_balancer_service_client::LoadBalancerServiceClient};
use serde_json::json;
use testbed::Daemon;
use tonic::{Code, Status, transport::Channel};
use tonic_types::StatusExt;

use super::{Lab, assert_says};

const MAX_MESSAGES: usize = 1000;

pub type Rpc = LoadBalancerServiceClient<Channel>;

impl Lab {
    pub fn target(&self, name: &str) -> v1::LoadBalancerRef {
        v1::LoadBalancerRef {
            owner: Some(v1::Owner {
                kind: "Test".into(),
                namespace: self.ns.into(),
                name: "owner".into(),
            }),
            name: name.into(),
            namespace: String::new(),
            kubeconfig_secret: Some(v1::SecretRef {
                namespace: String::new(),
                name: "infra".into(),
            }),
        }
    }

    pub fn request(&self, name: &str) -> v1::EnsureLoadBalancerRequest {
        let spec = v1::LoadBalancerSpec {
            ports: vec![port(6443)],
            selector: [("app".into(), "vm".into())].into(),
            ..Default::default()
        };
        v1::EnsureLoadBalancerRequest {
            r#ref: Some(self.target(name)),
            spec: Some(spec),
            ..Default::default()
        }
    }

    pub async fn try_ensure(
        &self,
        name: &str,
        edit: impl FnOnce(&mut v1::EnsureLoadBalancerRequest),
    ) -> Result<v1::EnsureLoadBalancerResponse, Status> {
        let mut request = self.request(name);
        edit(&mut request);
        Ok(self.rpc.clone().ensure_load_balancer(request).await?.into_inner())
    }

    pub async fn ensure(
        &self,
        name: &str,
        edit: impl FnOnce(&mut v1::LoadBalancerSpec),
    ) -> v1::EnsureLoadBalancerResponse {
        self.try_ensure(name, |request| edit(spec(request))).await.unwrap()
    }

    /// Follows the recipe from `placement` on, and leaves the last one there.
    pub async fn ensure_placed(
        &self,
        name: &str,
        placement: &mut String,
        edit: impl Fn(&mut v1::EnsureLoadBalancerRequest),
    ) -> Result<v1::EnsureLoadBalancerResponse, Status> {
        let mut request = self.request(name);
        edit(&mut request);
        ensure_placed(&self.rpc, request, placement).await
    }

    pub async fn get(&self, name: &str, explain: bool) -> Result<v1::LoadBalancer, Status> {
        let request = v1::GetEndpointRequest {
            r#ref: Some(self.target(name)),
            explain,
            ..Default::default()
        };
        Ok(self.rpc.clone().get_endpoint(request).await?.into_inner().load_balancer.unwrap())
    }

    pub async fn try_delete(
        &self,
        name: &str,
        edit: impl FnOnce(&mut v1::DeleteLoadBalancerRequest),
    ) -> Result<v1::DeleteLoadBalancerResponse, Status> {
        let mut request =
            v1::DeleteLoadBalancerRequest { r#ref: Some(self.target(name)), ..Default::default() };
        edit(&mut request);
        Ok(self.rpc.clone().delete_load_balancer(request).await?.into_inner())
    }

    pub async fn delete(
        &self,
        name: &str,
        edit: impl FnOnce(&mut v1::DeleteLoadBalancerRequest),
    ) -> v1::DeleteLoadBalancerResponse {
        self.try_delete(name, edit).await.unwrap()
    }

    pub async fn watch(&self, name: &str) -> Watch {
        Watch(
            self.rpc
                .clone()
                .watch_endpoint(v1::WatchEndpointRequest {
                    r#ref: Some(self.target(name)),
                    backends: false,
                })
                .await
                .unwrap()
                .into_inner(),
        )
    }
}

pub struct Watch(pub tonic::Streaming<v1::WatchEndpointResponse>);

impl Watch {
    pub async fn next(&mut self) -> Result<v1::LoadBalancer, Status> {
        let message = tokio::time::timeout(std::time::Duration::from_secs(90), self.0.message())
            .await
            .expect("the stream is silent");
        Ok(message?.expect("a stream ends only with an error").load_balancer.unwrap())
    }

    pub async fn until(&mut self, holds: impl Fn(&v1::LoadBalancer) -> bool) -> v1::LoadBalancer {
        for _ in 0..MAX_MESSAGES {
            let balancer = self.next().await.unwrap();
            if holds(&balancer) {
                return balancer;
            }
        }
        panic!("none of {MAX_MESSAGES} messages fits");
    }

    /// Waits until the first finding has `reason` and `words`.
    pub async fn finding(&mut self, reason: &str, words: &str) -> v1::Finding {
        let fits =
            |finding: &v1::Finding| finding.reason == reason && finding.message.contains(words);
        self.until(|balancer| balancer.findings.first().is_some_and(fits)).await.findings.remove(0)
    }

    pub async fn end(&mut self) -> Status {
        for _ in 0..MAX_MESSAGES {
            if let Err(status) = self.next().await {
                return status;
            }
        }
        panic!("the stream goes on after {MAX_MESSAGES} messages");
    }
}

/// Calls until the placement stays the same. The outcome is that of the call which wrote, if one did.
pub async fn ensure_placed(
    rpc: &Rpc,
    mut request: v1::EnsureLoadBalancerRequest,
    placement: &mut String,
) -> Result<v1::EnsureLoadBalancerResponse, Status> {
    let mut first = None;
    for _ in 0..5 {
        request.placement = Some(placement.clone());
        let reply = rpc.clone().ensure_load_balancer(request.clone()).await?.into_inner();
        let next = reply.load_balancer.clone().unwrap().placement;
        if reply.outcome() != v1::EnsureOutcome::Deferred {
            first.get_or_insert(reply);
        }
        if std::mem::replace(placement, next) == *placement {
            return Ok(first.expect("a deferral changes the placement"));
        }
    }
    panic!("the placement does not settle: {placement}");
}

/// A placement such as any caller can make up.
pub fn forged(kind: &str, host: &str) -> String {
    json!({"published": {"kind": kind, "host": host, "port": 6443}}).to_string()
}

pub fn prefer(spec: &mut v1::LoadBalancerSpec) {
    spec.set_address_policy(v1::AddressPolicy::Prefer);
}

/// How many calls of `method` a server has answered without an error.
pub async fn answered(server: &Daemon, method: &str) -> u64 {
    server.metric_with("infralb_calls_total", &format!(r#"method="{method}",code="OK""#)).await
}

pub fn connect(server: &Daemon) -> Rpc {
    Rpc::new(Channel::from_shared(server.url()).unwrap().connect_lazy())
}

pub fn port(port: i32) -> v1::Port {
    v1::Port { port, ..Default::default() }
}

pub fn seconds(seconds: i64) -> prost_types::Duration {
    prost_types::Duration { seconds, nanos: 0 }
}

pub fn spec(request: &mut v1::EnsureLoadBalancerRequest) -> &mut v1::LoadBalancerSpec {
    request.spec.as_mut().unwrap()
}

pub fn target(request: &mut v1::EnsureLoadBalancerRequest) -> &mut v1::LoadBalancerRef {
    request.r#ref.as_mut().unwrap()
}

pub fn endpoint(balancer: &v1::LoadBalancer) -> String {
    balancer
        .endpoint
        .as_ref()
        .map(|endpoint| format!("{}:{}", endpoint.host, endpoint.port))
        .unwrap_or_default()
}

pub fn reasons(findings: &[v1::Finding]) -> Vec<&str> {
    findings.iter().map(|finding| finding.reason.as_str()).collect()
}

pub fn reason(status: &Status) -> String {
    status
        .get_details_error_info()
        .filter(|info| info.domain == "infralb.io")
        .map(|info| info.reason)
        .unwrap_or_default()
}

#[track_caller]
pub fn assert_error<T: std::fmt::Debug>(
    result: Result<T, Status>,
    code: Code,
    expected: &str,
    words: &[&str],
) -> Status {
    let status = result.unwrap_err();
    assert_eq!((status.code(), reason(&status).as_str()), (code, expected), "{}", status.message());
    assert_says(status.message(), words);
    status
}
