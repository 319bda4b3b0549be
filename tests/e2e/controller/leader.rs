//! A leader stops acting before its Lease can pass to another.

use serde_json::json;
use testbed::{Daemon, Link, Proxy, Scratch, fixtures::text, path, until};

use crate::support::lab::*;

async fn leads(controller: &Daemon) {
    until("it leads", async || controller.leads().await).await;
}

#[tokio::test]
async fn a_frozen_leader_wakes_to_do_nothing() {
    let lab = Lab::new("frozen").await;
    let mut old = lab.start("controller --leader-elect").await;
    leads(&old).await;
    let mut doomed = Vec::new();
    for index in 0..20 {
        doomed.push(lab.ready_cluster(&format!("c{index}"), &format!("192.0.2.{index}")).await);
    }
    let edited = lab.ready_cluster("edited", "192.0.2.50").await;

    old.process.freeze();
    let successor = lab.start("controller --leader-elect").await;
    leads(&successor).await;
    lab.management.annotate(&edited, json!({"infralb.io/extra-ports": "22"})).await;
    for object in &doomed {
        lab.management.delete(object).await;
    }
    for object in &doomed {
        lab.management.vanishes(object).await;
    }
    let service = lab.service("edited-lb");
    let before = lab.infra.until(&service, |now| now["spec"]["ports"][1]["port"] == 22).await;

    old.process.thaw();
    assert!(!old.process.end().await.success());
    // Another owner's Delete changes nothing, and queues behind any Ensure that is under way.
    for index in 0..20 {
        lab.delete(&format!("c{index}-lb"), |_| ()).await;
    }
    let left = lab.infra.list(&lab.service("")).await;
    let left: Vec<_> = left.iter().map(|now| (text(now, "/metadata/name"), version(now))).collect();
    assert_eq!(left, [("edited-lb", version(&before))]);
}

#[tokio::test]
async fn a_cut_off_leader_exits_in_time() {
    let lab = Lab::new("cut-off").await;
    let files = Scratch::default();
    let link = Proxy::start(MANAGEMENT.port).await;
    let config = files.write("kubeconfig", MANAGEMENT.admin_config_via(link.port));
    let mut old = lab.start(&format!("controller --leader-elect --kubeconfig {config}")).await;
    leads(&old).await;
    lab.ready_cluster("before", "192.0.2.51").await;
    let successor = lab.start("controller --leader-elect").await;

    link.set(Link::Stalled);
    leads(&successor).await;
    assert!(old.process.ended().is_some_and(|status| !status.success()), "two lead");
    lab.ready_cluster("after", "192.0.2.52").await;
    let leases = lab.management.list(&path("leases", "default", "")).await;
    let lease = leases.iter().find(|lease| text(lease, "/metadata/name").contains(lab.ns)).unwrap();
    assert_eq!(lease["spec"]["leaseDurationSeconds"], 15);
}
