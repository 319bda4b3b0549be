//! `gateway_hostnames`, for any caller.

use testbed::{eventually, until};
use tonic::{Code, Status};

use super::*;
use crate::support::{history::History, relay::Relay};

/// A request of the owner `owner`, for its load balancer of the same name, on ports 80 and 443.
fn asking(lab: &Lab, owner: &str, names: &[&str]) -> v1::EnsureLoadBalancerRequest {
    let mut request = lab.request(owner);
    target(&mut request).owner.as_mut().unwrap().name = owner.into();
    let spec = spec(&mut request);
    spec.gateway = format!("{}/web", lab.ns);
    spec.gateway_hostnames = names.iter().map(ToString::to_string).collect();
    spec.ports = vec![port(80), port(443)];
    request
}

async fn send(
    lab: &Lab,
    request: v1::EnsureLoadBalancerRequest,
) -> Result<v1::LoadBalancer, Status> {
    Ok(lab.rpc.clone().ensure_load_balancer(request).await?.into_inner().load_balancer.unwrap())
}

async fn web_lab_with_rule(ns: &'static str) -> Lab {
    let lab =
        Lab::with_policy_on(&MANAGEMENT, &EDGE, ns, "rules: [{hostnames: ['*.shop.test']}]").await;
    lab.infra.namespace(ns).await;
    lab.infra.web_gateway(ns, WEB_IP).await;
    lab
}

#[tokio::test]
async fn each_name_gets_a_route_on_each_port() {
    let lab = web_lab("web-life", "").await;
    let [shop, any] = ["shop", "*"].map(|label| format!("{label}.owner.web-life.apps.example.net"));
    let request = asking(&lab, "owner", &["*", " Shop", &format!("{shop}.")]);
    let made = send(&lab, request.clone()).await.unwrap();
    assert_eq!(made.gateway_hostnames, [any.as_str(), &shop]);
    assert_eq!((made.state(), made.ingresses.len()), (v1::State::Pending, 0));

    let routes = accept_web(&lab, 4).await;
    let shown = routes.iter().map(|route| {
        let port = &route["spec"]["parentRefs"][0]["port"];
        format!("{} {}:{port}", text(route, "/kind"), text(route, "/spec/hostnames/0"))
    });
    let expected =
        [("HTTP", &shop, 80), ("HTTP", &any, 80), ("TLS", &shop, 443), ("TLS", &any, 443)];
    assert_eq!(
        shown.collect::<Vec<_>>(),
        expected.map(|(kind, host, port)| format!("{kind}Route {host}:{port}"))
    );
    let mut watch = lab.watch("owner").await;
    let ready = watch.until(is_ready).await;
    assert_eq!(endpoint(&ready), format!("{shop}:80"));
    assert_eq!((&*ready.ingresses[0].ip, &*ready.ingresses[0].ip_mode), (WEB_IP, "Proxy"));
    let again = lab.rpc.clone().ensure_load_balancer(request.clone()).await.unwrap().into_inner();
    assert_eq!(again.outcome(), v1::EnsureOutcome::Unchanged);

    lab.infra.delete(&route_path(&routes[1])).await;
    watch.finding("ROUTE_MISSING", "HTTPRoute").await;
    send(&lab, request).await.unwrap();
    accept_web(&lab, 4).await;
    watch.until(is_ready).await;

    let moved = send(&lab, asking(&lab, "owner", &["blog"])).await;
    assert_error(moved, Code::FailedPrecondition, "WOULD_DISRUPT", &[&shop]);
    let forgotten = send(&lab, asking(&lab, "owner", &[])).await;
    assert_error(forgotten, Code::FailedPrecondition, "IMMUTABLE_FIELD", &["gateway_hostnames"]);
    let mut fewer = asking(&lab, "owner", &["shop"]);
    spec(&mut fewer).ports.pop();
    assert!(is_ready(&send(&lab, fewer).await.unwrap()));
    assert_eq!(web_routes(&lab, 1).await[0]["metadata"]["uid"], routes[0]["metadata"]["uid"]);
    let leases = async || lab.infra.list(&path("leases", lab.ns, "")).await.len();
    assert_eq!(leases().await, 1);

    lab.delete("owner", |_| ()).await;
    assert_eq!((lab.infra.routes(lab.ns).await.len(), leases().await), (0, 0));
}

