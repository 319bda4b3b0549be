# What infralb needs in each namespace that holds VMs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: infralb-infra-services}
rules:
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, patch, delete]
  # For the diagnosis.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # Only `list` and `watch` are needed unless a load balancer has VM backends.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch, create, patch, delete]
  # OpenShift asks for this before it admits a pod's address to an EndpointSlice.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices/restricted]
    verbs: [create]
  # For VM backends.
  - apiGroups: [""]
    resources: [endpoints]
    verbs: [get, delete]
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstances]
    verbs: [list, watch]
  # For load balancers behind a gateway.
  - apiGroups: [gateway.networking.k8s.io]
    resources: [tlsroutes, httproutes]
    verbs: [get, list, watch, create, patch, delete]
  # Each holds a name on a gateway.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, delete]
---
# To create a missing namespace, and to find a node for a NodePort endpoint.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: infralb-infra-cluster}
rules:
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # To tell whether a change of labels would cost a Service its address.
  - apiGroups: [metallb.io, cilium.io]
    resources: [ipaddresspools, ciliumloadbalancerippools]
    verbs: [list]
  # To learn from a Gateway's listeners how its names end.
  - apiGroups: [gateway.networking.k8s.io]
    resources: [gateways]
    verbs: [get, list, watch]
  # To notice a listener that takes a name's traffic.
  - apiGroups: [gateway.networking.k8s.io]
    resources: [listenersets]
    verbs: [list, watch]
