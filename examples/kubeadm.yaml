# A cluster with kubeadm. Its control plane and machines are as in CAPK's own templates.
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtCluster
metadata:
  name: kubeadm
  annotations:
    cluster.x-k8s.io/managed-by: infralb
spec:
  controlPlaneServiceTemplate:
    spec: {type: LoadBalancer}
  # Leave this out where the VMs run in the management cluster.
  infraClusterSecretRef: {apiVersion: v1, kind: Secret, name: infra}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: kubeadm
spec:
  infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: KubevirtCluster, name: kubeadm}
  controlPlaneRef: {apiGroup: controlplane.cluster.x-k8s.io, kind: KubeadmControlPlane, name: kubeadm-control-plane}
