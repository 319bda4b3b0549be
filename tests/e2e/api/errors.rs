//! Each error reason, provoked. Those about the caller and the limits are in `security` and `limits`.

use infralb::v1::{self, DeleteOutcome, IpFamily, ServiceType};
use serde_json::json;
use testbed::{ControlPlane, Setup, eventually, fixtures::rule, free_port, path};
use tonic::Code;
use tonic_types::StatusExt;

use crate::support::lab::*;

#[tokio::test]
async fn bad_input_lists_every_bad_field() {
    let lab = Lab::new("invalid").await;
    let result = lab.try_ensure("Not/A name", |request| {
        request.wait = Some(seconds(3_601));
        let spec = spec(request);
        spec.set_type(ServiceType::ClusterIp);
        spec.ports = vec![port(70_000), v1::Port { node_port: 30000, ..port(80) }, port(80)];
        spec.selector = [("app".into(), "a,b=c".into())].into();
        spec.annotations = [("infralb.io/owner".into(), "me".into())].into();
        spec.source_ranges = vec!["192.0.2.1".into()];
        spec.advertise_host = "https://api".into();
    });
    let status = assert_error(
        result.await,
        Code::InvalidArgument,
        "INVALID_FIELD",
        &["70000", "reserved", "nothing was changed"],
    );
    let mut fields: Vec<_> = status
        .get_details_bad_request()
        .unwrap()
        .field_violations
        .into_iter()
        .map(|bad| bad.field)
        .collect();
    fields.sort();
    let expected = [
        "ref.name",
        "spec.advertise_host",
        "spec.annotations",
        "spec.ports[0].port",
        "spec.ports[1].node_port",
        "spec.ports[2].port",
        "spec.selector[\"app\"]",
        "spec.source_ranges[0]",
        "wait",
    ];
    assert_eq!(fields, expected);
    assert!(lab.infra.get(&path("namespaces", "", lab.ns)).await.is_null());
    let empty =
        lab.rpc.clone().ensure_load_balancer(v1::EnsureLoadBalancerRequest::default()).await;
    assert_error(
        empty,
        Code::InvalidArgument,
        "INVALID_FIELD",
        &["ref.owner.namespace", "ref.owner.name", "ref.name", "spec.ports"],
    );
}

#[tokio::test]
async fn anothers_service_is_never_touched() {
    let lab = Lab::new("taken").await;
    lab.try_ensure("owned", |request| target(request).owner.as_mut().unwrap().kind = String::new())
        .await
        .unwrap();
    lab.infra.create(json!({"kind": "Service", "metadata": {"name": "foreign", "namespace": lab.ns}, "spec": {"ports": [{"port": 80}]}})).await;
    let before = lab.infra.list(&lab.service("")).await;

    assert_error(
        lab.try_ensure("owned", |request| request.adopt = true).await,
        Code::AlreadyExists,
        "NAME_TAKEN",
        &["belongs to /taken/owner"],
    );
    assert_error(
        lab.try_ensure("foreign", |_| ()).await,
        Code::AlreadyExists,
        "NAME_TAKEN",
        &["not made by infralb", "adopt"],
    );
    let retyped = lab
        .try_ensure("foreign", |request| {
            (request.adopt, spec(request).r#type) = (true, ServiceType::NodePort.into());
        })
        .await;
    assert_error(retyped, Code::FailedPrecondition, "WOULD_DISRUPT", &["has type ClusterIP"]);
    for name in ["owned", "foreign"] {
        assert_eq!(lab.delete(name, |_| ()).await.outcome(), DeleteOutcome::NotOwned);
        assert_eq!(
            lab.delete(name, |request| request.keep_service = true).await.outcome(),
            DeleteOutcome::NotOwned
        );
    }
    assert_eq!(lab.infra.list(&lab.service("")).await, before);
    let read = lab.get("foreign", false).await.unwrap();
    assert!(read.r#ref.as_ref().unwrap().owner.is_none() && endpoint(&read).ends_with(":80"));
}

#[tokio::test]
async fn a_bad_secret_is_never_quoted() {
    let lab = Lab::new("secrets").await;
    let good = INFRA.config(INFRA.port, &json!({"token": "HUSH"}), lab.ns);
    let marker = testbed::Scratch::default();
    let exec = json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "touch", "args": [marker.path("ran")]}});
    let bad_key = testbed::fixtures::secret_data(&[
        ("client-certificate-data", "HUSH"),
        ("client-key-data", "-----BEGIN HUSH"),
    ]);
    for (name, key, value, reason, words) in [
        (
            "no-key",
            "value",
            good.clone(),
            "KUBECONFIG_INVALID",
            "no key \"kubeconfig\", only [value]",
        ),
        (
            "garbled",
            "kubeconfig",
            good.replace("token: HUSH", "token: [HUSH"),
            "KUBECONFIG_INVALID",
            "line",
        ),
        (
            "bad-key",
            "kubeconfig",
            INFRA.config(INFRA.port, &bad_key, lab.ns),
            "KUBECONFIG_INVALID",
            "cannot be used",
        ),
        ("huge", "kubeconfig", good.repeat(400), "KUBECONFIG_INVALID", "over the limit"),
        (
            "exec",
            "kubeconfig",
            INFRA.config(INFRA.port, &exec, lab.ns),
            "KUBECONFIG_UNSAFE",
            "run a program",
        ),
        (
            "plain",
            "kubeconfig",
            good.replace("https:", "http:"),
            "KUBECONFIG_UNSAFE",
            "without TLS",
        ),
        ("wrong", "kubeconfig", good.clone(), "INFRA_UNAUTHORIZED", "Unauthorized"),
    ] {
        lab.management.secret(lab.ns, name, &[(key, &value)]).await;
        let result = lab
            .try_ensure("lb", |request| {
                target(request).kubeconfig_secret.as_mut().unwrap().name = name.into();
            })
            .await;
        assert!(
            !assert_error(result, Code::FailedPrecondition, reason, &[words])
                .message()
                .contains("HUSH")
        );
    }
    assert!(
        !std::fs::exists(marker.path("ran")).unwrap() && !lab.server.process.log().contains("HUSH")
    );

    let missing = lab
        .try_ensure("lb", |request| {
            target(request).kubeconfig_secret.as_mut().unwrap().name = "absent".into();
        })
        .await;
    assert_error(missing, Code::FailedPrecondition, "SECRET_NOT_FOUND", &["Secret secrets/absent"]);
    let others = lab.try_ensure("lb", |request| {
        target(request).owner.as_mut().unwrap().namespace = "intruder".into();
    });
    assert_error(
        others.await,
        Code::FailedPrecondition,
        "SECRET_NOT_FOUND",
        &["Secret intruder/infra"],
    );
    let borrowed = lab
        .try_ensure("lb", |request| {
            target(request).kubeconfig_secret.as_mut().unwrap().namespace = "default".into();
        })
        .await;
    assert_error(
        borrowed,
        Code::PermissionDenied,
        "SECRET_NOT_ALLOWED",
        &["--shared-secret-namespace"],
    );
}

