//! The real Traefik and real API servers behind it, in a network namespace of the test's own.

mod tenants;

use std::process::Command;

use testbed::{
    Process, Scratch, eventually, fixtures::kubevirt_cluster, ip, real::enter_network, tool,
};

use super::*;

const GATEWAY_IP: &str = "10.200.0.1";
/// Stands for the VMs. An EndpointSlice cannot hold a loopback address.
const VM_IP: &str = "10.200.0.2";

/// Makes a KubevirtCluster behind the Gateway `gateway`, and returns its path.
async fn cluster_behind(
    lab: &Lab,
    name: &str,
    gateway: &str,
    option: Option<(&str, &str)>,
) -> String {
    let mut object = kubevirt_cluster(lab.ns, name);
    let annotations = &mut object["metadata"]["annotations"];
    annotations["infralb.io/gateway"] = format!("gateways/{gateway}").into();
    if let Some((key, value)) = option {
        annotations[format!("infralb.io/{key}")] = value.into();
    }
    lab.management.owned(object, "KubeadmControlPlane").await
}

/// Makes `plane` the backend of the cluster's Service, as a VM's pod would be.
async fn boot(lab: &Lab, name: &str, plane: &ControlPlane) {
    let labels = json!({"kubernetes.io/service-name": format!("{name}-lb")});
    let slice = json!({
        "kind": "EndpointSlice",
        "metadata": {"name": name, "namespace": lab.ns, "labels": labels},
        "addressType": "IPv4",
        "endpoints": [{"addresses": [VM_IP], "conditions": {"ready": true}}],
        "ports": [{"name": "", "port": plane.port}],
    });
    lab.infra.create(slice).await;
}

/// Who kubectl is at `endpoint`, with a certificate for `user` from the CA of `plane`.
async fn who_am_i(
    lab: &Lab,
    endpoint: &str,
    plane: &ControlPlane,
    user: &str,
) -> Result<String, String> {
    let identity = plane.authority.issue(user, "system:masters");
    let files = &lab.files;
    // The network has no DNS, so kubectl gets a hosts file in a mount namespace of its own.
    let hosts =
        files.write("hosts", format!("{GATEWAY_IP} {}\n", endpoint.split(':').next().unwrap()));
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", r#"mount --bind "$0" /etc/hosts && exec "$@""#, &hosts]);
    command.arg(tool("kubectl")).args([
        format!("--server=https://{endpoint}"),
        format!("--certificate-authority={}", files.write("ca.crt", plane.authority.pem())),
        format!("--client-certificate={}", files.write("client.crt", identity.cert)),
        format!("--client-key={}", files.write("client.key", identity.key)),
        format!("--kubeconfig={}", files.write("empty", "")),
        format!("--cache-dir={}", files.path("cache")),
    ]);
    command.args(["auth", "whoami", "--output=jsonpath={.status.userInfo.username}"]);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    match run(command).await {
        (0, user, _) => Ok(user),
        (_, _, error) => Err(error),
    }
}

/// Moves this thread into a new network with the gateway's address and `vms`. Returns Traefik's command.
fn enter(vms: &[&str]) -> Command {
    assert!(
        std::env::var_os("INFRALB_TEST_CRDS").is_some(),
        "NOT RUN: Traefik needs upstream's CRDs in INFRALB_TEST_CRDS"
    );
    // Fetched now: the new network has no way out.
    let traefik = Command::new(tool("traefik"));
    enter_network();
    for address in vms.iter().chain([&GATEWAY_IP]) {
        ip(&format!("address add {address}/32 dev lo"));
    }
    traefik
}

/// Starts Traefik for the class `traefik`, with an entry point on each of `ports`.
async fn start(
    mut traefik: Command,
    infra: &ControlPlane,
    files: &Scratch,
    ports: [u16; 2],
) -> Process {
    let class = json!({
        "apiVersion": "gateway.networking.k8s.io/v1",
        "kind": "GatewayClass",
        "metadata": {"name": "traefik"},
        "spec": {"controllerName": "traefik.io/gateway-controller"},
    });
    infra.kube().post("/apis/gateway.networking.k8s.io/v1/gatewayclasses", class).await;
    traefik.env_clear().env("KUBECONFIG", infra.kubeconfig()).current_dir(files.path("")).args([
        "--global.checknewversion=false",
        "--global.sendanonymoususage=false",
        "--providers.kubernetesgateway",
        &format!("--providers.kubernetesgateway.statusaddress.ip={GATEWAY_IP}"),
    ]);
    traefik.args(ports.map(|port| format!("--entrypoints.p{port}.address={GATEWAY_IP}:{port}")));
    Process::start(&mut traefik, files.path("traefik.log"))
}

