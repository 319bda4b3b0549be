# For a tenant cluster: an ingress controller's Service behind the Gateway of web-gateway.yaml.
# In the Cluster prod of the namespace team, it gets every name under prod.team.apps.example.net.
apiVersion: v1
kind: Service
metadata:
  name: ingress
  namespace: default
  annotations:
    infralb.io/hostnames: "*"
    # The Gateway has no listener for the status port.
    infralb.io/gateway-ports: "80,443"
spec:
  type: LoadBalancer
  selector: {app: ingress}
  ports:
    - {name: status, port: 15021}
    - {name: http, port: 80}
    - {name: https, port: 443}
