# Each release series, with the version of Cluster API's contract that it follows.
apiVersion: clusterctl.cluster.x-k8s.io/v1alpha3
kind: Metadata
releaseSeries:
  - {major: 0, minor: 2, contract: v1beta2}
