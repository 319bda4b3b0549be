//! What a reply tells a caller, so that it need not work it out.

use infralb::v1::{self, AddressKind, ServiceType, Severity, Stage, State};
use serde_json::json;
use testbed::path;
use tonic::{Code, Status};

use crate::support::lab::*;

pub async fn get(
    lab: &Lab,
    edit: impl FnOnce(&mut v1::GetEndpointRequest),
) -> Result<v1::GetEndpointResponse, Status> {
    let mut request =
        v1::GetEndpointRequest { r#ref: Some(lab.target("lb")), ..Default::default() };
    edit(&mut request);
    Ok(lab.rpc.clone().get_endpoint(request).await?.into_inner())
}

fn at(host: &str, port: i32) -> v1::Endpoint {
    v1::Endpoint { host: host.into(), port }
}

#[tokio::test]
async fn allow_absent_gives_the_namespace() {
    let lab = Lab::new("allow-absent").await;
    assert_error(get(&lab, |_| ()).await, Code::NotFound, "SERVICE_NOT_FOUND", &[]);
    let reply = get(&lab, |request| request.allow_absent = true).await.unwrap();
    let absent = reply.load_balancer.unwrap();
    assert_eq!(absent.state(), State::Absent);
    assert_eq!(absent.r#ref.unwrap().namespace, lab.ns);
    assert!(lab.infra.get(&path("namespaces", "", lab.ns)).await.is_null());

    lab.ensure("lb", |_| ()).await;
    let found = get(&lab, |request| request.allow_absent = true).await.unwrap();
    let found = found.load_balancer.unwrap();
    assert_eq!(found.state(), State::Pending);
    assert_ne!(found.infra_id, "");
    assert_eq!(found.infra_id, absent.infra_id);
}

#[tokio::test]
async fn the_endpoint_in_use_is_guarded() {
    let lab = Lab::new("in-use").await;
    lab.ensure("lb", |_| ()).await;
    lab.infra.assign(&lab.service("lb"), json!([{"ip": "192.0.2.1"}, {"ip": "192.0.2.2"}])).await;
    lab.watch("lb").await.until(|lb| lb.state() == State::Ready).await;
    let ensure = async |host: &str, service_type: ServiceType| {
        let reply = lab.try_ensure("lb", |request| {
            request.endpoint_in_use = Some(at(host, 6443));
            spec(request).set_type(service_type);
        });
        reply.await.map(|reply| reply.load_balancer.unwrap().published_address)
    };

    // A name of the user's own may lead to any ingress.
    assert_eq!(ensure("api.example.net", ServiceType::LoadBalancer).await.unwrap(), None);
    for host in ["api.example.net", "192.0.2.2"] {
        let retyped = ensure(host, ServiceType::ClusterIp).await;
        assert_error(retyped, Code::FailedPrecondition, "WOULD_DISRUPT", &[]);
    }

    let second =
        v1::Address { kind: AddressKind::Ingress.into(), endpoint: Some(at("192.0.2.2", 6443)) };
    let read = get(&lab, |request| request.endpoint_in_use.clone_from(&second.endpoint)).await;
    assert_eq!(read.unwrap().load_balancer.unwrap().published_address.as_ref(), Some(&second));
    let matched = ensure("192.0.2.2", ServiceType::LoadBalancer).await.unwrap();
    assert_eq!(matched.as_ref(), Some(&second));
    assert_eq!(lab.get("lb", false).await.unwrap().published_address, Some(second));
}

#[tokio::test]
async fn each_finding_is_classified() {
    let lab = Lab::new("severity").await;
    let grade = |findings: &[v1::Finding], reason: &str| {
        let finding = findings.iter().find(|finding| finding.reason == reason);
        let finding = finding.unwrap_or_else(|| panic!("no {reason} in {findings:?}"));
        (finding.severity(), finding.stage())
    };
    let on_node = lab.ensure("node", |spec| spec.set_type(ServiceType::NodePort)).await;
    let findings = on_node.load_balancer.unwrap().findings;
    assert_eq!(grade(&findings, "NODE_ADDRESS_UNSTABLE"), (Severity::Warning, Stage::Address));
    let findings = lab.get("node", true).await.unwrap().findings;
    assert_eq!(grade(&findings, "NO_BACKENDS"), (Severity::Error, Stage::Backends));

    lab.ensure("lb", |_| ()).await;
    let mut watch = lab.watch("lb").await;
    let service = lab.service("lb");
    lab.infra.report(&service, "Normal", "EnsuringLoadBalancer", "Ensuring load balancer").await;
    let working = watch.finding("PROVIDER_WORKING", "").await;
    assert_eq!((working.severity(), working.stage()), (Severity::Info, Stage::Address));
    lab.infra.report(&service, "Warning", "AllocationFailed", "no available IPs").await;
    let refused = watch.finding("ADDRESS_POOL_EXHAUSTED", "").await;
    assert_eq!((refused.severity(), refused.stage()), (Severity::Error, Stage::Address));

    lab.infra.patch(&service, json!({"metadata": {"finalizers": ["example.net/cloud"]}})).await;
    let findings = lab.delete("lb", |_| ()).await.findings;
    assert_eq!(grade(&findings, "FINALIZER_PENDING").1, Stage::Service);
}

#[tokio::test]
async fn the_holder_of_an_ip_stays_hidden() {
    let lab = Lab::on(&INFRA, &INFRA, "holder-hidden", "").await;
    let mut request = lab.request("lb");
    target(&mut request).kubeconfig_secret = None;
    lab.rpc.clone().ensure_load_balancer(request.clone()).await.unwrap();
    let refusal = "can't change sharing key, address also in use by bank/prod-lb,bank/web";
    lab.infra.report(&lab.service("lb"), "Warning", "AllocationFailed", refusal).await;

    let watch = v1::WatchEndpointRequest { r#ref: request.r#ref, backends: false };
    let mut borrowed = Watch(lab.rpc.clone().watch_endpoint(watch).await.unwrap().into_inner());
    let finding = borrowed.finding("PROVIDER_ERROR", "in use by another Service").await;
    assert!(!finding.message.contains("bank"), "{finding:?}");
    lab.watch("lb").await.finding("PROVIDER_ERROR", "bank/prod-lb").await;
}
