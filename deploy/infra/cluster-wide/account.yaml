apiVersion: v1
kind: Namespace
metadata: {name: infralb-infra}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: infralb-infra, namespace: infralb-infra}
---
apiVersion: v1
kind: Secret
metadata:
  name: infralb-infra-token
  namespace: infralb-infra
  annotations: {kubernetes.io/service-account.name: infralb-infra}
type: kubernetes.io/service-account-token
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: infralb-infra-services}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: infralb-infra-services}
subjects: [{kind: ServiceAccount, name: infralb-infra, namespace: infralb-infra}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: infralb-infra-cluster}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: infralb-infra-cluster}
subjects: [{kind: ServiceAccount, name: infralb-infra, namespace: infralb-infra}]
