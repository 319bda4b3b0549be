//! Many tenants. Each is a view of one API server, because fifty would not fit the machine.

use std::time::Duration;

use serde_json::json;
use testbed::{StandIn, fixtures::kubevirt_cluster, path};

use crate::{
    fleets::settle,
    measure::{Watch, connections, each, memory, tally, timed},
    rig::{self, Cluster, Rig},
    view::View,
};

const SERVICES: usize = 20;

pub const HEADER: &str = "| Tenants | Load balancers | All have an address | Bare writes | Ratio | \
    Tenant controller, MiB | Server, MiB | Connections to the infra cluster | Requests in a minute |\n\
    | --- | --- | --- | --- | --- | --- | --- | --- | --- |";

/// Fresh API servers with the tenants' Services, which nothing has acted on.
struct Tenants {
    rig: Rig,
    shared: Cluster,
    views: Vec<View>,
}

pub async fn run(count: usize) {
    let bare = Box::pin(Tenants::prepare(count)).await.bare_writes().await;
    let Tenants { rig, shared, views: _views } = Box::pin(Tenants::prepare(count)).await;
    let _stand_in = StandIn::start(rig.infra.bare.clone());
    let mut daemons = vec![rig.server(false).await];
    let mut watch = Watch::open(&shared.bare, &path("services", "", "")).await;
    let ours = timed(async {
        daemons.push(rig.controller("tenant-controller", &daemons, false).await);
        watch.sees_objects(count * SERVICES, &[r#""ingress":[{"#]).await;
    })
    .await;

    settle(&daemons).await;
    let before = shared.plane.requests("infralb").len();
    let mut minute = rig.requests_during(tokio::time::sleep(Duration::from_mins(1))).await;
    minute.extend(shared.plane.requests("infralb").split_off(before));
    let [server, controller] = [0, 1].map(|index| memory([&daemons[index]], "VmRSS"));
    println!(
        "| {count} | {} | {ours:.1?} | {bare:.1?} | {:.2}× | {controller} | {server} | {} | {} |",
        count * SERVICES,
        ours.div_duration_f64(bare),
        connections(&daemons[0], rig.infra.plane.port),
        tally(minute)
    );
}

/// The namespace, in all three clusters, and the name of the Service with this index.
fn names(index: usize) -> (String, String) {
    (format!("n{}", index / SERVICES), format!("s{index}"))
}

impl Tenants {
    async fn prepare(count: usize) -> Self {
        let (rig, shared) = tokio::join!(Rig::start(), Cluster::start());
        shared.bare.node("worker", &[]).await;
        let mut views = Vec::new();
        for index in 0..count {
            let (namespace, management) = (names(index * SERVICES).0, &rig.management.bare);
            let view = View::start(&shared, namespace.clone()).await;
            shared.bare.namespace(&namespace).await;
            rig.infra.bare.namespace(&namespace).await;
            rig.home(&namespace, None).await;
            management.secret(&namespace, "prod-kubeconfig", &[("value", &view.kubeconfig)]).await;
            let mut object = kubevirt_cluster(&namespace, "prod");
            object["metadata"]["annotations"]["infralb.io/tenant-services"] = "true".into();
            management.owned(object, "KubeadmControlPlane").await;
            views.push(view);
        }
        each(0..count * SERVICES, async |index| {
            let (namespace, name) = names(index);
            let service = json!({"metadata": {"name": name}, "spec": rig::service(&name)["spec"]});
            shared.bare.post(&path("services", &namespace, ""), service).await;
        })
        .await;
        Self { rig, shared, views }
    }

    /// The finalizer, the infra Service, its address, and the tenant's status.
    async fn bare_writes(&self) -> Duration {
        let (tenant, infra) = (&self.shared.bare, &self.rig.infra.bare);
        timed(each(0..self.views.len() * SERVICES, async |index| {
            let (namespace, name) = names(index);
            let service = path("services", &namespace, &name);
            let finalizer = json!({"metadata": {"finalizers": ["infralb.io/load-balancer"]}});
            tenant.patch(&service, finalizer).await;
            infra.post(&path("services", &namespace, ""), rig::service(&name)).await;
            rig::assign(infra, &service, "198.18.0.1").await;
            rig::assign(tenant, &service, "198.18.0.1").await;
        }))
        .await
    }
}
