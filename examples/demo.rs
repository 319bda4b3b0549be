//! The whole product on real API servers, on loopback: `cargo run --example demo`.

use std::{
    net::TcpListener,
    path::Path,
    process::{Command, ExitCode},
};

use serde_json::{Value, json};
use testbed::{
    ControlPlane, Daemon, Kube, Scratch, Setup, StandIn, crds, documents, eventually,
    fixtures::{condition, kubevirt_cluster, text},
    free_port, path, tool,
};
use tokio::signal::unix::{SignalKind, signal};

const NAMESPACE: &str = "demo";

fn main() -> ExitCode {
    // Under this name it is the real command, so that the demo needs one build.
    if std::env::args_os().next().is_some_and(|name| Path::new(&name).ends_with("infralb")) {
        return infralb::main();
    }
    let programs = ["kubectl", "grpcurl", "etcd", "kube-apiserver", "kube-controller-manager"];
    let [kubectl, grpcurl, ..] = programs.map(|name| tool(name).display().to_string());
    tokio::runtime::Runtime::new().expect("a runtime").block_on(async {
        let mut interrupt = signal(SignalKind::interrupt()).expect("a signal handler");
        tokio::select! {
            () = show(&kubectl, &grpcurl) => {}
            _ = interrupt.recv() => {}
        }
    });
    println!("\nEverything has been stopped and removed.");
    ExitCode::SUCCESS
}

struct Demo {
    management: Kube,
    infra: Kube,
    /// The program's path.
    infralb: String,
    /// The management cluster's kubeconfig.
    config: String,
}

async fn show(kubectl: &str, grpcurl: &str) {
    println!(
        "Starting a management, an infra and a tenant cluster: real etcd and API servers, no nodes."
    );
    let with_controllers = Setup { controllers: true, ..Setup::default() };
    let (management, infra, tenant) = tokio::join!(
        ControlPlane::start(with_controllers.clone()),
        ControlPlane::start(with_controllers),
        ControlPlane::start(Setup::default()),
    );
    let kube = management.kube();
    crds::install_usual(&kube).await;
    kube.namespace(NAMESPACE).await;
    kube.secret(NAMESPACE, "infra", &[("kubeconfig", &infra.admin_config()), ("namespace", "vms")])
        .await;
    kube.secret(NAMESPACE, "prod-kubeconfig", &[("value", &tenant.admin_config())]).await;
    infra.kube().node("host", &[("InternalIP", "192.0.2.1")]).await;

    let files = Scratch::default();
    let (infralb, config) = (files.path("infralb"), management.kubeconfig());
    std::os::unix::fs::symlink(std::env::current_exe().expect("its own path"), &infralb)
        .expect("a link");
    let port = TcpListener::bind("127.0.0.1:50051").map_or_else(|_| free_port(), |_| 50051);
    let flags = format!("--kubeconfig {config} --server http://127.0.0.1:{port}");
    let _daemons = [
        Daemon::run(&infralb, &format!("serve --kubeconfig {config} --listen 127.0.0.1:{port}"))
            .await,
        Daemon::run(&infralb, &format!("controller {flags}")).await,
        Daemon::run(&infralb, &format!("tenant-controller {flags}")).await,
    ];
    let _stand_in = StandIn::start(infra.kube());
    println!("infralb serves on 127.0.0.1:{port}, and both of its controllers run.");
    println!("A STAND-IN plays the load balancer implementation. Its addresses lead nowhere.");

    let demo = Demo {
        management: kube,
        infra: infra.kube(),
        infralb: infralb.clone(),
        config: config.clone(),
    };
    demo.new_cluster().await;
    demo.stuck_cluster().await;
    demo.tenant_service(&tenant.kube()).await;
    demo.tenant_web(&tenant.kube()).await;
    demo.whole_fleet().await;

    let request =
        json!({"owner": {"namespace": NAMESPACE}, "kubeconfig_secret": {"name": "infra"}});
    println!("Try these in another terminal, or the README's grpcurl lines:");
    println!("  {kubectl} --kubeconfig {config} -n {NAMESPACE} describe kubevirtcluster stuck");
    println!("  {kubectl} --kubeconfig {} -n vms get services", infra.kubeconfig());
    println!("  {kubectl} --kubeconfig {} describe service web", tenant.kubeconfig());
    println!("  {infralb} explain cluster/stuck -n {NAMESPACE} --kubeconfig {config}");
    println!("  {infralb} check -A --kubeconfig {config}");
    println!(
        "  {grpcurl} -plaintext -d '{request}' 127.0.0.1:{port} infralb.v1.LoadBalancerService/ListLoadBalancers"
    );
    println!("\nCtrl-C stops it all.");
    std::future::pending::<()>().await;
}

impl Demo {
    async fn new_cluster(&self) {
        println!(
            "\n1. Applying the KubevirtCluster prod. Its infra namespace, vms, does not exist."
        );
        let object = self.apply(kubevirt_cluster(NAMESPACE, "prod")).await;
        self.infra.appears(&path("namespaces", "", "vms")).await;
        println!("   infralb has created the namespace vms,");
        let service = path("services", "vms", "prod-lb");
        self.infra.appears(&service).await;
        println!("   and the Service vms/prod-lb.");
        let ingress = "/status/loadBalancer/ingress/0/ip";
        let service =
            self.infra.until(&service, |service| !text(service, ingress).is_empty()).await;
        println!("   The stand-in has given it {}.", text(&service, ingress));
        self.await_ready(&object).await;
    }

