//! The calls, when they succeed.

use std::time::Duration;

use infralb::v1::{self, DeleteOutcome, EnsureOutcome, IpFamily, ServiceType, State};
use serde_json::json;
use testbed::{
    Link, eventually,
    fixtures::{rule, text},
    path,
};
use tonic::{Code, Request};

use crate::support::{lab::*, relay::Relay};

#[tokio::test]
async fn every_field_can_be_set_or_removed() {
    let lab = Lab::new("fields").await;
    let full = |spec: &mut v1::LoadBalancerSpec| {
        spec.ports = vec![
            v1::Port { name: "api".into(), target_port: 6443, ..port(443) },
            v1::Port { protocol: v1::Protocol::Udp.into(), node_port: 30053, ..port(53) },
            v1::Port { protocol: v1::Protocol::Sctp.into(), ..port(9000) },
        ];
        spec.labels =
            [("tier".into(), "a".into()), ("app.kubernetes.io/managed-by".into(), "Helm".into())]
                .into();
        spec.annotations = [("example.net/Note".into(), "two\nlines".into())].into();
        spec.load_balancer_ip = "192.0.2.5".into();
        spec.source_ranges = vec![" 192.0.2.0/24".into(), "2001:DB8::/32".into()];
        spec.external_traffic_policy = v1::TrafficPolicy::Local.into();
        spec.ip_families = vec![IpFamily::Ipv4.into(), IpFamily::Ipv6.into()];
        spec.client_ip_affinity = true;
        spec.advertise_host = "api.example.net".into();
    };
    let created = lab.ensure("lb", full).await;
    assert_eq!(
        (created.outcome(), created.load_balancer.unwrap().state()),
        (EnsureOutcome::Created, State::Pending)
    );
    let service = lab.infra.annotate(&lab.service("lb"), json!({"others": "kept"})).await;
    assert_eq!(
        service["metadata"]["labels"],
        json!({"tier": "a", "app.kubernetes.io/managed-by": "infralb"})
    );
    assert_eq!(service["metadata"]["annotations"]["infralb.io/owner"], "Test/fields/owner");
    assert_eq!(service["spec"]["ports"][0]["targetPort"], 6443);
    assert_eq!(
        service["spec"]["ports"][1],
        json!({"name": "udp-53", "protocol": "UDP", "port": 53, "targetPort": 53, "nodePort": 30053})
    );
    assert_eq!(service["spec"]["ports"][2]["protocol"], "SCTP");
    let fields = [
        "selector",
        "loadBalancerIP",
        "loadBalancerSourceRanges",
        "externalTrafficPolicy",
        "ipFamilies",
        "sessionAffinity",
    ];
    let set = json!([{"app": "vm"}, "192.0.2.5", ["192.0.2.0/24", "2001:db8::/32"], "Local", ["IPv4", "IPv6"], "ClientIP"]);
    assert_eq!(json!(fields.map(|field| &service["spec"][field])), set);

    assert_eq!(lab.ensure("lb", full).await.outcome(), EnsureOutcome::Unchanged);
    assert_eq!(version(&lab.infra.get(&lab.service("lb")).await), version(&service));

    let updated = lab.ensure("lb", |spec| spec.selector.clear()).await;
    assert_says(
        &updated.changed_fields.join(" "),
        &["spec.ports", "spec.loadBalancerIP", "metadata.labels[tier]"],
    );
    let bare = lab.infra.get(&lab.service("lb")).await;
    assert_eq!(
        json!(fields.map(|field| &bare["spec"][field])),
        json!([null, null, null, "Cluster", ["IPv4"], "None"])
    );
    let node_port = &service["spec"]["ports"][0]["nodePort"];
    assert_eq!(
        bare["spec"]["ports"],
        json!([{"protocol": "TCP", "port": 6443, "targetPort": 6443, "nodePort": node_port}])
    );
    let keys: Vec<_> = bare["metadata"]["annotations"].as_object().unwrap().keys().collect();
    let own = ["applied", "awaits-address", "management", "name", "owner"]
        .map(|key| format!("infralb.io/{key}"));
    assert_eq!(keys, own.iter().chain([&"others".into()]).collect::<Vec<_>>());
    assert_eq!(bare["metadata"]["uid"], service["metadata"]["uid"]);
    assert_eq!(lab.ensure("lb", full).await.outcome(), EnsureOutcome::Updated);
}

