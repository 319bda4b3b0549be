apiVersion: v1
kind: ServiceAccount
metadata: {name: infralb-infra}
---
apiVersion: v1
kind: Secret
metadata:
  name: infralb-infra-token
  annotations: {kubernetes.io/service-account.name: infralb-infra}
type: kubernetes.io/service-account-token
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: infralb-infra}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: infralb-infra-services}
subjects: [{kind: ServiceAccount, name: infralb-infra}]
