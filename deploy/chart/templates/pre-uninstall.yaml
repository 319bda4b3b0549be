{{- $args := list "pre-uninstall" }}
{{- with .Values.namespaces }}
{{- $args = append $args (print "--namespace=" (join "," .)) }}
{{- end -}}
# Stops `helm uninstall` while clusters have infralb's finalizers. --no-hooks goes past it.
apiVersion: batch/v1
kind: Job
metadata:
  name: infralb-pre-uninstall
  namespace: {{ include "infralb.namespace" . }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      {{- include "infralb.pod" (dict "root" . "account" "infralb-controller" "args" $args) | nindent 6 }}
