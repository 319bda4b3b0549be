{{- define "infralb.namespace" -}}
{{ .Values.namespaceOverride | default .Release.Namespace | quote }}
{{- end }}

{{- define "infralb.labels" -}}
{app.kubernetes.io/name: infralb, app.kubernetes.io/component: {{ . }}}
{{- end }}

{{- define "infralb.dnsNames" -}}
infralb,infralb.{{ include "infralb.namespace" . | trimAll "\"" }}.svc,localhost
{{- end }}

{{/* A pod's spec up to its container's arguments. Takes the root, an account and the arguments. */}}
{{- define "infralb.pod" -}}
{{- $values := .root.Values -}}
serviceAccountName: {{ .account }}
# Kubernetes would set INFRALB_PORT, which is the variable of a flag.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
{{- with $values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with $values.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with $values.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
containers:
  - name: infralb
    image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default .root.Chart.AppVersion) | quote }}
    args: {{- toYaml .args | nindent 6 }}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes the root, a component, its values, its arguments and the keys of infralb-tls that it mounts. */}}
{{- define "infralb.deployment" -}}
{{- $labels := include "infralb.labels" .component -}}
{{- $isServer := eq .component "server" -}}
{{- $args := concat .args (list "--metrics-listen=:8080" "--log-format=json") .values.extraArgs -}}
apiVersion: apps/v1
kind: Deployment
metadata: {name: infralb-{{ .component }}, namespace: {{ include "infralb.namespace" .root }}}
spec:
  replicas: {{ .values.replicas }}
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      {{- include "infralb.pod" (dict "root" .root "account" (print "infralb-" .component) "args" $args) | nindent 6 }}
          ports:
            {{- if $isServer }}
            - {name: grpc, containerPort: 50051}
            {{- end }}
            - {name: metrics, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
          resources: {{- toYaml .values.resources | nindent 12 }}
          volumeMounts:
            - {name: credentials, mountPath: /etc/infralb, readOnly: true}
      volumes:
        - name: credentials
          projected:
            sources:
              {{- if not (or $isServer .root.Values.namespaces) }}
              - serviceAccountToken: {path: token, audience: infralb, expirationSeconds: 3600}
              {{- end }}
              - secret:
                  name: infralb-tls
                  items:
                    {{- range .keys }}
                    - {key: {{ . }}, path: {{ . }}}
                    {{- end }}
              {{- if and $isServer .root.Values.policy }}
              - configMap: {name: infralb-policy}
              {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: {{ .component }}}
{{- end }}

{{/* Takes the root, a component, its values and its own arguments. The server's short name works in any namespace. */}}
{{- define "infralb.controller" -}}
{{- $args := list .component "--leader-elect" "--server=https://infralb:50051" "--server-ca=/etc/infralb/ca.crt" -}}
{{- $keys := list "ca.crt" -}}
{{- with .root.Values.namespaces -}}
{{- $args = concat $args (list "--client-cert=/etc/infralb/tls.crt" "--client-key=/etc/infralb/tls.key" (print "--namespace=" (join "," .))) -}}
{{- $keys = list "ca.crt" "tls.crt" "tls.key" -}}
{{- else -}}
{{- $args = append $args "--token-file=/etc/infralb/token" -}}
{{- end -}}
{{ include "infralb.deployment" (dict "root" .root "component" .component "values" .values "args" (concat $args .args) "keys" $keys) }}
{{- end }}
