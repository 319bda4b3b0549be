apiVersion: v1
kind: Namespace
metadata:
  name: infralb-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
    infralb.io/caller: "true"
