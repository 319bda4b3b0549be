# The server and the controller. with-tenants/ adds the tenant controller.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [base]
