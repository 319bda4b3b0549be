//! What differs between the kinds of InfraCluster: the conventions of each kind's own provider
//! (CAPK or Virtink's), which the code calls upstream.

use super::ROLE;
use crate::k8s::Kind;

pub struct Adapter {
    pub kind: Kind,
    pub upstream_finalizer: &'static str,
    /// Derives the Service's name from the names of the object and its Cluster.
    pub service_name: fn(&str, &str) -> String,
    /// The label that selects control plane VMs, together with the cluster name label.
    pub control_plane_label: (&'static str, &'static str),
    /// Where `controlPlaneServiceTemplate` has the type, as a JSON pointer.
    pub type_pointer: &'static str,
    /// Whether the default namespace is the object's, rather than the credentials'.
    pub defaults_to_own_namespace: bool,
    pub has_conditions: bool,
    /// Whether upstream overwrites an endpoint that is set.
    pub rewrites_endpoint: bool,
}

pub const KUBEVIRT: Adapter = Adapter {
    kind: Kind::new(
        "infrastructure.cluster.x-k8s.io/v1alpha1",
        "KubevirtCluster",
        "kubevirtclusters",
    ),
    upstream_finalizer: "kubevirtcluster.infrastructure.cluster.x-k8s.io",
    service_name: |_, cluster| format!("{cluster}-lb"),
    control_plane_label: (ROLE, "control-plane"),
    type_pointer: "/spec/type",
    defaults_to_own_namespace: false,
    has_conditions: true,
    rewrites_endpoint: false,
};

const VIRTINK: Adapter = Adapter {
    kind: Kind::new("infrastructure.cluster.x-k8s.io/v1beta1", "VirtinkCluster", "virtinkclusters"),
    upstream_finalizer: "capch.cluster.x-k8s.io",
    service_name: |object, _| object.to_owned(),
    control_plane_label: ("cluster.x-k8s.io/control-plane", ""),
    type_pointer: "/type",
    defaults_to_own_namespace: true,
    has_conditions: false,
    rewrites_endpoint: true,
};

pub const ADAPTERS: [&Adapter; 2] = [&KUBEVIRT, &VIRTINK];
