{{- if and .Values.ownCluster (not .Values.namespaces) }}
{{ .Files.Get "files/infra-roles.yaml" }}
{{- end }}
