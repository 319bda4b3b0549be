//! What infralb asks of the API servers, counted in their audit logs.

use std::collections::BTreeMap;

use serde_json::json;
use testbed::{
    Daemon, Scratch,
    fixtures::{kubevirt_cluster, rule},
    path, until,
};

use crate::support::lab::*;

/// A lab whose server has ServiceAccounts on both clusters. The string is its kubeconfig's path.
async fn audited(ns: &'static str, files: &Scratch) -> (Lab, String) {
    let mut lab = Lab::new(ns).await;
    lab.use_account("", &[rule("*", "*")]).await;
    lab.management.account(ns, "infralb").await;
    lab.management.grant((ns, "infralb"), "", &[rule("*", "*")]).await;
    let config = files.write("kubeconfig", MANAGEMENT.account_config(ns, "infralb").await);
    let server = Daemon::run(INFRALB, &format!("serve --kubeconfig {config}")).await;
    lab.use_server(server);
    (lab, config)
}

/// The requests that infralb makes during `work`, each with its count.
async fn during(ns: &str, work: impl Future) -> Vec<String> {
    let logs = || [MANAGEMENT.requests(ns), INFRA.requests(ns)];
    let before = logs().map(|log| log.len());
    work.await;
    let mut counts = BTreeMap::<_, usize>::new();
    for request in
        logs().into_iter().zip(before).flat_map(|(log, before)| log.into_iter().skip(before))
    {
        *counts.entry(request).or_default() += 1;
    }
    counts.into_iter().map(|(request, count)| format!("{count} {request}")).collect()
}

#[tokio::test]
async fn a_change_costs_one_write() {
    let files = Scratch::default();
    let (lab, _) = audited("counted", &files).await;
    lab.ensure("warm-up", |_| ()).await;
    assert_eq!(during(lab.ns, lab.ensure("lb", |_| ())).await, ["1 create services"]);
    let edit = || lab.ensure("lb", |spec| spec.client_ip_affinity = true);
    assert_eq!(during(lab.ns, edit()).await, ["1 patch services"]);
    let warm = async {
        for _ in 0..20 {
            edit().await;
            lab.get("lb", false).await.unwrap();
            lab.watch("lb").await.next().await.unwrap();
        }
    };
    assert_eq!(during(lab.ns, warm).await, [""; 0]);
    assert_eq!(
        during(lab.ns, lab.delete("lb", |_| ())).await,
        ["1 delete services", "1 get services"]
    );
}

#[tokio::test]
async fn no_pod_is_listed_before_the_address() {
    let files = Scratch::default();
    let (lab, _) = audited("podless", &files).await;
    let lists_pods = async || {
        let call = lab.try_ensure("lb", |request| {
            request.backends = true;
            spec(request).selector =
                [("cluster.x-k8s.io/cluster-name".into(), lab.ns.into())].into();
        });
        call.await.unwrap();
        INFRA.requests(lab.ns).contains(&"list pods".into())
    };
    assert!(!lists_pods().await);
    lab.infra.assign(&lab.service("lb"), json!([{"ip": "192.0.2.250"}])).await;
    until("the VMs are looked for", lists_pods).await;
}

#[tokio::test]
async fn status_opens_no_watch() {
    let files = Scratch::default();
    let (lab, config) = audited("status-once", &files).await;
    lab.management.owned(kubevirt_cluster(lab.ns, "prod"), KUBEADM).await;
    let status = run(lab.cli(&format!("status --local --kubeconfig {config}")));
    let requests = during(lab.ns, status).await.join(", ");
    assert!(requests.contains("list services") && !requests.contains("watch"), "{requests}");
}

