{{- if eq .Values.tls.source "certManager" }}
# A CA of infralb's own, so that the server's certificate can rotate without its callers noticing.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: infralb-bootstrap, namespace: {{ include "infralb.namespace" . }}}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: infralb-ca, namespace: {{ include "infralb.namespace" . }}}
spec:
  isCA: true
  commonName: infralb CA
  secretName: infralb-ca
  duration: 87600h
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {name: infralb-bootstrap}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: infralb-ca, namespace: {{ include "infralb.namespace" . }}}
spec:
  ca: {secretName: infralb-ca}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: infralb, namespace: {{ include "infralb.namespace" . }}}
spec:
  secretName: infralb-tls
  # localhost is for the CLI, through `kubectl port-forward`.
  dnsNames: [{{ include "infralb.dnsNames" . | replace "," ", " }}]
  usages: [digital signature, server auth{{ if .Values.namespaces }}, client auth{{ end }}]
  privateKey: {algorithm: ECDSA, size: 256, encoding: PKCS8, rotationPolicy: Always}
  issuerRef: {name: infralb-ca}
{{- end }}
