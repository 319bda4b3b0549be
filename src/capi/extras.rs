//! The extra resources that CAPK's `*-kccm` templates put beside a cluster. CAPK deletes them with
//! a KubevirtCluster, unless that has `managed-by`.

use crate::k8s::Kind;

const RBAC: &str = "rbac.authorization.k8s.io/v1";

pub const SELECTOR: &str = "capk.cluster.x-k8s.io/template-kind=extra-resource";

pub const KINDS: [Kind; 5] = [
    Kind::new("apps/v1", "Deployment", "deployments"),
    Kind::new(RBAC, "RoleBinding", "rolebindings"),
    Kind::new(RBAC, "Role", "roles"),
    Kind::new("v1", "ServiceAccount", "serviceaccounts"),
    Kind::new("v1", "ConfigMap", "configmaps"),
];
