//! `not_older_than`: a replica whose watch is behind does not answer from its cache.

use infralb::v1::{self, EnsureOutcome, State};
use serde_json::json;
use testbed::Daemon;

use crate::support::{lab::*, relay::Relay};

/// A second replica, whose watches are held back.
struct Behind {
    server: Daemon,
    request: v1::EnsureLoadBalancerRequest,
    /// The version that it is stuck at.
    first: String,

    _relay: Relay,
}

impl Behind {
    /// It has seen the pending load balancer `lb`, and sees nothing more.
    async fn start(lab: &Lab) -> Self {
        let relay = Relay::start(&INFRA).await;
        let config = lab.files.write("kubeconfig", INFRA.admin_config_via(relay.port));
        let server = Daemon::run(INFRALB, &format!("serve --kubeconfig {config}")).await;
        lab.rpc.clone().ensure_load_balancer(request(lab, "lb")).await.unwrap();
        let mut placement = String::new();
        ensure_placed(&lab.rpc, request(lab, "lb"), &mut placement).await.unwrap();
        let first = watch(lab, &server).await.next().await.unwrap().version;
        relay.hold_watches();
        let request =
            v1::EnsureLoadBalancerRequest { placement: Some(placement), ..request(lab, "lb") };
        Self { server, request, first, _relay: relay }
    }

    async fn get(&self, versions: &[&str]) -> v1::LoadBalancer {
        let request = v1::GetEndpointRequest {
            r#ref: self.request.r#ref.clone(),
            allow_absent: true,
            not_older_than: versions.iter().map(ToString::to_string).collect(),
            ..Default::default()
        };
        let reply = connect(&self.server).get_endpoint(request).await.unwrap();
        reply.into_inner().load_balancer.unwrap()
    }

    async fn stale(&self) -> v1::LoadBalancer {
        self.get(&[&self.first]).await
    }

    async fn ensure(&self, version: &str) -> v1::EnsureLoadBalancerResponse {
        let request = v1::EnsureLoadBalancerRequest {
            not_older_than: vec![version.into()],
            ..self.request.clone()
        };
        connect(&self.server).ensure_load_balancer(request).await.unwrap().into_inner()
    }
}

/// The first message of the lab's own server for which `holds`.
async fn seen(lab: &Lab, holds: impl Fn(&v1::LoadBalancer) -> bool) -> v1::LoadBalancer {
    watch(lab, &lab.server).await.until(holds).await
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
    let lab = &Lab::on(&INFRA, &INFRA, "behind-address", "").await;
    let behind = Behind::start(lab).await;
    lab.infra.assign(&lab.service("lb"), json!([{"ip": "192.0.2.1"}])).await;
    let ready = seen(lab, |lb| lb.state() == State::Ready).await;
    let stale = behind.stale().await;
    assert_eq!(stale.state(), State::Pending, "the watch was not held back");
    assert_ne!(stale.version, ready.version);
    assert_eq!(endpoint(&behind.get(&[&stale.version, &ready.version]).await), "192.0.2.1:6443");

    lab.infra.assign(&lab.service("lb"), json!([{"ip": "192.0.2.2"}])).await;
    let moved = seen(lab, |lb| endpoint(lb) == "192.0.2.2:6443").await;
    let ensured = behind.ensure(&moved.version).await.load_balancer.unwrap();
    assert_eq!(endpoint(&ensured), "192.0.2.2:6443");
}

#[tokio::test]
async fn another_replica_can_undo_an_edit() {
    let lab = &Lab::on(&INFRA, &INFRA, "behind-edit", "").await;
    let behind = Behind::start(lab).await;
    let mut edit = request(lab, "lb");
    spec(&mut edit).ports = vec![port(443)];
    let edited = lab.rpc.clone().ensure_load_balancer(edit).await.unwrap().into_inner();
    assert_eq!(behind.stale().await.ports[0].port, 6443, "the watch was not held back");

    let undone = behind.ensure(&edited.load_balancer.unwrap().version).await;
    assert_eq!(undone.outcome(), EnsureOutcome::Updated);
    assert_eq!(lab.infra.get(&lab.service("lb")).await["spec"]["ports"][0]["port"], 6443);
}

#[tokio::test]
async fn a_deletion_shows_on_every_replica() {
    let lab = &Lab::on(&INFRA, &INFRA, "behind-absent", "").await;
    let behind = Behind::start(lab).await;
    lab.infra.delete(&lab.service("lb")).await;
    let absent = seen(lab, |lb| lb.state() == State::Absent).await;
    assert_eq!(behind.stale().await.state(), State::Pending, "the watch was not held back");

    let ensured = behind.ensure(&absent.version).await;
    assert_eq!(ensured.load_balancer.unwrap().state(), State::Absent);
    assert_eq!(behind.get(&[&absent.version]).await.state(), State::Absent);
}

#[tokio::test]
async fn a_finding_shows_on_every_replica() {
    let lab = &Lab::on(&INFRA, &INFRA, "behind-event", "").await;
    let behind = Behind::start(lab).await;
    lab.infra.report(&lab.service("lb"), "Warning", "AllocationFailed", "no available IPs").await;
    let exhausted = |lb: &v1::LoadBalancer| reasons(&lb.findings) == ["ADDRESS_POOL_EXHAUSTED"];
    let seen = seen(lab, exhausted).await;
    assert!(!exhausted(&behind.stale().await), "the watch was not held back");

    let fresh = behind.get(&[&seen.version]).await;
    assert!(exhausted(&fresh), "{:?}", fresh.findings);
    assert!(exhausted(&behind.ensure(&seen.version).await.load_balancer.unwrap()));
}
