//! Handing a cluster back where Git or a ClusterClass decides who manages it.

use std::time::Duration;

use http::{Request, header::CONTENT_TYPE};
use serde_json::{Value, json};
use testbed::{
    Daemon,
    fixtures::{kubevirt_cluster, rule, text},
};

use crate::support::{
    capk::{self, MANAGED_BY},
    lab::*,
};

const HAND_BACK: &str = "infralb.io/hand-back";

/// The ready cluster `prod`, under a controller whose writes are counted.
struct Managed {
    lab: Lab,
    controller: Daemon,
    object: String,
    service: Value,
}

impl Managed {
    async fn new(ns: &'static str) -> Self {
        let lab = Lab::new(ns).await;
        let controller = lab.controller_with(&[rule("*", "*")]).await;
        let object = lab.ready_cluster("prod", "192.0.2.41").await;
        let service = lab.infra.get(&lab.service("prod-lb")).await;
        Self { lab, controller, object, service }
    }

    /// Server-side apply, as Cluster API's topology controller and Flux do it.
    async fn apply(&self, annotations: Value) {
        let mut manifest = kubevirt_cluster(self.lab.ns, "prod");
        manifest["metadata"]["annotations"] = annotations;
        let request = Request::patch(format!("{}?fieldManager=capi-topology", self.object))
            .header(CONTENT_TYPE, "application/apply-patch+yaml")
            .body(manifest.to_string().into_bytes());
        self.lab.management.0.request_text(request.unwrap()).await.unwrap();
    }

    /// Puts `annotations` back whenever one is missing, as Argo CD's self-healing does.
    async fn keep_restoring(&self, annotations: Value) {
        let kube = &self.lab.management;
        loop {
            let present = kube.get(&self.object).await["metadata"]["annotations"].take();
            if annotations.as_object().unwrap().keys().any(|key| present[key].is_null()) {
                kube.annotate(&self.object, annotations.clone()).await;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    fn writes(&self) -> usize {
        let requests = MANAGEMENT.requests(self.lab.ns);
        let is_write = |line: &&String| line.starts_with("patch") || line.starts_with("create");
        requests.iter().filter(is_write).count()
    }

    async fn asks_and_is_blocked(&self) {
        let before = self.writes();
        self.lab.management.annotate(&self.object, json!({HAND_BACK: "true"})).await;
        let blocked = self.lab.cause(&self.object, "HandBackBlocked").await;
        assert_says(text(available(&blocked), "/message"), &[MANAGED_BY]);
        for _ in 0..10 {
            self.lab.touch(&self.controller, &self.object).await;
        }
        let object = self.lab.management.get(&self.object).await;
        assert_eq!(available(&object)["reason"], "HandBackBlocked");
        assert_eq!(object["status"]["ready"], true);
        let writes = self.writes() - before;
        assert!(writes <= 12, "{writes} writes");
        self.service_is_intact().await;
    }

    async fn is_handed_back(&self) {
        let kube = &self.lab.management;
        let is_capks =
            |object: &Value| object["metadata"]["finalizers"] == json!([capk::FINALIZER]);
        let object = kube.until(&self.object, is_capks).await;
        assert!(object["metadata"]["annotations"]["infralb.io/placement"].is_null(), "{object}");
        assert_eq!(published(&object), "192.0.2.41:6443");
        kube.event(self.lab.ns, "prod", "HandedBack").await;
        let metadata = self.service_is_intact().await["metadata"].take();
        let marks = json!([metadata["labels"], metadata["annotations"]]).to_string();
        assert!(!marks.contains("infralb"), "{marks}");
    }

    async fn service_is_intact(&self) -> Value {
        let service = self.lab.infra.get(&self.lab.service("prod-lb")).await;
        for kept in ["/metadata/uid", "/spec", "/status"] {
            assert_eq!(service.pointer(kept), self.service.pointer(kept));
        }
        service
    }
}

#[tokio::test]
async fn removing_managed_by_hands_back() {
    let managed = Managed::new("unmanaged").await;
    managed.lab.management.annotate(&managed.object, json!({MANAGED_BY: null})).await;
    managed.is_handed_back().await;
}

#[tokio::test]
async fn an_applied_managed_by_blocks_it() {
    let managed = Managed::new("applied").await;
    managed.apply(json!({MANAGED_BY: "infralb"})).await;
    managed.asks_and_is_blocked().await;

    // Its creator owns the annotation too, so that an apply would leave it.
    managed.apply(json!({})).await;
    managed.lab.management.annotate(&managed.object, json!({MANAGED_BY: null})).await;
    managed.is_handed_back().await;
}

#[tokio::test]
async fn a_restored_managed_by_is_reported() {
    let managed = Managed::new("healed").await;
    let kube = &managed.lab.management;
    kube.annotate(&managed.object, json!({HAND_BACK: "true"})).await;
    managed.is_handed_back().await;
    kube.annotate(&managed.object, json!({MANAGED_BY: "infralb"})).await;
    kube.event(managed.lab.ns, "prod", "HandBackBlocked: cluster.x-k8s.io/managed-by came back")
        .await;
    managed.lab.cause(&managed.object, "Available").await;
    managed.service_is_intact().await;
}

#[tokio::test]
async fn both_annotations_start_no_loop() {
    let managed = Managed::new("healed-both").await;
    tokio::select! {
        biased;
        () = managed.asks_and_is_blocked() => {}
        () = managed.keep_restoring(json!({MANAGED_BY: "infralb", HAND_BACK: "true"})) => {}
    }
    managed.lab.management.annotate(&managed.object, json!({MANAGED_BY: null})).await;
    managed.is_handed_back().await;
}
