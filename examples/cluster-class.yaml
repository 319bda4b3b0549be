# Name this template in the spec.infrastructure of your ClusterClass, here called "kubevirt".
# Annotations, and so infralb's options, go under spec.template.metadata.
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtClusterTemplate
metadata:
  name: with-infralb
spec:
  template:
    metadata:
      annotations:
        cluster.x-k8s.io/managed-by: infralb
        infralb.io/source-ranges: 192.0.2.0/24
    spec:
      controlPlaneServiceTemplate:
        spec: {type: LoadBalancer}
      infraClusterSecretRef: {apiVersion: v1, kind: Secret, name: infra}
---
# The KubevirtCluster gets a generated name. The Service is classy-lb all the same.
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: classy
spec:
  topology:
    classRef: {name: kubevirt}
    version: v1.34.3
