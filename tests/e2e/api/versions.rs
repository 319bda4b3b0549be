//! `not_older_than`: a replica whose watch is behind does not answer from its cache.

use infralb::v1::{self, EnsureOutcome, State};
use serde_json::json;
use testbed::{Daemon, Scratch};

use crate::support::{lab::*, relay::Relay};

/// Two replicas for the Services of their own cluster. The lab's is up to date.
struct Replicas {
    lab: Lab,
    behind: Daemon,
    /// The version that the second replica is stuck at.
    first: String,
    placement: String,
    _relay: Relay,
}

impl Replicas {
    /// The second replica has seen the pending load balancer `lb`, and sees nothing more.
    async fn new(ns: &'static str) -> Self {
        let lab = Lab::on(&INFRA, &INFRA, ns, "").await;
        let files = Scratch::default();
        let relay = Relay::start(&INFRA).await;
        let config = files.write("kubeconfig", INFRA.admin_config_via(relay.port));
        let behind = Daemon::run(INFRALB, &format!("serve --kubeconfig {config}")).await;
        lab.rpc.clone().ensure_load_balancer(request(&lab, "lb")).await.unwrap();
        let mut placement = String::new();
        ensure_placed(&lab.rpc, request(&lab, "lb"), &mut placement).await.unwrap();
        let first = watch(&lab, &behind).await.next().await.unwrap().version;
        relay.hold_watches();
        Self { lab, behind, first, placement, _relay: relay }
    }

    async fn get(&self, versions: &[&str]) -> v1::LoadBalancer {
        let request = v1::GetEndpointRequest {
            r#ref: request(&self.lab, "lb").r#ref,
            allow_absent: true,
            not_older_than: versions.iter().map(ToString::to_string).collect(),
            ..Default::default()
        };
        let reply = connect(&self.behind).get_endpoint(request).await.unwrap();
        reply.into_inner().load_balancer.unwrap()
    }

    async fn stale(&self) -> v1::LoadBalancer {
        self.get(&[&self.first]).await
    }

    async fn ensure(&self, version: &str) -> v1::EnsureLoadBalancerResponse {
        let request = v1::EnsureLoadBalancerRequest {
            placement: Some(self.placement.clone()),
            not_older_than: vec![version.into()],
            ..request(&self.lab, "lb")
        };
        connect(&self.behind).ensure_load_balancer(request).await.unwrap().into_inner()
    }

    /// The first message of the replica that is up to date for which `holds`.
    async fn seen(&self, holds: impl Fn(&v1::LoadBalancer) -> bool) -> v1::LoadBalancer {
        watch(&self.lab, &self.lab.server).await.until(holds).await
    }
}

fn request(lab: &Lab, name: &str) -> v1::EnsureLoadBalancerRequest {
    let mut request = lab.request(name);
    target(&mut request).kubeconfig_secret = None;
    request
}

async fn watch(lab: &Lab, server: &Daemon) -> Watch {
    let request = v1::WatchEndpointRequest { r#ref: request(lab, "lb").r#ref, backends: false };
    Watch(connect(server).watch_endpoint(request).await.unwrap().into_inner())
}

#[tokio::test]
async fn a_reply_is_no_older_than_a_watch() {
    let replicas = Replicas::new("behind-address").await;
    let lab = &replicas.lab;
    lab.infra.assign(&lab.service("lb"), json!([{"ip": "192.0.2.1"}])).await;
    let ready = replicas.seen(|lb| lb.state() == State::Ready).await;
    let stale = replicas.stale().await;
    assert_eq!(stale.state(), State::Pending, "the watch was not held back");
    assert_ne!(stale.version, ready.version);
    assert_eq!(endpoint(&replicas.get(&[&stale.version, &ready.version]).await), "192.0.2.1:6443");

    lab.infra.assign(&lab.service("lb"), json!([{"ip": "192.0.2.2"}])).await;
    let moved = replicas.seen(|lb| endpoint(lb) == "192.0.2.2:6443").await;
    let ensured = replicas.ensure(&moved.version).await.load_balancer.unwrap();
    assert_eq!(endpoint(&ensured), "192.0.2.2:6443");
}

#[tokio::test]
async fn another_replica_can_undo_an_edit() {
    let replicas = Replicas::new("behind-edit").await;
    let lab = &replicas.lab;
    let mut edit = request(lab, "lb");
    spec(&mut edit).ports = vec![port(443)];
    let edited = lab.rpc.clone().ensure_load_balancer(edit).await.unwrap().into_inner();
    assert_eq!(replicas.stale().await.ports[0].port, 6443, "the watch was not held back");

    let undone = replicas.ensure(&edited.load_balancer.unwrap().version).await;
    assert_eq!(undone.outcome(), EnsureOutcome::Updated);
    assert_eq!(lab.infra.get(&lab.service("lb")).await["spec"]["ports"][0]["port"], 6443);
}

#[tokio::test]
async fn a_deletion_shows_on_every_replica() {
    let replicas = Replicas::new("behind-absent").await;
    replicas.lab.infra.delete(&replicas.lab.service("lb")).await;
    let absent = replicas.seen(|lb| lb.state() == State::Absent).await;
    assert_eq!(replicas.stale().await.state(), State::Pending, "the watch was not held back");

    let ensured = replicas.ensure(&absent.version).await;
    assert_eq!(ensured.load_balancer.unwrap().state(), State::Absent);
    assert_eq!(replicas.get(&[&absent.version]).await.state(), State::Absent);
}

#[tokio::test]
async fn a_finding_shows_on_every_replica() {
    let replicas = Replicas::new("behind-event").await;
    let lab = &replicas.lab;
    lab.infra.report(&lab.service("lb"), "Warning", "AllocationFailed", "no available IPs").await;
    let exhausted = |lb: &v1::LoadBalancer| reasons(&lb.findings) == ["ADDRESS_POOL_EXHAUSTED"];
    let seen = replicas.seen(exhausted).await;
    assert!(!exhausted(&replicas.stale().await), "the watch was not held back");

    let fresh = replicas.get(&[&seen.version]).await;
    assert!(exhausted(&fresh), "{:?}", fresh.findings);
    assert!(exhausted(&replicas.ensure(&seen.version).await.load_balancer.unwrap()));
}