#[tokio::test]
#[ignore = "needs root, iproute2 and INFRALB_TEST_CRDS"]
async fn two_api_servers_share_one_address() {
    let traefik = enter(&[VM_IP]);
    // They stand for the two clusters as well, which saves starting two more.
    let serving = |name: &str| Setup {
        names: vec![format!("{name}.team.k8s.example.net")],
        flags: vec!["--bind-address=0.0.0.0".into()],
        ..Setup::default()
    };
    let (management, infra) =
        tokio::join!(ControlPlane::start(serving("red")), ControlPlane::start(serving("blue")));
    crds::install_usual(&management.kube()).await;
    crds::install(&infra.kube(), &crds::releases("gateway-api")[0].crds).await;
    let policy = "rules: [{hostnames: ['*.elsewhere.example.net']}]";
    let lab = &Lab::with_policy_on(&management, &infra, "team", policy).await;
    create_gateways(&lab.infra).await;

    let _traefik = start(traefik, &infra, &lab.files, [6443, 9345]).await;
    let _controller = lab.start("controller").await;

    let mut endpoints = Vec::new();
    for (name, plane) in [("red", &management), ("blue", &infra)] {
        let object = cluster_behind(lab, name, "control-planes", None).await;
        let endpoint = published(&lab.cause(&object, "Available").await);
        assert_eq!(endpoint, format!("{name}.team.k8s.example.net:6443"));
        boot(lab, name, plane).await;
        endpoints.push((endpoint, plane, format!("admin-of-{name}"), object));
    }
    for (endpoint, plane, user, _) in &endpoints {
        assert_eq!(eventually(async || who_am_i(lab, endpoint, plane, user).await).await, *user);
    }
    let crossed = who_am_i(lab, &endpoints[0].0, &infra, "stranger").await;
    assert_says(&crossed.unwrap_err(), &["certificate"]);

    provoke_refusals(lab).await;
    add_bystanders(lab, &endpoints[0].3).await;

    // None of that has disturbed the two, and a deleted cluster's name stops answering.
    for (endpoint, plane, user, _) in &endpoints {
        assert_eq!(who_am_i(lab, endpoint, plane, user).await.as_ref(), Ok(user));
    }
    let (endpoint, plane, user, object) = &endpoints[0];
    lab.management.delete(object).await;
    testbed::until("red is gone", async || who_am_i(lab, endpoint, plane, user).await.is_err())
        .await;
}

/// A route for red's host on another listener, and a broken listener on its port, are no trouble of red's.
async fn add_bystanders(lab: &Lab, red: &str) {
    let mut theirs = foreign_route(lab.ns, "gateways", "red.team.k8s.example.net");
    theirs["spec"]["parentRefs"] =
        json!([{"namespace": "gateways", "name": "control-planes", "sectionName": "rke2"}]);
    lab.infra.create(theirs).await;
    let gateway = path("gateways", "gateways", "control-planes");
    let mut listeners = example_gateway("", "")["spec"]["listeners"].take();
    let https = json!({"name": "web", "port": 6443, "protocol": "HTTPS", "tls": {"certificateRefs": [{"name": "missing"}]}});
    listeners.as_array_mut().unwrap().insert(0, https);
    lab.infra.patch(&gateway, json!({"spec": {"listeners": listeners}})).await;
    lab.infra.until(&gateway, |gateway| gateway["status"]["listeners"][2].is_object()).await;

    let routes = lab
        .infra
        .list(&format!(
            "{}?labelSelector=infralb.io/service%3Dred-lb",
            path("tlsroutes", lab.ns, "")
        ))
        .await;
    let own = route_path(&routes[0]);
    lab.infra.delete(&own).await;
    lab.infra.until(&own, |route| route["status"]["parents"][0].is_object()).await;
    lab.cause(red, "Available").await;
    let balancer = lab.get("red-lb", false).await.unwrap();
    assert_eq!((is_ready(&balancer), reasons(&balancer.findings)), (true, vec![]));
}

async fn provoke_refusals(lab: &Lab) {
    let refusals = [
        ("closed", None, "RouteNotAccepted", ["NotAllowedByListeners", "allowedRoutes"]),
        (
            "control-planes",
            Some(("advertise-host", "a.elsewhere.example.net")),
            "RouteNotAccepted",
            ["NoMatchingListenerHostname", "hostname that covers"],
        ),
        (
            "control-planes",
            Some(("extra-ports", "8132")),
            "RouteNotAccepted",
            ["NoMatchingParent", "listener for port 8132"],
        ),
        (
            "missing",
            Some(("advertise-host", "b.team.k8s.example.net")),
            "GatewayNotFound",
            ["gateways/missing", "Create it"],
        ),
        ("unserved", None, "GatewayNotReady", ["gateways/unserved", "gatewayClassName"]),
        (
            "no-entry-point",
            Some(("port", "7443")),
            "GatewayNotReady",
            ["port 7443", "their own configuration"],
        ),
        (
            "control-planes",
            Some(("advertise-host", "red.team.k8s.example.net")),
            "NameTaken",
            ["red.team", "Choose another name"],
        ),
        (
            "control-planes",
            Some(("advertise-host", "192.0.2.1")),
            "InvalidField",
            ["advertise_host", "gateway"],
        ),
    ];
    let mut objects = Vec::new();
    for (index, (gateway, option, ..)) in refusals.into_iter().enumerate() {
        objects.push(cluster_behind(lab, &format!("refused-{index}"), gateway, option).await);
    }
    for (object, (_, _, reason, words)) in objects.iter().zip(refusals) {
        let object = lab.cause(object, reason).await;
        assert_says(text(available(&object), "/message"), &words);
        assert_ne!(object["status"]["ready"], true);
    }
    // One of them would get red's name as soon as that is free.
    for object in &objects {
        lab.management.delete(object).await;
        lab.management.vanishes(object).await;
    }
}

/// The example's Gateway, and some that are broken.
async fn create_gateways(kube: &Kube) {
    kube.namespace("gateways").await;
    for (name, pointer, value) in [
        ("control-planes", "/spec/gatewayClassName", json!("traefik")),
        ("closed", "/spec/listeners/0/allowedRoutes/namespaces/from", json!("Same")),
        ("unserved", "/spec/gatewayClassName", json!("none")),
        ("no-entry-point", "/spec/listeners/0/port", json!(7443)),
    ] {
        let mut gateway = example_gateway("gateways", name);
        *gateway.pointer_mut(pointer).unwrap() = value;
        kube.create(gateway).await;
    }
}
