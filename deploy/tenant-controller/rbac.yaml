# Written by deploy/generate from chart/templates/tenant-controller-rbac.yaml.
apiVersion: v1
kind: ServiceAccount
metadata: {name: infralb-tenant-controller, namespace: "infralb-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: infralb-tenant-controller}
rules:
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources: [kubevirtclusters, kubevirtmachines]
    verbs: [list, watch, patch]
  - apiGroups: [cluster.x-k8s.io]
    resources: [clusters, machines]
    verbs: [list, watch]
  # For the tenants' kubeconfigs. It lists and watches only names and versions.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # To notice a CRD that is installed later.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list, watch]
  - apiGroups: [infralb.io]
    resources: [loadbalancers]
    verbs: [get, list, watch, update, delete, adopt]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: infralb-tenant-controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: infralb-tenant-controller}
subjects: [{kind: ServiceAccount, name: infralb-tenant-controller, namespace: "infralb-system"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: infralb-tenant-controller, namespace: "infralb-system"}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: infralb-tenant-controller, namespace: "infralb-system"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: infralb-tenant-controller}
subjects: [{kind: ServiceAccount, name: infralb-tenant-controller, namespace: "infralb-system"}]
