//! infralb beside the real CAPK. Cluster API's controllers and CAPK run in every case.

use std::time::Duration;

use serde_json::json;
use testbed::{
    StandIn,
    fixtures::kubevirt_cluster,
    path,
    real::{ClusterApi, enter_network},
};

use crate::{
    measure::{Rounds, Watch, each, median, timed},
    rig::{self, Cluster, Rig},
};

const CLUSTERS: usize = 200;
/// CAPK's delay depends on where in its back-off an address arrives, so these take turns.
const LATE_CLUSTERS: usize = 9;
const READY: &str = r#""ready":true"#;

#[derive(Clone, Copy, PartialEq)]
enum Manager {
    Infralb,
    Capk,
    CapkWithoutRateLimit,
}

struct Times {
    all_ready: Duration,
    late_address: Duration,
    /// From the first Service, for objects that were there already.
    from_first_service: Duration,
}

pub async fn run() {
    enter_network();
    let rivals =
        [(Manager::Capk, "as shipped"), (Manager::CapkWithoutRateLimit, "rate limit lifted")];
    let mut rows = rivals.map(|_| <[Rounds; 3]>::default());
    while !rows[0][0].is_complete() {
        let ours = Box::pin(measure(Manager::Infralb)).await;
        for ((manager, _), [all_ready, from_first_service, late_address]) in
            rivals.iter().zip(&mut rows)
        {
            let theirs = Box::pin(measure(*manager)).await;
            all_ready.push(theirs.all_ready, ours.all_ready);
            from_first_service.push(theirs.from_first_service, ours.from_first_service);
            late_address.push(theirs.late_address, ours.late_address);
        }
    }
    println!("\n| Measure | CAPK | infralb | Ratio |\n| --- | --- | --- | --- |");
    for ((_, how), [all_ready, from_first_service, late_address]) in rivals.iter().zip(rows) {
        println!("| {CLUSTERS} clusters until ready, CAPK {how} | {all_ready} |");
        println!("| The same from the first Service, CAPK {how} | {from_first_service} |");
        println!("| A late address until ready, CAPK {how} | {late_address} |");
    }
}

async fn measure(manager: Manager) -> Times {
    let (management, infra) = tokio::join!(Cluster::start(), Cluster::start());
    let flags: &[&str] = match manager {
        Manager::CapkWithoutRateLimit => &["--kube-api-qps=10000", "--kube-api-burst=10000"],
        Manager::Infralb | Manager::Capk => &[],
    };
    let mut cluster_api = ClusterApi::with_capk_flags(&management.plane, flags).await;
    let rig = Rig::on(management, infra).await;
    let mut daemons = Vec::new();
    if manager == Manager::Infralb {
        daemons.push(rig.server(false).await);
        daemons.push(rig.controller("controller", &daemons, false).await);
    }
    let create = async |name: &str| {
        let mut object = kubevirt_cluster("lab", name);
        if manager != Manager::Infralb {
            object["metadata"]["annotations"] = json!({});
        }
        rig.management.bare.owned(object, "KubeadmControlPlane").await;
    };
    let objects = path("kubevirtclusters", "lab", "");

    let late = (0..LATE_CLUSTERS).map(async |index| {
        let name = format!("late-{index}");
        let service = path("services", "lab", &format!("{name}-lb"));
        let mut watch = Watch::open(&rig.management.bare, &objects).await;
        create(&name).await;
        rig.infra.bare.appears(&service).await;
        tokio::time::sleep(Duration::from_secs(6 + index as u64)).await;
        timed(async {
            rig::assign(&rig.infra.bare, &service, &format!("192.0.2.{}", index + 1)).await;
            watch.sees(&[&format!("\"{name}\""), READY]).await;
        })
        .await
    });
    let late_address = median(futures::future::join_all(late).await);

    let _allocator = StandIn::start(rig.infra.bare.clone());
    let mut watch = Watch::open(&rig.management.bare, &objects).await;
    let made = each(0..CLUSTERS, async |index| create(&format!("fleet-{index}")).await);
    let ready = watch.sees_objects(CLUSTERS, &[r#""name":"fleet-"#, READY]);
    let all_ready = timed(async { tokio::join!(made, ready) }).await;

    let controller = match daemons.last_mut() {
        Some(controller) => &mut controller.process,
        None => cluster_api.processes.last_mut().expect("CAPK"),
    };
    quiet(&rig).await;
    controller.freeze();
    each(0..CLUSTERS, async |index| create(&format!("waiting-{index}")).await).await;
    quiet(&rig).await;
    let mut services = Watch::open(&rig.infra.bare, &path("services", "lab", "")).await;
    let mut watch = Watch::open(&rig.management.bare, &objects).await;
    controller.thaw();
    services.sees(&[r#""name":"waiting-"#]).await;
    let from_first_service =
        timed(watch.sees_objects(CLUSTERS, &[r#""name":"waiting-"#, READY])).await;
    Times { all_ready, late_address, from_first_service }
}

/// Waits until no controller has written a Cluster or a KubevirtCluster for two seconds.
async fn quiet(rig: &Rig) {
    let lists = async || {
        let list = async |plural| rig.management.bare.list(&path(plural, "lab", "")).await;
        (list("clusters").await, list("kubevirtclusters").await)
    };
    loop {
        let before = lists().await;
        tokio::time::sleep(Duration::from_secs(2)).await;
        if lists().await == before {
            return;
        }
    }
}
