//! Many tenants. They are views of one API server, each under its own token, because fifty
//! would not fit the machine. Each Service asks for one address, so the views agree.

use testbed::{StandIn, fixtures::kubevirt_cluster, path};

use crate::{
    fleets::settle,
    measure::{Watch, each, memory, tally, timed},
    rig::{self, Cluster, Rig},
};

const SERVICES: usize = 20;

pub const HEADER: &str = "| Tenants | Load balancers | All have an address | Tenant controller, MiB | \
    Server, MiB | Requests in a minute |\n| --- | --- | --- | --- | --- | --- |";

pub async fn run(count: usize) {
    let (rig, tenant) = tokio::join!(Rig::start(), Cluster::start());
    tenant.bare.node("worker", &[]).await;
    for index in 0..SERVICES {
        let mut service = rig::service(&format!("s{index}"));
        service["metadata"]["annotations"].take();
        service["spec"]["loadBalancerIP"] = format!("198.18.0.{index}").into();
        tenant.bare.post(&path("services", "bare", ""), service).await;
    }
    each(0..count, async |index| {
        let namespace = format!("n{index}");
        rig.home(&namespace, None).await;
        rig.management
            .bare
            .secret(&namespace, "prod-kubeconfig", &[("value", &tenant.config().await)])
            .await;
        let mut object = kubevirt_cluster(&namespace, "prod");
        object["metadata"]["annotations"]["infralb.io/tenant-services"] = "true".into();
        rig.management.bare.owned(object, "KubeadmControlPlane").await;
    })
    .await;

    let _stand_in = StandIn::start(rig.infra.bare.clone());
    let mut daemons = vec![rig.server(false).await];
    let mut watch = Watch::open(&rig.infra.bare, &path("services", "", "")).await;
    let time = timed(async {
        daemons.push(
            rig.controller("tenant-controller --pass-load-balancer-ip", &daemons, false).await,
        );
        for _ in 0..count * SERVICES {
            watch.sees(&[r#""ingress":[{"#]).await;
        }
    })
    .await;
    settle(&daemons).await;
    let before = tenant.plane.requests("infralb").len();
    let mut minute =
        rig.requests_during(tokio::time::sleep(std::time::Duration::from_mins(1))).await;
    minute.extend(tenant.plane.requests("infralb").split_off(before));
    let [server, controller] = [0, 1].map(|index| memory([&daemons[index]], "VmRSS"));
    println!(
        "| {count} | {} | {time:.1?} | {controller} | {server} | {} |",
        count * SERVICES,
        tally(minute)
    );
}
