# Services of the shapes that common charts and gateways make.
kind: Service
metadata:
  name: ingress-nginx
  namespace: default
  annotations:
    meta.helm.sh/release-name: edge
    external-dns.alpha.kubernetes.io/hostname: "*.apps.example.net"
spec:
  type: LoadBalancer
  externalTrafficPolicy: Local
  ipFamilyPolicy: SingleStack
  ipFamilies: [IPv4]
  selector: {app: nginx}
  ports:
    - {name: http, port: 80, targetPort: http, appProtocol: http}
    - {name: https, port: 443, targetPort: https, appProtocol: https}
---
kind: Service
metadata:
  name: traefik
  namespace: default
  annotations:
    field.cattle.io/publicEndpoints: '[{"port":80}]'
    objectset.rio.cattle.io/id: edge
spec:
  type: LoadBalancer
  ipFamilyPolicy: PreferDualStack
  selector: {app: traefik}
  ports:
    - {name: web, port: 80, targetPort: web}
    - {name: websecure, port: 443, targetPort: websecure}
    - {name: websecure-http3, port: 443, targetPort: 8443, protocol: UDP}
---
kind: Service
metadata:
  name: istio
  namespace: default
  annotations:
    argocd.argoproj.io/tracking-id: mesh:/Service:default/istio
spec:
  type: LoadBalancer
  selector: {istio: ingressgateway}
  ports:
    - {name: status-port, port: 15021, appProtocol: tcp}
    - {name: http2, port: 80, targetPort: 8080, appProtocol: kubernetes.io/h2c}
    - {name: https, port: 443, targetPort: 8443}
---
kind: Service
metadata: {name: envoy-gateway, namespace: default}
spec:
  type: LoadBalancer
  externalTrafficPolicy: Local
  trafficDistribution: PreferClose
  loadBalancerSourceRanges: [198.51.100.0/24]
  selector: {app: envoy}
  ports:
    - {name: http-80, port: 80, targetPort: 10080}
---
# Cilium's agents answer on every node, so its Service selects no pods.
kind: Service
metadata: {name: cilium-gateway, namespace: default}
spec:
  type: LoadBalancer
  ports:
    - {name: port-443, port: 443}
---
kind: Service
metadata:
  name: dns
  namespace: default
  annotations:
    prometheus.io/scrape: "true"
spec:
  type: LoadBalancer
  externalTrafficPolicy: Local
  selector: {app: dns}
  ports:
    - {name: udp, port: 53, protocol: UDP, nodePort: 30053}
    - {name: tcp, port: 53, protocol: TCP, nodePort: 30053}
---
kind: Service
metadata: {name: media, namespace: default}
spec:
  type: LoadBalancer
  sessionAffinity: ClientIP
  sessionAffinityConfig: {clientIP: {timeoutSeconds: 86400}}
  publishNotReadyAddresses: true
  selector: {app: media}
  ports:
    - {name: web, port: 8096}
    - {name: discovery, port: 7359, protocol: UDP}
    - {name: ssdp, port: 1900, protocol: UDP}
