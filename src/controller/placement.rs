//! The annotation that pins an object's Service in place. Its JSON is a stored format.

use serde::{Deserialize, Serialize};

use crate::{
    k8s::Meta,
    model::{Address, name::service_name},
};

pub const PLACEMENT: &str = "infralb.io/placement";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
}

impl Placement {
    pub fn new(name: String, namespace: String) -> Self {
        Self { service: service_name(&name), name, namespace, published: None, existing: false }
    }

    pub fn of(object: &Meta) -> Result<Option<Self>, serde_json::Error> {
        object.annotation(PLACEMENT).map(serde_json::from_str).transpose()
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
        ] {
            assert_eq!(serde_json::from_str::<Placement>(stored).unwrap().stored(), stored);
        }
    }
}
