# Written by deploy/generate from chart/templates/own-cluster.yaml.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: infralb-server-services}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: infralb-infra-services}
subjects: [{kind: ServiceAccount, name: infralb-server, namespace: "infralb-system"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: infralb-server-cluster}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: infralb-infra-cluster}
subjects: [{kind: ServiceAccount, name: infralb-server, namespace: "infralb-system"}]
