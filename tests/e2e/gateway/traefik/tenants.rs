//! HTTP and TLS through Traefik, to two tenants whose Clusters have the same name.

use testbed::Daemon;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
};

use super::*;
use crate::support::tenancy::{Tenant, at, shown, shown_ip, vmi};

const VM_IPS: [&str; 2] = [VM_IP, "10.200.0.3"];

/// A node port that answers each HTTP request with `body`.
async fn serve_http(ip: &str, port: u16, body: String) {
    let listener = TcpListener::bind((ip, port)).await.unwrap();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let mut lines = BufReader::new(&mut stream).lines();
            while lines
                .next_line()
                .await
                .is_ok_and(|line| line.is_some_and(|line| !line.is_empty()))
            {}
            let head =
                format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}", body.len());
            stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await.ok();
        }
    });
}

/// A node port that leads to the tenant's API server, which stands for a pod that ends TLS.
async fn serve_tls(ip: &str, port: u16, backend: u16) {
    let listener = TcpListener::bind((ip, port)).await.unwrap();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let mut backend = TcpStream::connect(("127.0.0.1", backend)).await.unwrap();
            tokio::spawn(async move { copy_bidirectional(&mut stream, &mut backend).await });
        }
    });
}

/// Waits until the gateway answers a request for `host` with `body`.
async fn answers(host: &str, body: &str) {
    let get = async || {
        let mut stream = TcpStream::connect((GATEWAY_IP, 80)).await?;
        let request = format!("GET / HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n");
        stream.write_all(request.as_bytes()).await?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await.map(|_| reply)
    };
    eventually(async || match get().await {
        Ok(reply) if reply.trim_end().ends_with(body) => Ok(()),
        other => Err(format!("{host} answers {other:?}")),
    })
    .await;
}

/// Whether a TLS connection for `host` through the gateway ends at `plane`, whose CA alone is trusted.
async fn reaches(host: &str, plane: &ControlPlane) -> Result<(), String> {
    let files = Scratch::default();
    let mut command = Command::new(tool("kubectl"));
    command.env_clear().args([
        format!("--kubeconfig={}", plane.kubeconfig()),
        format!("--cache-dir={}", files.path("cache")),
        format!("--server=https://{GATEWAY_IP}:443"),
        format!("--tls-server-name={host}"),
    ]);
    command.args(["get", "--raw=/version"]);
    match run(command).await {
        (0, ..) => Ok(()),
        (_, _, error) => Err(error),
    }
}

/// A Service with the policy `Local`, whose node ports are `node_port` and the one after it.
async fn create(tenant: &Tenant, name: &str, hostnames: &str, node_port: u16) {
    let ports = json!([{"name": "http", "port": 80, "nodePort": node_port}, {"name": "https", "port": 443, "nodePort": node_port + 1}]);
    tenant.ready_pods(name, &["worker"]).await;
    let service = json!({
        "kind": "Service",
        "metadata": {"name": name, "namespace": "default", "annotations": {"infralb.io/hostnames": hostnames}},
        "spec": {"type": "LoadBalancer", "externalTrafficPolicy": "Local", "ports": ports},
    });
    tenant.kube.create(service).await;
}

/// Makes `tenant` the cluster `prod` of the lab's namespace, with one VM at `ip`.
async fn boot(lab: &Lab, tenant: &Tenant, ip: &str) -> Daemon {
    lab.infra.namespace(lab.ns).await;
    lab.infra.create(vmi(lab.ns, "prod", "worker", ip)).await;
    crate::support::tenancy::machine(lab, "prod", "worker").await;
    serve_http(ip, 30080, format!("ingress of {}", lab.ns)).await;
    serve_tls(ip, 30081, tenant.plane.port).await;
    serve_http(ip, 30090, format!("shop of {}", lab.ns)).await;
    serve_tls(ip, 30091, tenant.plane.port).await;
    let controller = tenant.serve(lab, "").await;
    let option = json!({"infralb.io/tenant-gateway": "gateways/web"});
    lab.management.annotate(&path("kubevirtclusters", lab.ns, "prod"), option).await;
    create(tenant, "ingress", "*", 30080).await;
    create(tenant, "shop", &format!("shop, www.{}.test", lab.ns), 30090).await;
    controller
}

#[tokio::test]
#[ignore = "needs root, iproute2 and INFRALB_TEST_CRDS"]
async fn each_name_reaches_its_own_tenant() {
    let traefik = enter(&VM_IPS);
    // The tenants are the management and the infra cluster too, which saves starting two more.
    let tenant = async |ns: &str| {
        let names = vec![format!("*.prod.{ns}.apps.example.net"), format!("www.{ns}.test")];
        let plane = ControlPlane::start(Setup { names, ..Setup::default() }).await;
        Tenant { kube: plane.kube(), plane: plane.into() }
    };
    let (red, blue) = tokio::join!(tenant("red"), tenant("blue"));
    let (management, infra) = (&red, &blue);
    crds::install_usual(&management.kube).await;
    crds::install(&infra.kube, &crds::releases("gateway-api")[0].crds).await;
    crds::install(&infra.kube, &[crds::vmi()]).await;
    infra.kube.namespace("gateways").await;
    infra
        .kube
        .create(documents(include_str!("../../../../examples/web-gateway.yaml")).remove(0))
        .await;
    let files = Scratch::default();
    let _traefik = start(traefik, &infra.plane, &files, [80, 443]).await;
    let policy = files.write("policy.yaml", "rules: [{hostnames: ['*.{owner}.test']}]");
    let flags = format!("--policy {policy}");

    let mut running = Vec::new();
    for (ns, tenant, ip) in [("red", &red, VM_IPS[0]), ("blue", &blue, VM_IPS[1])] {
        let lab = Lab::on(&management.plane, &infra.plane, ns, &flags).await;
        running.push((Box::pin(boot(&lab, tenant, ip)).await, lab));
    }
    for (ns, tenant, other) in [("red", &red, &blue), ("blue", &blue, &red)] {
        for service in ["ingress", "shop"] {
            assert_eq!(shown_ip(&tenant.cause(service, "Available").await), GATEWAY_IP);
        }
        let domain = format!("prod.{ns}.apps.example.net");
        answers(&format!("deep.er.{domain}"), &format!("ingress of {ns}")).await;
        for (host, service) in [
            (format!("any.{domain}"), "ingress"),
            (format!("shop.{domain}"), "shop"),
            (format!("www.{ns}.test"), "shop"),
        ] {
            answers(&host, &format!("{service} of {ns}")).await;
            eventually(async || reaches(&host, &tenant.plane).await).await;
            assert_says(&reaches(&host, &other.plane).await.unwrap_err(), &["certificate"]);
        }
    }

    // An exact name would beat red's wildcard.
    let wanted = "any.prod.red.apps.example.net";
    blue.kube.annotate(&at("shop"), json!({"infralb.io/hostnames": wanted})).await;
    let refused = blue.cause("shop", "PolicyDenied").await;
    assert_says(text(shown(&refused), "/message"), &[wanted]);
    answers(wanted, "ingress of red").await;
    answers("shop.prod.blue.apps.example.net", "shop of blue").await;

    red.kube.delete(&at("shop")).await;
    answers("shop.prod.red.apps.example.net", "ingress of red").await;
    answers("www.red.test", "404 page not found").await;
}
