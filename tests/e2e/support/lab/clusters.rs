//! A lab's KubevirtClusters, and the controller's passes over them.

use http::Method;
use serde_json::{Value, json};
use testbed::{
    Daemon, documents, eventually,
    fixtures::{condition, text},
    until,
};

use super::Lab;

pub const KUBEADM: &str = "KubeadmControlPlane";

impl Lab {
    /// The objects of a file in `tests/cases`, moved from the namespace `lab` to this test's.
    pub fn case(&self, yaml: &str) -> Vec<Value> {
        documents(&yaml.replace("namespace: lab", &format!("namespace: {}", self.ns)))
    }

    /// Makes a KubevirtCluster, gives its Service an address, and waits until that is published and stored.
    pub async fn ready_cluster(&self, name: &str, ip: &str) -> String {
        let object = self
            .management
            .owned(testbed::fixtures::kubevirt_cluster(self.ns, name), KUBEADM)
            .await;
        let service = self.service(&format!("{name}-lb"));
        self.infra.assign(&service, json!([{"ip": ip}])).await;
        self.cause(&object, "Available").await;
        self.infra
            .until(&service, |service| {
                !service["metadata"]["annotations"]["infralb.io/published"].is_null()
            })
            .await;
        object
    }

    /// Takes the create token from the placement of a cluster whose creates have all been answered.
    /// With the token, its deletion would wait half a minute for a late create.
    pub async fn age(&self, object: &str) {
        const PLACEMENT: &str = "infralb.io/placement";
        eventually(async || {
            let now = self.management.get(object).await;
            let Some(stored) = now["metadata"]["annotations"][PLACEMENT].as_str() else {
                return Ok(());
            };
            let mut placement: Value = serde_json::from_str(stored).unwrap();
            if placement.as_object_mut().unwrap().remove("createToken").is_none() {
                return Ok(());
            }
            let annotations = json!({PLACEMENT: placement.to_string()});
            let patch =
                json!({"metadata": {"annotations": annotations, "resourceVersion": version(&now)}});
            let patched = self.management.send(Method::PATCH, object, &patch).await;
            patched.map(drop).map_err(|error| error.to_string())
        })
        .await;
    }

    /// Deletes a cluster after [`Self::age`], and waits until it is gone.
    pub async fn remove(&self, object: &str) {
        self.age(object).await;
        self.management.delete(object).await;
        self.management.vanishes(object).await;
    }

    /// Makes `service` again once `deletion` has removed it, as a create that was held up would.
    pub async fn delete_and_straggle(&self, service: &str, deletion: impl Future) {
        let made = self.infra.get(service).await;
        deletion.await;
        self.infra.vanishes(service).await;
        let metadata: Value = ["name", "labels", "annotations"]
            .into_iter()
            .map(|key| (key, made["metadata"][key].clone()))
            .collect();
        let late = json!({"metadata": metadata, "spec": {"ports": [{"port": 80}]}});
        self.infra.post(&self.service(""), late).await;
    }

    /// Waits until an object's condition has `reason`, and returns the object.
    pub async fn cause(&self, object: &str, reason: &str) -> Value {
        self.management.until(object, |object| available(object)["reason"] == reason).await
    }

    /// Waits until a verbose controller has finished a pass over `object` as it is given, or as
    /// it was later. What that pass has not done, it was not going to do.
    pub async fn reconciled(&self, controller: &Daemon, object: &Value) {
        let name = text(object, "/metadata/name");
        let wanted: u64 = version(object).parse().unwrap();
        until(&format!("{name} is reconciled at version {wanted}"), async || {
            passes(controller, self.ns, name).iter().any(|seen| *seen >= wanted)
        })
        .await;
    }

    /// Gives an object a pass through an edit that means nothing, and waits for its end.
    pub async fn touch(&self, controller: &Daemon, object: &str) {
        let edit = json!({"example.net/touched": fastrand::u64(..).to_string()});
        self.reconciled(controller, &self.management.annotate(object, edit).await).await;
    }

    /// Shows that the controller works, with a new cluster. Objects have tasks of their own, so
    /// this says nothing of any other: [`Self::reconciled`] does.
    pub async fn barrier(&self, name: &str) {
        self.ready_cluster(name, "192.0.2.250").await;
    }
}

/// The resourceVersion that an object had at each pass of a verbose controller.
pub fn passes(controller: &Daemon, namespace: &str, name: &str) -> Vec<u64> {
    let log = controller.process.log().replace('"', "");
    let object = format!("object={namespace}/{name}");
    log.lines()
        .filter(|line| line.contains("reconciled") && line.split(' ').any(|word| word == object))
        .filter_map(|line| line.split(' ').find_map(|word| word.strip_prefix("version=")))
        .filter_map(|version| version.parse().ok())
        .collect()
}

pub fn available(object: &Value) -> &Value {
    condition(object, "LoadBalancerAvailable")
}

pub fn published(object: &Value) -> String {
    format!(
        "{}:{}",
        text(object, "/spec/controlPlaneEndpoint/host"),
        object["spec"]["controlPlaneEndpoint"]["port"]
    )
}

pub fn version(object: &Value) -> &str {
    text(object, "/metadata/resourceVersion")
}

/// For a Service whose management record may have changed.
#[track_caller]
pub fn assert_runs_as_before(after: &Value, before: &Value) {
    for kept in ["/metadata/uid", "/metadata/labels", "/spec", "/status"] {
        assert_eq!(after.pointer(kept), before.pointer(kept), "{kept}");
    }
}