#[tokio::test]
async fn what_a_gateway_cannot_do_is_refused() {
    type Edit = fn(&mut v1::LoadBalancerSpec);
    let lab = web_lab("web-refused", "").await;
    let cases: [(Edit, &str); 9] = [
        (|spec| spec.ports.push(port(15021)), "port 15021"),
        (|spec| spec.ports[1].set_protocol(v1::Protocol::Udp), "port 443 is UDP"),
        (|spec| spec.source_ranges.push("192.0.2.0/24".into()), "source_ranges"),
        (|spec| spec.load_balancer_ip = "192.0.2.1".into(), "load_balancer_ip"),
        (
            |spec| drop(spec.annotations.insert("metallb.io/address-pool".into(), "inner".into())),
            "address-pool",
        ),
        (
            |spec| spec.gateway_hostnames = (0..101).map(|i| format!("n{i}")).collect(),
            "limit of 100",
        ),
        (|spec| spec.gateway_hostnames.push("a.*.test".into()), "a.*.test"),
        (|spec| spec.gateway.clear(), "needs a gateway"),
        (|spec| spec.advertise_host = "a.test".into(), "advertise_host"),
    ];
    for (edit, words) in cases {
        let mut request = asking(&lab, "owner", &["shop"]);
        edit(spec(&mut request));
        assert_error(send(&lab, request).await, Code::InvalidArgument, "INVALID_FIELD", &[words]);
    }
    let mut lost = asking(&lab, "owner", &["shop"]);
    spec(&mut lost).gateway = "web-refused/none".into();
    assert_error(
        send(&lab, lost).await,
        Code::InvalidArgument,
        "INFRA_REJECTED",
        &["does not exist"],
    );
    assert_eq!(lab.infra.list(&lab.service("")).await, [Value::Null; 0]);
}

#[tokio::test]
async fn a_refusal_does_not_show_which_names_exist() {
    let lab = web_lab("web-probe", "").await;
    send(&lab, asking(&lab, "bank", &["shop"])).await.unwrap();
    let refusal = async |label: &str| {
        let name = format!("{label}.bank.web-probe.apps.example.net");
        let refused =
            send(&lab, asking(&lab, "prod", &[&format!("{}.", name.to_uppercase())])).await;
        let status = assert_error(refused, Code::PermissionDenied, "POLICY_DENIED", &[&name]);
        status.message().replace(&name, "")
    };
    let of_unused = refusal("blog").await;
    assert_eq!([refusal("shop").await, refusal("*").await], [of_unused.clone(), of_unused]);

    let dotted = send(&lab, asking(&lab, "shop.bank", &["*"])).await.unwrap();
    assert!(dotted.gateway_hostnames[0].starts_with("*.shop-bank-"), "{dotted:?}");
}

#[tokio::test]
async fn owners_names_never_overlap() {
    let lab = web_lab_with_rule("web-overlap").await;
    let taken = async |request| {
        assert_error(send(&lab, request).await, Code::AlreadyExists, "NAME_TAKEN", &[])
    };
    send(&lab, asking(&lab, "a", &["*.a.shop.test", "www.b.shop.test"])).await.unwrap();
    for name in
        ["x.a.shop.test", "*.x.a.shop.test", "*.a.shop.test", "*.b.shop.test", "*.shop.test"]
    {
        taken(asking(&lab, "b", &[name])).await;
    }
    assert!(lab.infra.get(&lab.service("b")).await.is_null());
    send(&lab, asking(&lab, "b", &["a.shop.test", "*"])).await.unwrap();

    let second_of_a = |name| {
        let mut request = asking(&lab, "a", &[name]);
        target(&mut request).name = "second".into();
        request
    };
    taken(second_of_a("www.b.shop.test")).await;
    send(&lab, second_of_a("x.a.shop.test")).await.unwrap();

    let control_plane = |name: &str| {
        let mut request = asking(&lab, name, &[]);
        spec(&mut request).ports = vec![port(443)];
        request
    };
    taken(control_plane("api.b")).await;
    send(&lab, control_plane("api.c")).await.unwrap();
    taken(asking(&lab, "c", &["*"])).await;
    taken(asking(&lab, "c", &["api"])).await;
}