#[tokio::test]
async fn a_type_changes_in_place() {
    let lab = Lab::new("types").await;
    let classed = lab
        .ensure("lb", |spec| {
            (spec.load_balancer_class, spec.external_traffic_policy) =
                ("example.net/lb".into(), v1::TrafficPolicy::Local.into());
        })
        .await;
    let node_port = classed.load_balancer.unwrap().ports[0].node_port;
    let service = lab.infra.get(&lab.service("lb")).await;
    assert_eq!(service["spec"]["loadBalancerClass"], "example.net/lb");

    let on_node =
        lab.ensure("lb", |spec| spec.set_type(ServiceType::NodePort)).await.load_balancer.unwrap();
    assert_eq!(
        (endpoint(&on_node), reasons(&on_node.findings)),
        (format!("{NODE_IP}:{node_port}"), vec!["NODE_ADDRESS_UNSTABLE"])
    );
    let move_inside = |spec: &mut v1::LoadBalancerSpec| {
        prefer(spec);
        spec.set_type(ServiceType::ClusterIp);
    };
    let inside = lab.ensure("lb", move_inside).await.load_balancer.unwrap();
    assert_eq!(
        (endpoint(&inside), inside.ports[0].node_port),
        (format!("{}:6443", text(&service, "/spec/clusterIP")), 0)
    );
    assert_eq!(
        lab.ensure("lb", |spec| spec.set_type(ServiceType::ClusterIp)).await.outcome(),
        EnsureOutcome::Unchanged
    );
    assert_eq!(lab.ensure("lb", |_| ()).await.load_balancer.unwrap().state(), State::Pending);
    assert_eq!(
        lab.infra.get(&lab.service("lb")).await["metadata"]["uid"],
        service["metadata"]["uid"]
    );
}

