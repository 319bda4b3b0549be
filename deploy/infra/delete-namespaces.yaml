# Add this to cluster-wide/ only if you use delete-namespace. To see that a namespace is empty,
# infralb must list every kind in it, and `list` also lets these credentials read every Secret.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: infralb-infra-delete-namespaces}
rules:
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, delete]
  - apiGroups: ["*"]
    resources: ["*"]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: infralb-infra-delete-namespaces}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: infralb-infra-delete-namespaces}
subjects: [{kind: ServiceAccount, name: infralb-infra, namespace: infralb-infra}]
