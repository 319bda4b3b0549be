# For an infra cluster: credentials for every namespace.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../roles, account.yaml]
