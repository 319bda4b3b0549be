//! The fields of the spec that refine a Service: set, changed and taken back.

use infralb::v1;
use serde_json::{Value, json};
use testbed::fixtures::kubevirt_cluster;
use tonic::Code;

use crate::support::{lab::*, tenancy::*};

type Edit = fn(&mut v1::LoadBalancerSpec);

fn refinements(service: &Value) -> Value {
    let spec = &service["spec"];
    json!([
        spec["ports"][0]["appProtocol"],
        spec["sessionAffinityConfig"]["clientIP"]["timeoutSeconds"],
        spec["allocateLoadBalancerNodePorts"],
        spec["ports"][0]["nodePort"].is_number(),
    ])
}

fn refine(spec: &mut v1::LoadBalancerSpec) {
    spec.ports[0].app_protocol = "kubernetes.io/h2c".into();
    spec.client_ip_affinity = true;
    spec.client_ip_affinity_seconds = 86_400;
    spec.allocate_node_ports = Some(false);
}

#[tokio::test]
async fn optional_fields_follow_the_spec() {
    let lab = Lab::new("refinements").await;
    let steps: [(Edit, Value); 4] = [
        (refine, json!(["kubernetes.io/h2c", 86_400, false, false])),
        (|spec| spec.client_ip_affinity = true, json!([null, 10_800, true, true])),
        (refine, json!(["kubernetes.io/h2c", 86_400, false, true])),
        (|spec| spec.set_type(v1::ServiceType::NodePort), json!([null, null, null, true])),
    ];
    for (edit, expected) in steps {
        lab.ensure("lb", edit).await;
        assert_eq!(refinements(&lab.infra.get(&lab.service("lb")).await), expected);
        assert_eq!(lab.ensure("lb", edit).await.outcome(), v1::EnsureOutcome::Unchanged);
    }

    let misplaced = lab.try_ensure("lb", |request| {
        refine(spec(request));
        spec(request).client_ip_affinity = false;
        spec(request).set_type(v1::ServiceType::ClusterIp);
    });
    let words = ["needs client_ip_affinity", "allocate_node_ports does not apply"];
    assert_error(misplaced.await, Code::InvalidArgument, "INVALID_FIELD", &words);
}

#[tokio::test]
async fn fields_that_others_set_are_kept() {
    let lab = Lab::new("others-fields").await;
    lab.ensure("lb", |spec| spec.annotations = [("ours".into(), "1".into())].into()).await;
    let spec = json!({
        "ports": [{"port": 6443, "appProtocol": "https"}],
        "externalIPs": ["192.0.2.9"],
        "loadBalancerIP": "192.0.2.8",
        "sessionAffinity": "ClientIP",
        "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 60}},
        "allocateLoadBalancerNodePorts": false,
    });
    let edit = json!({"metadata": {"annotations": {"theirs": "1"}}, "spec": spec});
    let before = lab.infra.patch(&lab.service("lb"), edit).await;
    assert_eq!(
        lab.ensure("lb", |_| ()).await.unmanaged_fields,
        ["metadata.annotations[theirs]", "spec.externalIPs", "spec.loadBalancerIP"]
    );
    assert_eq!(lab.infra.get(&lab.service("lb")).await["spec"], before["spec"]);
}

#[tokio::test]
async fn backends_can_use_a_second_network() {
    let lab = Lab::new("secondary").await;
    lab.infra.namespace(lab.ns).await;
    let mut vm = vmi(lab.ns, "prod", "cp", "10.244.3.1");
    vm["metadata"]["labels"]["cluster.x-k8s.io/role"] = "control-plane".into();
    vm["metadata"]["labels"]["capk.cluster.x-k8s.io/kubevirt-machine-namespace"] = lab.ns.into();
    vm["status"]["interfaces"] = json!([{"name": "lan", "ipAddress": "172.16.3.1"}]);
    lab.infra.vm_pod(lab.ns, "cp", vm["metadata"]["labels"].clone(), "10.244.3.1", true).await;
    lab.infra.create(vm).await;
    let _controller = lab.start("controller").await;
    let mut object = kubevirt_cluster(lab.ns, "prod");
    object["metadata"]["annotations"]["infralb.io/allocate-node-ports"] = "false".into();
    let object = lab.management.owned(object, "KubeadmControlPlane").await;
    let service = lab.service("prod-lb");
    lab.infra.assign(&service, json!([{"ip": "192.0.2.90"}])).await;
    assert_eq!(refinements(&lab.infra.get(&service).await), json!([null, null, false, false]));
    backends(&lab, &["10.244.3.1"]).await;

    lab.management.annotate(&object, json!({"infralb.io/backend-interface": "wan"})).await;
    lab.management.event(lab.ns, "prod", "has an address on the interface \"wan\"").await;
    assert!(lab.infra.get(&service).await["spec"]["selector"].is_object());

    lab.management.annotate(&object, json!({"infralb.io/backend-interface": "lan"})).await;
    backends(&lab, &["172.16.3.1"]).await;

    lab.management.annotate(&object, json!({"infralb.io/hand-back": "true"})).await;
    lab.management.event(lab.ns, "prod", "would not keep the EndpointSlices").await;
}
