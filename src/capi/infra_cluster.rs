//! A KubevirtCluster or VirtinkCluster, as far as infralb reads it.

use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{
    Adapter, CLUSTER_NAME,
    options::{HAND_BACK, is_on},
};
use crate::{
    api::v1,
    k8s::{Condition, Key, Meta, Record, ResourceVersion, null_as_default},
    model::{Endpoint, KEY_PREFIX, Labels, ServiceType, text::quote},
    report::ReportReason,
};

pub const FINALIZER: &str = "infralb.io/load-balancer";
pub const AVAILABLE: &str = "LoadBalancerAvailable";
pub const MANAGED_BY: &str = "cluster.x-k8s.io/managed-by";

#[derive(Debug, Deserialize)]
#[serde(try_from = "Wire")]
pub struct InfraCluster {
    pub meta: Meta,
    spec: Spec,
    pub status: Status,
    /// With `hand-back` set: the field manager that would reapply `managed-by`, such as the
    /// topology controller.
    pub applier: Option<Box<str>>,
}

#[derive(Deserialize)]
struct Wire {
    metadata: Box<RawValue>,
    #[serde(default, deserialize_with = "null_as_default")]
    spec: Spec,
    #[serde(default, deserialize_with = "null_as_default")]
    status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    control_plane_endpoint: Option<WireEndpoint>,
    /// The CRDs do not validate the template's metadata, so it is decoded later, where errors can
    /// be reported.
    control_plane_service_template: Option<Box<RawValue>>,
    infra_cluster_secret_ref: Option<SecretRef>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct WireEndpoint {
    host: String,
    port: i64,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct SecretRef {
    namespace: String,
    name: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Status {
    pub ready: bool,
    pub conditions: Box<[Condition]>,
}

#[derive(Debug, Default)]
pub struct Template {
    pub service_type: ServiceType,
    pub labels: Labels,
    pub annotations: Labels,
}

impl TryFrom<Wire> for InfraCluster {
    type Error = serde_json::Error;

    fn try_from(Wire { metadata, spec, status }: Wire) -> Result<Self, Self::Error> {
        let mut meta: Meta = serde_json::from_str(metadata.get())?;
        // Drops the keys that infralb never reads; `kubectl apply` leaves a whole copy in one.
        meta.annotations.retain(|key, _| {
            key.contains("cluster.x-k8s.io/") || key.to_ascii_lowercase().starts_with(KEY_PREFIX)
        });
        meta.labels.retain(|key, _| key == CLUSTER_NAME && meta.owner_references.is_empty());
        let applier = if is_on(&meta, HAND_BACK) {
            applier(&serde_json::from_str(metadata.get())?)
        } else {
            None
        };
        Ok(Self { meta, spec, status, applier })
    }
}

/// The field manager that applies `managed-by`, unless that is a person's kubectl.
fn applier(metadata: &Value) -> Option<Box<str>> {
    let applies = |entry: &&Value| {
        let owned = &entry["fieldsV1"]["f:metadata"]["f:annotations"][format!("f:{MANAGED_BY}")];
        entry["operation"] == "Apply" && entry["manager"] != "kubectl" && !owned.is_null()
    };
    metadata["managedFields"].as_array()?.iter().find(applies)?["manager"].as_str().map(Into::into)
}

impl AsRef<Meta> for InfraCluster {
    fn as_ref(&self) -> &Meta {
        &self.meta
    }
}

impl Record for InfraCluster {
    const SKIP_UNDECODABLE: bool = true;

    fn key(&self) -> Key {
        self.meta.key()
    }

    fn version(&self) -> ResourceVersion {
        self.meta.resource_version
    }

    fn wanted(&self) -> bool {
        self.is_managed()
            || self
                .meta
                .annotations
                .keys()
                .chain(&self.meta.finalizers)
                .any(|key| key.starts_with(KEY_PREFIX))
    }
}

impl InfraCluster {
    pub fn is_managed(&self) -> bool {
        let manager = self.meta.annotation(MANAGED_BY).unwrap_or_default();
        manager.trim().eq_ignore_ascii_case("infralb")
    }

    /// The missing `managed-by` annotation, or a `LoadBalancerAvailable` that is not True, as a finding.
    pub fn reported_problem(&self) -> Option<v1::Finding> {
        if !self.is_managed() {
            let message = format!("The object lacks the annotation {MANAGED_BY}: infralb.");
            return Some(v1::Finding {
                reason: <&str>::from(ReportReason::NotManaged).into(),
                message,
                remedy: "Add it for infralb to manage the load balancer.".into(),
                ..Default::default()
            });
        }
        let condition = self
            .status
            .conditions
            .iter()
            .find(|condition| condition.kind == AVAILABLE && condition.status != "True")?;
        Some(v1::Finding {
            reason: condition.reason.to_string(),
            message: condition.message.as_ref()?.to_string(),
            ..Default::default()
        })
    }

    /// `None` while it has no host. A port that is out of range reads as 0.
    pub fn endpoint(&self) -> Option<Endpoint> {
        let endpoint = self
            .spec
            .control_plane_endpoint
            .as_ref()
            .filter(|endpoint| !endpoint.host.is_empty())?;
        Some(Endpoint {
            host: endpoint.host.clone(),
            port: endpoint.port.try_into().unwrap_or_default(),
        })
    }

    pub fn secret(&self) -> Option<v1::SecretRef> {
        let secret = self.spec.infra_cluster_secret_ref.as_ref()?;
        Some(v1::SecretRef { namespace: secret.namespace.clone(), name: secret.name.clone() })
    }

    fn raw_template(&self) -> Value {
        let raw = self.spec.control_plane_service_template.as_ref();
        raw.and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
    }

    /// Readable even when the rest of the template is not, so that deletion can go on.
    pub fn template_namespace(&self) -> String {
        self.raw_template()["metadata"]["namespace"].as_str().unwrap_or_default().trim().to_owned()
    }

    pub fn template(&self, adapter: &Adapter) -> Result<Template, String> {
        let raw = self.raw_template();
        let wrong = |path: &str, value: &Value, expected: &str| {
            let shown = value
                .as_str()
                .map_or_else(|| crate::model::text::clip(&value.to_string(), 80), quote);
            format!(
                "spec.controlPlaneServiceTemplate{} is {shown}, and must be {expected}",
                path.replace('/', ".")
            )
        };
        let text = |path: &str| match raw.pointer(path).unwrap_or(&Value::Null) {
            Value::Null => Ok(""),
            Value::String(text) => Ok(text.trim()),
            other => Err(wrong(path, other, "text, in quotes")),
        };
        let map = |path: &str| match raw.pointer(path).unwrap_or(&Value::Null) {
            Value::Null => Ok(Labels::new()),
            Value::Object(pairs) => (pairs.iter().filter(|(_, value)| !value.is_null()))
                .map(|(key, value)| match value {
                    Value::String(value) => Ok((key.clone(), value.clone())),
                    other => Err(format!(
                        "{}, under the key {}",
                        wrong(path, other, "text, in quotes"),
                        quote(key)
                    )),
                })
                .collect(),
            other => Err(wrong(path, other, "a map")),
        };
        let service_type = match text(adapter.type_pointer)? {
            "" => ServiceType::ClusterIP,
            given => (given.parse().ok().filter(|parsed| *parsed != ServiceType::ExternalName))
                .ok_or_else(|| {
                    wrong(
                        adapter.type_pointer,
                        &given.into(),
                        "LoadBalancer, NodePort or ClusterIP",
                    )
                })?,
        };
        text("/metadata/namespace")?;
        Ok(Template {
            service_type,
            labels: map("/metadata/labels")?,
            annotations: map("/metadata/annotations")?,
        })
    }
}
