# A cluster whose control plane Kamaji hosts. Kamaji keeps the endpoint and `managed-by`, and
# infralb's tenant controller serves the cluster's LoadBalancer Services and initializes its Nodes.
# Start the workers' kubelets with cloud-provider=external.
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtCluster
metadata:
  name: hosted
  annotations:
    cluster.x-k8s.io/managed-by: kamaji
    infralb.io/tenant-services: "true"
    infralb.io/tenant-nodes: "true"
spec:
  infraClusterSecretRef: {apiVersion: v1, kind: Secret, name: infra}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: hosted
spec:
  infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: KubevirtCluster, name: hosted}
  controlPlaneRef: {apiGroup: controlplane.cluster.x-k8s.io, kind: KamajiControlPlane, name: hosted}
