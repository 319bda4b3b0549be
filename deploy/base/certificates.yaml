# Written by deploy/generate from chart/templates/certificates.yaml.
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: infralb-ca, namespace: "infralb-system"}
spec:
  isCA: true
  commonName: infralb CA
  secretName: infralb-ca
  duration: 87600h
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {name: infralb-bootstrap}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: infralb, namespace: "infralb-system"}
spec:
  secretName: infralb-tls
  # localhost is for the CLI, through `kubectl port-forward`.
  dnsNames: [infralb, infralb.infralb-system.svc, localhost]
  usages: [digital signature, server auth]
  privateKey: {algorithm: ECDSA, size: 256, encoding: PKCS8, rotationPolicy: Always}
  issuerRef: {name: infralb-ca}
---
# A CA of infralb's own, so that the server's certificate can rotate without its callers noticing.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: infralb-bootstrap, namespace: "infralb-system"}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: infralb-ca, namespace: "infralb-system"}
spec:
  ca: {secretName: infralb-ca}
