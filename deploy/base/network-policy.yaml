# Egress stays open: infra and tenant clusters can be anywhere.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: infralb, namespace: infralb-system}
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50051}]
      from:
        - namespaceSelector:
            matchLabels: {infralb.io/caller: "true"}
    - ports: [{port: 8080}]
      from:
        - namespaceSelector:
            matchLabels: {infralb.io/monitoring: "true"}
