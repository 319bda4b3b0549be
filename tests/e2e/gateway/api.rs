//! What every caller gets.

use infralb::v1::{self, EnsureOutcome};
use serde_json::json;
use testbed::{crds, eventually, fixtures::rule, path};
use tonic::Code;

use super::*;
use crate::support::relay::Relay;

#[tokio::test]
async fn ready_needs_every_route_accepted() {
    let lab = lab("gw-life", "").await;
    lab.infra.account(lab.ns, "wide").await;
    lab.infra.grant((lab.ns, "wide"), "", &[rule("*", "tlsroutes")]).await;
    lab.infra.grant((lab.ns, "wide"), lab.ns, &[rule("*", "*")]).await;
    lab.use_kubeconfig(&EDGE.account_config(lab.ns, "wide").await).await;
    let two_ports = |spec: &mut v1::LoadBalancerSpec| {
        behind(&lab)(spec);
        spec.ports.push(port(9345));
    };
    let made = lab.ensure("prod", two_ports).await.load_balancer.unwrap();
    assert_eq!((made.state(), made.r#type()), (v1::State::Pending, v1::ServiceType::ClusterIp));
    assert_eq!(reasons(&made.findings), ["NO_PROVIDER_RESPONSE"]);
    let mut watch = lab.watch("prod").await;

    let both = routes(&lab, 2).await;
    for (route, port) in both.iter().zip([6443, 9345]) {
        let spec = &route["spec"];
        assert_eq!(spec["hostnames"], json!([host(&lab, "prod")]));
        assert_eq!(
            [&spec["parentRefs"][0]["port"], &spec["rules"][0]["backendRefs"][0]["port"]],
            [port, port]
        );
    }
    answer(&lab.infra, &both[0], "Accepted").await;
    answer(&lab.infra, &both[1], "NoMatchingParent").await;
    let refusal = watch.finding("ROUTE_NOT_ACCEPTED", "NoMatchingParent").await;
    assert_says(&refusal.remedy, &["listener for port 9345"]);
    assert_eq!(refusal.stage(), v1::Stage::Route);
    answer(&lab.infra, &both[1], "Accepted").await;
    let ready = watch.until(is_ready).await;
    assert_eq!(endpoint(&ready), format!("{}:6443", host(&lab, "prod")));
    assert_eq!(
        (ready.addresses[0].kind(), ready.gateway.as_str()),
        (v1::AddressKind::Gateway, "gw-life/main")
    );
    assert_eq!(lab.server.metric(r#"infralb_load_balancers{state="ready"}"#).await, 1);

    let before = EDGE.requests(lab.ns);
    assert!(before.contains(&"create tlsroutes".into()));
    assert_eq!(lab.ensure("prod", two_ports).await.outcome(), EnsureOutcome::Unchanged);
    assert_eq!(EDGE.requests(lab.ns), before);

    let dry = lab.try_ensure("prod", |request| {
        behind(&lab)(spec(request));
        request.dry_run = true;
    });
    let surplus = format!("routes[{}]", text(&both[1], "/metadata/name"));
    assert!(dry.await.unwrap().changed_fields.contains(&surplus));
    assert!(!lab.infra.get(&route_path(&both[1])).await.is_null());
    assert!(lab.ensure("prod", behind(&lab)).await.changed_fields.contains(&surplus));
    assert!(lab.infra.get(&route_path(&both[1])).await.is_null());

    let keep = v1::DeleteLoadBalancerRequest {
        r#ref: Some(lab.target("prod")),
        keep_service: true,
        ..Default::default()
    };
    let kept = lab.rpc.clone().delete_load_balancer(keep).await;
    assert_error(
        kept,
        Code::FailedPrecondition,
        "WOULD_DISRUPT",
        &["routes on the Gateway", "without a manager"],
    );
    lab.delete("prod", |request| request.dry_run = true).await;
    assert!(!lab.infra.get(&route_path(&both[0])).await.is_null());
    assert_eq!(lab.delete("prod", |_| ()).await.outcome(), v1::DeleteOutcome::Deleted);
    assert!(lab.infra.get(&route_path(&both[0])).await.is_null());
}

#[tokio::test]
async fn a_fleet_shares_its_watches() {
    let lab = lab("gw-watches", "").await;
    lab.infra.account(lab.ns, "wide").await;
    lab.infra.grant((lab.ns, "wide"), "", &[rule("*", "*")]).await;
    lab.use_kubeconfig(&EDGE.account_config(lab.ns, "wide").await).await;
    let reads = || {
        let mut requests = EDGE.requests(lab.ns);
        requests.retain(|request| {
            (request.ends_with("tlsroutes") || request.ends_with("gateways"))
                && request != "create tlsroutes"
        });
        requests
    };
    lab.ensure("plain", |_| ()).await;
    lab.get("plain", true).await.unwrap();
    lab.delete("plain", |_| ()).await;
    lab.delete("plain", |_| ()).await;
    assert_eq!(reads(), [""; 0]);

    for index in 0..8 {
        let name = format!("lb-{index}");
        let ensure = lab.try_ensure(&name, |request| {
            behind(&lab)(spec(request));
            target(request).namespace = format!("gw-watches-{index}");
        });
        ensure.await.unwrap();
    }
    assert_eq!(reads(), ["list gateways", "watch gateways", "list tlsroutes", "watch tlsroutes"]);
}

#[tokio::test]
async fn a_lagging_replica_does_not_go_back() {
    let lab = lab("gw-lag", "").await;
    let relay = Relay::start(&EDGE).await;
    lab.add_secret("slow", &EDGE.admin_config_via(relay.port)).await;
    let slow = async |seen: &str| {
        let ensure = lab.try_ensure("prod", |request| {
            behind(&lab)(spec(request));
            target(request).kubeconfig_secret.as_mut().unwrap().name = "slow".into();
            request.not_older_than.extend((!seen.is_empty()).then(|| seen.to_owned()));
        });
        ensure.await.unwrap().load_balancer.unwrap()
    };
    slow("").await;
    let mut watch = lab.watch("prod").await;
    relay.hold_watches();
    accept(&lab, 1).await;
    let seen = watch.until(is_ready).await;
    assert!(!is_ready(&slow("").await));
    assert!(is_ready(&slow(&seen.version).await));
}

#[tokio::test]
async fn namespaced_credentials_need_a_hostname() {
    let lab = lab("gw-narrow", "").await;
    lab.infra.namespace("gw-narrow-edge").await;
    create_gateway(&lab.infra, "gw-narrow-edge", "main").await;
    lab.infra.account(lab.ns, "limited").await;
    lab.infra.grant((lab.ns, "limited"), lab.ns, &[rule("*", "services events")]).await;
    lab.use_kubeconfig(&EDGE.account_config(lab.ns, "limited").await).await;
    let ensure = async |name: &str| {
        lab.try_ensure("prod", |request| {
            spec(request).gateway = "gw-narrow-edge/main".into();
            spec(request).advertise_host = name.into();
        })
        .await
    };
    assert_error(ensure("").await, Code::FailedPrecondition, "INFRA_FORBIDDEN", &["`tlsroutes`"]);
    assert!(lab.infra.get(&lab.service("prod")).await.is_null());

    let missing = async || {
        let request = v1::CheckCredentialsRequest {
            r#ref: Some(lab.target("prod")),
            gateway: "gw-narrow-edge/main".into(),
            with_hostnames: false,
        };
        let mut missing =
            lab.rpc.clone().check_credentials(request).await.unwrap().into_inner().missing;
        missing.retain(|permission| permission.group == "gateway.networking.k8s.io");
        missing
            .into_iter()
            .map(|permission| format!("{} {}", permission.resource, permission.namespace))
            .collect::<Vec<_>>()
    };
    assert_eq!(missing().await, ["gateways gw-narrow-edge", "tlsroutes ", "listenersets "]);

    let roles = documents(include_str!("../../../deploy/infra/roles/roles.yaml"));
    lab.infra.grant((lab.ns, "limited"), lab.ns, roles[0]["rules"].as_array().unwrap()).await;
    let nameless = eventually(async || ensure("").await.map_err(|status| status.to_string())).await;
    assert_eq!(missing().await, ["gateways gw-narrow-edge", "listenersets "]);
    let findings = nameless.load_balancer.unwrap().findings;
    assert_eq!(reasons(&findings), ["CANNOT_INSPECT"]);
    assert_says(&findings[0].remedy, &["`gateways`", "advertise-host"]);
    let others = ensure("prod.bank.k8s.example.net").await;
    assert_error(others, Code::PermissionDenied, "POLICY_DENIED", &["NAME.gw-narrow.DOMAIN"]);

    ensure(&host(&lab, "prod")).await.unwrap();
    accept(&lab, 1).await;
    let ready = lab.watch("prod").await.until(is_ready).await;
    assert_eq!(reasons(&ready.findings), [""; 0]);
    lab.delete("prod", |_| ()).await;
    routes(&lab, 0).await;
}

#[tokio::test]
async fn older_route_versions_work() {
    let infra = bare_infra().await;
    let lab = Lab::on(&MANAGEMENT, &infra, "gw-versions", "").await;
    let refused = lab.try_ensure("prod", |request| behind(&lab)(spec(request))).await;
    assert_error(
        refused,
        Code::InvalidArgument,
        "INFRA_REJECTED",
        &["does not serve tlsroutes", "Install Gateway API"],
    );
    assert!(lab.infra.get(&lab.service("prod")).await.is_null());

    lab.infra.namespace(lab.ns).await;
    crds::install(&lab.infra, &crds::gateway_api("v1")[..1]).await;
    create_gateway(&lab.infra, lab.ns, "main").await;
    for version in ["v1alpha2", "v1alpha3", "v1"] {
        let route_crd = &crds::gateway_api(version)[1..2];
        crds::install(&lab.infra, route_crd).await;
        let list = path("tlsroutes", lab.ns, "").replace("/v1/", &format!("/{version}/"));
        let route = eventually(async || {
            let ensure = lab.try_ensure("prod", |request| behind(&lab)(spec(request)));
            ensure.await.map_err(|status| status.to_string())?;
            lab.infra.list(&list).await.pop().ok_or_else(|| "no route".to_owned())
        })
        .await;
        answer(&lab.infra, &route, "Accepted").await;
        lab.watch("prod").await.until(is_ready).await;

        // No garbage collector runs here, so the route is infralb's to delete.
        lab.infra.delete(&lab.service("prod")).await;
        assert_eq!(lab.delete("prod", |_| ()).await.outcome(), v1::DeleteOutcome::Absent);
        assert!(lab.infra.get(&route_path(&route)).await.is_null());
        crds::uninstall(&lab.infra, route_crd).await;
    }
}

#[tokio::test]
async fn unsupported_fields_are_refused() {
    type Edit = fn(&mut v1::LoadBalancerSpec);
    let lab = lab("gw-cannot", "").await;
    let edits: [(Edit, &str); 9] = [
        (|spec| spec.gateway = "main".into(), "NAMESPACE/NAME"),
        (|spec| spec.source_ranges = vec!["192.0.2.0/24".into()], "spec.source_ranges"),
        (|spec| spec.load_balancer_ip = "192.0.2.1".into(), "spec.load_balancer_ip"),
        (
            |spec| {
                spec.annotations =
                    [("metallb.io/loadBalancerIPs".into(), "192.0.2.1".into())].into();
            },
            "metallb.io/loadBalancerIPs",
        ),
        (|spec| spec.ports[0].set_protocol(v1::Protocol::Udp), "spec.ports[0].protocol"),
        (|spec| spec.ports[0].node_port = 30_001, "spec.ports[0].node_port"),
        (|spec| spec.set_type(v1::ServiceType::LoadBalancer), "spec.type"),
        (|spec| spec.client_ip_affinity = true, "spec.client_ip_affinity"),
        (|spec| spec.advertise_host = "192.0.2.1".into(), "spec.advertise_host"),
    ];
    for (edit, field) in edits {
        let refused = lab.try_ensure("prod", |request| {
            behind(&lab)(spec(request));
            edit(spec(request));
        });
        assert_error(refused.await, Code::InvalidArgument, "INVALID_FIELD", &[field, "ateway"]);
    }
    assert!(lab.infra.get(&lab.service("prod")).await.is_null());
}

#[tokio::test]
async fn a_route_deleted_often_is_contested() {
    let lab = lab("gw-fight", "").await;
    let mut writes = 0;
    let contested = eventually(async || {
        let reply = lab.ensure("prod", behind(&lab)).await;
        writes += reply.changed_fields.len();
        for route in lab.infra.list(&path("tlsroutes", lab.ns, "")).await {
            lab.infra.delete(&route_path(&route)).await;
        }
        if reply.retry_after.is_some() { Ok(reply) } else { Err(format!("{writes} writes")) }
    })
    .await;
    assert_eq!(writes, 3);
    assert_eq!(reasons(&contested.load_balancer.unwrap().findings), ["CONTESTED", "ROUTE_MISSING"]);
}