#[tokio::test]
async fn the_preferred_family_comes_first() {
    let lab = Lab::new("families").await;
    let families = |first: IpFamily, second: Option<IpFamily>| {
        [first].into_iter().chain(second).map(i32::from).collect::<Vec<_>>()
    };
    lab.ensure("dual", |spec| spec.ip_families = families(IpFamily::Ipv6, Some(IpFamily::Ipv4)))
        .await;
    let mut watch = lab.watch("dual").await;
    lab.infra
        .assign(&lab.service("dual"), json!([{"ip": "192.0.2.1"}, {"hostname": "lb.example.net"}]))
        .await;
    assert_eq!(
        endpoint(&watch.until(|lb| lb.state() == State::Ready).await),
        "lb.example.net:6443"
    );
    lab.infra
        .assign(&lab.service("dual"), json!([{"ip": "192.0.2.1"}, {"ip": "2001:db8::1"}]))
        .await;
    let both = watch.until(|lb| endpoint(lb) == "2001:db8::1:6443").await;
    assert_eq!(both.addresses.len(), 4, "two ingresses and two cluster IPs");

    for (service_type, prefix) in
        [(ServiceType::ClusterIp, "fd00:10:96::"), (ServiceType::NodePort, "2001:db8::200:")]
    {
        let six = lab
            .ensure("six", |spec| {
                (spec.r#type, spec.ip_families) =
                    (service_type.into(), families(IpFamily::Ipv6, None));
            })
            .await;
        assert_says(&endpoint(&six.load_balancer.unwrap()), &[prefix]);
    }
}

#[tokio::test]
async fn a_wait_ends_before_the_deadline() {
    let lab = Lab::new("waits").await;
    let mut hurried = Request::new(v1::EnsureLoadBalancerRequest {
        wait: Some(seconds(600)),
        ..lab.request("lb")
    });
    lab.ensure("lb", |_| ()).await;
    hurried.set_timeout(Duration::from_secs(3));
    let pending = lab
        .rpc
        .clone()
        .ensure_load_balancer(hurried)
        .await
        .unwrap()
        .into_inner()
        .load_balancer
        .unwrap();
    assert_eq!(
        (pending.state(), reasons(&pending.findings)),
        (State::Pending, vec!["NO_PROVIDER_RESPONSE"])
    );

    let service = lab.service("new");
    let (reply, ()) = tokio::join!(
        lab.try_ensure("new", |request| request.wait = Some(seconds(60))),
        lab.infra.assign(&service, json!([{"ip": "192.0.2.2"}]))
    );
    assert_eq!(endpoint(&reply.unwrap().load_balancer.unwrap()), "192.0.2.2:6443");
}

#[tokio::test]
async fn deletion_waits_for_finalizers() {
    let lab = Lab::new("deletes").await;
    let mut watch = lab.watch("lb").await;
    assert_eq!(watch.next().await.unwrap().state(), State::Absent);
    lab.ensure("lb", |_| ()).await;
    watch.until(|lb| lb.state() == State::Pending).await;
    lab.infra
        .patch(&lab.service("lb"), json!({"metadata": {"finalizers": ["example.net/cloud"]}}))
        .await;

    let held = lab.delete("lb", |_| ()).await;
    assert_eq!(
        (held.outcome(), reasons(&held.findings)),
        (DeleteOutcome::Deleting, vec!["FINALIZER_PENDING"])
    );
    watch.finding("FINALIZER_PENDING", "example.net/cloud").await;
    assert_eq!(lab.ensure("lb", |_| ()).await.load_balancer.unwrap().state(), State::Deleting);

    lab.ensure("slow", |_| ()).await;
    lab.infra
        .patch(&lab.service("slow"), json!({"metadata": {"finalizers": ["example.net/cloud"]}}))
        .await;
    let release = async {
        lab.infra
            .until(&lab.service("slow"), |service| {
                !service["metadata"]["deletionTimestamp"].is_null()
            })
            .await;
        lab.infra.patch(&lab.service("slow"), json!({"metadata": {"finalizers": null}})).await;
        lab.infra.patch(&lab.service("lb"), json!({"metadata": {"finalizers": null}})).await;
    };
    let (gone, ()) =
        tokio::join!(lab.delete("slow", |request| request.wait = Some(seconds(60))), release);
    assert_eq!(gone.outcome(), DeleteOutcome::Deleted);
    watch.until(|lb| lb.state() == State::Absent).await;

    lab.ensure("lb", |_| ()).await;
    watch.until(|lb| lb.state() == State::Pending).await;
    assert_eq!(lab.delete("lb", |_| ()).await.outcome(), DeleteOutcome::Deleted);
    assert_error(lab.get("lb", false).await, Code::NotFound, "SERVICE_NOT_FOUND", &["deletes/lb"]);
    watch.until(|lb| lb.state() == State::Absent).await;
    assert_eq!(lab.delete("lb", |_| ()).await.outcome(), DeleteOutcome::Absent);
}

#[tokio::test]
async fn a_dry_run_stores_nothing() {
    let lab = Lab::new("dry").await;
    let first = lab.try_ensure("lb", |request| request.dry_run = true).await.unwrap();
    assert_eq!(
        (first.outcome(), first.load_balancer.unwrap().state()),
        (EnsureOutcome::Created, State::Absent)
    );
    assert!(lab.infra.get(&path("namespaces", "", lab.ns)).await.is_null());

    lab.ensure("lb", |_| ()).await;
    let before = lab.infra.get(&lab.service("lb")).await;
    let edit = lab
        .try_ensure("lb", |request| {
            (request.dry_run, spec(request).client_ip_affinity) = (true, true);
        })
        .await
        .unwrap();
    assert_eq!(
        (edit.outcome(), edit.changed_fields),
        (EnsureOutcome::Updated, vec!["spec.sessionAffinity".into()])
    );
    assert_eq!(lab.infra.get(&lab.service("lb")).await, before);
}

#[tokio::test]
async fn a_list_is_paged_in_order() {
    let lab = Lab::new("lists").await;
    for (namespace, name, owner) in [
        ("lists-b", "a", "owner"),
        ("lists", "z", "owner"),
        ("lists", "9.lives", "owner"),
        ("lists", "m", "other"),
    ] {
        let edit = |request: &mut _| {
            (target(request).namespace, target(request).owner.as_mut().unwrap().name) =
                (namespace.into(), owner.into());
        };
        lab.try_ensure(name, edit).await.unwrap();
    }
    let v1::LoadBalancerRef { owner, kubeconfig_secret, .. } = lab.target("");
    let mut request = v1::ListLoadBalancersRequest {
        owner,
        kubeconfig_secret,
        page_size: 2,
        ..Default::default()
    };
    let mut pages = Vec::new();
    while pages.is_empty() || !request.page_token.is_empty() {
        let page = lab.rpc.clone().list_load_balancers(request.clone()).await.unwrap().into_inner();
        pages.push(
            page.load_balancers.into_iter().map(|lb| lb.r#ref.unwrap().name).collect::<Vec<_>>(),
        );
        request.page_token = page.next_page_token;
        assert!(pages.len() <= 2, "{pages:?}");
    }
    assert_eq!(pages, [vec!["9.lives", "z"], vec!["a"]]);
}

#[tokio::test]
async fn namespaced_credentials_are_enough() {
    let lab = Lab::new("narrow").await;
    lab.use_account(lab.ns, &[rule("get list watch create patch delete", "services")]).await;
    lab.ensure("lb", |_| ()).await;
    let mut watch = lab.watch("lb").await;
    lab.infra.assign(&lab.service("lb"), json!([{"ip": "192.0.2.3"}])).await;
    assert_eq!(watch.until(|lb| lb.state() == State::Ready).await.findings, []);
    let v1::LoadBalancerRef { owner, kubeconfig_secret, .. } = lab.target("");
    let listed = lab
        .rpc
        .clone()
        .list_load_balancers(v1::ListLoadBalancersRequest {
            owner,
            kubeconfig_secret,
            ..Default::default()
        })
        .await;
    assert_eq!(listed.unwrap().into_inner().load_balancers.len(), 1);
    assert_eq!(lab.delete("lb", |_| ()).await.outcome(), DeleteOutcome::Deleted);
}

#[tokio::test]
async fn ensure_needs_no_right_to_watch() {
    let lab = Lab::new("unwatched").await;
    lab.use_account(lab.ns, &[rule("get create patch delete", "services")]).await;
    let waited = lab
        .try_ensure("lb", |request| request.wait = Some(seconds(600)))
        .await
        .unwrap()
        .load_balancer
        .unwrap();
    assert_says(&waited.findings.last().unwrap().message, &["cannot wait", "`list` and `watch`"]);
    lab.infra.assign(&lab.service("lb"), json!([{"ip": "192.0.2.3"}])).await;
    assert_eq!(endpoint(&lab.get("lb", false).await.unwrap()), "192.0.2.3:6443");
}

#[tokio::test]
async fn a_rotated_secret_takes_effect() {
    let lab = Lab::new("rotation").await;
    lab.ensure("lb", |_| ()).await;
    lab.add_secret("warm", &INFRA.admin_config()).await;
    let warm =
        |request: &mut _| target(request).kubeconfig_secret.as_mut().unwrap().name = "warm".into();
    lab.try_ensure("lb", warm).await.unwrap();
    let mut watch = lab.watch("lb").await;

    lab.use_kubeconfig(&INFRA.config(INFRA.port, &json!({"token": "revoked"}), lab.ns)).await;
    assert_error(
        Err::<(), _>(watch.end().await),
        Code::Unavailable,
        "WATCH_ENDED",
        &["Secret rotation/infra has changed"],
    );
    assert_error(
        lab.get("lb", false).await,
        Code::FailedPrecondition,
        "INFRA_UNAUTHORIZED",
        &["Renew"],
    );
    assert_eq!(lab.try_ensure("lb", warm).await.unwrap().outcome(), EnsureOutcome::Unchanged);

    let client = INFRA.authority.issue("rotated", "system:masters");
    let data = testbed::fixtures::secret_data(&[
        ("client-certificate-data", &client.cert),
        ("client-key-data", &client.key),
    ]);
    lab.use_kubeconfig(&format!(
        "\u{feff}{}",
        INFRA.config(INFRA.port, &data, lab.ns).replace('\n', "\r\n")
    ))
    .await;
    eventually(async || lab.get("lb", false).await.map_err(|status| status.to_string())).await;
}

#[tokio::test]
async fn a_broken_cache_is_not_served() {
    let lab = Lab::new("broken-watch").await;
    let proxy = lab.use_proxy().await;
    lab.ensure("lb", |_| ()).await;
    for (link, ip) in [(Link::Cut, "192.0.2.8"), (Link::Stalled, "192.0.2.9")] {
        let mut watch = lab.watch("lb").await;
        proxy.set(link);
        lab.infra.assign(&lab.service("lb"), json!([{"ip": ip}])).await;
        assert_eq!(watch.end().await.code(), Code::Unavailable);
        assert_error(
            lab.get("lb", false).await,
            Code::Unavailable,
            "INFRA_UNREACHABLE",
            &[&proxy.port.to_string()],
        );
        proxy.set(Link::Up);
        assert_eq!(endpoint(&lab.get("lb", false).await.unwrap()), format!("{ip}:6443"));
    }
}

#[tokio::test]
async fn one_of_fifty_racing_owners_wins() {
    let lab = Lab::new("race").await;
    let second = lab.replica().await;
    let replicas = [lab.rpc.clone(), connect(&second)];
    let racers = (0..50).map(|index| {
        let (mut rpc, mut request) = (replicas[index % 2].clone(), lab.request("prize"));
        target(&mut request).owner.as_mut().unwrap().name = format!("racer-{index}");
        async move { rpc.ensure_load_balancer(request).await.map(|_| index) }
    });
    let (winners, losers): (Vec<_>, Vec<_>) =
        futures::future::join_all(racers).await.into_iter().partition(Result::is_ok);
    assert_eq!(winners.len(), 1);
    let owner = format!("Test/race/racer-{}", winners[0].as_ref().unwrap());
    assert_eq!(
        lab.infra.get(&lab.service("prize")).await["metadata"]["annotations"]["infralb.io/owner"],
        owner
    );
    for loser in losers {
        assert_error(loser, Code::AlreadyExists, "NAME_TAKEN", &[&owner]);
    }
}

#[tokio::test]
async fn a_caller_reads_its_own_write() {
    let lab = Lab::new("own-write").await;
    let relay = Relay::start(&INFRA).await;
    lab.use_kubeconfig(&INFRA.admin_config_via(relay.port)).await;
    lab.ensure("other", |_| ()).await;
    lab.watch("other").await.next().await.unwrap();
    relay.hold_watches();
    lab.infra.assign(&lab.service("other"), json!([{"ip": "192.0.2.4"}])).await;
    for number in 1..10 {
        lab.ensure("lb", |spec| spec.ports = vec![port(number)]).await;
        assert_eq!(lab.get("lb", false).await.unwrap().ports[0].port, number);
        if number % 4 == 0 {
            lab.delete("lb", |_| ()).await;
            assert_eq!(lab.get("lb", false).await.unwrap_err().code(), Code::NotFound);
        }
    }
    let other = lab.get("other", false).await.unwrap();
    assert_eq!(other.state(), State::Pending, "the watch was not held back");
}

#[tokio::test]
async fn only_an_own_empty_namespace_goes() {
    let lab = Lab::new("spaces").await;
    let make = async |namespace: &str| {
        lab.try_ensure("lb", |request| target(request).namespace = namespace.into()).await.unwrap();
        lab.infra.appears(&path("configmaps", namespace, "kube-root-ca.crt")).await;
    };
    let delete = async |namespace: &str| {
        let edit = |request: &mut v1::DeleteLoadBalancerRequest| {
            (request.delete_empty_namespace, request.r#ref.as_mut().unwrap().namespace) =
                (true, namespace.into());
        };
        let reply = lab.delete("lb", edit).await;
        assert_eq!(reply.outcome(), DeleteOutcome::Deleted);
        reply.findings
    };
    let claim =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    for (namespace, kind, spec) in [
        ("spaces-disk", "PersistentVolumeClaim", claim),
        ("spaces-vm", "VirtualMachineInstance", json!({})),
    ] {
        make(namespace).await;
        lab.infra.create(json!({"kind": kind, "metadata": {"name": "precious", "namespace": namespace}, "spec": spec})).await;
        let findings = delete(namespace).await;
        assert_eq!(reasons(&findings), ["NAMESPACE_KEPT"]);
        assert_says(&findings[0].message, &[&kind.to_lowercase(), "precious"]);
        assert!(lab.infra.get(&path("namespaces", "", namespace)).await["metadata"]["deletionTimestamp"].is_null());
    }
    lab.infra.namespace("spaces-theirs").await;
    make("spaces-theirs").await;
    assert_says(
        &delete("spaces-theirs").await[0].message,
        &["did not create it for Test/spaces/owner"],
    );

    make("spaces-empty").await;
    assert_eq!(delete("spaces-empty").await, []);
    lab.infra
        .until(&path("namespaces", "", "spaces-empty"), |namespace| {
            namespace["status"]["phase"] != "Active"
        })
        .await;
}

#[tokio::test]
async fn an_unlistable_kind_keeps_a_namespace() {
    let lab = Lab::new("unlisted").await;
    lab.use_account("", &[rule("get list watch create delete", "services namespaces")]).await;
    lab.try_ensure("lb", |request| target(request).namespace = "unlisted-vms".into())
        .await
        .unwrap();
    let reply = lab
        .delete("lb", |request| {
            (request.delete_empty_namespace, request.r#ref.as_mut().unwrap().namespace) =
                (true, "unlisted-vms".into());
        })
        .await;
    assert_says(&reply.findings[0].message, &["was kept", "cannot be listed", "is forbidden"]);
    assert_eq!(
        lab.infra.get(&path("namespaces", "", "unlisted-vms")).await["status"]["phase"],
        "Active"
    );
}
