# A cluster on Virtink. Take the write verbs from Virtink's role first: see docs/migration.md.
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: VirtinkCluster
metadata:
  name: virtink
  annotations:
    cluster.x-k8s.io/managed-by: infralb
spec:
  controlPlaneServiceTemplate:
    type: LoadBalancer
    metadata:
      annotations:
        load-balancer.hetzner.cloud/location: nbg1
  # Virtink does not default the namespace of this reference: add it.
  infraClusterSecretRef: {apiVersion: v1, kind: Secret, name: infra}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: virtink
spec:
  infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: VirtinkCluster, name: virtink}
  controlPlaneRef: {apiGroup: controlplane.cluster.x-k8s.io, kind: KubeadmControlPlane, name: virtink}