#[tokio::test]
async fn a_restart_costs_no_write() {
    let files = Scratch::default();
    let (mut lab, config) = audited("restart", &files).await;
    let mut controller = lab.start(&format!("controller --kubeconfig {config}")).await;
    let ready = async |name: &str| {
        lab.ready_cluster(name, "192.0.2.250").await;
        lab.management.event(lab.ns, name, "Available").await;
    };
    ready("warm-up").await;
    // An address that takes over two seconds costs a report of the wait, so a slow try is repeated.
    let mut count = 1;
    let cost = loop {
        count += 1;
        assert!(count < 12, "each of ten clusters got more than one Event");
        let name = format!("c{count}");
        let cost = during(lab.ns, ready(&name)).await;
        if lab.management.events(lab.ns, &name).await.len() == 1 {
            break cost;
        }
    };
    let expected = [
        "1 create events",
        "1 create services",
        "2 patch kubevirtclusters",
        "1 patch kubevirtclusters/status",
        "1 patch services",
    ];
    assert_eq!(cost, expected);

    let restart = during(lab.ns, async {
        controller.process.kill();
        lab.server.restart().await;
        controller.restart().await;
        until("each has had a pass", async || {
            controller.metric("infralb_reconciles_total").await >= count
        })
        .await;
    });
    let restart = restart.await;
    let is_read = |request: &String| {
        [" list ", " watch ", " get secrets", " get namespaces"]
            .iter()
            .any(|read| request.contains(read))
    };
    assert!(restart.iter().all(is_read), "{restart:?}");
}

#[tokio::test]
async fn a_resync_asks_no_api_server() {
    let files = Scratch::default();
    let (lab, config) = audited("resync", &files).await;
    let _controller = lab.start(&format!("controller --kubeconfig {config} --resync 200ms")).await;
    lab.ready_cluster("prod", "192.0.2.250").await;
    lab.management.event(lab.ns, "prod", "Available").await;
    let resyncs = async |count| {
        let wanted = answered(&lab.server, "EnsureLoadBalancer").await + count;
        until("it is ensured again", async || {
            answered(&lab.server, "EnsureLoadBalancer").await >= wanted
        })
        .await;
    };
    resyncs(3).await;
    assert_eq!(during(lab.ns, resyncs(10)).await, [""; 0]);
}

#[tokio::test]
async fn secrets_share_their_connections() {
    let lab = Lab::new("lanes").await;
    let proxy = lab.use_proxy().await;
    let (config, mut streams) = (INFRA.admin_config_via(proxy.port), Vec::new());
    for index in 0..30 {
        let name = format!("lanes-{index}");
        lab.management
            .secret(lab.ns, &name, &[("kubeconfig", &config), ("namespace", &name)])
            .await;
        let mut request = lab.request("lb");
        target(&mut request).kubeconfig_secret.as_mut().unwrap().name = name;
        let watch =
            infralb::v1::WatchEndpointRequest { r#ref: request.r#ref.clone(), backends: false };
        lab.rpc.clone().ensure_load_balancer(request).await.unwrap();
        streams.push(lab.rpc.clone().watch_endpoint(watch).await.unwrap());
    }
    assert!(proxy.connections() <= 5, "{}", proxy.connections());
    assert_eq!(lab.server.metric("infralb_cached_clusters").await, 1);
}

#[tokio::test]
async fn a_second_replica_takes_the_load() {
    let mut lab = Lab::new("replicas").await;
    let mut second = lab.replica().await;
    let _controller =
        lab.start(&format!("controller --server {},{}", lab.server.url(), second.url())).await;
    for index in 0..30 {
        lab.management
            .owned(kubevirt_cluster(lab.ns, &format!("c{index}")), "KubeadmControlPlane")
            .await;
    }
    for index in 0..30 {
        let ingress = json!([{"ip": format!("203.0.113.{}", 100 + index)}]);
        lab.infra.assign(&lab.service(&format!("c{index}-lb")), ingress).await;
        lab.cause(&path("kubevirtclusters", lab.ns, &format!("c{index}")), "Available").await;
    }
    for server in [&lab.server, &second] {
        assert!(answered(server, "EnsureLoadBalancer").await >= 30);
    }
    if second.metric("infralb_streams").await > 0 {
        std::mem::swap(&mut lab.server, &mut second);
    }
    lab.server.process.kill();
    until("the second has them all", async || second.metric("infralb_streams").await == 30).await;
}
