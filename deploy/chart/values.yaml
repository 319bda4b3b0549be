# docs/install.md explains the modes and what each may read.

image:
  # No image is published. Build one, and name it here.
  repository: infralb
  # Default: the chart's appVersion.
  tag: ""
  # The names of Secrets for its registry.
  pullSecrets: []

# Where infralb runs. Default: the release's namespace.
namespaceOverride: ""

# Confines infralb to the clusters in these namespaces, with Roles only. Empty: the whole cluster.
namespaces: []

# Namespaces whose kubeconfig Secrets every cluster may use.
sharedSecretNamespaces: []

# Whether VMs may run in the management cluster itself, for clusters that name no Secret.
ownCluster: true

# Makes each new KubevirtCluster infralb's, without an annotation. It needs MutatingAdmissionPolicy.
defaultForNewClusters:
  enabled: false
  # A label selector. Empty: every namespace that infralb works in.
  namespaceSelector: {}

# The server's policy, as in examples/policy.yaml. It goes into a ConfigMap, and a change takes
# effect without a restart.
policy: {}

tls:
  # Who makes the Secret infralb-tls: certManager, job (a Job of this chart, once) or existing (you).
  source: certManager

server:
  replicas: 2
  extraArgs: []
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 1Gi}

controller:
  replicas: 2
  extraArgs: []
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 512Mi}
  # Deletes what CAPK's *-kccm templates make with their cluster, as CAPK does. This lets the
  # controller list and delete Deployments, ConfigMaps, ServiceAccounts, Roles and RoleBindings.
  deleteExtraResources: true

# Serves the LoadBalancer Services inside the clusters.
tenantController:
  enabled: false
  replicas: 2
  extraArgs: []
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 1Gi}

priorityClassName: ""
nodeSelector: {}
tolerations: []

networkPolicy:
  enabled: true

# For the Prometheus operator. Its namespace needs the label infralb.io/monitoring=true.
podMonitor:
  enabled: false
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
