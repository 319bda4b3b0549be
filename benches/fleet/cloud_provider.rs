//! The tenant controller beside the real cloud-provider-kubevirt, on one tenant, in turns.

use std::time::Duration;

use serde_json::json;
use testbed::{
    crds,
    fixtures::{infra_name, kubevirt_cluster, vmi, waiting_node},
    path,
    real::{CloudProvider, enter_network},
};

use crate::{
    measure::{Rounds, Watch, median, timed},
    rig::{self, Cluster, Rig},
};

/// cloud-provider-kubevirt polls for an address, so these arrive at different times in its period.
const SAMPLES: u32 = 10;

pub async fn run() {
    enter_network();
    let (rig, tenant) = tokio::join!(Rig::start(), Cluster::start());
    crds::install(&rig.infra.plane.kube(), &[crds::vmi()]).await;
    rig.infra.bare.node("host", &[]).await;
    let management = &rig.management.bare;
    management.secret("lab", "prod-kubeconfig", &[("value", &tenant.plane.admin_config())]).await;
    let mut object = kubevirt_cluster("lab", "prod");
    object["metadata"]["annotations"] =
        json!({"infralb.io/tenant-services": "true", "infralb.io/tenant-nodes": "true"});
    management.owned(object, "KubeadmControlPlane").await;
    let servers = [rig.server(false).await];

    let mut rows = [Rounds::default(), Rounds::default()];
    let mut turn = 0;
    while !rows[0].is_complete() {
        let controller = rig.controller("tenant-controller", &servers, false).await;
        let ours = Box::pin(measure(&rig, &tenant, turn)).await;
        drop(controller);
        let _provider = CloudProvider::start(&tenant.plane, &rig.infra.plane, "lab").await;
        let theirs = Box::pin(measure(&rig, &tenant, turn + 1)).await;
        for (row, (ours, theirs)) in rows.iter_mut().zip(ours.into_iter().zip(theirs)) {
            row.push(ours, theirs);
        }
        turn += 2;
    }
    println!(
        "\n| Measure | infralb | cloud-provider-kubevirt | Ratio |\n| --- | --- | --- | --- |"
    );
    println!("| A Node until it is initialized | {} |", rows[0]);
    println!("| An address until the tenant has it | {} |", rows[1]);
}

/// The median times of a Node and of an address. It leaves no Node or Service.
async fn measure(rig: &Rig, tenant: &Cluster, turn: u32) -> [Duration; 2] {
    let (infra, tenant) = (&rig.infra.bare, &tenant.bare);
    let (mut nodes, mut addresses) = (Vec::new(), Vec::new());
    for sample in 0..=SAMPLES {
        let name = format!("t{turn}-{sample}");
        infra.create(vmi("lab", "prod", &name, "10.244.0.2")).await;
        let service = json!({"metadata": {"name": name}, "spec": rig::service(&name)["spec"]});
        let service = tenant.post(&path("services", "default", ""), service).await;
        let balancer = path("services", "lab", &infra_name(&service));
        infra.appears(&balancer).await;
        tokio::time::sleep(Duration::from_millis(100) * (sample + 1)).await;
        let mut watch = Watch::open(tenant, &path("services", "default", "")).await;
        addresses.push(
            timed(async {
                rig::assign(infra, &balancer, "192.0.2.1").await;
                watch.sees(&[r#""ingress":[{"#]).await;
            })
            .await,
        );

        let mut watch = Watch::open(tenant, &path("nodes", "", "")).await;
        nodes.push(
            timed(async {
                tenant.register(waiting_node(&name)).await;
                // Each sets the providerID in the write that removes the taint.
                let mut needed = vec!["kubevirt://", "InternalIP"];
                while !needed.is_empty() {
                    let event = watch.sees(&[]).await;
                    needed.retain(|words| !event.contains(words));
                }
            })
            .await,
        );
        for object in [path("nodes", "", &name), path("services", "default", &name)] {
            tenant.delete(&object).await;
            tenant.vanishes(&object).await;
        }
    }
    // The first of each includes the program's start.
    [nodes, addresses].map(|mut times| median(times.split_off(1)))
}
