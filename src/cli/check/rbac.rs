//! What credentials lack, and the manifests that grant it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    api::v1,
    model::{name::short_hash, text::plain},
    survey::fleet::credentials_name,
};

const GROUP: &str = "rbac.authorization.k8s.io";
/// On each manifest, so that `kubectl apply -l` picks those of one infra cluster.
const INFRA_CLUSTER: &str = "infralb.io/infra-cluster";

/// Which of the missing permissions to grant.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Grant {
    /// Those that are required, and those for the diagnosis
    Usual,
    /// The optional ones too
    All,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Need {
    Required,
    Diagnosis,
    Optional,
}

/// One set of credentials in one infra namespace.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Account {
    pub source: String,
    pub api_server: String,
    /// Empty where the infra cluster does not say.
    pub user: String,
    pub namespace: String,
    /// The most needed first.
    pub missing: Vec<Missing>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Missing {
    pub need: Need,
    pub cluster_wide: bool,
    /// Set where it is needed in another namespace than the load balancer's.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    pub group: String,
    pub resource: String,
    pub verbs: Vec<String>,
    pub loses: String,
}

impl Account {
    fn cannot_get_services(&self) -> bool {
        let is_get = |verb: &String| verb == "get";
        self.missing
            .iter()
            .any(|missing| missing.resource == "services" && missing.verbs.iter().any(is_get))
    }

    pub fn new(secret: Option<&v1::SecretRef>, reply: v1::CheckCredentialsResponse) -> Self {
        let missing = reply.missing.into_iter().map(|permission| Missing {
            need: match permission.severity() {
                v1::Severity::Error => Need::Required,
                v1::Severity::Warning => Need::Diagnosis,
                _ => Need::Optional,
            },
            cluster_wide: permission.cluster_wide,
            namespace: permission.namespace,
            group: permission.group,
            resource: permission.resource,
            verbs: permission.verbs,
            loses: permission.loses,
        });
        let mut missing: Vec<_> = missing.collect();
        missing.sort();
        Self {
            source: credentials_name(secret),
            api_server: reply.api_server,
            user: reply.user,
            namespace: reply.namespace,
            missing,
        }
    }
}

/// A role and a binding for each user and namespace, grouped by infra cluster.
pub fn manifests(accesses: BTreeSet<&Account>, grant: Grant) -> anyhow::Result<String> {
    // The empty namespace means cluster-wide.
    let mut servers: BTreeMap<&str, BTreeMap<(&str, &str), BTreeSet<&Missing>>> = BTreeMap::new();
    let mut lines = Vec::new();
    for access in accesses {
        // Any author of an object can choose its infra namespace, so naming one must not earn access to it.
        if access.cannot_get_services() {
            lines.push(plain(&format!(
                "# Left out: {} may not even read Services in the namespace {}. Check that it belongs there.",
                access.source, access.namespace
            )));
            continue;
        }
        for missing in &access.missing {
            if missing.need != Need::Optional || grant == Grant::All {
                let namespace = match &*missing.namespace {
                    "" if !missing.cluster_wide => &*access.namespace,
                    namespace => namespace,
                };
                let roles = servers.entry(&access.api_server).or_default();
                roles.entry((&access.user, namespace)).or_default().insert(missing);
            }
        }
    }
    for (server, roles) in servers {
        let label = format!("at-{}", short_hash(server));
        lines.push(format!(
            "# For the infra cluster at {}: kubectl apply -l {INFRA_CLUSTER}={label} -f FILE",
            plain(server)
        ));
        for ((user, namespace), missing) in roles {
            if user.is_empty() {
                lines.push("# This cluster does not say whose the credentials are. Bind the next role to them yourself.".into());
            }
            for manifest in role_and_binding(&label, user, namespace, &missing) {
                lines.push(format!("---\n{}", serde_saphyr::to_string(&manifest)?.trim_end()));
            }
        }
    }
    if lines.is_empty() {
        lines.push("# There is nothing to grant.".into());
    }
    Ok(lines.join("\n") + "\n")
}

fn role_and_binding(
    label: &str,
    user: &str,
    namespace: &str,
    missing: &BTreeSet<&Missing>,
) -> Vec<Value> {
    let rules: Vec<_> = missing
        .iter()
        .map(|missing| json!({"apiGroups": [missing.group], "resources": [missing.resource], "verbs": missing.verbs}))
        .collect();
    // Named after its content, so that a later grant adds a role and does not replace this one.
    let name = format!("infralb-{}", short_hash(json!([user, rules]).to_string()));
    let mut metadata = json!({"name": name, "labels": {INFRA_CLUSTER: label}});
    let mut kind = "ClusterRole";
    if !namespace.is_empty() {
        metadata["namespace"] = namespace.into();
        kind = "Role";
    }
    let version = format!("{GROUP}/v1");
    let role = json!({"apiVersion": version, "kind": kind, "metadata": metadata, "rules": rules});
    let subject =
        match user.strip_prefix("system:serviceaccount:").and_then(|rest| rest.split_once(':')) {
            Some((namespace, name)) => {
                json!({"kind": "ServiceAccount", "namespace": namespace, "name": name})
            }
            None if user.is_empty() => return vec![role],
            None => json!({"apiGroup": GROUP, "kind": "User", "name": user}),
        };
    let binding = json!({
        "apiVersion": version,
        "kind": format!("{kind}Binding"),
        "metadata": metadata,
        "roleRef": {"apiGroup": GROUP, "kind": kind, "name": name},
        "subjects": [subject],
    });
    vec![role, binding]
}
