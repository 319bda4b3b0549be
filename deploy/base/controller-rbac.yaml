# Written by deploy/generate from chart/templates/controller-rbac.yaml.
apiVersion: v1
kind: ServiceAccount
metadata: {name: infralb-controller, namespace: "infralb-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: infralb-controller}
rules:
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources: [kubevirtclusters, virtinkclusters]
    verbs: [list, watch, patch]
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources: [kubevirtclusters/status, virtinkclusters/status]
    verbs: [patch]
  - apiGroups: [cluster.x-k8s.io]
    resources: [clusters]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps, serviceaccounts]
    verbs: [list, delete]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [list, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [list, delete]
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
metadata: {name: infralb-controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: infralb-controller}
subjects: [{kind: ServiceAccount, name: infralb-controller, namespace: "infralb-system"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: infralb-controller, namespace: "infralb-system"}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: infralb-controller, namespace: "infralb-system"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: infralb-controller}
subjects: [{kind: ServiceAccount, name: infralb-controller, namespace: "infralb-system"}]
