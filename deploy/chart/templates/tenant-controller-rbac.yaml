{{- define "infralb.tenantControllerRules" }}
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
{{- end }}

{{- if .Values.tenantController.enabled }}
{{ include "infralb.controllerAccess" (dict "root" . "name" "infralb-tenant-controller" "rules" (include "infralb.tenantControllerRules" .)) }}
{{- end }}
