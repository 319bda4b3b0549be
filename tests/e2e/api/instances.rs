//! `InstanceService`.

use infralb::v1::{self, instance_service_client::InstanceServiceClient};
use serde_json::json;
use testbed::fixtures::vmi;
use tonic::Code;

use crate::support::lab::*;

#[tokio::test]
async fn shared_credentials_show_only_the_owners_vms() {
    let lab = Lab::with_flags("instances", "--shared-secret-namespace instances").await;
    lab.infra.namespace(lab.ns).await;
    let create = async |name: &str, home: Option<&str>| {
        let mut vm = vmi(lab.ns, "prod", name, "10.244.0.2");
        if let Some(home) = home {
            vm["metadata"]["labels"]["capk.cluster.x-k8s.io/kubevirt-machine-namespace"] =
                json!(home);
        }
        lab.infra.create(vm).await;
    };
    for (name, home) in [("own", Some("team")), ("others", Some("bank")), ("unlabelled", None)] {
        create(name, home).await;
    }
    let mut client = InstanceServiceClient::connect(lab.server.url()).await.unwrap();
    let mut request = v1::WatchInstancesRequest {
        owner: Some(v1::Owner {
            namespace: "team".into(),
            name: "prod".into(),
            ..Default::default()
        }),
        kubeconfig_secret: Some(v1::SecretRef { namespace: lab.ns.into(), name: "infra".into() }),
        ..Default::default()
    };
    let refused = client.watch_instances(request.clone()).await;
    assert_error(refused, Code::InvalidArgument, "INVALID_FIELD", &["selector is required"]);

    request.selector.insert("cluster.x-k8s.io/cluster-name".into(), "prod".into());
    let mut stream = client.watch_instances(request.clone()).await.unwrap().into_inner();
    let mut names = async || -> Vec<_> {
        let instances = stream.message().await.unwrap().unwrap().instances;
        instances.into_iter().map(|instance| instance.name).collect()
    };
    assert_eq!(names().await, ["own"]);
    create("second", Some("team")).await;
    assert_eq!(names().await, ["own", "second"]);

    request.namespace = "default".into();
    assert_error(
        client.watch_instances(request).await,
        Code::PermissionDenied,
        "POLICY_DENIED",
        &[],
    );
}
