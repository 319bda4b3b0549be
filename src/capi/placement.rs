//! The annotations that pin an object's Services in place. Their JSON is a stored format.

use serde::{Deserialize, Serialize};

use super::InfraCluster;
use crate::{
    api::v1,
    k8s::Meta,
    model::{Address, SecretRef, name::service_name},
};

pub const PLACEMENT: &str = "infralb.io/placement";
pub const TENANT_PLACEMENT: &str = "infralb.io/tenant-placement";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Placement {
    /// The name in requests.
    pub name: String,
    pub service: String,
    pub namespace: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub published: Option<Address>,
    /// Whether the Service is the user's own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub existing: bool,
    /// The API's `infra_id`, once the Service has been seen.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub infra: String,
    /// The token of an Ensure that may create the Service, until that is known to have ended.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub create_token: String,
}

/// Where the load balancers of a cluster's own Services are.
#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
pub struct TenantPlacement {
    pub namespace: String,
    /// The machines' `infraClusterSecretRef`, where that is not the cluster's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<SecretRef>,
    /// Whether the place is a guess, made before the first worker machine.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub provisional: bool,
    /// The API's `infra_id`, once a Service has been seen.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub infra: String,
    /// A hash of the tenant cluster's URL and CA.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub tenant: String,
}

impl TenantPlacement {
    /// Empty where none is on record.
    pub fn of(object: &Meta) -> Self {
        let stored = object.annotation(TENANT_PLACEMENT);
        stored.and_then(|stored| serde_json::from_str(stored).ok()).unwrap_or_default()
    }

    /// The Secret that reaches this place.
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

impl Placement {
    pub fn new(name: String, namespace: String) -> Self {
        Self { service: service_name(&name), name, namespace, ..Self::default() }
    }

    pub fn of(object: &Meta) -> Result<Option<Self>, serde_json::Error> {
        object.annotation(PLACEMENT).map(serde_json::from_str).transpose()
    }

    pub fn is_at(&self, other: &Self) -> bool {
        self.name == other.name && self.namespace == other.namespace
    }

    pub fn stored(&self) -> String {
        serde_json::to_string(self).expect("it has only string keys")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_format_reads_and_writes_the_same() {
        for stored in [
            r#"{"name":"prod-lb","service":"prod-lb","namespace":"vms"}"#,
            r#"{"name":"my-lb","service":"my-lb","namespace":"vms","published":{"kind":"Ingress","host":"192.0.2.1","port":6443},"existing":true}"#,
            r#"{"name":"a","service":"a","namespace":"vms","infra":"0a1b2c3d4e","createToken":"1767225600000"}"#,
        ] {
            assert_eq!(serde_json::from_str::<Placement>(stored).unwrap().stored(), stored);
        }
    }
}
