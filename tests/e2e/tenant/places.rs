//! Load balancers are made beside the VMs, and nothing is made or deleted on the wrong cluster.

use serde_json::{Value, json};
use testbed::{fixtures::secret_data, path, until};

use crate::support::{lab::*, tenancy::*};

async fn worker_machine(lab: &Lab, name: &str, spec: Value) {
    let labels = json!({"cluster.x-k8s.io/cluster-name": "prod"});
    let metadata = json!({"name": name, "namespace": lab.ns, "labels": labels});
    lab.management
        .create(json!({"kind": "KubevirtMachine", "metadata": metadata, "spec": spec}))
        .await;
}

fn in_namespace(namespace: &str) -> Value {
    json!({"virtualMachineTemplate": {"metadata": {"namespace": namespace}}})
}

async fn placement(lab: &Lab) -> Value {
    let object = lab.management.get(&path("kubevirtclusters", lab.ns, "prod")).await;
    let stored = object["metadata"]["annotations"]["infralb.io/tenant-placement"].as_str();
    serde_json::from_str(stored.unwrap_or("null")).unwrap()
}

#[tokio::test]
async fn load_balancers_follow_the_first_vm() {
    let (tenant, lab) = (Tenant::start().await, Lab::new("hosted").await);
    let _controller = tenant.serve(&lab, "").await;
    let name = tenant.service("web", json!({})).await;
    lab.infra.assign(&lab.service(&name), json!([{"ip": "192.0.2.40"}])).await;
    tenant.cause("web", "NoBackends").await;

    let config = INFRA.admin_config();
    lab.management
        .secret(lab.ns, "machines", &[("kubeconfig", &config), ("namespace", "hosted-vms")])
        .await;
    worker_machine(&lab, "worker", json!({"infraClusterSecretRef": {"name": "machines"}})).await;
    let moved = path("services", "hosted-vms", &name);
    lab.infra.assign(&moved, json!([{"ip": "192.0.2.41"}])).await;
    tenant.kube.until(&at("web"), |service| shown_ip(service) == "192.0.2.41").await;
    assert_eq!(lab.infra.list(&lab.service("")).await, [Value::Null; 0]);
    assert_eq!(placement(&lab).await["secret"]["name"], "machines");

    // The place is no guess any more, so an address is not given up for a new one.
    let before = lab.infra.get(&moved).await;
    worker_machine(&lab, "elsewhere", in_namespace("hosted-other")).await;
    lab.management.delete(&path("kubevirtmachines", lab.ns, "worker")).await;
    lab.management
        .event(lab.ns, "prod", "but the VMs are in the infra namespace hosted-other")
        .await;
    assert_eq!(lab.infra.get(&moved).await["metadata"]["uid"], before["metadata"]["uid"]);

    lab.management.delete(&path("kubevirtclusters", lab.ns, "prod")).await;
    lab.infra.vanishes(&moved).await;
}

#[tokio::test]
async fn a_serving_load_balancer_is_not_moved() {
    let (lab, tenant, _controller) = served("unmoved", "").await;
    let ours = lab.service(&tenant.service("web", json!({})).await);
    lab.infra.assign(&ours, json!([{"ip": "192.0.2.42"}])).await;
    tenant.cause("web", "Available").await;
    assert_eq!(placement(&lab).await["provisional"], true);

    let lists = answered(&lab.server, "ListLoadBalancers").await;
    worker_machine(&lab, "elsewhere", in_namespace("unmoved-vms")).await;
    until("the move is weighed", async || answered(&lab.server, "ListLoadBalancers").await > lists)
        .await;
    worker_machine(&lab, "worker", in_namespace(lab.ns)).await;
    until("the guess is confirmed", async || placement(&lab).await["provisional"].is_null()).await;
    assert_eq!(shown_ip(&lab.infra.get(&ours).await), "192.0.2.42");
}

#[tokio::test]
async fn a_swapped_tenant_changes_nothing() {
    let ((lab, tenant, _controller), other) =
        tokio::join!(served("other-tenant", ""), Tenant::start());
    let ours = lab.service(&tenant.service("web", json!({})).await);
    let before = lab.infra.appears(&ours).await;
    other.service("theirs", json!({})).await;
    let use_secret = async |of: &Tenant| {
        let data = secret_data(&[("value", &of.plane.admin_config())]);
        lab.management
            .patch(&path("secrets", lab.ns, "prod-kubeconfig"), json!({"data": data}))
            .await;
    };

    use_secret(&other).await;
    lab.management.event(lab.ns, "prod", "TenantChanged").await;
    use_secret(&tenant).await;
    lab.infra.appears(&lab.service(&tenant.service("next", json!({})).await)).await;
    assert_eq!(lab.infra.get(&ours).await, before);
    assert_eq!(lab.infra.list(&lab.service("")).await.len(), 2);
    assert!(other.kube.get(&at("theirs")).await["metadata"]["finalizers"].is_null());
}

#[tokio::test]
async fn a_swapped_infra_changes_nothing() {
    let (lab, tenant, mut controller) = served("swapped-infra", "").await;
    let other = SECOND.kube();
    let mut ours = Vec::new();
    for name in ["kept", "deleted"] {
        ours.push(lab.service(&tenant.service(name, json!({})).await));
        lab.infra.appears(ours.last().unwrap()).await;
    }
    until("the infra cluster is on record", async || {
        placement(&lab).await["placement"].is_string()
    })
    .await;
    // What another management cluster has there, under the same owner's name.
    let made = lab.infra.get(&ours[0]).await;
    let mut metadata = json!({"name": "theirs", "namespace": lab.ns, "labels": made["metadata"]["labels"], "annotations": made["metadata"]["annotations"]});
    metadata["annotations"]["infralb.io/name"] = "theirs".into();
    metadata["annotations"]["infralb.io/management"] =
        r#"{"uid":"other","ca":"other","since":1}"#.into();
    other.namespace(lab.ns).await;
    let theirs =
        json!({"kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 80}]}});
    let theirs = other.create(theirs).await;

    controller.process.kill();
    lab.use_kubeconfig(&SECOND.admin_config()).await;
    ours.push(lab.service(&tenant.service("new", json!({})).await));
    tenant.kube.delete(&at("deleted")).await;
    let lists = answered(&lab.server, "ListLoadBalancers").await;
    controller.restart().await;
    for name in ["kept", "deleted", "new"] {
        tenant.cause(name, "InfraChanged").await;
    }
    lab.management.event(lab.ns, "prod", "was made on another infra cluster").await;
    until("it has looked for leftovers", async || {
        answered(&lab.server, "ListLoadBalancers").await >= lists + 2
    })
    .await;
    assert_eq!(other.list(&lab.service("")).await.len(), 1);
    assert_eq!(version(&other.get(&lab.service("theirs")).await), version(&theirs));

    lab.use_kubeconfig(&INFRA.admin_config()).await;
    lab.infra.vanishes(&ours[1]).await;
    lab.infra.appears(&ours[2]).await;
    assert_eq!(lab.infra.get(&ours[0]).await, made);
}