#[tokio::test]
async fn a_missing_permission_is_named() {
    let lab = Lab::new("forbidden").await;
    lab.use_account("", &[rule("get list watch create", "services")]).await;
    let nowhere =
        lab.try_ensure("lb", |request| target(request).namespace = "forbidden-vms".into()).await;
    assert_error(
        nowhere,
        Code::FailedPrecondition,
        "NAMESPACE_MISSING",
        &[
            "\"forbidden-vms\" does not exist",
            "cannot create resource \"namespaces\"",
            "grant `create`",
        ],
    );
    lab.ensure("lb", |_| ()).await;
    let edit = lab.try_ensure("lb", |request| spec(request).client_ip_affinity = true).await;
    assert_error(
        edit,
        Code::FailedPrecondition,
        "INFRA_FORBIDDEN",
        &["cannot patch resource \"services\"", "Grant `patch` on `services`"],
    );
}

#[tokio::test]
async fn a_refusal_keeps_the_clusters_words() {
    let lab = Lab::new("refusals").await;
    let system =
        lab.try_ensure("lb", |request| target(request).namespace = "kube-system".into()).await;
    assert_error(system, Code::PermissionDenied, "POLICY_DENIED", &["kube-*"]);
    let out_of_range = lab.try_ensure("lb", |request| spec(request).ports[0].node_port = 80).await;
    assert_error(
        out_of_range,
        Code::InvalidArgument,
        "INFRA_REJECTED",
        &["not in the valid range"],
    );

    lab.ensure("lb", |spec| spec.load_balancer_class = "example.net/a".into()).await;
    let class = lab
        .try_ensure("lb", |request| spec(request).load_balancer_class = "example.net/b".into())
        .await;
    assert_error(
        class,
        Code::FailedPrecondition,
        "IMMUTABLE_FIELD",
        &["loadBalancerClass", "may not change once set"],
    );
    let family = lab
        .try_ensure("lb", |request| spec(request).ip_families = vec![IpFamily::Ipv6.into()])
        .await;
    assert_error(family, Code::FailedPrecondition, "IMMUTABLE_FIELD", &["IPv4 as its first"]);

    lab.infra.create(json!({"kind": "ResourceQuota", "metadata": {"name": "one", "namespace": lab.ns}, "spec": {"hard": {"services.loadbalancers": "1"}}})).await;
    lab.infra
        .until(&path("resourcequotas", lab.ns, "one"), |quota| {
            quota["status"]["used"]["services.loadbalancers"] == "1"
        })
        .await;
    let over = eventually(async || {
        let result = lab.try_ensure("second", |request| request.dry_run = true).await;
        result
            .err()
            .filter(|status| status.code() != Code::Aborted)
            .ok_or_else(|| "the quota does not hold yet".to_owned())
    });
    assert_error(
        Err::<(), _>(over.await),
        Code::ResourceExhausted,
        "QUOTA_EXCEEDED",
        &["exceeded quota: one"],
    );

    lab.infra
        .patch(&lab.service("lb"), json!({"metadata": {"finalizers": ["example.net/hold"]}}))
        .await;
    lab.infra.delete(&path("namespaces", "", lab.ns)).await;
    lab.infra
        .until(&lab.service("lb"), |service| !service["metadata"]["deletionTimestamp"].is_null())
        .await;
    let status = assert_error(
        lab.try_ensure("late", |_| ()).await,
        Code::FailedPrecondition,
        "NAMESPACE_TERMINATING",
        &["being terminated"],
    );
    assert!(status.get_details_retry_info().is_some());
}

