{{- /* Reviewing a token needs a ClusterRole, so a confined server goes by client certificates. */ -}}
{{- $auth := ternary "--auth=kubernetes" "--client-ca=/etc/infralb/ca.crt" (empty .Values.namespaces) -}}
{{- $keys := concat (list "tls.crt" "tls.key") (ternary list (list "ca.crt") (empty .Values.namespaces)) -}}
{{- $args := list "serve" "--listen=:50051" $auth "--tls-cert=/etc/infralb/tls.crt" "--tls-key=/etc/infralb/tls.key" -}}
{{- if .Values.policy -}}
{{- $args = append $args "--policy=/etc/infralb/policy.yaml" -}}
{{- end -}}
{{- with .Values.sharedSecretNamespaces -}}
{{- $args = append $args (print "--shared-secret-namespace=" (join "," .)) -}}
{{- end -}}
{{ include "infralb.deployment" (dict "root" . "component" "server" "values" .Values.server "args" $args "keys" $keys) }}
{{- if .Values.policy }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: infralb-policy, namespace: {{ include "infralb.namespace" . }}}
data:
  policy.yaml: | {{- toYaml .Values.policy | nindent 4 }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata: {name: infralb, namespace: {{ include "infralb.namespace" . }}}
spec:
  selector: {{ include "infralb.labels" "server" }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: infralb-server, namespace: {{ include "infralb.namespace" . }}}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ include "infralb.labels" "server" }}
