# Written by deploy/generate from chart/templates/network-policy.yaml.
# Egress stays open: infra and tenant clusters can be anywhere.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: infralb, namespace: "infralb-system"}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: infralb}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50051}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: infralb}
        - namespaceSelector:
            matchLabels: {infralb.io/caller: "true"}
    - ports: [{port: 8080}]
      from:
        - namespaceSelector:
            matchLabels: {infralb.io/monitoring: "true"}
