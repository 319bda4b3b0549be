# A cluster that takes no address of its own. With the Gateway of gateway.yaml, its endpoint is
# prod.NAMESPACE.k8s.example.net:6443, where NAMESPACE is the one that these objects are in.
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtCluster
metadata:
  name: prod
  annotations:
    cluster.x-k8s.io/managed-by: infralb
    infralb.io/gateway: gateways/control-planes
spec:
  infraClusterSecretRef: {apiVersion: v1, kind: Secret, name: infra}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: prod
spec:
  infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: KubevirtCluster, name: prod}
  controlPlaneRef: {apiGroup: controlplane.cluster.x-k8s.io, kind: KubeadmControlPlane, name: prod}
