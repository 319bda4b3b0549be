# Written by deploy/generate from chart/templates/server-rbac.yaml.
apiVersion: v1
kind: ServiceAccount
metadata: {name: infralb-server, namespace: "infralb-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: infralb-server}
rules:
  # It lists and watches only names and versions, and reads only the Secrets that calls name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch]
  # To tell the deletion of a Secret from that of its whole namespace.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: infralb-server}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: infralb-server}
subjects: [{kind: ServiceAccount, name: infralb-server, namespace: "infralb-system"}]
