//! Many tenants. Each is a view of one API server, because fifty would not fit the machine.

use std::time::Duration;

use serde_json::json;
use testbed::{
    Daemon, StandIn, crds,
    fixtures::{infra_name, kubevirt_cluster, vmi, waiting_node},
    path,
};

use crate::{
    fleets::settle,
    gateway,
    measure::{
        QUIET, Rounds, Watch, connections, each, memory, open_watches, tally, timed, writes,
    },
    rig::{self, Cluster, Rig},
    view::{VIEW, View},
};

pub const SIZES: [Size; 3] = [
    Size { name: "50-tenants", tenants: 50, services: 20, waiting_nodes: 0, web: false },
    Size { name: "500-tenants", tenants: 500, services: 4, waiting_nodes: 0, web: false },
    Size { name: "500-tenants-nodes", tenants: 500, services: 4, waiting_nodes: 5, web: false },
];
/// The first shows how many watches one Service needs.
pub const WEB_SIZES: [Size; 2] = [
    Size { name: "tenant-web", tenants: 1, services: 1, waiting_nodes: 0, web: true },
    Size { name: "tenant-web", tenants: 50, services: 20, waiting_nodes: 0, web: true },
];
const WEB_PORTS: [u16; 2] = [80, 443];

#[derive(Clone, Copy)]
pub struct Size {
    pub name: &'static str,
    tenants: usize,
    /// For each tenant.
    services: usize,
    /// For each tenant. With any, there is one round, for the memory.
    waiting_nodes: usize,
    /// Whether each Service is behind a gateway, with one name on [`WEB_PORTS`].
    web: bool,
}

