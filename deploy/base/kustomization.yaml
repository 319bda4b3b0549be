apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - certificates.yaml
  - network-policy.yaml
  - server.yaml
  - server-rbac.yaml
  - own-cluster.yaml
  - ../infra/roles
  - controller.yaml
  - controller-rbac.yaml
  - caller-roles.yaml
