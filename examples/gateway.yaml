# For the infra cluster: one address for every control plane. Point the DNS record
# *.k8s.example.net at it. docs/gateway.md has the ports that each kind of control plane needs.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {name: control-planes, namespace: gateways}
spec:
  gatewayClassName: traefik
  listeners:
    - name: api
      port: 6443
      protocol: TLS
      hostname: "*.k8s.example.net"
      tls: {mode: Passthrough}
      allowedRoutes:
        # Whoever may write a TLSRoute in one of these namespaces can claim any name.
        namespaces: {from: All}
    # RKE2's nodes join on this one.
    - name: rke2
      port: 9345
      protocol: TLS
      hostname: "*.k8s.example.net"
      tls: {mode: Passthrough}
      allowedRoutes:
        namespaces: {from: All}
