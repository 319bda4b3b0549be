{{- $args := ternary (list "--delete-extra-resources") list .Values.controller.deleteExtraResources -}}
{{ include "infralb.controller" (dict "root" . "component" "controller" "values" .Values.controller "args" $args) }}
