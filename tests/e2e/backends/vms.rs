//! EndpointSlices follow their VMs for a caller that makes one call and keeps no stream.

use std::time::Duration;

use infralb::v1;
use testbed::{Daemon, Link, Proxy, Scratch, fixtures::rule};

use crate::support::{
    lab::*,
    tenancy::{backends, vmi},
};

async fn ensure_with_one_vm(lab: &Lab) {
    lab.ensure("lb", |spec| {
        spec.selector = [("cluster.x-k8s.io/cluster-name".into(), "prod".into())].into();
        spec.vm_backends = Some(v1::VmBackends { all: true, ..Default::default() });
    })
    .await;
    add_vm(lab, 1).await;
    has_backends(lab, 1).await;
}

async fn add_vm(lab: &Lab, number: usize) {
    let ip = format!("10.244.1.{number}");
    lab.infra.create(vmi(lab.ns, "prod", &format!("vm-{number}"), &ip)).await;
}

async fn has_backends(lab: &Lab, count: usize) {
    let expected: Vec<_> = (1..=count).map(|number| format!("10.244.1.{number}")).collect();
    backends(lab, &expected.iter().map(String::as_str).collect::<Vec<_>>()).await;
}

#[tokio::test]
async fn slices_follow_vms_after_an_outage() {
    let mut lab = Lab::new("slices-outage").await;
    let files = Scratch::default();
    let link = Proxy::start(MANAGEMENT.port).await;
    let config = files.write("kubeconfig", MANAGEMENT.admin_config_via(link.port));
    let server = Daemon::run(INFRALB, &format!("serve --kubeconfig {config}")).await;
    lab.use_server(server);
    ensure_with_one_vm(&lab).await;

    link.set(Link::Cut);
    add_vm(&lab, 2).await;
    // The length of the outage.
    tokio::time::sleep(Duration::from_secs(2)).await;
    link.set(Link::Up);
    has_backends(&lab, 2).await;
    add_vm(&lab, 3).await;
    has_backends(&lab, 3).await;
}

#[tokio::test]
async fn slices_follow_vms_with_a_new_token() {
    let lab = Lab::new("slices-token").await;
    lab.infra.namespace(lab.ns).await;
    let rotate = async |account: &str| {
        lab.infra.account(lab.ns, account).await;
        let binding = lab.infra.grant((lab.ns, account), lab.ns, &[rule("*", "*")]).await;
        lab.use_kubeconfig(&INFRA.account_config(lab.ns, account).await).await;
        binding
    };
    let old = rotate("old").await;
    ensure_with_one_vm(&lab).await;

    rotate("new").await;
    lab.infra.delete(&old).await;
    for count in [2, 3] {
        add_vm(&lab, count).await;
        has_backends(&lab, count).await;
    }
}
