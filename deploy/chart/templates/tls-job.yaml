{{- define "infralb.tlsRules" }}
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]
{{- end }}

{{- if eq .Values.tls.source "job" }}
{{- $args := list "init-tls" "--secret=infralb-tls" (print "--dns-name=" (include "infralb.dnsNames" .)) }}
{{- $pod := include "infralb.pod" (dict "root" . "account" "infralb-init-tls" "args" $args) }}
# The keys are made in the cluster, so every rendering of the chart is the same.
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be edited, so another pod gives it another name.
  name: infralb-init-tls-{{ sha256sum $pod | trunc 8 }}
  namespace: {{ include "infralb.namespace" . }}
spec:
  template:
    spec:
      restartPolicy: OnFailure
      {{- $pod | nindent 6 }}
---
{{ include "infralb.account" (dict "root" . "name" "infralb-init-tls") }}
{{- include "infralb.role" (dict "root" . "name" "infralb-init-tls" "account" "infralb-init-tls" "namespace" (include "infralb.namespace" .) "rules" (include "infralb.tlsRules" .)) }}
{{- end }}