#[tokio::test]
async fn server_side_refusals_have_reasons() {
    let infra = ControlPlane::start(Setup {
        flags: vec!["--service-node-port-range=30000-30001".into()],
        ..Setup::default()
    })
    .await;
    let lab = Lab::on(&MANAGEMENT, &infra, "ranges", "").await;
    let full =
        lab.try_ensure("lb", |request| spec(request).ports = vec![port(1), port(2), port(3)]).await;
    assert_error(full, Code::ResourceExhausted, "QUOTA_EXCEEDED", &["range is full"]);

    for (name, reason) in [("refused", "Forbidden"), ("invalid", "Invalid")] {
        let (version, rules) = (
            "admissionregistration.k8s.io/v1",
            json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["*"], "resources": ["services"]}]),
        );
        let validation = json!({"expression": format!("object.metadata.name != '{name}'"), "message": "not on this cluster", "reason": reason});
        let policy =
            json!({"matchConstraints": {"resourceRules": rules}, "validations": [validation]});
        lab.infra.create(json!({"apiVersion": version, "kind": "ValidatingAdmissionPolicy", "metadata": {"name": name}, "spec": policy})).await;
        let binding = json!({"policyName": name, "validationActions": ["Deny"]});
        lab.infra.create(json!({"apiVersion": version, "kind": "ValidatingAdmissionPolicyBinding", "metadata": {"name": name}, "spec": binding})).await;
        let denied = eventually(async || {
            lab.try_ensure(name, |request| request.dry_run = true)
                .await
                .err()
                .ok_or_else(|| "still allowed".to_owned())
        });
        assert_error(
            Err::<(), _>(denied.await),
            Code::InvalidArgument,
            "INFRA_REJECTED",
            &["not on this cluster"],
        );
    }
}

#[tokio::test]
async fn a_race_always_lost_is_a_conflict() {
    let lab = Lab::new("conflict").await;
    let proxy = lab.use_proxy().await;
    lab.ensure("lb", |_| ()).await;
    let mut rival = 0;
    // Each write waits in the proxy until a rival has changed the Service.
    let interfere = async {
        loop {
            proxy.set(testbed::Link::Stalled);
            rival += 1;
            lab.infra.annotate(&lab.service("lb"), json!({"rival": rival.to_string()})).await;
            proxy.set(testbed::Link::Up);
            tokio::task::yield_now().await;
        }
    };
    let mut number = 0;
    let lose = eventually(async || {
        number += 1;
        lab.try_ensure("lb", |request| spec(request).ports = vec![port(number)])
            .await
            .err()
            .ok_or_else(|| "still winning".to_owned())
    });
    let status = tokio::select! { status = lose => status, () = interfere => unreachable!() };
    assert!(
        assert_error(Err::<(), _>(status), Code::Aborted, "CONFLICT", &["has been modified"])
            .get_details_retry_info()
            .is_some()
    );
}

#[tokio::test]
async fn an_unreachable_cluster_is_named() {
    let lab = Lab::new("unreachable").await;
    let closed = free_port();
    lab.use_kubeconfig(&INFRA.admin_config_via(closed)).await;
    let status = assert_error(
        lab.try_ensure("lb", |_| ()).await,
        Code::Unavailable,
        "INFRA_UNREACHABLE",
        &["Connection refused", &format!("127.0.0.1:{closed}")],
    );
    assert!(status.get_details_retry_info().is_some());

    lab.management
        .secret(lab.ns, "other-ca", &[("kubeconfig", &MANAGEMENT.admin_config_via(INFRA.port))])
        .await;
    let result = lab
        .try_ensure("lb", |request| {
            target(request).kubeconfig_secret.as_mut().unwrap().name = "other-ca".into();
        })
        .await;
    assert_error(result, Code::FailedPrecondition, "KUBECONFIG_INVALID", &["does not trust"]);
}
