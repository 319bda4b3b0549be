{{- if .Values.tenantController.enabled }}
{{ include "infralb.controller" (dict "root" . "component" "tenant-controller" "values" .Values.tenantController "args" list) }}
{{- end }}