#[tokio::test]
async fn a_wildcard_cannot_slip_past_a_lagging_watch() {
    let lab = web_lab_with_rule("web-race").await;
    let relay = Relay::start(&EDGE).await;
    lab.add_secret("slow", &EDGE.admin_config_via(relay.port)).await;
    let slowly = |owner, name| {
        let mut request = asking(&lab, owner, &[name]);
        target(&mut request).kubeconfig_secret.as_mut().unwrap().name = "slow".into();
        request
    };
    send(&lab, slowly("warm", "www")).await.unwrap();
    relay.hold_watches();
    send(&lab, asking(&lab, "a", &["www.shop.test"])).await.unwrap();
    let late = send(&lab, slowly("b", "*.shop.test")).await;
    assert_error(late, Code::AlreadyExists, "NAME_TAKEN", &["overlaps"]);
    assert_eq!(lab.infra.routes(lab.ns).await.len(), 4);
    // The loser holds nothing.
    eventually(async || {
        send(&lab, asking(&lab, "c", &["blog.shop.test"]))
            .await
            .map_err(|status| status.to_string())
    })
    .await;
}

#[tokio::test]
async fn a_move_keeps_the_old_way_until_the_new_one_works() {
    let lab = web_lab("web-move", "").await;
    let service = lab.service("owner");
    let mut behind = asking(&lab, "owner", &["*"]);
    let mut alone = asking(&lab, "owner", &[]);
    spec(&mut alone).gateway.clear();
    prefer(spec(&mut alone));
    send(&lab, alone.clone()).await.unwrap();
    lab.infra.assign(&service, json!([{"ip": "192.0.2.81"}])).await;
    let mut watch = lab.watch("owner").await;
    watch.until(is_ready).await;
    let kept = send(&lab, behind.clone()).await;
    assert_error(kept, Code::FailedPrecondition, "WOULD_DISRUPT", &["192.0.2.81"]);

    prefer(spec(&mut behind));
    let history = History::start(&lab.infra, &lab.service("")).await;
    send(&lab, behind.clone()).await.unwrap();
    let routes = web_routes(&lab, 2).await;
    lab.infra.accept_route(&routes[0]).await;
    answer(&lab.infra, &routes[1], "NotAllowedByListeners").await;
    watch.finding("ROUTE_NOT_ACCEPTED", "TLSRoute").await;
    assert_eq!(send(&lab, behind.clone()).await.unwrap().ingresses[0].ip, "192.0.2.81");
    assert!(history.of("owner").await.iter().all(|state| state["spec"]["type"] == "LoadBalancer"));
    accept_web(&lab, 2).await;
    until("it is behind the gateway", async || {
        send(&lab, behind.clone()).await.unwrap().ingresses[0].ip == WEB_IP
    })
    .await;
    assert_eq!(lab.infra.get(&service).await["spec"]["type"], "ClusterIP");

    for _ in 0..2 {
        assert_eq!(send(&lab, alone.clone()).await.unwrap().state(), v1::State::Pending);
        assert_eq!(lab.infra.routes(lab.ns).await.len(), 2);
    }
    lab.infra.assign(&service, json!([{"ip": "192.0.2.82"}])).await;
    until("it has left", async || send(&lab, alone.clone()).await.unwrap().gateway.is_empty())
        .await;
    assert_eq!(lab.infra.routes(lab.ns).await, [Value::Null; 0]);
}

#[tokio::test]
async fn only_the_users_own_edit_drops_a_name() {
    let lab = web_lab("web-revision", "").await;
    let request = |prefix: &str, revision: &str| {
        let mut request = asking(&lab, "owner", &["shop"]);
        let spec = spec(&mut request);
        prefer(spec);
        (spec.gateway_host_prefix, spec.revision) = (prefix.into(), revision.into());
        request
    };
    send(&lab, request("old", "1")).await.unwrap();
    let moved = send(&lab, request("new", "1")).await;
    assert_error(moved, Code::FailedPrecondition, "WOULD_DISRUPT", &["shop.old.web-revision"]);
    let moved = send(&lab, request("new", "2")).await.unwrap();
    assert_eq!(moved.gateway_hostnames, ["shop.new.web-revision.apps.example.net"]);
}

#[tokio::test]
async fn the_cli_takes_and_explains_names() {
    let lab = web_lab("web-cli", "").await;
    let flags = "--port 80 --secret infra --gateway web-cli/web --gateway-hostnames shop,*";
    let (_, made, errors) = run(lab.cli(&format!("ensure site {flags} --owner Test/prod"))).await;
    assert_says(&(made + &errors), &["Gateway", "Pending"]);
    accept_web(&lab, 2).await;
    lab.watch("site").await.until(is_ready).await;
    let (_, chain, _) = run(lab.cli("explain site --secret infra")).await;
    assert_says(
        &chain,
        &["✓ route        Gateway web-cli/web, for shop.prod.web-cli.apps.example.net, *.prod."],
    );
}
