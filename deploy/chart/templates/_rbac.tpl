{{- define "infralb.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ .name }}, namespace: {{ include "infralb.namespace" .root }}}
{{- end }}

{{/* A Role with its binding. Takes the root, a name, an account, a quoted namespace and the rules. */}}
{{- define "infralb.role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ .name }}, namespace: {{ .namespace }}}
rules: {{- trim .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ .name }}, namespace: {{ .namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .name }}}
subjects: [{kind: ServiceAccount, name: {{ .account }}, namespace: {{ include "infralb.namespace" .root }}}]
{{- end }}

{{/* Takes the root, a name, a ClusterRole and an account. */}}
{{- define "infralb.clusterBinding" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ .name }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .role }}}
subjects: [{kind: ServiceAccount, name: {{ .account }}, namespace: {{ include "infralb.namespace" .root }}}]
{{- end }}

{{/*
An account that has `rules` in each of `namespaces`. With no namespaces it has them in the whole
cluster, and `clusterRules` too.
*/}}
{{- define "infralb.access" -}}
{{ include "infralb.account" . }}
{{- range .namespaces }}
{{- include "infralb.role" (dict "root" $.root "name" (print $.name "-clusters") "account" $.name "namespace" (quote .) "rules" $.rules) }}
{{- else }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ .name }}}
rules: {{- trim .rules | nindent 2 }}
  {{- trim .clusterRules | nindent 2 }}
{{- include "infralb.clusterBinding" (dict "root" .root "name" .name "role" .name "account" .name) }}
{{- end }}
{{- end }}

{{/* Takes the root, a name and the rules for its objects. */}}
{{- define "infralb.controllerAccess" -}}
{{ include "infralb.access" (dict "root" .root "name" .name "namespaces" .root.Values.namespaces "rules" .rules "clusterRules" (include "infralb.controllerClusterRules" .)) }}
{{- include "infralb.role" (dict "root" .root "name" .name "account" .name "namespace" (include "infralb.namespace" .root) "rules" (include "infralb.leaseRules" .)) }}
{{- end }}

{{- define "infralb.controllerClusterRules" }}
# To notice a CRD that is installed later.
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  verbs: [list, watch]
- apiGroups: [infralb.io]
  resources: [loadbalancers]
  verbs: [get, list, watch, update, delete, adopt]
{{- end }}

{{- define "infralb.leaseRules" }}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get, create, patch]
{{- end }}
