# For the infra cluster: one address for every tenant's HTTP and HTTPS. Point the DNS record
# *.apps.example.net at it, and annotate each KubevirtCluster:
#   infralb.io/tenant-services: "true"
#   infralb.io/tenant-gateway: gateways/web
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {name: web, namespace: gateways}
spec:
  gatewayClassName: traefik
  listeners:
    - name: http
      port: 80
      protocol: HTTP
      hostname: "*.apps.example.net"
      allowedRoutes:
        # Whoever may write a route in one of these namespaces can claim any name.
        namespaces: {from: All}
    - name: tls
      port: 443
      protocol: TLS
      hostname: "*.apps.example.net"
      tls: {mode: Passthrough}
      allowedRoutes:
        namespaces: {from: All}
    # These two are only for the domains that the policy gives to tenants with `hostnames`.
    - name: custom-http
      port: 80
      protocol: HTTP
      allowedRoutes:
        namespaces: {from: All}
    - name: custom-tls
      port: 443
      protocol: TLS
      tls: {mode: Passthrough}
      allowedRoutes:
        namespaces: {from: All}
