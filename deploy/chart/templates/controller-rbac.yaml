{{- define "infralb.controllerRules" }}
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
{{- if .Values.controller.deleteExtraResources }}
- apiGroups: [""]
  resources: [configmaps, serviceaccounts]
  verbs: [list, delete]
- apiGroups: [apps]
  resources: [deployments]
  verbs: [list, delete]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles, rolebindings]
  verbs: [list, delete]
{{- end }}
{{- end -}}
{{ include "infralb.controllerAccess" (dict "root" . "name" "infralb-controller" "rules" (include "infralb.controllerRules" .)) }}
