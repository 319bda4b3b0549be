{{- $args := ternary list (list "--delete-extra-resources=false") .Values.controller.deleteExtraResources -}}
{{ include "infralb.controller" (dict "root" . "component" "controller" "values" .Values.controller "args" $args) }}
