{{- if .Values.ownCluster }}
{{- $services := .Files.Get "files/infra-roles.yaml" | splitList "\n---\n" | first | fromYaml }}
{{- range .Values.namespaces }}
{{- include "infralb.role" (dict "root" $ "name" "infralb-server-services" "account" "infralb-server" "namespace" (quote .) "rules" (toYaml $services.rules)) }}
{{- else }}
{{- include "infralb.clusterBinding" (dict "root" . "name" "infralb-server-services" "role" "infralb-infra-services" "account" "infralb-server") }}
{{- include "infralb.clusterBinding" (dict "root" . "name" "infralb-server-cluster" "role" "infralb-infra-cluster" "account" "infralb-server") }}
{{- end }}
{{- end }}
