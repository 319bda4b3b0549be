{{- define "infralb.serverRules" }}
# It lists and watches only names and versions, and reads only the Secrets that calls name.
- apiGroups: [""]
  resources: [secrets]
  verbs: [get, list, watch]
# To tell the deletion of a Secret from that of its whole namespace.
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get]
{{- end }}

{{- define "infralb.serverClusterRules" }}
- apiGroups: [authentication.k8s.io]
  resources: [tokenreviews]
  verbs: [create]
- apiGroups: [authorization.k8s.io]
  resources: [subjectaccessreviews]
  verbs: [create]
{{- end }}

{{- $namespaces := list }}
{{- with .Values.namespaces }}
{{- $namespaces = concat . $.Values.sharedSecretNamespaces | uniq }}
{{- end -}}
{{ include "infralb.access" (dict "root" . "name" "infralb-server" "namespaces" $namespaces "rules" (include "infralb.serverRules" .) "clusterRules" (include "infralb.serverClusterRules" .)) }}
