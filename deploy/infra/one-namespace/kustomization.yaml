# For an infra cluster: credentials for the namespace given to `kubectl apply -n`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../roles, account.yaml]
