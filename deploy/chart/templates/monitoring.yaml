{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: infralb
  namespace: {{ include "infralb.namespace" . }}
  labels: {{ toJson .Values.podMonitor.labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: infralb}
  podMetricsEndpoints:
    - port: metrics
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: infralb
  namespace: {{ include "infralb.namespace" . }}
  labels: {{ toJson .Values.prometheusRule.labels }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: infralb-dashboard
  namespace: {{ include "infralb.namespace" . }}
  labels: {{ toJson .Values.dashboard.labels }}
data:
  infralb.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
