{{- if not .Values.namespaces }}
# For another provider. Bind it in the namespaces of its objects, or cluster-wide.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: infralb-provider}
rules:
  - apiGroups: [infralb.io]
    resources: [loadbalancers]
    verbs: [get, list, watch, update, delete]
---
# For people who run `infralb get`, `list`, `watch` and `explain`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: infralb-viewer}
rules:
  - apiGroups: [infralb.io]
    resources: [loadbalancers]
    verbs: [get, list, watch]
{{- end }}