    /// Creates a KubevirtCluster and its Cluster, and returns the former's path.
    async fn apply(&self, object: Value) -> String {
        let name = text(&object, "/metadata/name").to_owned();
        let object = self.management.owned(object, "KubeadmControlPlane").await;
        let reference = json!({"apiGroup": "infrastructure.cluster.x-k8s.io", "kind": "KubevirtCluster", "name": name});
        let cluster = path("clusters", NAMESPACE, &name);
        self.management.patch(&cluster, json!({"spec": {"infrastructureRef": reference}})).await;
        object
    }

    async fn stuck_cluster(&self) {
        println!(
            "\n2. Applying the KubevirtCluster stuck. The stand-in says that its pool is empty."
        );
        let template = |value| json!({"annotations": {StandIn::EMPTY_POOL: value}});
        let mut object = kubevirt_cluster(NAMESPACE, "stuck");
        object["spec"]["controlPlaneServiceTemplate"]["metadata"] = template(Some("true"));
        let (object, service) = (self.apply(object).await, path("services", "vms", "stuck-lb"));
        self.infra.report(&service, "Warning", "AllocationFailed", "no available IPs").await;
        self.management.event(NAMESPACE, "stuck", "AddressPoolExhausted").await;
        self.run(&format!("explain cluster/stuck -n {NAMESPACE} --local"));

        println!("   The pool gets an address, and a stand-in VM starts.");
        self.management
            .patch(
                &object,
                json!({"spec": {"controlPlaneServiceTemplate": {"metadata": template(None)}}}),
            )
            .await;
        self.await_ready(&object).await;
        self.start_vm("stuck-vm", "stuck-lb", "10.244.0.2").await;
        self.run(&format!("explain cluster/stuck -n {NAMESPACE} --local"));
    }

    async fn tenant_service(&self, tenant: &Kube) {
        println!("3. Inside the cluster prod, a user creates the LoadBalancer Service web.");
        self.management
            .annotate(
                &path("kubevirtclusters", NAMESPACE, "prod"),
                json!({"infralb.io/tenant-services": "true"}),
            )
            .await;
        tenant.node("worker", &[]).await;
        let spec = json!({"type": "LoadBalancer", "ports": [{"port": 80}]});
        tenant.create(json!({"kind": "Service", "metadata": {"name": "web", "namespace": "default"}, "spec": spec})).await;
        let ingress = "/status/loadBalancer/ingress/0/ip";
        let service = tenant
            .until(&path("services", "default", "web"), |service| {
                !text(service, ingress).is_empty()
            })
            .await;
        println!("   The tenant's Service has {}.", text(&service, ingress));
    }

    async fn tenant_web(&self, tenant: &Kube) {
        println!(
            "\n4. prod may use a shared Gateway. Its Service ingress asks for the name \"*\"."
        );
        crds::install(&self.infra, &crds::gateway_api("v1")).await;
        self.infra.namespace("gateways").await;
        self.infra.web_gateway("gateways", "192.0.2.80").await;
        let option = json!({"infralb.io/tenant-gateway": "gateways/web"});
        self.management.annotate(&path("kubevirtclusters", NAMESPACE, "prod"), option).await;
        tenant.create(documents(include_str!("tenant-web.yaml")).remove(0)).await;
        let routes = eventually(async || {
            Some(self.infra.routes("vms").await)
                .filter(|routes| routes.len() == 2)
                .ok_or("no routes".into())
        });
        for route in routes.await {
            let [kind, name] = ["/kind", "/spec/hostnames/0"].map(|part| text(&route, part));
            println!("   A stand-in gateway accepts the {kind} for {name}.");
            self.infra.accept_route(&route).await;
        }
        let ingress = "/status/loadBalancer/ingress/0/ip";
        let service = path("services", "default", "ingress");
        let service = tenant.until(&service, |service| !text(service, ingress).is_empty()).await;
        println!(
            "   It shows the Gateway's {}, and has no address of its own.",
            text(&service, ingress)
        );
    }

    async fn whole_fleet(&self) {
        println!("\n5. The cluster prod gets its stand-in VMs. One command shows the whole fleet.");
        self.start_vm("prod-vm", "prod-lb", "10.244.0.3").await;
        let services = self.infra.list(&path("services", "vms", "")).await;
        let mut names = services.iter().map(|service| text(service, "/metadata/name"));
        let tenants = names.find(|name| !name.ends_with("-lb")).expect("the tenant's Service");
        self.start_vm("prod-worker", tenants, "10.244.0.4").await;
        self.run("status -A");
    }

    async fn await_ready(&self, object: &str) {
        let object =
            self.management.until(object, |object| object["status"]["ready"] == true).await;
        let endpoint = &object["spec"]["controlPlaneEndpoint"];
        let ready = text(condition(&object, "Ready"), "/status");
        println!(
            "   Ready: {ready}, with the controlPlaneEndpoint {}:{}.",
            text(endpoint, "/host"),
            endpoint["port"]
        );
    }

    /// Starts a stand-in VM that `service` selects, and waits until it is a backend of all that do.
    async fn start_vm(&self, name: &str, service: &str, ip: &str) {
        let selector =
            self.infra.get(&path("services", "vms", service)).await["spec"]["selector"].take();
        let services = self.infra.list(&path("services", "vms", "")).await;
        let count = services.iter().filter(|other| other["spec"]["selector"] == selector).count();
        self.infra.vm_pod("vms", name, selector, ip, true).await;
        let has_it = |slices: &Value| slices.to_string().matches(ip).count() >= count;
        self.infra.until(&path("endpointslices", "vms", ""), has_it).await;
    }

    fn run(&self, line: &str) {
        println!("\n$ infralb {line}");
        let mut command = Command::new(&self.infralb);
        command.args(line.split(' ')).env("INFRALB_KUBECONFIG", &self.config);
        command.status().expect("infralb runs");
        println!();
    }
}
