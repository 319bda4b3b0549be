//! Many tenants. Each is a view of one API server, because fifty would not fit the machine.

use std::time::Duration;

use serde_json::json;
use testbed::{
    Daemon, StandIn,
    fixtures::{infra_name, kubevirt_cluster},
    path,
};

use crate::{
    fleets::settle,
    measure::{QUIET, Rounds, Watch, connections, each, memory, tally, timed, writes},
    rig::{self, Cluster, Rig},
    view::View,
};

/// How many tenants, and how many Services each has.
pub const SIZES: [Size; 2] =
    [Size { tenants: 50, services: 20 }, Size { tenants: 500, services: 4 }];

#[derive(Clone, Copy)]
pub struct Size {
    tenants: usize,
    services: usize,
}

pub const HEADER: &str = "| Tenants | Load balancers | All have an address | Bare writes | Ratio | \
    Tenant controller, MiB | Server, MiB | Connections to the infra cluster | Requests when settled | \
    Writes to the tenants | Writes to the infra cluster |\n\
    | --- | --- | --- | --- | --- | --- | --- | --- | --- | --- | --- |";

/// Fresh API servers with the tenants' Services, which nothing has acted on.
struct Tenants {
    rig: Rig,
    shared: Cluster,
    _views: Vec<View>,
}

impl Size {
    pub async fn run(self) {
        let mut rounds = Rounds::default();
        loop {
            let bare = Box::pin(Tenants::prepare(self)).await.bare_writes(self).await;
            let tenants = Box::pin(Tenants::prepare(self)).await;
            let Tenants { rig, shared, .. } = &tenants;
            let _stand_in = StandIn::start(rig.infra.bare.clone());
            let mut daemons = vec![rig.server(false).await];
            let mut watch = Watch::open(&shared.bare, &path("services", "", "")).await;
            let ours = timed(async {
                daemons.push(rig.controller("tenant-controller", &daemons, false).await);
                watch.sees_objects(self.total(), &[r#""ingress":[{"#]).await;
            });
            rounds.push(ours.await, bare);
            if rounds.is_complete() {
                let settled = tenants.settled(&daemons).await;
                return println!("| {} | {} | {rounds} | {settled} |", self.tenants, self.total());
            }
        }
    }

    fn total(self) -> usize {
        self.tenants * self.services
    }

    /// The namespace, in all three clusters, and the name of the Service with this index.
    fn names(self, index: usize) -> (String, String) {
        (format!("n{}", index / self.services), format!("s{index}"))
    }
}

impl Tenants {
    async fn prepare(size: Size) -> Self {
        let (rig, shared) = tokio::join!(Rig::start(), Cluster::start());
        shared.bare.node("worker", &[]).await;
        let mut views = Vec::new();
        for index in 0..size.tenants {
            let namespace = size.names(index * size.services).0;
            let management = &rig.management.bare;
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
        each(0..size.total(), async |index| {
            let (namespace, name) = size.names(index);
            let service = json!({"metadata": {"name": name}, "spec": rig::service(&name)["spec"]});
            let service = shared.bare.post(&path("services", &namespace, ""), service).await;
            // Without a backend, the run would measure the warnings about that.
            let labels = json!({"kubernetes.io/service-name": infra_name(&service)});
            let slice = json!({
                "metadata": {"name": name, "labels": labels},
                "addressType": "IPv4",
                "endpoints": [{"addresses": ["10.244.0.9"], "conditions": {"ready": true}}],
            });
            rig.infra.bare.post(&path("endpointslices", &namespace, ""), slice).await;
        })
        .await;
        Self { rig, shared, _views: views }
    }

    /// The cells on memory, connections and requests.
    async fn settled(&self, daemons: &[Daemon]) -> String {
        settle(daemons).await;
        let before = self.shared.plane.requests("infralb").len();
        let mut requests = self.rig.requests_during(tokio::time::sleep(QUIET)).await;
        requests.extend(self.shared.plane.requests("infralb").split_off(before));
        let [server, controller] = [0, 1].map(|index| memory([&daemons[index]], "VmRSS"));
        let connections = connections(&daemons[0], self.rig.infra.plane.port);
        let [tenants, infra] = [&self.shared, &self.rig.infra]
            .map(|cluster| writes(cluster.plane.requests("infralb")));
        format!(
            "{controller} | {server} | {connections} | {} | {tenants} | {infra}",
            tally(requests)
        )
    }

    /// The finalizer, the infra Service, its address, and the tenant's status.
    async fn bare_writes(&self, size: Size) -> Duration {
        let (tenant, infra) = (&self.shared.bare, &self.rig.infra.bare);
        timed(each(0..size.total(), async |index| {
            let (namespace, name) = size.names(index);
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
