//! Where a tenant's load balancers are, as an annotation records it. This is a stored format.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{InfraCluster, options::TENANT_PLACEMENT};
use crate::{api::v1, k8s::Meta, model::SecretRef};

/// Where the load balancers of a cluster's own Services are.
#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
pub struct TenantPlacement {
    pub namespace: String,
    /// The machines' `infraClusterSecretRef`, where that is not the cluster's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<SecretRef>,
    /// Whether the location is a guess, made before the first worker machine existed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub provisional: bool,
    /// A hash of the tenant cluster's URL and CA.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub tenant: String,
    /// The API's `owner_placement`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub placement: String,
}

impl TenantPlacement {
    /// Empty where none is on record.
    pub fn of(object: &Meta) -> Self {
        let text = object.annotation(TENANT_PLACEMENT).unwrap_or_default();
        let stored: Value = serde_json::from_str(text).unwrap_or_default();
        let mut recorded = Self::deserialize(&stored).unwrap_or_default();
        // Format 2 named the infra cluster here, and the server reads that text as a placement.
        if recorded.placement.is_empty() && stored["infra"].is_string() {
            recorded.placement = text.into();
        }
        recorded
    }

    /// The merge patch that records it.
    pub fn patch(&self) -> Value {
        json!({"metadata": {"annotations": {TENANT_PLACEMENT: json!(self).to_string()}}})
    }

    /// The kubeconfig Secret for this location.
    pub fn credentials(&self, object: &InfraCluster) -> Option<v1::SecretRef> {
        match self.secret.clone() {
            Some(SecretRef { namespace, name }) => Some(v1::SecretRef { namespace, name }),
            None => object.secret(),
        }
    }

    pub fn is_at(&self, other: &Self) -> bool {
        self.namespace == other.namespace && self.secret == other.secret
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> TenantPlacement {
        let annotations = [(TENANT_PLACEMENT.to_owned(), text.to_owned())].into_iter().collect();
        TenantPlacement::of(&Meta { annotations, ..Meta::default() })
    }

    #[test]
    fn every_format_is_read_whole_and_survives_a_write() {
        let second = r#"{"namespace":"vms","infra":"0a1b2c3d4e","tenant":"ab"}"#;
        let third = r#"{"namespace":"vms","placement":"opaque"}"#;
        for (text, placement) in
            [(r#"{"namespace":"vms"}"#, ""), (second, second), (third, "opaque")]
        {
            let recorded = read(text);
            assert_eq!((&*recorded.namespace, &*recorded.placement), ("vms", placement));
            assert_eq!(read(&json!(recorded).to_string()), recorded);
        }
    }
}
