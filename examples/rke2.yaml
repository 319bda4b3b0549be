# A cluster with RKE2. The Service also gets port 9345, on which nodes join.
# In the RKE2ControlPlane, list cloudController under
# spec.serverConfig.disableComponents.kubernetesComponents, or no Node will match its Machine.
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtCluster
metadata:
  name: rke2
  annotations:
    cluster.x-k8s.io/managed-by: infralb
    # With the tenant controller: serve this cluster's own LoadBalancer Services.
    infralb.io/tenant-services: "true"
spec:
  controlPlaneServiceTemplate:
    spec: {type: LoadBalancer}
  infraClusterSecretRef: {apiVersion: v1, kind: Secret, name: infra}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: rke2
spec:
  infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: KubevirtCluster, name: rke2}
  controlPlaneRef: {apiGroup: controlplane.cluster.x-k8s.io, kind: RKE2ControlPlane, name: rke2}
