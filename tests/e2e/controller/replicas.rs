//! A controller whose calls and streams go to different replicas.

use std::time::Duration;

use infralb::v1;
use serde_json::{Value, json};
use testbed::{Daemon, Link, Proxy, Scratch, Webhook, fixtures::kubevirt_cluster, until};

use crate::support::lab::*;

#[tokio::test]
async fn a_lagging_replica_blocks_no_cluster() {
    // Without a Secret, each replica reaches the Services through its own kubeconfig.
    let lab = Lab::new("lagging").await;
    let files = Scratch::default();
    let link = Proxy::start(MANAGEMENT.port).await;
    let config = files.write("kubeconfig", MANAGEMENT.admin_config_via(link.port));
    let mut second = Daemon::run(INFRALB, &format!("serve --kubeconfig {config}")).await;
    second.process.kill();
    let line = format!("controller --server {},{}", lab.server.url(), second.url());
    let _controller = lab.start(&line).await;
    let mut objects = Vec::new();
    for index in 0..12 {
        let mut object = kubevirt_cluster(lab.ns, &format!("c{index}"));
        object["spec"].as_object_mut().unwrap().remove("infraClusterSecretRef");
        objects.push(lab.management.owned(object, KUBEADM).await);
    }
    for object in &objects {
        lab.cause(object, "NoProviderResponse").await;
    }
    until("the first has every stream", async || lab.server.metric("infralb_streams").await == 12)
        .await;

    second.restart().await;
    let warm = v1::LoadBalancerRef { kubeconfig_secret: None, ..lab.target("c0-lb") };
    let warm = v1::GetEndpointRequest { r#ref: Some(warm), ..Default::default() };
    connect(&second).get_endpoint(warm).await.unwrap();
    until("the second gets calls", async || {
        for object in &objects {
            let edit = json!({"example.net/touched": fastrand::u64(..).to_string()});
            lab.management.annotate(object, edit).await;
        }
        answered(&second, "EnsureLoadBalancer").await >= 12
    })
    .await;

    link.set(Link::Lagging(Duration::from_millis(500)));
    for index in 0..12 {
        let ingress = json!([{"ip": format!("192.0.2.{}", 100 + index)}]);
        lab.management.assign(&lab.service(&format!("c{index}-lb")), ingress).await;
    }
    for object in &objects {
        lab.cause(object, "Available").await;
    }
}

#[tokio::test]
async fn a_crash_during_admission_leaks_nothing() {
    let lab = Lab::new("slow-admission").await;
    let second = lab.replica().await;
    let admission = Webhook::start(&lab.infra, lab.ns, "CREATE", &["namespaces", "services"]).await;
    admission.hold(Duration::from_secs(9));
    let mut controller = lab.start("controller").await;
    let object = lab.management.owned(kubevirt_cluster(lab.ns, "prod"), KUBEADM).await;
    until("the namespace is being made", async || admission.held() == 1).await;

    controller.process.kill();
    lab.management.delete(&object).await;
    let _successor = lab.start(&format!("controller --server {}", second.url())).await;
    lab.management.vanishes(&object).await;

    admission.release();
    // Another owner's Delete changes nothing, and queues behind the first replica's Ensure.
    lab.delete("prod-lb", |_| ()).await;
    assert_eq!(lab.infra.list(&lab.service("")).await, [Value::Null; 0]);
}