pub const WEB_HEADER: &str = "| Tenants | Services behind a gateway | All are ready | Bare writes | Ratio | \
    Watches on the infra cluster | Writes to the infra cluster |\n\
    | --- | --- | --- | --- | --- | --- | --- |";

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
        if self.waiting_nodes > 0 {
            return Box::pin(self.run_with_nodes()).await;
        }
        let mut rounds = Rounds::default();
        loop {
            let bare = Box::pin(Tenants::prepare(self)).await.bare_writes(self).await;
            let tenants = Box::pin(Tenants::prepare(self)).await;
            let _stand_in = StandIn::start(tenants.rig.infra.bare.clone());
            let (ours, daemons) = tenants.serve(self).await;
            rounds.push(ours, bare);
            if rounds.is_complete() {
                let settled = tenants.settled(&daemons).await;
                return println!("| {} | {} | {rounds} | {settled} |", self.tenants, self.total());
            }
        }
    }

    async fn run_with_nodes(self) {
        let tenants = Box::pin(Tenants::prepare(self)).await;
        let Tenants { rig, shared, .. } = &tenants;
        let _stand_in = StandIn::start(rig.infra.bare.clone());
        let mut daemons = vec![rig.server(false).await];
        let mut services = Watch::open(&shared.bare, &path("services", "", "")).await;
        let mut nodes = Watch::open(&shared.bare, &path("nodes", "", "")).await;
        daemons.push(rig.controller("tenant-controller", &daemons, false).await);
        let time = timed(async {
            tokio::join!(
                services.sees_objects(self.total(), &[r#""ingress":[{"#]),
                nodes.sees_objects(self.tenants * self.waiting_nodes, &["kubevirt://"]),
            )
        });
        let time = time.await;
        let settled = tenants.settled(&daemons).await;
        let Self { tenants, waiting_nodes, .. } = self;
        println!(
            "| {tenants}, with {waiting_nodes} Nodes each | {} | {time:.1?} | | | {settled} |",
            self.total()
        );
    }

    pub async fn run_web(self) {
        let mut rounds = Rounds::default();
        let (tenants, daemons) = loop {
            let bare = Box::pin(Tenants::prepare(self)).await.bare_writes(self).await;
            let tenants = Box::pin(Tenants::prepare(self)).await;
            let _stand_ins = ["HTTPRoute", "TLSRoute"]
                .map(|kind| gateway::stand_in(tenants.rig.infra.bare.clone(), kind));
            let (ours, daemons) = tenants.serve(self).await;
            rounds.push(ours, bare);
            if rounds.is_complete() || self.total() == 1 {
                break (tenants, daemons);
            }
        };
        let infra = &tenants.rig.infra;
        settle(&daemons).await;
        let with_infralb = open_watches(&infra.plane.kube()).await;
        drop(daemons);
        // The API server notices the closed connections a moment later.
        tokio::time::sleep(Duration::from_secs(2)).await;
        println!(
            "| {} | {} | {rounds} | {} | {} |",
            self.tenants,
            self.total(),
            with_infralb - open_watches(&infra.plane.kube()).await,
            writes(infra.plane.requests("infralb"))
        );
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
        crds::install(&rig.infra.plane.kube(), &[crds::vmi()]).await;
        if size.web {
            gateway::install_web(&rig.infra.plane.kube()).await;
        }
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
            let labels = json!({VIEW: namespace});
            if size.waiting_nodes == 0 {
                shared
                    .bare
                    .register(json!({"metadata": {"name": namespace, "labels": labels}}))
                    .await;
            } else {
                object["metadata"]["annotations"]["infralb.io/tenant-nodes"] = "true".into();
            }
            each(0..size.waiting_nodes, async |index| {
                let name = format!("{namespace}-{index}");
                let mut vm = vmi(&namespace, "prod", &name, "10.244.0.9");
                // CAPK's label, which tells the VMs of Clusters of one name apart.
                vm["metadata"]["labels"]["capk.cluster.x-k8s.io/kubevirt-machine-namespace"] =
                    namespace.as_str().into();
                rig.infra.bare.create(vm).await;
                let mut node = waiting_node(&name);
                node["metadata"]["labels"] = labels.clone();
                shared.bare.register(node).await;
            })
            .await;
            if size.web {
                object["metadata"]["annotations"]["infralb.io/tenant-gateway"] =
                    "gateways/web".into();
            }
            management.owned(object, "KubeadmControlPlane").await;
            views.push(view);
        }
        each(0..size.total(), async |index| {
            let (namespace, name) = size.names(index);
            let mut service =
                json!({"metadata": {"name": name}, "spec": rig::service(&name)["spec"]});
            if size.web {
                service["metadata"]["annotations"] = json!({"infralb.io/hostnames": name});
                service["spec"]["ports"] = rig::ports(&WEB_PORTS);
            }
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

    /// Starts infralb, and measures until every Service shows an address.
    async fn serve(&self, size: Size) -> (Duration, Vec<Daemon>) {
        let mut daemons = vec![self.rig.server(false).await];
        let mut watch = Watch::open(&self.shared.bare, &path("services", "", "")).await;
        let time = timed(async {
            daemons.push(self.rig.controller("tenant-controller", &daemons, false).await);
            watch.sees_objects(size.total(), &[r#""ingress":[{"#]).await;
        });
        (time.await, daemons)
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

    /// The finalizer, the infra Service, its address or its accepted routes, and the tenant's status.
    async fn bare_writes(&self, size: Size) -> Duration {
        let (tenant, infra) = (&self.shared.bare, &self.rig.infra.bare);
        timed(each(0..size.total(), async |index| {
            let (namespace, name) = size.names(index);
            let service = path("services", &namespace, &name);
            let finalizer = json!({"metadata": {"finalizers": ["infralb.io/load-balancer"]}});
            tenant.patch(&service, finalizer).await;
            if size.web {
                gateway::bare_writes(infra, &namespace, &name, "web", &WEB_PORTS).await;
            } else {
                infra.post(&path("services", &namespace, ""), rig::service(&name)).await;
                rig::assign(infra, &service, "198.18.0.1").await;
            }
            rig::assign(tenant, &service, "198.18.0.1").await;
        }))
        .await
    }
}
